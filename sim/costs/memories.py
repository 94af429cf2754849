"""What DRAM and L2 add to a load, beyond its bytes' time. Times are in nanoseconds."""

from math import log2

from pipelens.sim.machine import Machine

_PER_ANSWER, _PER_TILE = 0.72, 0.39
"""Of `dram.spread_ns`, for each doubling of a load's answers, and of the tiles that are in flight."""
_EVICTING_FROM, _EVICTING_UNTIL = 0.32, 0.7
"""The shares of L2's size between which a launch's other traffic pushes an operand out."""
_LINE_BYTES = 128
_CROWDED_BYTES = 1300
"""An operand of this size costs L2 twice as much as one that lies evenly in all its slices."""


def slowest_ns(machine: Machine, answers: float, tiles_in_flight: int) -> float:
    """How much later than one answer from DRAM the last of a load's independent `answers` arrives.

    Tiles are used in order, so one that is late also holds up the others that are in flight.
    """
    return machine.dram.spread_ns * (_PER_ANSWER * log2(answers) + _PER_TILE * log2(tiles_in_flight))


def evicted(machine: Machine, nbytes: float) -> float:
    """The share of A that has left L2 since the last launch read it, if each launch touches `nbytes`."""
    return min(1.0, max(0.0, (nbytes / machine.l2.bytes - _EVICTING_FROM) / (_EVICTING_UNTIL - _EVICTING_FROM)))


def crowding(nbytes: float) -> float:
    """How many times dearer to L2 an operand is that all blocks read, since its few lines lie in few slices."""
    return 1 + float((_CROWDED_BYTES / max(nbytes, _LINE_BYTES)) ** 0.5)
