"""Durations and tables as a notebook shows them."""

from collections.abc import Sequence
from html import escape

_MAX_ROWS = 20
_MAX_CELL_CHARACTERS = 100  # the names of C++ kernels run to thousands


def format_duration(ns: float) -> str:
    """A duration to four figures, in the largest unit that keeps it at 1 or more."""
    for unit, size in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(ns) >= size:
            return f"{ns / size:.4g} {unit}"
    return f"{ns:.4g} ns"


def html_table(caption: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first rows as a table, with every text escaped."""
    lines = [_row("th", headings), *(_row("td", row) for row in rows[:_MAX_ROWS])]
    if len(rows) > _MAX_ROWS:
        lines.append(f'<tr><td colspan="{len(headings)}">and {len(rows) - _MAX_ROWS} more</td></tr>')
    # These classes stop Jupyter from typesetting text between dollar signs.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<caption>{escape(caption)}</caption>{''.join(lines)}</table>"


def _row(tag: str, cells: Sequence[object]) -> str:
    texts = (
        text if len(text) <= _MAX_CELL_CHARACTERS else text[:_MAX_CELL_CHARACTERS] + "…" for text in map(str, cells)
    )
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"
