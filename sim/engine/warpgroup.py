"""A warpgroup as a SimPy process: up to four warps of a block, one on each of the SM's schedulers."""

from collections.abc import Generator, Sequence
from typing import Any

import simpy

from pipelens.sim.engine.actions import (
    ISSUE,
    Action,
    Arrival,
    ColdMiss,
    Join,
    Load,
    NextJob,
    PhaseWait,
    Store,
    Task,
    Turn,
    Work,
)
from pipelens.sim.engine.block import Team
from pipelens.sim.engine.mbarrier import Mbarrier
from pipelens.sim.engine.outcome import BARRIER, PREVIOUS_KERNEL, REQUESTS_IN_FLIGHT, WRITES, Happening, Tally
from pipelens.sim.engine.units import Landing
from pipelens.sim.pipeline.program import Barrier, GridWait, Phase

Process = Generator[simpy.Event, Any, None]

_OPENING_SHARE = 0.6
"""DRAM serves the first loads of all SMs side by side. So a block gets its own this much of the way from when they
would land alone to when the last of all do."""


class Warpgroup:
    """Its clock, `now`, may run ahead of SimPy's. It lets SimPy catch up before it uses anything that others share."""

    def __init__(self, team: Team, tally: Tally, start: float) -> None:
        self.team, self.block, self.tally = team, team.block, tally
        self.workload = team.block.grid.workload
        self.now = start
        self.first = start
        """When the last piece of work got its turn, and so the first request of a load could leave."""
        self.landings: dict[int, Landing] = {}
        """Of its loads and tasks, by their numbers."""
        self.latest = Landing(0.0, 0.0, "")
        self.opening = True
        """Whether it has yet to wait for a load."""
        self.uses = [0] * len(self.workload.rings)
        """Of each ring of mbarriers, in its earlier jobs."""

    def run(self, actions: Sequence[Action]) -> Process:
        """Take the actions in order."""
        env, phase, phase_start = self.block.grid.env, None, self.now
        for action in (*actions, Phase.REDUCTION):  # The last mark only closes the phase before it.
            if type(action) is Join:
                last, _, source = max([self.landings[number] for number in action.numbers])
                self.opening = False
                self.stall(action, last, source)
            elif type(action) is Load:
                self.load(action)
            elif type(action) is Phase:
                if phase:
                    self.tally.phases[phase] += self.now - phase_start
                phase, phase_start = action, self.now
                self.note(action, self.now, self.now)
            elif type(action) is Arrival:
                mbarrier, _ = self.mbarrier(action.turn)
                mbarrier.signal(self.now + action.delay, action.source, action.arrivals, action.expected_bytes)
            elif type(action) is PhaseWait:
                yield from self.wait_for_phase(action)
            elif type(action) is ColdMiss:
                self.stall(action, self.now + action.duration * self.block.first_wave, action.cause)
            elif type(action) is NextJob:
                self.uses = [before + more for before, more in zip(self.uses, action.uses, strict=True)]
                self.note(action, self.now, self.now)
            else:
                if self.now > env.now:
                    yield env.timeout(self.now - env.now)
                if type(action) is Work:
                    self.work(action)
                elif type(action) is Task:
                    self.start(action)
                elif type(action) is Store:
                    self.store(action)
                else:
                    yield from self.synchronise(action)

    def mbarrier(self, turn: Turn) -> tuple[Mbarrier, int]:
        """The mbarrier whose turn it is, and the number of its phase."""
        ring = self.block.mbarriers[turn.ring]
        phase, place = divmod(self.uses[turn.ring] + turn.use, len(ring))
        return ring[place], phase

    def wait_for_phase(self, wait: PhaseWait) -> Process:
        """Learn when an mbarrier's phase ends, and stall until then."""
        mbarrier, phase = self.mbarrier(wait.turn)
        if phase >= 0:
            while len(mbarrier.ends) <= phase:
                yield mbarrier.next_end()
            self.opening = False
            self.stall(wait, *mbarrier.ends[phase])

    def synchronise(self, action: Action) -> Process:
        """Meet the role's other warpgroups, wait for the previous kernel, or release the next."""
        grid = self.block.grid
        if type(action) is Barrier:
            if others := self.team.meet():
                yield others
                self.stall(action, grid.env.now, BARRIER)
        elif type(action) is GridWait:
            yield grid.may_read
            self.stall(action, grid.env.now, PREVIOUS_KERNEL)
            self.first = self.now
        else:
            grid.unreleased -= 1
            if not grid.unreleased:
                grid.released.succeed()

    def load(self, load: Load) -> None:
        """Issue a load, and learn when it will land."""
        block, pattern = self.block, load.pattern
        landing = self.fetch(load, *self.send(load))
        if load.after is not None and (earlier := self.landings[load.after]).last > landing.last:
            landing = Landing(earlier.last, max(landing.first, earlier.first), "DRAM")
        in_order = pattern.takes_l1 or pattern.in_order
        if pattern.from_l1 and not block.first_wave:
            machine = block.memory.machine
            landing = Landing(self.now + machine.lds.latency_cycles / machine.sm.clock_ghz, self.now, "L1")
        elif in_order:
            landing = max(landing, self.latest)  # L1 returns a warp's misses in order.
        if in_order and load.l2_bytes:
            self.latest = max(self.latest, landing)
        if pattern.cause:
            landing = Landing(landing.last, landing.first, pattern.cause)
        self.landings[load.number] = landing
        self.note(load, self.now, landing.last)
        if load.signals:
            turn, size = load.signals
            self.mbarrier(turn)[0].signal(landing.last, landing.source, expected_bytes=-size)
        if pattern.takes_l1:
            room = block.sm.in_flight.admit(landing, load.l2_bytes, block.memory.capacity)
            self.stall(load, room, REQUESTS_IN_FLIGHT)

    def send(self, load: Load) -> tuple[float, float]:
        """Take the units that carry a load, and return when its first and last requests leave."""
        if not load.through:
            return self.first, self.now
        start = self.now if load.signals else self.first  # One instruction asks for a whole tile.
        last, *_ = [self.block.sm.units[unit].serve(start, busy) for unit, busy in load.through]
        return last - load.through[0][1], max(last, self.now)

    def store(self, store: Store) -> None:
        """Write, for each SM that this one stands for."""
        sm, began = self.block.sm, self.now
        sent = sm.units[store.unit].serve(began, store.unit_ns)
        taken = self.block.memory.l2.serve(began, sm.weight * store.l2_ns)
        if store.dram_ns:
            self.block.memory.dram.serve(began, sm.weight * store.dram_ns)
        self.stall(store, max(sent, taken), WRITES)
        self.note(store, began, self.now)

    def fetch(self, load: Load, first: float, last: float) -> Landing:
        """Ask the memories for a load whose requests leave from `first` to `last`."""
        block, grid, peers = self.block, self.block.grid, self.block.peers
        if grid.first_load is None:
            grid.first_load = first
        earliest = max(grid.first_load, first - peers.drift)
        landing = block.memory.fetch(load, block.sm, first, last, earliest, block.first_wave)
        if self.opening and load.misses and (late := grid.first_load + peers.opening - landing.last) > 0:
            late *= _OPENING_SHARE
            return Landing(landing.last + late, landing.first + late, landing.source)
        return landing

    def start(self, task: Task) -> None:
        """Hand a task to its units, and learn when it will be done."""
        units, done = self.block.sm.units, self.now
        for unit, busy in task.busy:
            done = max(done, units[unit].serve(self.now, busy))
        self.landings[task.number] = Landing(done + task.delay, self.now, task.cause)
        self.note(task, self.now, done + task.delay)
        self.stall(task, done - task.queued, task.cause)

    def work(self, work: Work) -> None:
        """Run instructions. They take their own latency at least, and longer where others take the SM's units."""
        began, crowding = self.now, self.team.crowding
        end = alone = began + work.latency + work.delay
        cause, first = ISSUE, began
        for unit, busy in enumerate(work.busy):
            if busy:
                turn, until = self.share(unit, work, crowding)
                first = max(first, turn)
                if until > end:
                    end, cause = until, unit
        self.note(work, began, alone)
        self.first, self.now = first, alone
        self.stall(work, end, self.workload.units[cause])

    def share(self, unit: int, work: Work, crowding: float) -> tuple[float, float]:
        """Take a unit for some work. Return when the work gets its turn, and when it can end for that unit's sake.

        Others delay it in three ways, and the longest counts:

        - the unit serves no more than its capacity, so the work waits `in_line`;
        - the warpgroups of a role come to it together, so one is `behind` the others;
        - those that are not in step meet there `by_chance`.
        """
        now, busy = self.now, work.busy[unit]
        served = self.block.sm.units[unit].serve(now, busy)
        by_chance = busy * self.block.queues[unit] * crowding
        in_step = self.workload.in_step
        served_in_team = self.team.units[unit].serve(now, busy + by_chance) if in_step else now + busy + by_chance
        in_line, behind = served - busy - now, served_in_team - busy - by_chance - now
        late = max(in_line, behind + by_chance)
        alone = now + work.latency + work.delay
        return now + in_line, max(max(served, served_in_team) + work.delay, alone + late)

    def stall(self, action: Action, until: float, cause: str) -> None:
        """Hold the warpgroup until a time, if that is still to come."""
        if until > self.now:
            self.tally.stalls[cause] += until - self.now
            self.note(action, self.now, until, cause)
            self.now = until

    def note(self, action: Action, start: float, end: float, cause: str = "") -> None:
        """Log something, if a log is kept."""
        if self.tally.log is not None:
            self.tally.log.append(Happening(self.block.number, self.block.seat, action, start, end, cause))
