"""Arranging spans into lanes and sub-rows. Nothing here draws."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipelens.plots.colors import OP, ROLES
from pipelens.plots.units import Clock, Floats, Indices
from pipelens.timeline.model import Span

_FIRST_CATEGORIES = ("launch", "phase", "stall")
_RESOURCES = ("DRAM", "L2", "LDS", "compute")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})(\]?)")
_MOST_UNFOLDED = 4
_OP_LINES = 2.5
_FOLDED_LINES = 5.0
_NESTED_LINES = 24.0


@dataclass(frozen=True)
class Lane:
    """Spans under one label. `lines` is the height that it asks for, where a line holds one line of text."""

    label: str
    spans: Sequence[Span]
    starts: Floats
    ends: Floats
    rows: Indices
    lines: float

    @property
    def row_count(self) -> int:
        return int(self.rows.max()) + 1


class Layout(NamedTuple):
    """The lanes that are drawn, the lines that each is given, and how many lanes were left out."""

    lanes: list[Lane]
    heights: list[float]
    hidden: int

    @property
    def lines(self) -> float:
        return sum(self.heights)


def pack_rows(starts: Floats, ends: Floats) -> Indices:
    """Give each span the first row that is free, so that a nested span lies below the one that holds it."""
    order = np.lexsort((-ends, starts))
    rows = np.zeros(len(order), np.intp)
    if np.all(starts[order[1:]] >= ends[order[:-1]]):
        return rows
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    chosen = []
    for start, end in zip(starts[order].tolist(), ends[order].tolist(), strict=True):
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        row = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (end, row))
        chosen.append(row)
    rows[order] = chosen
    return rows


def make_lanes(spans: Iterable[Span], clock: Clock, *, fold: bool = True) -> list[Lane]:
    """A lane for each track. With `fold`, many numbered tracks of blocks or slots share one lane, a row each."""
    tracks: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        tracks[span.track].append(span)
    families: dict[tuple[str, str | None], list[tuple[int, Lane]]] = defaultdict(list)
    for track, members in tracks.items():
        lane = _track_lane(track, members, clock)
        numbered = _NUMBERED.fullmatch(track) if members[0].category in ("phase", "slot") else None
        if numbered:
            families[numbered[1], numbered[3]].append((int(numbered[2]), lane))
        else:
            families[track, None].append((0, lane))
    lanes = []
    for (prefix, suffix), family in families.items():
        family.sort(key=lambda member: member[0])
        siblings = [lane for _, lane in family]
        if fold and len(family) > _MOST_UNFOLDED:
            siblings = [_fold(f"{prefix}{family[0][0]}-{family[-1][0]}{suffix}", siblings)]
        lanes += siblings
    return sorted(lanes, key=_rank)


def _track_lane(track: str, spans: list[Span], clock: Clock) -> Lane:
    starts = clock.positions(span.start_ns for span in spans)
    ends = clock.positions(span.start_ns + span.duration_ns for span in spans)
    rows = pack_rows(starts, ends)
    # Overlapping ops matter for how many are in flight; nested calls matter for their names, which need height.
    is_ops = spans[0].category in ROLES[OP] or spans[0].category == "stall"
    return Lane(track, spans, starts, ends, rows, min(int(rows.max()) + 1, _OP_LINES if is_ops else _NESTED_LINES))


def _fold(label: str, lanes: list[Lane]) -> Lane:
    first_rows = np.cumsum([0] + [lane.row_count for lane in lanes])
    return Lane(
        label,
        [span for lane in lanes for span in lane.spans],
        np.concatenate([lane.starts for lane in lanes]),
        np.concatenate([lane.ends for lane in lanes]),
        np.concatenate([lane.rows + first for lane, first in zip(lanes, first_rows, strict=False)]),
        min(len(lanes) / 2, _FOLDED_LINES),
    )


def _rank(lane: Lane) -> int:
    """A kernel reads from the launch down through the memory hierarchy. Other tracks keep their order."""
    category = lane.spans[0].category
    if category in _FIRST_CATEGORIES:
        return _FIRST_CATEGORIES.index(category)
    return len(_FIRST_CATEGORIES) + (_RESOURCES.index(lane.label) if lane.label in _RESOURCES else len(_RESOURCES))


def fit_lanes(lanes: list[Lane], most_lines: float) -> Layout:
    """Fit lanes into a height: flatten the tallest, and keep the busiest if there is not a line for each."""
    most_lanes = max(1, int(most_lines))
    shown = lanes
    if len(lanes) > most_lanes:
        busiest = heapq.nlargest(most_lanes, range(len(lanes)), key=lambda index: _busy_time(lanes[index]))
        shown = [lanes[index] for index in sorted(busiest)]
    cap = _NESTED_LINES
    while cap > 1 and sum(min(lane.lines, cap) for lane in shown) > most_lines:
        cap -= 0.5
    return Layout(shown, [min(lane.lines, cap) for lane in shown], len(lanes) - len(shown))


def _busy_time(lane: Lane) -> float:
    """The time during which at least one span is open."""
    order = np.argsort(lane.starts)
    starts, reach = lane.starts[order], np.maximum.accumulate(lane.ends[order])
    return float(reach[-1] - starts[0] - np.maximum(starts[1:] - reach[:-1], 0).sum())
