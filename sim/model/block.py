"""A block as a SimPy process."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import simpy

from pipelens.sim.model.hardware import Landing, Memory, Sm
from pipelens.sim.model.loads import Load
from pipelens.sim.model.script import Action, Need, Work
from pipelens.sim.pipeline.program import GridWait, Phase

Process = Generator[simpy.Event, Any, None]
_NOTHING_YET = Landing(0.0, 0.0, "")


class Happening(NamedTuple):
    """Something that a block did, for the timeline: an action or, if it has a cause, a stall."""

    block: int
    slot: int
    action: Action
    start: float
    end: float
    cause: str = ""


@dataclass
class Tally:
    """Where the time of some blocks went."""

    phases: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    stalls: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    log: list[Happening] | None = None


class Kernel:
    """What the blocks of one launch share."""

    def __init__(self, env: simpy.Environment, blocks: int, previous: "Kernel | None", tally: Tally) -> None:
        self.env, self.previous, self.tally = env, previous, tally
        self.running = self.unreleased = blocks
        self.released, self.visible = env.event(), env.event()
        self.first_load: float | None = None
        self.end = 0.0


@dataclass
class Block:
    """`now` is the time of its last warp, and `front` that of its first. Both may run ahead of SimPy's clock."""

    kernel: Kernel
    sm: Sm
    memory: Memory
    tally: Tally
    number: int
    slot: int
    front: float
    now: float
    lead: float
    """How long before it the first of the blocks that it stands for was dispatched."""
    drift: float
    """How much further ahead those may have drifted."""
    first_wave: bool
    landings: dict[int, Landing] = field(default_factory=dict)
    latest: Landing = _NOTHING_YET

    def run(self, script: Sequence[Action]) -> Process:
        """Follow the script. The block waits for SimPy's clock before it uses anything that others share."""
        env, phase, phase_start = self.kernel.env, None, self.now
        for action in (*script, Phase.REDUCTION):  # The last mark only closes the phase before it.
            if type(action) is Need:
                last, first, source = max([self.landings[load] for load in action.loads])
                self.front = max(self.front, first)
                self.stall(action, last, source)
            elif type(action) is Load:
                self.load(action)
            elif type(action) is Phase:
                if phase:
                    self.tally.phases[phase] += self.now - phase_start
                phase, phase_start = action, self.now
                self.note(action, self.now, self.now)
            else:
                if self.now > env.now:
                    yield env.timeout(self.now - env.now)
                if type(action) is Work:
                    self.work(action)
                else:
                    yield from self.gate(action)

    def gate(self, action: Action) -> Process:
        """Wait for the previous kernel, or release the next."""
        kernel = self.kernel
        if type(action) is not GridWait:
            kernel.unreleased -= 1
            if not kernel.unreleased:
                kernel.released.succeed()
        elif kernel.previous:
            yield kernel.previous.visible
            if kernel.env.now > self.now:
                self.stall(action, kernel.env.now, "the previous kernel")
                self.front = self.now

    def load(self, load: Load) -> None:
        """Issue a load, and learn when it will land."""
        if self.kernel.first_load is None:
            self.kernel.first_load = self.front - self.lead
        landing = self.memory.fetch(load, self.sm, self.front, self.now, self.kernel.first_load, self.drift)
        if load.after is not None and (prefetch := self.landings[load.after]).last > landing.last:
            landing = Landing(prefetch.last, max(landing.first, prefetch.first), "DRAM")
        if load.takes_l1 and (load.always_from_l2 or self.first_wave):
            landing = max(landing, self.latest)  # L1 returns a warp's misses in order.
        if load.l2_bytes:
            self.latest = max(self.latest, landing)
        self.landings[load.number] = landing
        self.note(load, self.now, landing.last)
        if load.takes_l1:
            room = self.sm.in_flight.admit(landing, load.l2_bytes, self.memory.capacity)
            self.stall(load, room, "requests in flight")

    def work(self, work: Work) -> None:
        """Run instructions. They take their own latency at least, and longer where the SM's units are taken."""
        sm, front = self.sm, self.now if work.synced else self.front
        alone = self.now + work.latency
        # On a busy SM a warp also meets others at random, and waits its turn: by as much again at full utilisation.
        end = alone + work.latency * min(1.0, max(sm.issue.busy, sm.lds.busy) / (self.now + 1))
        cause, start = "issue", front
        for unit, duration, name in (
            (sm.issue, work.issue, "issue"),
            (sm.lds, work.lds, "LDS"),
            (sm.tensor, work.tensor, "tensor cores"),
            (sm.bulk, work.bulk, "the copy engine"),
        ):
            if duration:
                done = unit.serve(front, duration)
                start = max(start, done - duration)
                if done > end:
                    end, cause = done, name
        self.note(work, self.now, alone)
        self.front, self.now = min(end, start + work.latency), alone
        self.stall(work, end, cause)

    def stall(self, action: Action, until: float, cause: str) -> None:
        """Hold the last warp until a time, if that is still to come."""
        if until > self.now:
            self.tally.stalls[cause] += until - self.now
            self.note(action, self.now, until, cause)
            self.now = until

    def note(self, action: Action, start: float, end: float, cause: str = "") -> None:
        """Log something, if a log is kept."""
        if self.tally.log is not None:
            self.tally.log.append(Happening(self.number, self.slot, action, start, end, cause))
