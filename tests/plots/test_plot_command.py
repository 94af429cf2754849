import pytest

from pipelens import Span, Timeline
from support.commands import refusal, run, run_json


@pytest.fixture
def saved(tmp_path):
    """The arguments that plot a trace with one span of each name."""

    def saved(*names, label=None):
        spans = [Span(name, "", "cpu", 0, 5000) for name in names]
        Timeline(spans, metadata={"label": label}).save(tmp_path / "trace.json")
        return tmp_path / "trace.json", "--out", tmp_path / "out.svg"

    return saved


def test_names_cannot_act_on_the_terminal(saved):
    arguments = saved("\x1b[2Jtwo\nlines", label="\x1b[31mred")
    report = run("plot", arguments[0], *arguments).stdout
    assert "\x1b" not in report
    assert r"\x1b[2Jtwo\nlines" in report


def test_a_name_that_matches_nothing_is_answered_with_those_there_are(saved):
    assert "names such as 'aten::mm'" in refusal("plot", *saved("aten::mm"), "--name", "mm")


def test_a_trace_without_spans_is_named(saved):
    assert "trace.json holds no span" in refusal("plot", *saved())


@pytest.mark.parametrize("end", ["2\N{MICRO SIGN}s", "2 \N{GREEK SMALL LETTER MU}s"])
def test_either_mu_means_micro(saved, end):
    assert run_json("plot", *saved("a"), "--end", end)["timelines"][0]["duration_ns"] == 2000
