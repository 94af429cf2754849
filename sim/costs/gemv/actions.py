"""The actions of a GEMV's warpgroups, with each wait tied to the loads that it waits for.

All warpgroups of a launch take the same actions. Instructions that need nothing outside the SM are merged into one
action, since the time goes into events.
"""

from pipelens.sim.costs.gemv.footprint import Footprint
from pipelens.sim.costs.gemv.instructions import Cost, Costs
from pipelens.sim.costs.gemv.lanes import WORD_BYTES
from pipelens.sim.costs.gemv.loads import Loads
from pipelens.sim.costs.gemv.statements import Statement, statements_of
from pipelens.sim.costs.groups import CommitGroups
from pipelens.sim.engine.actions import ISSUE, LDS, Action, Join, Load, Work
from pipelens.sim.pipeline.buffers import Route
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


def write_actions(footprint: Footprint, costs: Costs, skipped_steps: int = 0) -> list[Action]:
    """The actions of a warpgroup, with `skipped_steps` fewer steps in its steady state."""
    writer = _Writer(footprint, costs, skipped_steps)
    phase = Phase.PROLOGUE
    writer.actions.append(phase)
    writer.work(costs.set_up)
    if footprint.plan.bulk_loads:
        writer.barrier(None)
    for statement in statements_of(footprint.plan, writer.tiles):
        if statement.event.phase is not phase:
            phase = statement.event.phase
            writer.actions.append(phase)
        writer.add(statement)
    return writer.actions


class _Writer:
    def __init__(self, footprint: Footprint, costs: Costs, skipped_steps: int) -> None:
        self.costs, self.plan, self.machine = costs, footprint.plan, footprint.machine
        self.program = self.plan.program
        self.skipped_tiles = skipped_steps * self.program.flow.tiles_per_iteration
        self.tiles = self.plan.tiles - self.skipped_tiles
        self.actions: list[Action] = []
        self.loads = Loads(footprint, costs)
        self.copies = CommitGroups()
        self.bulk: dict[tuple[int, int], int] = {}
        self.in_registers: dict[Statement, int] = {}
        """The numbers of the loads into registers that nothing has waited for yet."""
        self.looped = self.plan.looped_steps(self.tiles)
        self.last_compute = [run.op for run in self.program.steady if isinstance(run, Run) and run.write is None][-1]
        self.shares = footprint.ns_per_busy_cycle(costs.clock_ghz)

    def add(self, statement: Statement) -> None:
        event = statement.event
        self.join([self.in_registers.pop(load) for load in statement.waits], event)
        match event.instruction:
            case Run() as run:
                self.run(run, statement)
            case Commit():
                self.copies.commit()
            case Wait(pending=pending):
                self.join(self.copies.all_but(pending), event)
            case Await(op=op) as bulk:
                self.work(self.costs.awaiting)
                self.join([self.bulk.pop((op, self.program.tile_of(bulk, event.step)))], event)
            case Barrier():
                self.barrier(event)
            case Prefetch() as prefetch:
                self.actions += filter(None, [self.loads.prefetch(prefetch, event)])
            case Reduce():
                for number, cost in enumerate(self.costs.reduction()):
                    if number:
                        self.barrier(event)
                    self.work(cost, event)
            case GridWait() as gate:
                self.work(self.costs.before_wait)
                # Measured chains behave as if the wait also waits for the loads into registers before it.
                self.join(list(self.in_registers.values()), event)
                self.actions.append(gate)
            case GridRelease() as gate:
                self.actions.append(gate)
        if statement.ends_trip:
            self.work(self.costs.loop)

    def work(self, cost: Cost, event: Event | None = None) -> None:
        if not isinstance(work := self.actions[-1], Work):
            self.actions.append(work := Work())
        work.latency += cost.latency / self.costs.clock_ghz
        work.delay += cost.delay / self.costs.clock_ghz
        work.busy = [was + cycles * share for was, cycles, share in zip(work.busy, cost.busy, self.shares, strict=True)]
        work.parts.append((event, (cost.latency + cost.delay) / self.costs.clock_ghz))

    def barrier(self, event: Event | None) -> None:
        self.actions.append(Barrier())
        self.work(self.costs.barrier, event)

    def join(self, loads: list[int], event: Event) -> None:
        if loads:
            self.actions.append(Join(tuple(loads), event))

    def run(self, run: Run, statement: Statement) -> None:
        event, route = statement.event, statement.route
        self.part_from_last_work(run, route, event.step)
        if route and run.write:
            self.load(run, run.write, statement)
        else:
            self.work(self.costs.of(run), event)

    def part_from_last_work(self, run: Run, route: Route | None, step: int) -> None:
        """Start a new piece of work where the op cannot overlap with the instructions before it."""
        if not isinstance(last := self.actions[-1], Work):
            return
        if run.write is None and last.busy[LDS]:
            if self.ends_its_code(run, step):
                self.actions.append(Work())  # It starts when its frags have arrived.
            else:
                last.delay = max(0.0, last.delay - self.machine.lds.latency_cycles / self.costs.clock_ghz)
        elif route and last.busy[ISSUE]:
            self.actions.append(Work())  # A load's first request leaves when its own code starts.

    def load(self, run: Run, target: Ref, statement: Statement) -> None:
        event, route = statement.event, statement.route
        # Loads that follow each other leave together, once the last has been issued.
        together: list[Action] = []
        while isinstance(self.actions[-1], Load):
            together.insert(0, self.actions.pop())
        self.work(self.costs.of(run))
        tile = self.program.tile_of(run, event.step)
        # The steps that are skipped are the middle ones, so a ragged last tile stays ragged.
        load = self.loads.load(run.op, target.access, tile + self.skipped_tiles * (2 * tile >= self.tiles), event)
        self.actions += [*together, load]
        if route is Route.COPY and self.plan.operands[target.access.buffer.channel].piece_bytes < WORD_BYTES:
            self.join([load.number], event)  # So narrow a copy is a load and a store.
        elif route is Route.COPY:
            self.copies.open.append(load.number)
        elif route is Route.BULK:
            self.bulk[run.op, tile] = load.number
        else:
            self.in_registers[statement] = load.number

    def ends_trip(self, step: int) -> bool:
        """Whether the loop branches back after this step."""
        return 0 <= step < self.looped and (step + 1) % self.plan.unroll == 0

    def ends_its_code(self, compute: Run, step: int) -> bool:
        """Whether it is the last compute of a trip or of the kernel. ptxas overlaps any other with the next frags."""
        last_of_trip = self.ends_trip(step) and compute.op == self.last_compute
        return last_of_trip or self.program.tile_of(compute, step) == self.tiles - 1
