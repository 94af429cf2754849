"""All that the engine sees of a kernel: how its blocks sit on a machine, and what each role of a block does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from math import ceil
from typing import NamedTuple

from pipelens.sim.engine.actions import UNITS, Action
from pipelens.sim.machine import Machine

_REFILL_BY_WARPS, _CALIBRATED_WARPS = 0.75, 32
"""The share of `launch.refill_ns` that grows with a block's warps, and the warps with which it is measured."""

Actions = Sequence[Sequence[Action]]
"""For each role, what each of its warpgroups does."""


class Overlap(Enum):
    """When programmatic dependent launch (PDL) lets the next launch start."""

    NEVER = "never"
    AT_END = "at the end"
    AT_BEGINNING = "at the beginning"


class Warps(NamedTuple):
    """The warps of one role. A warpgroup is up to four of them, one on each of an SM's schedulers."""

    role: str
    warpgroups: int


class Ring(NamedTuple):
    """Mbarriers that are used in turn."""

    length: int
    arrivals: int
    """That end a phase of one."""


class Loop(NamedTuple):
    """A block's steady state, in steps."""

    steps: int
    settling: int
    """How many it takes for the timing to settle."""
    period: int = 1
    """After how many the timing then repeats."""


@dataclass(frozen=True)
class Workload:
    """One launch on one machine."""

    machine: Machine
    blocks: int
    """If they are persistent, their jobs."""
    warps: int
    """Of a block."""
    roles: tuple[Warps, ...]
    actions: Callable[[int, int], Actions]
    """Those of a block that skips so many of the middle steps of its loop, and does so many jobs."""
    loop: Loop
    sms: int = 1
    """Those that take blocks."""
    resident: int = 1
    """Blocks that an SM's threads, registers and LDS hold at once."""
    in_flight_bytes: int = 1
    """What an SM's loads into registers can have outstanding."""
    cluster: int = 1
    """Blocks that start together, on neighbouring SMs."""
    persistent: bool = False
    """Whether only the first wave of blocks is launched, and takes the later ones' jobs in turn."""
    in_step: bool = True
    """Whether the warpgroups of a role move together. With no barrier in the loop they drift apart."""
    overlap: Overlap = Overlap.NEVER
    units: tuple[str, ...] = UNITS
    rings: tuple[Ring, ...] = ()

    @property
    def warpgroups(self) -> int:
        """Of a block."""
        return sum(role.warpgroups for role in self.roles)

    @property
    def blocks_per_sm(self) -> int:
        """Blocks that the busiest SM runs in all."""
        return ceil(self.blocks / self.sms)

    @property
    def together(self) -> int:
        """Blocks that the busiest SM runs at once."""
        return min(self.resident, self.blocks_per_sm)

    @property
    def ends_at_once(self) -> bool:
        """Whether the next launch finds too few seats until this one ends.

        The blocks of one wave share DRAM evenly, and so all end at about the same time. Those of the next launch
        have been dispatched by then, and start with no `refill_ns`.
        """
        seats = self.sms * self.resident
        return self.overlap is Overlap.AT_BEGINNING and self.blocks <= seats < 2 * self.blocks

    @property
    def refill_ns(self) -> float:
        """From a block's end until another starts in its place. Most of it goes into freeing the block's warps."""
        launch = self.machine.launch
        if self.cluster > 1:
            return launch.cluster_refill_ns
        return launch.refill_ns * (1 - _REFILL_BY_WARPS * (1 - self.warps / _CALIBRATED_WARPS))

    @property
    def launch_gap(self) -> float:
        """From one kernel's end until the next one's blocks start, if nothing releases them sooner."""
        launch = self.machine.launch
        return launch.gap_ns if self.overlap is Overlap.NEVER else launch.pdl_start_ns


def sms_for(machine: Machine, cluster: int) -> int:
    """The SMs that take clusters of that size. GPCs are made of pairs of SMs, so larger clusters leave some idle."""
    return machine.sm.count if cluster <= 2 else min(machine.sm.count, machine.launch.cluster_sms)
