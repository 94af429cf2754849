"""The actions of each role of a kernel, from its BlockProgram."""

from collections import defaultdict
from collections.abc import Iterable
from math import lcm

from pipelens.sim.costs.groups import CommitGroups
from pipelens.sim.costs.kernel.footprint import KernelFootprint
from pipelens.sim.costs.kernel.instructions import KernelCosts
from pipelens.sim.costs.kernel.stretch import Stretch
from pipelens.sim.costs.kernel.transfers import LOADING, Transfers
from pipelens.sim.engine.actions import (
    Action,
    Arrival,
    ColdMiss,
    Join,
    Load,
    NextJob,
    PhaseWait,
    Turn,
    Work,
)
from pipelens.sim.pipeline.buffers import Access, Buffer, Route
from pipelens.sim.pipeline.ops import OpRole
from pipelens.sim.pipeline.program import (
    Arrive,
    Barrier,
    ClusterSync,
    Commit,
    Event,
    Expect,
    GridRelease,
    GridWait,
    Phase,
    ProxyFence,
    Reduce,
    Ref,
    Run,
    Signal,
    Step,
    Wait,
    WaitFor,
    WgmmaCommit,
    WgmmaWait,
)


def shares_of_an_arrival(footprint: KernelFootprint) -> int:
    """Each warpgroup makes its share of its role's arrivals and loads, so mbarriers count in such fractions of one."""
    return lcm(*map(footprint.warpgroups_of, footprint.program.roles))


class RoleActions:
    """What a role's warpgroups do as the block starts, in each job of `iterations` iterations, and as it leaves."""

    def __init__(self, costs: KernelCosts, transfers: Transfers, role: int, iterations: int) -> None:
        self._costs, self._role, block = costs, role, costs.footprint.program
        self.entry = _Writer(costs, transfers, role).edge(Phase.PROLOGUE, block.entry)
        self.job = _Writer(costs, transfers, role).job(iterations)
        self.exit = _Writer(costs, transfers, role).edge(Phase.STORE, block.exit)

    def of(self, jobs: int) -> list[Action]:
        """All of them, for a block that does so many jobs."""
        return self._costs.woven(self._role, [*self.entry, *self.job * jobs, *self.exit])


class _Writer:
    def __init__(self, costs: KernelCosts, transfers: Transfers, role: int) -> None:
        self.costs, self.transfers, self.block = costs, transfers, costs.footprint.program
        self.role, self.program, self.sync = self.block.roles[role], self.block.programs[role], costs.machine.sync
        self.shares = shares_of_an_arrival(costs.footprint) // costs.footprint.warpgroups_of(self.role)
        self.actions: list[Action] = []
        self.stretch = Stretch(costs.clock_ghz)
        self.copies, self.wgmmas = CommitGroups(), CommitGroups()
        self.in_registers: dict[tuple[Buffer, int], list[tuple[Access, int]]] = defaultdict(list)
        """The loads into each slot of registers that nothing has waited for yet."""

    def edge(self, phase: Phase, instructions: Step) -> list[Action]:
        """The block's entry or exit. All roles come to a barrier there at about one time, so it is only a delay."""
        if phase is Phase.PROLOGUE:
            self.emit(phase)
            self.stretch.add(self.costs.set_up(self.role))
            if any(self.costs.footprint.role_of(op) == self.role for op in self.block.bulk_bytes):
                # TMA reads a tensor's description, its tensor map, before it can ask for any tile.
                self.emit(ColdMiss(self.costs.machine.dram.latency_ns, LOADING))
        for instruction in instructions:
            if isinstance(instruction, Barrier):
                self.stretch.wait(self.costs.barrier_cycles(self.costs.footprint.warps))
            else:
                self.add(Event(phase, 0, instruction))
        self.emit()
        return self.actions

    def job(self, iterations: int) -> list[Action]:
        program, phase, tiles = self.program, None, iterations * self.block.flow.tiles_per_iteration
        loop, draining = self.costs.loop(self.role), self.costs.draining_steps(self.role, program, tiles)
        for step_phase, step, instructions in program.steps(tiles):
            if step_phase is not phase:
                self.emit(phase := step_phase)
            if phase is Phase.STEADY:
                self.stretch.add(loop)
            if phase is Phase.STORE:
                self.add_up_in_block(instructions)
            elif step in draining and instructions:
                in_flight = (number for loads in self.in_registers.values() for _, number in loads)
                self.join(in_flight, Event(step_phase, step, instructions[0]))
            for instruction in self.as_compiled(step_phase, instructions):
                if program.runs(instruction, step, tiles):
                    self.add(Event(step_phase, step, instruction))
        self.emit(NextJob(tuple(1 if ring.once else iterations for ring in self.block.mbarriers)))
        return self.actions

    def add_up_in_block(self, closing: Step) -> None:
        """Warps that share K meet, and hand their sums to the first of them."""
        flow, plan = self.block.flow, self.costs.footprint.plan
        stores = (run.op for run in closing if isinstance(run, Run) and flow.ops[run.op].role is OpRole.GLOBAL_STORE)
        for cost in filter(None, map(self.costs.block_sum, stores)):
            if plan.partial_bytes:
                self.emit(Barrier())
            self.stretch.add(cost)
            self.stretch.wait(cost.latency)
            self.emit()

    def as_compiled(self, phase: Phase, instructions: Step) -> Step:
        """A step in the order in which it runs."""
        if phase is Phase.STORE:
            return self.with_cluster_sum(instructions)
        return self.costs.reordered(instructions)

    def with_cluster_sum(self, closing: Step) -> Step:
        """Blocks that split the loop add up their sums before anything uses them."""
        first = next((place for place, item in enumerate(closing) if isinstance(item, Run)), None)
        if first is None or not self.costs.footprint.plan.exchanged_bytes:
            return closing
        return (*closing[:first], Reduce(), *closing[first:])

    def emit(self, *actions: Action) -> None:
        """End the stretch of instructions, and go on with `actions`."""
        self.actions += [*self.stretch.close(), *actions]

    def add(self, event: Event) -> None:
        match event.instruction:
            case Run() as run:
                self.run(run, event)
            case Commit():
                self.copies.commit()
            case Wait(pending=pending):
                self.join(self.copies.all_but(pending), event)
            case WgmmaCommit():
                self.wgmmas.commit()
                self.stretch.wait(self.costs.wgmma_issue_cycles)
            case WgmmaWait(pending=pending):
                self.join(self.wgmmas.all_but(pending), event)
            case WaitFor(signal=signal):
                self.stretch.wait(self.sync.mbarrier_ready_cycles)
                self.emit(PhaseWait(self.turn(signal, event), event))
            case Expect() | Arrive() as arrival:
                self.emit(self.arrival(arrival, event))
            case Barrier() as barrier:
                self.emit(barrier)
                self.stretch.wait(self.costs.barrier_cycles(self.costs.footprint.warps_of(self.role)), event)
            case ProxyFence():
                self.stretch.wait(self.costs.proxy_fence_cycles)
            case ClusterSync():
                self.stretch.wait(self.sync.cluster_barrier_cycles, event)
            case Reduce():
                self.emit(Barrier())
                self.stretch.add(self.costs.cluster_sum(self.role), event)
                self.stretch.wait(self.sync.cluster_mbarrier_cycles)
                self.emit()
            case GridWait() | GridRelease() as gate:
                self.emit(gate)

    def join(self, numbers: Iterable[int], event: Event) -> None:
        if awaited := tuple(numbers):
            self.emit(Join(awaited, event))

    def turn(self, signal: Signal, event: Event) -> Turn:
        return Turn(signal.mbarrier, signal.turn + (0 if self.block.mbarriers[signal.mbarrier].once else event.step))

    def arrival(self, instruction: Expect | Arrive, event: Event) -> Arrival:
        """One warpgroup's share of a role's arrivals.

        The blocks of a cluster keep time with each other, so this block makes the others' arrivals too.
        """
        turn, cycles = self.turn(instruction.signal, event), self.sync.mbarrier_cycles
        if isinstance(instruction, Expect):
            arrivals, nbytes = 1, instruction.nbytes
        elif instruction.to_cluster and self.block.multicast > 1:
            arrivals, nbytes = self.role.arrivals(instruction.per) * self.block.multicast, 0
            cycles = self.sync.cluster_mbarrier_cycles
        else:
            arrivals, nbytes = self.role.arrivals(instruction.per), 0
        return Arrival(
            turn, arrivals * self.shares, nbytes * self.shares, cycles / self.costs.clock_ghz, self.role.name
        )

    def run(self, run: Run, event: Event) -> None:
        op, effect = self.block.flow.ops[run.op], self.block.flow.effects[run.op]
        if self.in_registers:
            self.join([load for ref in run.reads for load in self.take_loads(ref, event.step)], event)
        if effect.route and run.write:
            self.load(run, run.write, effect.route, event)
        elif effect.asynchronous:
            self.emit()
            self.wgmmas.open.append(number := len(self.actions))
            self.emit(self.costs.wgmma(run.op, number, event))
            if beside := self.costs.beside_wgmma(run.op):
                self.stretch.add(beside)
        else:
            self.actions += self.stretch.add_op(self.costs.of(run.op), run, event)
            if op.role is OpRole.GLOBAL_STORE:
                self.emit(self.transfers.store(run.op, event))

    def load(self, run: Run, target: Ref, route: Route, event: Event) -> None:
        """A load leaves before the frags that precede it have arrived, but after the arithmetic that does."""
        if not self.stretch.only_frags:
            self.emit()
        issuing = Stretch(self.costs.clock_ghz)
        issuing.add(self.costs.of(run.op))
        self.issue(issuing.close())
        load = self.transfers.load(run.op, len(self.actions), event)
        self.actions.append(load)
        if run.signal:
            load.signals = self.turn(run.signal, event), self.block.bulk_bytes[run.op] * self.shares
        elif route is Route.COPY:
            self.copies.open.append(load.number)
        else:
            place = target.access.buffer, self.program.slot_of(target, event.step)
            self.in_registers[place].append((target.access, load.number))

    def issue(self, works: list[Work]) -> None:
        """Add a load's own instructions: after the loads before it, or to theirs if they all leave together."""
        if not (self.costs.loads_leave_together and self.actions and isinstance(self.actions[-1], Load)):
            self.actions += works
            return
        first = next(action for action in reversed(self.actions) if isinstance(action, Work))
        for work in works:
            first.latency, first.parts = first.latency + work.latency, [*first.parts, *work.parts]
            first.busy = [own + more for own, more in zip(first.busy, work.busy, strict=True)]

    def take_loads(self, ref: Ref, step: int) -> list[int]:
        """The loads into these registers that nothing has waited for yet."""
        read, pending = ref.access, self.in_registers.get((ref.access.buffer, self.program.slot_of(ref, step)), [])
        taken = [number for written, number in pending if written.overlaps(read)]
        pending[:] = [entry for entry in pending if entry[1] not in taken]
        return taken
