"""Panels of a timeline's counters: the bytes in flight, and the bytes moved so far."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from pipelens.plots.colors import GRID, MEMORIES, OP, ROLES
from pipelens.plots.figures import size_pt
from pipelens.plots.legends import Entry, legend_below, row_fits
from pipelens.plots.text import FONT_PT
from pipelens.plots.units import BYTE_UNITS, Clock, Floats, Unit, quantity, unit_for
from pipelens.timeline.model import Counter, Timeline

IN_FLIGHT = ("bytes in flight",)
TRAFFIC = tuple(f"{memory} traffic" for memory in MEMORIES)
_STYLES = {"DRAM": ("-", 2.4), "LDS": ("-", 1.3), "register": ((0, (3, 1.5)), 1.2)}
_MOST_BINS = 2_000


def find_counters(timeline: Timeline, names: Sequence[str]) -> list[Counter]:
    """The counters of these names that hold a value, in the order of the names."""
    found = {counter.name: counter for counter in timeline.counters if counter.values}
    counters = [found[name] for name in names if name in found]
    for counter in counters:
        if not np.isfinite(counter.values).all():
            raise ValueError(f"counter {counter.name!r} holds a value that is not finite; give counts of bytes")
    return counters


def _steps(counter: Counter, clock: Clock) -> tuple[Floats, Floats]:
    """The counter's steps, held to the end of the axis. A long one keeps only the extremes and the end of each bin."""
    times, values = clock.positions(counter.times_ns), np.array(counter.values)
    if len(times) > 3 * _MOST_BINS:
        firsts = np.unique((times * _MOST_BINS / clock.end).astype(np.intp), return_index=True)[1]
        lasts = np.append(firsts[1:], len(times)) - 1
        kept = [np.minimum.reduceat(values, firsts), np.maximum.reduceat(values, firsts), values[lasts]]
        times, values = np.repeat(times[firsts], 3), np.column_stack(kept).ravel()
    return np.append(times, clock.end), np.append(values, values[-1])


def _byte_axis(ax: Axes, label: str, counters: Sequence[Counter]) -> Unit:
    peak = max(1.0, *(max(counter.values) for counter in counters))
    unit = unit_for(peak, BYTE_UNITS)
    ax.set_ylim(0, peak / unit.size * 1.08)
    ax.set_ylabel(f"{label} ({unit.name})", fontsize=FONT_PT)
    ax.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color=GRID, linewidth=0.6)
    return unit


def draw_in_flight(ax: Axes, counters: Sequence[Counter], clock: Clock) -> None:
    """Bytes requested and not yet arrived, in the colour of the loads that they belong to."""
    unit = _byte_axis(ax, "in flight", counters)
    times, values = _steps(counters[0], clock)
    color = ROLES[OP]["load"]
    ax.fill_between(times, values / unit.size, step="post", color=color, alpha=0.25, linewidth=0)
    ax.plot(times, values / unit.size, drawstyle="steps-post", color=color, linewidth=1)


def draw_traffic(ax: Axes, counters: Sequence[Counter], clock: Clock) -> None:
    """Cumulative traffic, whose slope is bandwidth. Widths and dashes differ because the lines often coincide."""
    unit = _byte_axis(ax, "moved", counters)
    entries: list[Entry] = []
    for counter in counters:
        memory = counter.name.removesuffix(" traffic")
        # A window cut from a longer timeline opens with what had been moved before it.
        total = counter.values[-1] - (counter.values[0] if counter.times_ns[0] <= clock.origin_ns else 0)
        times, values = _steps(counter, clock)
        dashes, width = _STYLES[memory]
        (line,) = ax.plot(
            times, values / unit.size, drawstyle="steps-post", color=MEMORIES[memory], ls=dashes, lw=width
        )
        rate = quantity(total / max(clock.length_ns, 1) * 1e9, BYTE_UNITS)
        entries.append((line, f"{memory}: {quantity(total, BYTE_UNITS)} at {rate}/s"))
    legend_below(ax, entries, len(entries) if row_fits(entries, size_pt(ax)[0]) else 1, under_axis=True)
