"""Launches of a kernel, with a dispatcher process for each SM."""

from collections.abc import Sequence
from dataclasses import dataclass

import simpy

from pipelens.sim.gemv.schedule import WARP, PDLLevel
from pipelens.sim.model.block import Block, Kernel, Process, Tally
from pipelens.sim.model.footprint import Footprint
from pipelens.sim.model.hardware import Memory, Sm
from pipelens.sim.model.script import Action

_CHAIN = 5
"""Launches that overlap are simulated in a chain this long, of which the first two warm up."""


@dataclass
class Outcome:
    """One launch in a steady stream of them."""

    interval: float
    tally: Tally
    """Of the blocks of the busiest SM."""
    dram_busy: float
    tail: float = 0.0
    """From the last byte out of DRAM to the kernel's end."""
    end: float = 0.0
    dram_bytes: float = 0.0
    l2_bytes: float = 0.0


def launch_gap(footprint: Footprint) -> float:
    """From one kernel's end until the next may read what it wrote."""
    launch = footprint.machine.launch
    gaps = {PDLLevel.OFF: launch.gap_ns, PDLLevel.NO_WAIT_OVERLAP_AT_END: launch.pdl_start_ns}
    return gaps.get(footprint.plan.problem.pdl_level, max(launch.pdl_gap_ns, launch.pdl_start_ns))


def run_launches(
    footprint: Footprint, script: Sequence[Action], groups: Sequence[tuple[int, int]], *, log: bool = False
) -> Outcome:
    """Simulate `groups` of SMs, each given as (how many SMs, blocks on each), the busiest first."""
    stream = _Stream(footprint, script, groups)
    chained = footprint.plan.problem.pdl_level is PDLLevel.OVERLAP_AT_BEGINNING
    kernels, memory = stream.run(_CHAIN if chained else 1, log), stream.memory
    busy, *served = (total / len(kernels) for total in (memory.dram.busy, memory.dram_bytes, memory.l2_bytes))
    if chained:
        kernel = kernels[-2]  # The last has no successor to contend with.
        # A short chain can live off what it loaded while it warmed up, which an endless one cannot.
        interval = max((kernel.end - kernels[1].end) / (_CHAIN - 3), busy)
        return Outcome(interval, kernel.tally, busy, 0.0, kernel.end, *served)
    # No block waits for DRAM to bring A, since some other block has asked before it; the kernel has to.
    end = max(kernels[0].end, memory.dram.free_at + footprint.machine.dram.latency_ns if busy else 0.0)
    tail = end - memory.last_miss if memory.last_miss else 0.0
    return Outcome(end + launch_gap(footprint), kernels[0].tally, busy, tail, end, *served)


class _Stream:
    def __init__(self, footprint: Footprint, script: Sequence[Action], groups: Sequence[tuple[int, int]]) -> None:
        plan, launch = footprint.plan, footprint.machine.launch
        self.env, self.footprint, self.script, self.launch = simpy.Environment(), footprint, script, launch
        self.memory = Memory(footprint.machine, footprint.in_flight_bytes)
        self.sms = [Sm(self.env, weight, blocks, footprint.resident) for weight, blocks in groups]
        self.starting = plan.tiling.threads // WARP * launch.warp_ns
        self.refill = launch.cluster_refill_ns if plan.tiling.split_k > 1 else launch.refill_ns
        self.per_block = launch.pdl_block_ns if plan.problem.pdl_level else launch.block_ns

    def run(self, launches: int, log: bool) -> list[Kernel]:
        kernels: list[Kernel] = []
        for _ in range(launches):
            blocks, previous = sum(sm.blocks for sm in self.sms), kernels[-1] if kernels else None
            kernels.append(Kernel(self.env, blocks, previous, Tally(log=[] if log else None)))
            for sm in self.sms:
                self.env.process(self.dispatch(kernels[-1], sm))
        self.env.run()
        return kernels

    def dispatch(self, kernel: Kernel, sm: Sm) -> Process:
        """Start the SM's blocks as it has room for them, and as the chip's one dispatcher comes round to it."""
        if kernel.previous:
            yield kernel.previous.released
        turn = self.env.now + self.launch.pdl_start_ns * bool(kernel.previous)
        weights = [other.weight for other in self.sms]
        ahead, all_round = sum(weights[: self.sms.index(sm) + 1]), sum(weights)
        for number in range(sm.blocks):
            slot = yield sm.slots.get()
            turn = max(turn + self.per_block * (all_round if number else ahead), self.env.now)
            self.env.process(self.block(kernel, sm, number, slot, sm.starter.serve(turn, self.starting)))

    def block(self, kernel: Kernel, sm: Sm, number: int, slot: int, start: float) -> Process:
        first_wave, tally = number < self.footprint.resident, kernel.tally if sm is self.sms[0] else Tally()
        # After the first wave the SMs have drifted apart, and others keep DRAM busy while this one changes blocks.
        drift = 0.0 if first_wave or sm.weight == 1 else self.refill + 2 * self.footprint.machine.dram.latency_ns
        clocks = start - self.starting, start, self.per_block * (sm.weight - 1), drift
        block = Block(kernel, sm, self.memory, tally, number, slot, *clocks, first_wave)
        yield from block.run(self.script)
        kernel.end = max(kernel.end, block.now)
        kernel.running -= 1
        if not kernel.running:
            visible = self.env.timeout(kernel.end + self.launch.pdl_gap_ns - self.env.now)
            visible.callbacks.append(kernel.visible.trigger)
        yield self.env.timeout(block.now + self.refill - self.env.now)
        sm.slots.put(slot)
