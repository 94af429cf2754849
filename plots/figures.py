"""Making and saving figures without pyplot, so that no backend is chosen and no figure is kept alive."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from pipelens.plots.text import FONT_PT
from pipelens.timeline.files import atomic_write

WIDTH_IN = 10.0
DPI = 120
_SUFFIXES = (".png", ".svg", ".pdf")


class _NotebookFigure(Figure):
    """A notebook shows a plain Figure only once pyplot has set up a backend."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class _NotebookAxes(Axes):
    def _repr_png_(self) -> bytes:
        return cast(_NotebookFigure, self.figure)._repr_png_()


def _new_figure(width_in: float, height_in: float) -> Figure:
    layout = ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.07)
    return _NotebookFigure(figsize=(width_in, height_in), dpi=DPI, layout=layout, facecolor="white")


def prepare_axes(ax: Axes | None, height_in: float, width_in: float = WIDTH_IN) -> Axes:
    """Style the caller's axes, or new ones on a figure of the given size."""
    if ax is None:
        ax = _new_figure(width_in, height_in).add_subplot(axes_class=_NotebookAxes)
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax has type {type(ax).__name__}; give one matplotlib Axes, or None for a new figure")
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=FONT_PT)
    ax.set_axisbelow(True)
    return ax


def prepare_panels(figure: Figure | None, heights_in: Sequence[float], margin_in: float) -> tuple[Figure, list[Axes]]:
    """Stack panels that share an x axis. A new figure is `margin_in` taller than they are, for titles and legends."""
    if figure is None:
        figure = _new_figure(WIDTH_IN, sum(heights_in) + margin_in)
    elif not isinstance(figure, Figure):
        raise TypeError(f"figure has type {type(figure).__name__}; give a matplotlib Figure, or None for a new one")
    elif figure.axes:
        raise ValueError(f"the figure already holds {len(figure.axes)} axes; give an empty one, or call clear() on it")
    elif figure.get_layout_engine() is None:
        figure.set_layout_engine("constrained")
    panels = figure.subplots(len(heights_in), sharex=True, squeeze=False, height_ratios=heights_in)
    return figure, [prepare_axes(ax, 0) for ax in panels[:, 0]]


def size_pt(ax: Axes) -> tuple[float, float]:
    """The present width and height of the axes."""
    points_per_pixel = 72 / ax.figure.dpi
    return ax.bbox.width * points_per_pixel, ax.bbox.height * points_per_pixel


def check_figure_path(path: str | os.PathLike[str]) -> None:
    """Raise ValueError unless the path's suffix names a format that `save_figure` writes."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot tell a picture's format from {os.fspath(path)!r}; end the name in .png, .svg or .pdf")


def save_figure(figure_or_axes: Figure | Axes, path: str | os.PathLike[str]) -> None:
    """Write a figure, or the figure that holds the axes, as PNG, SVG or PDF. A failure leaves `path` as it was."""
    check_figure_path(path)
    figure = figure_or_axes.figure.figure if isinstance(figure_or_axes, Axes) else figure_or_axes
    if not isinstance(figure, Figure):
        raise TypeError(
            f"cannot save this {type(figure).__name__}; give the Figure or Axes that a plot function returned"
        )
    # With no layout engine, nothing has made room for a legend outside the axes.
    crop = None if figure.get_layout_engine() else "tight"
    with atomic_write(path) as temporary:
        figure.savefig(temporary, bbox_inches=crop)
