"""A block's life as a list of actions, with each wait tied to the loads that it waits for.

All blocks of a launch follow the same script. Instructions that need nothing outside the SM are merged into one
action, since the time goes into events.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from pipelens.sim.model.footprint import Footprint
from pipelens.sim.model.instructions import Cost, Costs
from pipelens.sim.model.loads import Load, Loads
from pipelens.sim.pipeline.buffers import Buffer, Route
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
        self.costs, self.plan, self.machine = costs, footprint.plan, footprint.machine
        self.program = self.plan.program
        self.skipped_tiles = skipped_steps * self.program.flow.tiles_per_iteration
        self.tiles = self.plan.tiles - self.skipped_tiles
        self.actions: list[Action] = []
        self.loads = Loads(footprint)
        self.open_group: list[int] = []
        self.groups: list[list[int]] = []
        self.bulk: dict[tuple[int, int], int] = {}
        self.in_registers: dict[tuple[Buffer, int], list[tuple[range, int]]] = defaultdict(list)
        self.op_costs: dict[int, Cost] = {}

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
                self.actions += filter(None, [self.loads.prefetch(prefetch, event)])
            case Reduce():
                for number, cost in enumerate(self.costs.reduction()):
                    self.actions += [Work(synced=True)] * (number == 1)
                    self.work(cost, event)
            case GridWait() as gate:
                # Measured chains behave as if the wait also waits for the loads into registers before it.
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
        tile = self.program.tile_of(run, event.step)
        # The steps that are skipped are the middle ones, so a ragged last tile stays ragged.
        load = self.loads.load(run.op, run.write.access, tile + self.skipped_tiles * (2 * tile >= self.tiles), event)
        self.actions += [*together, load]
        if route is Route.COPY:
            self.open_group.append(load.number)
        elif route is Route.BULK:
            self.bulk[run.op, tile] = load.number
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
