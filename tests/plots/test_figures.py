import sys

import matplotlib
import pytest
from matplotlib.figure import Figure

from pipelens.plots import check_figure_path, plot_timeline, save_figure
from pipelens.timeline.model import Span, Timeline

TIMELINE = Timeline([Span("a <b>", "", "t", 0, 10)])


def test_each_format_is_written_and_no_global_state_changes(tmp_path):
    settings, had_pyplot = dict.copy(matplotlib.rcParams), "matplotlib.pyplot" in sys.modules
    ax = plot_timeline(TIMELINE)
    for name, mark in {"a.PNG": b"\x89PNG", "a.svg": b"<svg", "a.pdf": b"%PDF"}.items():
        save_figure(ax, tmp_path / name)
        assert mark in (tmp_path / name).read_bytes()[:400]
    assert ax._repr_png_().startswith(b"\x89PNG"), "this is how a notebook shows it"
    assert dict.copy(matplotlib.rcParams) == settings
    assert ("matplotlib.pyplot" in sys.modules) == had_pyplot


@pytest.mark.parametrize("name", ["a.jpg", "a", "png", "a.png.txt"])
def test_other_suffixes_are_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"\.png, \.svg or \.pdf"):
        check_figure_path(name)
    with pytest.raises(ValueError, match=name):
        save_figure(Figure(), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_failed_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.svg"
    path.write_text("old")
    figure = Figure()
    figure.text(0, 0, "$x^$")
    with pytest.raises(ValueError, match="x"):
        save_figure(figure, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
