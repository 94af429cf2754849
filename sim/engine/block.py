"""What the blocks of a launch share, what the roles of a block share, and what the warpgroups of a role share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import simpy

from pipelens.sim.engine.mbarrier import Mbarrier
from pipelens.sim.engine.memory import Memory
from pipelens.sim.engine.outcome import Tally
from pipelens.sim.engine.units import SimulatedSm, Unit
from pipelens.sim.engine.workload import Workload


class Grid:
    """One launch."""

    def __init__(
        self, env: simpy.Environment, workload: Workload, sms: Sequence[SimulatedSm], previous: "Grid | None", log: bool
    ) -> None:
        self.env, self.workload, self.sms, self.previous = env, workload, sms, previous
        self.tallies = [Tally(log=[] if log else None) for _ in workload.roles]
        self.running = sum(sm.together if workload.persistent else sm.blocks for sm in sms)
        """The blocks that have yet to end."""
        self.unreleased = self.running * workload.warpgroups
        """The warpgroups that have yet to let the next launch start."""
        self.released, self.ended, self.visible = env.event(), env.event(), env.event()
        self.may_read = previous.visible if previous else env.event()
        self.first_load: float | None = None
        self.end = 0.0


class Peers(NamedTuple):
    """How a simulated block stands to the blocks of other SMs, of which it is the last."""

    drift: float
    """How far ahead of it those may have drifted."""
    opening: float
    """How long after the grid's first load the first loads of all its blocks have landed."""


@dataclass
class Block:
    """A block on an SM."""

    grid: Grid
    sm: SimulatedSm
    memory: Memory
    number: int
    seat: int
    peers: Peers
    queues: Sequence[float]
    """For each unit, how many others that are not in step with it a warpgroup finds there, on a full SM."""
    mbarriers: list[list[Mbarrier]] = field(init=False)
    """Ring by ring."""

    def __post_init__(self) -> None:
        env, rings = self.grid.env, self.grid.workload.rings
        self.mbarriers = [[Mbarrier(env, ring.arrivals) for _ in range(ring.length)] for ring in rings]

    @property
    def first_wave(self) -> bool:
        """Whether it is among the first blocks on its SM."""
        return self.number < self.grid.workload.resident


@dataclass
class Team:
    """The warpgroups of one role of a block."""

    block: Block
    size: int
    units: list[Unit]
    """Its share of each unit."""
    _waiting: list[simpy.Event] = field(default_factory=list)

    @property
    def crowding(self) -> float:
        """The share of a full SM's other users that are there now."""
        sm, each = self.block.sm, 1 if self.block.grid.workload.in_step else self.size
        return min(1.0, (sm.running * each - 1) / max(1, sm.together * each - 1))

    def meet(self) -> simpy.Event | None:
        """Arrive at a barrier. All but the last warpgroup get an event to wait for."""
        if len(self._waiting) + 1 < self.size:
            self._waiting.append(self.block.grid.env.event())
            return self._waiting[-1]
        while self._waiting:
            self._waiting.pop(0).succeed()
        return None
