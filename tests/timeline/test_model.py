import pickle

import pytest

from pipelens.timeline import Counter, Span, Timeline

TIMELINE = Timeline(
    [
        Span("load B", "load", "DRAM", 10, 10),
        Span("fma", "compute", "warp 0", 20, 10),
        Span("[tick]", "", "warp 1", 30, 0),
        Span("load A", "load", "DRAM", 5, 40),
    ],
    [Counter("in flight", "bytes", [0, 15, 25, 30], [1, 2, 3, 4])],
    {"label": "simulated"},
)


def test_tracks_and_extent():
    assert (TIMELINE.tracks, TIMELINE.start_ns, TIMELINE.end_ns) == (("DRAM", "warp 0", "warp 1"), 5, 45)
    assert (Timeline().start_ns, Timeline().end_ns, Timeline(counters=TIMELINE.counters).end_ns) == (0, 0, 30)


def test_spans_are_immutable_and_timelines_cross_processes():
    with pytest.raises(AttributeError):
        TIMELINE.spans[0].name = "other"
    copy = pickle.loads(pickle.dumps(TIMELINE))
    assert copy == TIMELINE != Timeline(TIMELINE.spans)
    assert len({*copy.spans, *TIMELINE.spans}) == 4


@pytest.mark.parametrize(
    ("selection", "names"),
    [
        ({"start_ns": 20, "end_ns": 30}, ["fma", "load A"]),
        ({"start_ns": 30}, ["[tick]", "load A"]),
        ({"end_ns": 10}, ["load A"]),
        ({"name": "load"}, []),
        ({"name": "load*"}, ["load B", "load A"]),
        ({"name": "[tick]"}, ["[tick]"]),
        ({"track": "warp ?"}, ["fma", "[tick]"]),
        ({"track": "DRAM", "name": "*B", "end_ns": 11}, ["load B"]),
    ],
)
def test_select(selection, names):
    assert [span.name for span in TIMELINE.select(**selection).spans] == names


def test_a_window_cuts_counters_and_cuts_spans_on_request():
    whole, clipped = TIMELINE.select(18, 30), TIMELINE.select(18, 30, clip=True)
    assert [(span.start_ns, span.end_ns) for span in whole.spans] == [(10, 20), (20, 30), (5, 45)]
    assert [(span.start_ns, span.end_ns) for span in clipped.spans] == [(18, 20), (20, 30), (18, 30)]
    assert whole.counters == (Counter("in flight", "bytes", [18, 25], [2, 3]),)
    assert whole.metadata == {"label": "simulated"}


def test_bad_values_are_named():
    with pytest.raises(ValueError, match="from 5 ns to 3 ns"):
        TIMELINE.select(5, 3)
    with pytest.raises(ValueError, match="2 times and 1 values"):
        Counter("c", "", [1, 2], [1])
    with pytest.raises(ValueError, match="back from 2 ns to 1 ns"):
        Counter("c", "", [2, 1], [1, 1])


def test_the_notebook_table_is_escaped_and_short():
    spans = [Span(f"<b>{i}", "", "<i>", 0, 1500 * i) for i in range(100)]
    html = Timeline(spans, metadata={"label": "<script>"})._repr_html_()
    assert "<td>&lt;b&gt;99</td><td>&lt;i&gt;</td><td>1</td><td>148.5 µs</td>" in html
    assert "and 80 more" in html
    assert "<script>" not in html


def test_a_window_in_floats_leaves_whole_nanoseconds():
    (span,) = Timeline([Span("a", "", "t", 0, 5000)]).select(1.2e3, 3000.4, clip=True).spans
    assert repr((span.start_ns, span.duration_ns)) == "(1200, 1800)"
