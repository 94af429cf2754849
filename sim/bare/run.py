"""Runs the Program of a bare body on SimPy: one block, which issues in order. Times are in cycles."""

from collections import defaultdict, deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field

import simpy

from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.buffers import Effect, Route, Space
from pipelens.sim.pipeline.dependencies import DepEdge, derive_edges
from pipelens.sim.pipeline.graph import SERIAL_UNITS
from pipelens.sim.pipeline.ops import OpDesc, OpRole, ResourceKind
from pipelens.sim.pipeline.program import Await, Barrier, Commit, Phase, Program, Run, Wait

Steps = Generator[simpy.Event, object, None]


@dataclass(eq=False)
class Issue:
    """One op of one iteration."""

    run: Run
    step: int
    phase: Phase
    start: float
    delayed_by: "Stall | None"
    """The last stall before it was issued."""
    end: float = 0
    done: simpy.Event = field(init=False)

    @property
    def op(self) -> int:
        return self.run.op

    @property
    def iteration(self) -> int:
        return self.step + self.run.lead


@dataclass(eq=False)
class Stall:
    """The block issued nothing from `start` to `end`, because `blocker` had not finished."""

    start: float
    end: float
    phase: Phase
    blocker: Issue
    why: str
    waiter: Issue | None = None
    """The next op that was issued."""


def resource_name(op: OpDesc) -> str:
    """What reports call an op's resource."""
    return {ResourceKind.GLOBAL_MEM: "DRAM", ResourceKind.NONE: "other ops"}.get(op.resource, op.resource.name)


def demands_of(op: OpDesc, effect: Effect, machine: Machine) -> dict[str, float]:
    """The cycles for which an op holds each shared resource. Every SM runs a block, so each has its share of DRAM."""
    demands: dict[str, float] = {}
    if op.role is OpRole.GLOBAL_LOAD or op.resource is ResourceKind.GLOBAL_MEM:
        demands["DRAM"] = op.nbytes * machine.sm.count * machine.sm.clock_ghz / machine.dram.bandwidth_gb_s
    accesses = (*effect.reads, effect.write)
    if op.resource is ResourceKind.LDS or any(access and access.buffer.space is Space.LDS for access in accesses):
        demands["LDS"] = op.nbytes / machine.lds.bytes_per_cycle
    if op.resource in SERIAL_UNITS:
        demands[op.resource.name] = op.latency
    return {resource: cycles for resource, cycles in demands.items() if cycles}


class BodyRun:
    """Simulates a loop over `tiles` tiles when it is made, and keeps what happened."""

    def __init__(self, program: Program, demands: Sequence[Mapping[str, float]], tiles: int) -> None:
        self.program, self.demands = program, demands
        self.issues: dict[tuple[int, int], Issue] = {}
        """By op and iteration, in the order of issue."""
        self.stalls: list[Stall] = []
        self.phases: dict[Phase, tuple[float, float]] = {}
        self._env = simpy.Environment()
        self._resources = {name: simpy.Resource(self._env) for demand in demands for name in demand}
        self._holders: dict[str, Issue] = {}
        self._edges: dict[int, list[DepEdge]] = defaultdict(list)
        for edge in derive_edges(program.flow, program.copies):
            self._edges[edge.consumer].append(edge)
        self._phase = Phase.PROLOGUE
        self._env.run(self._env.process(self._block(tiles)))
        self.cycles: float = self._env.now

    def _block(self, tiles: int) -> Steps:
        groups: deque[list[Issue]] = deque()
        copying: list[Issue] = []
        using_lds: list[Issue] = []
        for phase, step, instruction in self.program.unroll(tiles):
            self._phase = phase
            match instruction:
                case Run(op=op):
                    yield from self._issue(instruction, step)
                    issue = self.issues[op, step + instruction.lead]
                    if self.program.flow.effects[op].route is Route.COPY:
                        copying.append(issue)
                    elif self.program.flow.ops[op].role in (OpRole.SHARED_STORE, OpRole.FRAGMENT_LOAD):
                        using_lds.append(issue)
                case Commit():
                    groups.append(copying)
                    copying = []
                case Wait(pending=pending):
                    landing = [issue for _ in range(len(groups) - pending) for issue in groups.popleft()]
                    yield from self._stall(landing, "at a wait")
                case Await(op=op, lead=lead):
                    yield from self._stall([self.issues[op, step + lead]], "at a wait")
                case Barrier():
                    yield from self._stall(using_lds, "at a barrier")
                    using_lds = []
        # A bare body has no reduction, so the loop ends when its last ops have.
        self._phase = Phase.EPILOGUE
        yield from self._stall(list(self.issues.values()), "at the end")

    def _issue(self, run: Run, step: int) -> Steps:
        for edge in self._edges[run.op]:
            if producer := self.issues.get((edge.producer, step + run.lead - edge.loop_distance)):
                yield from self._stall([producer], f"{edge.kind.name} dependency")
        op = self.program.flow.ops[run.op]
        unit = op.resource.name if op.resource in SERIAL_UNITS and op.latency else None
        if unit:
            began, turn = self._env.now, self._resources[unit].request()
            yield turn
            if self._env.now > began:
                self._record(began, self._holders[unit], "the unit is busy")
            self._env.process(self._hold(unit, turn, op.latency))
        issue = Issue(run, step, self._phase, self._env.now, self.stalls[-1] if self.stalls else None)
        issue.done = self._env.process(self._execute(issue, unit))
        self.issues[run.op, issue.iteration] = issue
        if unit:
            self._holders[unit] = issue
        for stall in reversed(self.stalls):
            if stall.waiter:
                break
            stall.waiter = issue

    def _hold(self, unit: str, turn: simpy.resources.resource.Request, cycles: int) -> Steps:
        yield self._env.timeout(cycles)
        self._resources[unit].release(turn)

    def _execute(self, issue: Issue, unit: str | None) -> Steps:
        """Move the op's bytes. Its latency runs meanwhile, but not while it queues."""
        left: float = self.program.flow.ops[issue.op].latency
        for name, cycles in self.demands[issue.op].items():
            if name != unit:
                with self._resources[name].request() as turn:
                    yield turn
                    yield self._env.timeout(cycles)
                left -= cycles
        yield self._env.timeout(max(left, 0))
        issue.end = self._env.now

    def _stall(self, blockers: Sequence[Issue], why: str) -> Steps:
        if running := [issue for issue in blockers if not issue.done.triggered]:
            began = self._env.now
            yield self._env.all_of([issue.done for issue in running])
            if self._env.now > began:
                self._record(began, max(running, key=lambda issue: issue.end), why)

    def _record(self, began: float, blocker: Issue, why: str) -> None:
        """Issuing takes no time, so the stalls tile the run, and a phase lasts from its first stall to its last."""
        self.stalls.append(Stall(began, self._env.now, self._phase, blocker, why))
        self.phases[self._phase] = (self.phases.get(self._phase, (began,))[0], self._env.now)
