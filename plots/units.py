"""Units for axes and labels, and the clock that turns nanoseconds into positions on a time axis."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from pipelens.plots.colors import GRID
from pipelens.plots.text import FONT_PT

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


class Unit(NamedTuple):
    name: str
    size: float


TIME_UNITS = (Unit("ns", 1), Unit("µs", 1e3), Unit("ms", 1e6), Unit("s", 1e9))
BYTE_UNITS = (Unit("B", 1), Unit("kB", 1e3), Unit("MB", 1e6), Unit("GB", 1e9), Unit("TB", 1e12))


def unit_for(value: float, units: tuple[Unit, ...]) -> Unit:
    """The largest unit of which `value` is at least one."""
    return next((unit for unit in reversed(units) if value >= unit.size), units[0])


def quantity(value: float, units: tuple[Unit, ...], digits: int = 3) -> str:
    """A value in a unit that suits it, such as "12.4 µs"."""
    rounded = float(f"{value:.{digits}g}")
    unit = unit_for(rounded, units)
    return f"{rounded / unit.size:g} {unit.name}"


@dataclass(frozen=True)
class Clock:
    """A time axis that starts at `origin_ns` and is `length_ns` long."""

    origin_ns: int
    length_ns: int

    @property
    def unit(self) -> Unit:
        return unit_for(self.length_ns, TIME_UNITS)

    @property
    def end(self) -> float:
        return max(self.length_ns, 1) / self.unit.size

    def positions(self, times_ns: Iterable[int]) -> Floats:
        # Subtract as integers: a float holds the nanoseconds since 1970 only to the nearest 256.
        origin_ns = self.origin_ns
        return np.fromiter((time_ns - origin_ns for time_ns in times_ns), np.float64) / self.unit.size

    def set_axis(self, ax: Axes, *, labelled: bool = True) -> None:
        ax.set_xlim(0, self.end * 1.01)
        ax.grid(axis="x", color=GRID, linewidth=0.6)
        if labelled:
            ax.set_xlabel(f"time from the start ({self.unit.name})", fontsize=FONT_PT)
