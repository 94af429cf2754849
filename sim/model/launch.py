"""Launches of a kernel as SimPy processes: a dispatcher for each SM, and a process for each block."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import simpy

from pipelens.sim.gemv.schedule import WARP, PDLLevel
from pipelens.sim.model.footprint import Footprint
from pipelens.sim.model.hardware import Memory, Sm
from pipelens.sim.model.script import Action, Load, Need, Work
from pipelens.sim.pipeline.program import GridRelease, GridWait, Phase

Process = Generator[simpy.Event, Any, None]

_CHAIN = 5
"""Launches that overlap are simulated in a chain this long, of which the first two warm up."""


class Happening(NamedTuple):
    """Something that a block of the busiest SM did, for the timeline."""

    block: int
    slot: int
    action: Action
    start: float
    end: float
    cause: str = ""


@dataclass
class Outcome:
    """One launch in a steady stream of them. Phases and stalls are summed over the blocks of the busiest SM."""

    interval: float = 0.0
    phases: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    stalls: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    end: float = 0.0
    log: list[Happening] = field(default_factory=list)
    dram_bytes: float = 0.0
    l2_bytes: float = 0.0


class _Kernel:
    def __init__(self, env: simpy.Environment, blocks: int, previous: "_Kernel | None") -> None:
        self.previous, self.outcome = previous, Outcome()
        self.running = self.unreleased = blocks
        self.released, self.visible = env.event(), env.event()
        self.first_load: float | None = None


def launch_gap(footprint: Footprint) -> float:
    """From one kernel's end until the next may read what it wrote."""
    launch = footprint.machine.launch
    gaps = {PDLLevel.OFF: launch.gap_ns, PDLLevel.NO_WAIT_OVERLAP_AT_END: launch.pdl_start_ns}
    return gaps.get(footprint.plan.problem.pdl_level, max(launch.pdl_gap_ns, launch.pdl_start_ns))


def run_launches(
    footprint: Footprint, script: Sequence[Action], groups: Sequence[tuple[int, int]], *, log: bool = False
) -> Outcome:
    """Simulate `groups` of SMs, each given as (how many SMs, blocks on each), the busiest first."""
    return _Stream(footprint, script, groups, log).run()


class _Stream:
    def __init__(
        self, footprint: Footprint, script: Sequence[Action], groups: Sequence[tuple[int, int]], log: bool
    ) -> None:
        self.env, self.machine, self.script, self.log = simpy.Environment(), footprint.machine, script, log
        self.memory = Memory(self.machine)
        self.sms = [Sm(self.env, weight, blocks, footprint.resident) for weight, blocks in groups]
        self.level = footprint.plan.problem.pdl_level
        self.gap = launch_gap(footprint)
        self.warps = footprint.plan.tiling.threads // WARP
        self.capacity = min(self.machine.l2.sm_in_flight_bytes, footprint.l1_bytes)
        self.loads = sum(isinstance(action, Load) for action in script)
        self.chained = self.level is PDLLevel.OVERLAP_AT_BEGINNING and bool(footprint.plan.program.constant_channels)

    def run(self) -> Outcome:
        kernels: list[_Kernel] = []
        for _ in range(_CHAIN if self.chained else 1):
            kernels.append(_Kernel(self.env, sum(sm.blocks for sm in self.sms), kernels[-1] if kernels else None))
            for sm in self.sms:
                self.env.process(self.dispatch(kernels[-1], sm))
        self.env.run()
        if self.chained:
            # The last launch has no successor to contend with.
            outcome = kernels[-2].outcome
            outcome.interval = (outcome.end - kernels[1].outcome.end) / (_CHAIN - 3)
        else:
            outcome = kernels[0].outcome
            outcome.interval = outcome.end + self.gap
        outcome.dram_bytes, outcome.l2_bytes = (
            self.memory.dram_bytes / len(kernels),
            self.memory.l2_bytes / len(kernels),
        )
        return outcome

    def dispatch(self, kernel: _Kernel, sm: Sm) -> Process:
        """Start the SM's blocks as it has room for them, and as the chip's one dispatcher comes round to it."""
        env, launch = self.env, self.machine.launch
        if kernel.previous:
            yield kernel.previous.released
        turn = env.now + launch.pdl_start_ns * bool(kernel.previous)
        per_block = launch.block_ns if self.level is PDLLevel.OFF else launch.pdl_block_ns
        for block in range(sm.blocks):
            slot = yield sm.slots.get()
            turn = max(turn + per_block * sum(other.weight for other in self.sms if other.blocks > block), env.now)
            env.process(self.block(kernel, sm, block, slot, sm.starter.serve(turn, self.warps * launch.warp_ns)))

    def block(self, kernel: _Kernel, sm: Sm, number: int, slot: int, start: float) -> Process:
        """A block runs its script. Its warps move together, but for `Work.overlaps_arrival`."""
        env, outcome = self.env, kernel.outcome if sm is self.sms[0] else Outcome()
        log = outcome.log if self.log and sm is self.sms[0] else None
        landings: list[tuple[float, float, str]] = [(0.0, 0.0, "")] * self.loads
        now = arrival = phase_start = start
        phase: Phase | None = None
        for action in self.script:
            began, cause = now, ""
            if type(action) is Need:
                first, last, source = max((landings[load] for load in action.loads), key=_last_byte)
                if last > now:
                    arrival, now, cause = max(now, first), last, source
            elif type(action) is Phase:
                if phase:
                    outcome.phases[phase] += now - phase_start
                phase, phase_start = action, now
            else:
                if now > env.now:
                    yield env.timeout(now - env.now)
                if type(action) is Work:
                    began, now, cause = _execute(action, sm, now, arrival if action.overlaps_arrival else now)
                    if log is not None:
                        log.append(Happening(number, slot, action, began - action.latency, began))
                    arrival = now
                elif type(action) is Load:
                    if (room := sm.in_flight.room_at(now, action.l2_bytes * action.takes_l1, self.capacity)) > now:
                        cause, now = "requests in flight", room
                        yield env.timeout(now - env.now)
                    landings[action.number] = self.fetch(kernel, sm, action, now, landings)
                    if log is not None:
                        log.append(Happening(number, slot, action, now, landings[action.number][1]))
                elif type(action) is GridWait and kernel.previous:
                    yield kernel.previous.visible
                    arrival = now = max(now, env.now)
                    cause = "the previous kernel"
                elif type(action) is GridRelease:
                    kernel.unreleased -= 1
                    if not kernel.unreleased:
                        kernel.released.succeed()
            if cause and now > began:
                outcome.stalls[cause] += now - began
            if log is not None and ((cause and now > began) or type(action) is Phase):
                log.append(Happening(number, slot, action, began, now, cause))
        outcome.phases[Phase.REDUCTION] += now - phase_start
        if log is not None:
            log.append(Happening(number, slot, Phase.REDUCTION, now, now, "end"))
        yield from self.retire(kernel, sm, slot, now)

    def fetch(
        self, kernel: _Kernel, sm: Sm, load: Load, now: float, landings: list[tuple[float, float, str]]
    ) -> tuple[float, float, str]:
        if kernel.first_load is None:
            kernel.first_load = now
        first, last = self.memory.fetch(load, sm, now, kernel.first_load)
        if load.takes_l1:
            sm.in_flight.add(last, load.l2_bytes)
        if load.after is not None and landings[load.after][1] > last:
            return first, landings[load.after][1], "DRAM"
        return first, last, "DRAM" if load.misses else "L2"

    def retire(self, kernel: _Kernel, sm: Sm, slot: int, end: float) -> Process:
        launch = self.machine.launch
        kernel.outcome.end = max(kernel.outcome.end, end)
        kernel.running -= 1
        if not kernel.running:
            visible = self.env.timeout(kernel.outcome.end + launch.pdl_gap_ns - self.env.now)
            visible.callbacks.append(kernel.visible.trigger)
        yield self.env.timeout(end + launch.refill_ns - self.env.now)
        sm.slots.put(slot)


def _last_byte(landing: tuple[float, float, str]) -> float:
    return landing[1]


def _execute(work: Work, sm: Sm, now: float, arrival: float) -> tuple[float, float, str]:
    """When the work would end on an idle SM, when it does end, and the unit that held it up."""
    alone = end = now + work.latency
    cause = ""
    for unit, duration, name in (
        (sm.issue, work.issue, "issue"),
        (sm.lds, work.lds, "LDS"),
        (sm.tensor, work.tensor, "tensor cores"),
    ):
        if duration and (done := unit.serve(arrival, duration)) > end:
            end, cause = done, name
    return alone, end, cause
