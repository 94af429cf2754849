"""Launches of a workload, with a dispatcher process for each SM."""

from collections.abc import Iterator, Sequence
from itertools import cycle, takewhile
from math import ceil

import simpy

from pipelens.sim.engine.actions import Action, Join, Load, PhaseWait
from pipelens.sim.engine.block import Block, Grid, Peers, Team
from pipelens.sim.engine.memory import Memory
from pipelens.sim.engine.outcome import Outcome, Tally
from pipelens.sim.engine.units import SimulatedSm, Unit
from pipelens.sim.engine.warpgroup import Process, Warpgroup
from pipelens.sim.engine.workload import Overlap, Workload

Groups = Sequence[tuple[int, int]]
"""SMs to simulate, the busiest first: for each, how many SMs it stands for, and how many blocks each of those runs."""

_CHAIN = 5
"""Launches that overlap are simulated in a chain this long, of which the first two warm up."""


def launches_for(workload: Workload) -> int:
    """How many launches it takes to find the interval between them."""
    return _CHAIN if workload.overlap is Overlap.AT_BEGINNING else 1


def run_launches(
    workload: Workload,
    skipped_steps: int,
    groups: Groups,
    queues: Sequence[float],
    *,
    log: bool = False,
    alone: bool = False,
) -> Outcome:
    """Simulate `groups` of SMs, whose blocks skip so many steps.

    `queues` are those of `contention.mean_queues`. `alone` simulates one launch even where launches overlap.
    """
    stream = _Stream(workload, skipped_steps, groups, queues)
    grids, memory = stream.run(1 if alone else launches_for(workload), log), stream.memory
    busy, served = memory.dram.busy / len(grids), (memory.dram_bytes / len(grids), memory.l2_bytes / len(grids))
    # With two sets of SMs that take turns, the first has the odd launch.
    own, sm = ceil(len(grids) / len(stream.chips)), stream.chips[0][0]
    others = (memory.l2.busy / len(grids), *(unit.busy / own for unit in (sm.port, *sm.units)))
    if len(grids) > 1:
        grid = grids[-2]  # The last has no successor to contend with.
        # A short chain can live off what it loaded while it warmed up, which an endless one cannot.
        interval = max((grid.end - grids[1].end) / (_CHAIN - 3), busy, *others)
        return Outcome(interval, grid.tallies, busy, 0.0, grid.end, *served, others)
    # A block does not wait for DRAM to bring what another has asked for before it, but the kernel has to.
    drained = memory.dram.free_at + workload.machine.dram.latency_ns if busy else 0.0
    end = max(grids[0].end, memory.last_miss, drained)
    tail = end - memory.last_miss if memory.last_miss else 0.0
    return Outcome(end + workload.launch_gap, grids[0].tallies, busy, tail, end, *served, others)


class _Stream:
    """Launches that follow each other on one chip."""

    def __init__(self, workload: Workload, skipped_steps: int, groups: Groups, queues: Sequence[float]) -> None:
        self.workload, self.skipped_steps, self.queues = workload, skipped_steps, queues
        self.env, self.launch = simpy.Environment(), workload.machine.launch
        self.memory = Memory(workload.machine, workload.in_flight_bytes)
        # Launches that overlap go to different SMs, if there are enough.
        self.chips = [
            [SimulatedSm(self.env, weight, blocks, workload.resident, len(workload.units)) for weight, blocks in groups]
            for _ in range(2 if 2 * workload.blocks <= workload.sms else 1)
        ]
        self.starting = workload.warps * self.launch.warp_ns
        self.refill = workload.refill_ns
        self.per_block = self.launch.block_ns if workload.overlap is Overlap.NEVER else self.launch.pdl_block_ns
        self.opening = self._opening()

    def _opening(self) -> float:
        """How long DRAM takes over the loads that all SMs ask for at once as they start.

        With more waves this does not show, since later blocks fill the gaps. What an SM can have outstanding caps it.
        """
        workload, dram = self.workload, self.workload.machine.dram
        if workload.blocks_per_sm > workload.resident:
            return 0.0
        roles = zip(workload.roles, workload.actions(self.skipped_steps, 1), strict=True)
        each = sum(role.warpgroups * _opening_dram_ns(actions) for role, actions in roles)
        most = self.memory.capacity / dram.bandwidth_gb_s
        return dram.latency_ns + sum(sm.weight * min(each * sm.together, most) for sm in self.chips[0])

    def run(self, launches: int, log: bool) -> list[Grid]:
        grids: list[Grid] = []
        for _, sms in zip(range(launches), cycle(self.chips)):
            grids.append(Grid(self.env, self.workload, sms, grids[-1] if grids else None, log))
            for place in range(len(sms)):
                self.env.process(self.dispatch(grids[-1], place))
        self.show_after(max(0.0, self.launch.pdl_gap_ns - self.workload.launch_gap), grids[0].may_read)
        self.env.run()
        if any(grid.running for grid in grids):
            raise ValueError("the kernel never ends, since its warps wait for each other: `check` tells where")
        return grids

    def show_after(self, delay: float, visible: simpy.Event) -> None:
        self.env.timeout(delay).callbacks.append(visible.trigger)

    def dispatch(self, grid: Grid, place: int) -> Process:
        """Start an SM's blocks as it has seats for them, and as the chip's one dispatcher comes round to it."""
        if grid.previous:
            yield grid.previous.released
        turn = self.env.now + self.launch.pdl_start_ns * bool(grid.previous)
        sm, weights = grid.sms[place], [other.weight for other in grid.sms]
        step, all_round, dispatched = sum(weights[: place + 1]), sum(weights), -self.launch.ready_blocks
        for number in range(sm.together if self.workload.persistent else sm.blocks):
            seat = yield sm.seats.get()
            dispatched += step
            turn, step = max(turn + self.per_block * min(step, max(0, dispatched)), self.env.now), all_round
            start = sm.starter.serve(turn, self.starting)
            block = Block(grid, sm, self.memory, number, seat, self.peers(grid, place, number), self.queues)
            self.env.process(self.live(block, start))

    def peers(self, grid: Grid, place: int, number: int) -> Peers:
        """After the first wave the SMs have drifted apart, so others load while this one changes blocks."""
        drifted = grid.sms[place].weight > 1 and number >= self.workload.resident
        drift = self.refill + 2 * self.workload.machine.dram.latency_ns if drifted else 0.0
        return Peers(drift, self.opening)

    def live(self, block: Block, start: float) -> Process:
        """Run a block's warpgroups to their end, and then free its seat."""
        grid, sm = block.grid, block.sm
        warpgroups = list(self.warpgroups(block, start))
        sm.running += 1
        yield self.env.all_of([self.env.process(warpgroup.run(actions)) for warpgroup, actions in warpgroups])
        sm.running -= 1
        end = max(self.env.now, *(warpgroup.now for warpgroup, _ in warpgroups))
        grid.end = max(grid.end, end)
        grid.running -= 1
        if not grid.running:
            self.show_after(grid.end + self.launch.pdl_gap_ns - self.env.now, grid.visible)
            self.show_after(grid.end - self.env.now, grid.ended)
        yield grid.ended if self.workload.ends_at_once else self.env.timeout(end + self.refill - self.env.now)
        sm.seats.put(block.seat)

    def warpgroups(self, block: Block, start: float) -> Iterator[tuple[Warpgroup, Sequence[Action]]]:
        """They start one after another, the last at `start`. Only each role's first, on the busiest SM, is tallied."""
        workload, sm = self.workload, block.sm
        jobs = ceil((sm.blocks - block.number) / sm.together) if workload.persistent else 1
        later = workload.warpgroups
        for role, actions, tally in zip(
            workload.roles, workload.actions(self.skipped_steps, jobs), block.grid.tallies, strict=True
        ):
            team = Team(block, role.warpgroups, [Unit() for _ in workload.units])
            for index in range(role.warpgroups):
                later -= 1
                tallied = index == 0 and sm is block.grid.sms[0]
                begins = start - self.starting * later / workload.warpgroups
                yield Warpgroup(team, tally if tallied else Tally(), begins), actions


def _opening_dram_ns(actions: Sequence[Action]) -> float:
    """DRAM's time for what a warpgroup asks for before it first waits."""
    first = takewhile(lambda action: not _waits(action), actions)
    loads = (action for action in first if isinstance(action, Load) and action.l2_bytes)
    return sum(load.dram_bytes * load.pattern.dram_ns_per_byte for load in loads)


def _waits(action: Action) -> bool:
    return isinstance(action, Join) or (isinstance(action, PhaseWait) and action.turn.use >= 0)
