"""Launches of a kernel as SimPy processes: a dispatcher for each SM, and a process for each block."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import simpy

from pipelens.sim.gemv.schedule import WARP, PDLLevel
from pipelens.sim.model.footprint import Footprint
from pipelens.sim.model.hardware import Landing, Memory, Sm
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
    dram_busy: float = 0.0
    tail: float = 0.0
    """From the last byte out of DRAM to the kernel's end."""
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
        self.memory = Memory(self.machine, footprint.in_flight_bytes)
        self.sms = [Sm(self.env, weight, blocks, footprint.resident) for weight, blocks in groups]
        self.level = footprint.plan.problem.pdl_level
        self.gap = launch_gap(footprint)
        self.in_use = sum(weight for weight, _ in groups)
        self.resident = footprint.resident
        self.warps = footprint.plan.tiling.threads // WARP
        self.capacity = footprint.in_flight_bytes
        launch = self.machine.launch
        self.refill = launch.cluster_refill_ns if footprint.plan.tiling.split_k > 1 else launch.refill_ns
        self.per_block = launch.block_ns if self.level is PDLLevel.OFF else launch.pdl_block_ns
        self.chained = self.level is PDLLevel.OVERLAP_AT_BEGINNING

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
            # A short chain can live off what it loaded while it warmed up, which an endless one cannot.
            outcome.interval = max(
                (outcome.end - kernels[1].outcome.end) / (_CHAIN - 3), self.memory.dram.busy / _CHAIN
            )
        else:
            outcome = kernels[0].outcome
            if self.memory.dram.busy:  # No block waits for DRAM to bring A, since some other block has asked before it.
                outcome.end = max(outcome.end, self.memory.dram.free_at + self.machine.dram.latency_ns)
            outcome.interval = outcome.end + self.gap
            outcome.tail = outcome.end - self.memory.last_miss if self.memory.last_miss else 0.0
        outcome.dram_bytes, outcome.l2_bytes = (
            self.memory.dram_bytes / len(kernels),
            self.memory.l2_bytes / len(kernels),
        )
        outcome.dram_busy = self.memory.dram.busy / len(kernels)
        return outcome

    def dispatch(self, kernel: _Kernel, sm: Sm) -> Process:
        """Start the SM's blocks as it has room for them, and as the chip's one dispatcher comes round to it."""
        env, launch = self.env, self.machine.launch
        if kernel.previous:
            yield kernel.previous.released
        turn = env.now + launch.pdl_start_ns * bool(kernel.previous)
        ahead = sum(other.weight for other in self.sms[: self.sms.index(sm) + 1])
        for block in range(sm.blocks):
            slot = yield sm.slots.get()
            turn = max(turn + self.per_block * (self.in_use if block else ahead), env.now)
            env.process(self.block(kernel, sm, block, slot, sm.starter.serve(turn, self.warps * launch.warp_ns)))

    def block(self, kernel: _Kernel, sm: Sm, number: int, slot: int, start: float) -> Process:
        """A block runs its script. `now` is the time of its last warp, and `front` that of its first."""
        env, outcome = self.env, kernel.outcome if sm is self.sms[0] else Outcome()
        log = outcome.log if self.log and sm is self.sms[0] else None
        landings: dict[int, Landing] = {}
        # After the first wave the SMs have drifted apart, and others keep DRAM busy while this one changes blocks.
        later = number >= self.resident
        drift = (self.refill + 2 * self.machine.dram.latency_ns) * (later and sm.weight > 1)
        latest = Landing(0.0, 0.0, "")
        now = phase_start = start
        front = start - self.warps * self.machine.launch.warp_ns
        phase: Phase | None = None
        for action in self.script:
            began, cause = now, ""
            if type(action) is Need:
                last, first, source = max([landings[load] for load in action.loads])
                if first > front:
                    front = first
                if last > now:
                    now, cause = last, source
            elif type(action) is Phase:
                if phase:
                    outcome.phases[phase] += now - phase_start
                phase, phase_start = action, now
            elif type(action) is Load:
                landing = self.fetch(kernel, sm, action, front, now, landings, drift)
                if action.takes_l1 and (action.always_from_l2 or not later):
                    landing = max(landing, latest)  # L1 returns a warp's misses in order.
                landings[action.number] = landing
                if action.l2_bytes:
                    latest = max(latest, landing)
                if log is not None:
                    log.append(Happening(number, slot, action, now, landing.last))
                if action.takes_l1 and (room := sm.in_flight.admit(landing, action.l2_bytes, self.capacity)) > now:
                    now, cause = room, "requests in flight"
            else:
                if now > env.now:
                    yield env.timeout(now - env.now)
                if type(action) is Work:
                    front, began, now, cause = _execute(action, sm, now if action.synced else front, now)
                    if log is not None:
                        log.append(Happening(number, slot, action, began - action.latency, began))
                elif type(action) is GridWait and kernel.previous:
                    yield kernel.previous.visible
                    if env.now > now:
                        front, now, cause = env.now, env.now, "the previous kernel"
                elif type(action) is GridRelease:
                    kernel.unreleased -= 1
                    if not kernel.unreleased:
                        kernel.released.succeed()
            if cause:
                outcome.stalls[cause] += now - began
            if log is not None and (cause or type(action) is Phase):
                log.append(Happening(number, slot, action, began, now, cause))
        outcome.phases[Phase.REDUCTION] += now - phase_start
        if log is not None:
            log.append(Happening(number, slot, Phase.REDUCTION, now, now, "end"))
        yield from self.retire(kernel, sm, slot, now)

    def fetch(
        self, kernel: _Kernel, sm: Sm, load: Load, first: float, last: float, landings: dict[int, Landing], drift: float
    ) -> Landing:
        if kernel.first_load is None:
            kernel.first_load = first - self.per_block * (sm.weight - 1)
        landing = self.memory.fetch(load, sm, first, last, kernel.first_load, drift)
        if load.after is not None and landings[load.after].last > landing.last:
            return Landing(landings[load.after].last, max(landing.first, landings[load.after].first), "DRAM")
        return landing

    def retire(self, kernel: _Kernel, sm: Sm, slot: int, end: float) -> Process:
        launch = self.machine.launch
        kernel.outcome.end = max(kernel.outcome.end, end)
        kernel.running -= 1
        if not kernel.running:
            visible = self.env.timeout(kernel.outcome.end + launch.pdl_gap_ns - self.env.now)
            visible.callbacks.append(kernel.visible.trigger)
        yield self.env.timeout(end + self.refill - self.env.now)
        sm.slots.put(slot)


def _execute(work: Work, sm: Sm, front: float, now: float) -> tuple[float, float, float, str]:
    """When the first warp is done, when the last would be on an idle SM, when it is, and the unit that held it up."""
    alone = now + work.latency
    # On a busy SM a warp also meets others at random, and waits its turn: by as much again at full utilisation.
    end = alone + work.latency * min(1.0, max(sm.issue.busy, sm.lds.busy) / (now + 1))
    cause, start = "issue" * (end > alone), front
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
    return min(end, start + work.latency), alone, end, cause
