import pytest

from pipelens.timeline import Span, Timeline, compare_timelines

A = Timeline([Span("load", "", "DRAM", 30, 10), Span("load", "", "DRAM", 0, 20), Span("wait", "", "warp", 5, 3)])
B = Timeline(
    [
        Span("load", "", "SM 0", 1000, 25),
        Span("load", "", "SM 1", 1037, 8),
        Span("load", "", "SM 0", 1050, 12),
        Span("<sum>", "", "SM 0", 1062, 4),
    ]
)


def test_pairs_go_by_name_and_order_of_start_with_starts_aligned():
    diff = compare_timelines(A, B)
    pairs = [(p.name, p.occurrence, p.start_difference_ns, p.duration_difference_ns) for p in diff.pairs]
    assert pairs == [("load", 0, 0, 5), ("load", 1, 7, -2)]
    assert (diff.offset_ns, diff.duration_difference_ns) == (1000, 26)
    assert (diff.unmatched_a, diff.unmatched_b) == (A.spans[2:], B.spans[2:])


def test_totals_include_unmatched_spans_and_lead_with_the_largest_difference():
    totals = compare_timelines(A, B).totals
    rows = [(t.name, t.count_a, t.count_b, t.difference_ns, t.difference_percent) for t in totals]
    assert rows == [("load", 2, 3, 15, 50), ("<sum>", 0, 1, 4, None), ("wait", 1, 0, -3, -100)]


def test_the_order_of_spans_does_not_matter():
    spans = [Span("op", "", f"warp {i}", 0, i) for i in range(4)]
    diff = compare_timelines(Timeline(spans), Timeline(spans[::-1]))
    assert [pair.duration_difference_ns for pair in diff.pairs] == [0] * 4


def test_an_empty_side_and_the_notebook_table():
    diff = compare_timelines(Timeline(), B)
    assert (diff.pairs, diff.unmatched_b) == ((), B.spans)
    assert "<td>&lt;sum&gt;</td><td>0</td><td>1</td>" in diff._repr_html_()


def test_a_path_is_not_a_timeline():
    with pytest.raises(TypeError, match=r"Timeline\.load"):
        compare_timelines("a.json", B)
