"""A block's life as a list of actions, with each wait tied to the loads that it waits for.

All blocks of a launch follow the same script. Instructions that need nothing outside the SM are merged into one
action, since the time goes into events.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import log2, sqrt
from typing import NamedTuple

from pipelens.sim.gemv.layout import Arrangement
from pipelens.sim.gemv.ops import B
from pipelens.sim.gemv.plan import LINE_BYTES, SECTOR_BYTES
from pipelens.sim.model.footprint import Footprint
from pipelens.sim.model.instructions import Cost, Costs
from pipelens.sim.pipeline.buffers import Buffer, Route, Space
from pipelens.sim.pipeline.program import (
    Await,
    Barrier,
    Commit,
    Event,
    GridRelease,
    GridWait,
    Phase,
    Prefetch,
    Reduce,
    Ref,
    Run,
    Wait,
)

_PAGE_BYTES = 4096
"""A contiguous stretch longer than this lies in several DRAM pages, which answer independently."""


@dataclass(slots=True)
class Work:
    """Instructions that keep the SM busy. Times are in nanoseconds."""

    latency: float = 0.0
    issue: float = 0.0
    lds: float = 0.0
    tensor: float = 0.0
    bulk: float = 0.0
    synced: bool = False
    """Whether it starts with a barrier."""
    parts: list[tuple[Event | None, float]] = field(default_factory=list)


@dataclass(slots=True)
class Load:
    """Bytes that one block asks for."""

    number: int
    event: Event
    l2_bytes: float
    """What travels from L2 to the SM."""
    l2_cost_bytes: float
    """The same, with each request counted as at least one access to L2."""
    dram_bytes: float
    dram_cost_bytes: float
    """The same, with the overhead of each stretch."""
    extra_ns: float
    """Latency beyond that of a single load."""
    misses: bool
    """Whether it waits for DRAM."""
    after: int | None = None
    """The prefetch that brings some of its data."""
    always_from_l2: bool = True
    """False for data that later blocks find in L1."""
    takes_l1: bool = True
    """Whether each of its requests holds a line of L1, as those of loads into registers do."""


class Need(NamedTuple):
    """Stall until these loads have landed."""

    loads: tuple[int, ...]
    event: Event


Action = Work | Load | Need | Phase | GridWait | GridRelease


def write_script(footprint: Footprint, costs: Costs, skipped_steps: int = 0) -> list[Action]:
    """The actions of a block, with `skipped_steps` fewer steps in its steady state."""
    writer = _Writer(footprint, costs, skipped_steps)
    program = footprint.plan.program
    phase = Phase.PROLOGUE
    writer.actions.append(phase)
    writer.work(costs.set_up)
    if footprint.plan.bulk_loads:
        writer.barrier(None)
    for step_phase, step, instructions in program.steps(writer.tiles):
        if step_phase is not phase:
            phase = step_phase
            writer.actions.append(phase)
        for instruction in instructions:
            if program.runs(instruction, step, writer.tiles):
                writer.add(Event(phase, step, instruction))
        if phase is Phase.STEADY and writer.tiles > 1:
            writer.work(costs.loop)
    return writer.actions


class _Writer:
    def __init__(self, footprint: Footprint, costs: Costs, skipped_steps: int) -> None:
        self.footprint, self.costs, self.plan, self.machine = footprint, costs, footprint.plan, footprint.machine
        self.program = self.plan.program
        self.skipped_tiles = skipped_steps * self.program.flow.tiles_per_iteration
        self.tiles = self.plan.tiles - self.skipped_tiles
        self.actions: list[Action] = []
        self.count = 0
        self.open_group: list[int] = []
        self.groups: list[list[int]] = []
        self.bulk: dict[tuple[int, int], int] = {}
        self.in_registers: dict[tuple[Buffer, int], list[tuple[range, int]]] = defaultdict(list)
        self.prefetch: tuple[int, range] | None = None
        self.op_costs: dict[int, Cost] = {}
        self.block_waits = any(isinstance(item, Barrier) for item in self.program.steady)

    def add(self, event: Event) -> None:
        match event.instruction:
            case Run() as run:
                self.run(run, event)
            case Commit():
                self.groups.append(self.open_group)
                self.open_group = []
            case Wait(pending=pending):
                landing = max(0, len(self.groups) - pending)
                self.need([load for group in self.groups[:landing] for load in group], event)
                del self.groups[:landing]
            case Await(op=op) as token:
                self.need([self.bulk.pop((op, self.program.tile_of(token, event.step)))], event)
            case Barrier():
                self.barrier(event)
            case Prefetch() as prefetch:
                self.add_prefetch(prefetch, event)
            case Reduce():
                for number, cost in enumerate(self.costs.reduction()):
                    self.actions += [Work(synced=True)] * (number == 1)
                    self.work(cost, event)
            case GridWait() as gate:
                # The wait invalidates L1, which it cannot do while loads into registers are outstanding.
                self.need([number for loads in self.in_registers.values() for _, number in loads], event)
                self.actions.append(gate)
            case GridRelease() as gate:
                self.actions.append(gate)

    def work(self, cost: Cost, event: Event | None = None) -> None:
        if not isinstance(work := self.actions[-1], Work):
            self.actions.append(work := Work())
        ns = 1 / self.machine.sm.clock_ghz
        work.latency += cost.latency * ns
        work.issue += cost.issue * ns
        work.lds += cost.lds * ns
        work.tensor += cost.tensor * ns
        work.bulk += cost.bulk * ns
        work.parts.append((event, cost.latency))

    def barrier(self, event: Event | None) -> None:
        self.actions.append(Work(synced=True))
        self.work(self.costs.barrier, event)

    def need(self, loads: list[int], event: Event) -> None:
        if loads:
            self.actions.append(Need(tuple(loads), event))

    def run(self, run: Run, event: Event) -> None:
        awaited = [load for ref in run.reads for load in self.take_loads(ref, event.step)]
        self.need(awaited, event)
        if run.op not in self.op_costs:
            self.op_costs[run.op] = self.costs.of(run)
        route = self.program.flow.effects[run.op].route
        if route is None or run.write is None:
            if run.write is None and isinstance(last := self.actions[-1], Work) and last.synced and last.lds:
                # Warps that left a barrier together share LDS evenly, and so all get their frags at about one time.
                self.actions.append(Work(synced=True))
            self.work(self.op_costs[run.op], event)
            return
        # Loads that follow each other leave together, once the last has been issued.
        together: list[Action] = []
        while isinstance(self.actions[-1], Load):
            together.insert(0, self.actions.pop())
        self.work(self.op_costs[run.op])
        load = self.load(run, run.write, route, event)
        self.actions += [*together, load]
        if route is Route.COPY:
            self.open_group.append(load.number)
        elif route is Route.BULK:
            self.bulk[run.op, self.program.tile_of(run, event.step)] = load.number
        else:
            place = run.write.access.buffer, self.program.slot_of(run.write, event.step)
            self.in_registers[place].append((self.plan.cells_of(run.write.access), load.number))

    def take_loads(self, ref: Ref, step: int) -> list[int]:
        """The loads into these registers that nothing has waited for yet."""
        place = ref.access.buffer, self.program.slot_of(ref, step)
        if not self.in_registers.get(place):
            return []
        cells, pending = self.plan.cells_of(ref.access), self.in_registers[place]
        taken = [number for written, number in pending if written.start < cells.stop and cells.start < written.stop]
        pending[:] = [entry for entry in pending if entry[1] not in taken]
        return taken

    def load(self, run: Run, target: Ref, route: Route, event: Event) -> Load:
        plan, footprint, channel = self.plan, self.footprint, target.access.buffer.channel
        tile = self.program.tile_of(run, event.step)
        # The steps that are skipped are the middle ones, so a ragged last tile stays ragged.
        true_tile = tile + self.skipped_tiles * (2 * tile >= self.tiles)
        size = footprint.bytes_of(target.access, true_tile) / plan.blocks
        cells, cell_k = plan.cells_of(target.access), plan.tiling.tile_k // plan.layout.cells
        first_k, length = true_tile * plan.tiling.tile_k + cells.start * cell_k, len(cells) * cell_k
        after, fresh = None, 1.0
        if self.prefetch and channel == B:
            number, ahead = self.prefetch
            if shared := len(range(max(first_k, ahead.start), min(first_k + length, ahead.stop))):
                after, fresh = number, 1 - shared / length
        dram_bytes = size * fresh * footprint.dram_share(channel)
        misses = channel == B and dram_bytes > 0
        request, stretch, stretches = self.pattern(target, size)
        extra = self.machine.l2.bulk_ns * (route is Route.BULK)
        if misses:
            slower = self.machine.dram.latency_ns - self.machine.l2.latency_ns
            spread = self.machine.dram.spread_ns * log2(max(1.0, stretches))
            # A miss brings its whole line into L2, where the next tiles of a short row find it.
            operand = plan.operands[channel]
            row_bytes = plan.tiling.tile_k * operand.element_bytes
            missing = min(1.0, row_bytes / LINE_BYTES) if operand.k_contiguous else 1.0
            extra += missing * (slower + spread) - slower
        self.count += 1
        return Load(
            number=self.count - 1,
            event=event,
            l2_bytes=(l2_bytes := size * footprint.l2_share(run.op)),
            l2_cost_bytes=l2_bytes * max(1.0, self.machine.l2.request_bytes / max(request, SECTOR_BYTES)),
            dram_bytes=dram_bytes,
            dram_cost_bytes=dram_bytes * (1 + self.machine.dram.segment_overhead_bytes / max(stretch, LINE_BYTES)),
            extra_ns=extra,
            misses=misses,
            after=after,
            always_from_l2=footprint.l2_share(run.op) == 1,
            takes_l1=route is Route.REGISTERS,
        )

    def pattern(self, target: Ref, size: float) -> tuple[int, int, float]:
        """The contiguous bytes of one request and of one visit to DRAM, and how many such stretches a wait covers."""
        plan, operand = self.plan, self.plan.operands[target.access.buffer.channel]
        cells, layout = len(plan.cells_of(target.access)), plan.layout
        line = (
            cells * plan.tiling.tile_k // layout.cells if operand.k_contiguous else operand.outer
        ) * operand.element_bytes
        stretches = size / min(line, _PAGE_BYTES)
        if target.access.buffer.space is not Space.REGISTERS:
            return line, line, stretches
        request = operand.run_bytes if operand.whole_sectors else line
        if self.block_waits or plan.tiles == 1:
            return request, line, stretches
        # With no barrier in the loop the warps drift apart, and each waits for its own loads alone.
        if operand.k_contiguous and layout.parts > 1:
            line = operand.run_bytes * (layout.passes if layout.arrangement is Arrangement.TENSOR_CORES else 1)
        # The block still ends with its slowest warp, whose lag grows as the root of the number of tiles.
        own = max(1.0, size / self.costs.warps / min(line, _PAGE_BYTES))
        return request, line, own * self.costs.warps ** (1 / sqrt(plan.tiles))

    def add_prefetch(self, prefetch: Prefetch, event: Event) -> None:
        plan, ahead = self.plan, self.plan.prefetched_k(prefetch)
        ahead = range(ahead.start, min(ahead.stop, plan.problem.k // plan.tiling.split_k))
        if ahead:
            size = plan.problem.b_bytes * len(ahead) / plan.problem.k * plan.tiling.split_k / plan.blocks
            size *= not self.footprint.weights_cached
            self.prefetch = self.count, ahead
            self.actions.append(
                Load(self.count, event, 0.0, 0.0, size, size, self.machine.l2.bulk_ns, size > 0, takes_l1=False)
            )
            self.count += 1
