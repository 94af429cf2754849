"""The actions of a compiled GEMV's warpgroups, found by following one warp through the machine code.

What the warp waits for within its SM is worked out here, from stall counts and scoreboards, as if it were alone. A
wait on a scoreboard that a load from global memory has raised becomes a Join, and the code between them becomes Work.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pipelens.sim.costs.compiled.matching import LOADS, Match
from pipelens.sim.costs.compiled.sass import PRODUCTS, SCOREBOARDS, Instruction
from pipelens.sim.costs.compiled.steps import Step
from pipelens.sim.costs.gemv.footprint import Footprint
from pipelens.sim.costs.gemv.instructions import Cost, Costs
from pipelens.sim.costs.gemv.loads import Loads
from pipelens.sim.engine.actions import Action, Join, Load, Work
from pipelens.sim.pipeline.program import Await, Barrier, Event, GridRelease, GridWait, Phase, Prefetch, Reduce, Run

_TAKEN_BRANCH_CYCLES = 14
_READING_CYCLES = 10
"""From an instruction's turn at the data path until it has read its operands."""
_LONE_WARP_CYCLES = 1.5
"""For each pass of the data path. One warp does not get all of its width."""
_BATCH_GAP_CYCLES = 60
"""Loads that are issued closer together than this leave as one batch, which saves events."""
_PHASES = tuple(Phase)
_REDUCING = Event(Phase.REDUCTION, 0, Reduce())


@dataclass
class _Stretch:
    """Instructions that have been passed, and are not yet an action. Times are in cycles."""

    latency: float = 0.0
    delay: float = 0.0
    lds: float = 0.0
    tensor: float = 0.0
    bulk: float = 0.0
    pipes: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    parts: dict[Event | None, float] = field(default_factory=lambda: defaultdict(float))
    """Its time, by what the timeline shows it as."""

    def take_units(self, other: "_Stretch | Step") -> None:
        self.lds, self.tensor, self.bulk = self.lds + other.lds, self.tensor + other.tensor, self.bulk + other.bulk
        for pipe, cycles in other.pipes.items():
            self.pipes[pipe] += cycles

    def extend(self, other: "_Stretch") -> None:
        self.take_units(other)
        self.latency, self.delay = self.latency + other.latency, self.delay + other.delay
        for event, cycles in other.parts.items():
            self.parts[event] += cycles


@dataclass
class _Scoreboard:
    zero_at: float = 0.0
    """By the warp's own clock, as far as instructions within the SM go."""
    for_lds: bool = False
    loads: list[list[Load]] = field(default_factory=list)
    """For each time that it was raised for global memory."""


def write_compiled_actions(
    steps: Sequence[Step], loop: range, footprint: Footprint, costs: Costs, skipped_steps: int = 0
) -> list[Action]:
    """The actions of a warpgroup, with `skipped_steps` fewer steps in its steady state. Those are the middle ones."""
    plan, warp = footprint.plan, Warp(footprint, costs)
    warp.follow(steps[: loop.start])
    trips, skipped = plan.looped_steps(plan.tiles) // plan.unroll, skipped_steps // plan.unroll
    for trip in range(trips - skipped):
        warp.go_round(steps[loop.start : loop.stop], (trip + skipped * (2 * trip >= trips - skipped)) * plan.unroll)
    multiplied = max(loop.stop, 1 + max(at for at, step in enumerate(steps) if step.instruction.opcode in PRODUCTS))
    warp.follow(steps[loop.stop : multiplied])
    warp.enter(Phase.REDUCTION)
    warp.follow(steps[multiplied:])
    for cost in costs.reduction()[1:]:
        warp.meet()
        warp.flush()
        warp.work(cost, {_REDUCING: cost.latency + cost.delay})
    warp.flush()
    return warp.actions


class Warp:
    """Follows instructions, and writes down the actions that they amount to."""

    def __init__(self, footprint: Footprint, costs: Costs) -> None:
        self.costs, self.program, self.loads = costs, footprint.plan.program, Loads(footprint, costs)
        self.ns_per_cycle = footprint.ns_per_busy_cycle(costs.clock_ghz)
        self.phase = Phase.PROLOGUE
        self.actions: list[Action] = [self.phase]
        self.clock = self.path_free_at = 0.0
        self.scoreboards = [_Scoreboard() for _ in range(SCOREBOARDS)]
        self.batch: dict[Event, tuple[Load, float]] = {}
        """The loads that are being issued, each with the share of it that has been."""
        self.issuing, self.since = _Stretch(), _Stretch()
        """From the batch's first instruction to its last, and what has come after."""
        self.uncounted: list[Load] = []
        """Loads into registers that raised no scoreboard. They return in order, so the next one's stands for them."""
        self.uncommitted: list[Load] = []
        self.bulk: dict[tuple[int, int], list[Load]] = defaultdict(list)
        self.issued: list[Load] = []
        self.joined: set[int] = set()
        self.prefetched = False
        self.shown_as: Event | None = None
        """What the timeline shows the present instruction as. A load has a span of its own."""

    def go_round(self, loop: Iterable[Step], first_step: int) -> None:
        """One trip of the loop, which begins with that step of the program."""
        self.enter(Phase.STEADY)
        self.follow(loop, first_step)
        self.stall(_TAKEN_BRANCH_CYCLES)

    def follow(self, steps: Iterable[Step], first_step: int = 0) -> None:
        """Run instructions in their order."""
        for step in steps:
            instruction, match = step.instruction, step.match
            self.shown_as = self.event_for(step.serves, first_step)
            if step.serves and step.serves.phase is Phase.EPILOGUE and self.awaits_loads(instruction):
                self.enter(Phase.EPILOGUE)  # A wait belongs to the phase of the op that needs the loads.
            for board in instruction.waits:
                self.wait_for(self.scoreboards[board])
            if match:
                self.enter(match.event.phase)
                self.carry_out(
                    instruction, match._replace(event=match.event._replace(step=match.event.step + first_step))
                )
            else:
                self.synchronise(instruction)
            self.issue(step)

    def awaits_loads(self, instruction: Instruction) -> bool:
        """Whether it may have to wait for global memory."""
        return instruction.opcode == "DEPBAR" or any(self.scoreboards[board].loads for board in instruction.waits)

    def event_for(self, served: Event | None, first_step: int) -> Event | None:
        """For the timeline."""
        if served is None:
            return _REDUCING
        assert isinstance(served.instruction, Run)
        is_load = self.program.flow.effects[served.instruction.op].route
        return None if is_load else Event(served.phase, served.step + first_step, served.instruction)

    def wait_for(self, board: _Scoreboard) -> None:
        """Stall until a scoreboard is at zero."""
        self.join(load for loads in board.loads for load in loads)
        if (cycles := board.zero_at - self.clock) > 0 and board.for_lds:
            self.wait(cycles, self.shown_as)
        elif cycles > 0:
            self.stall(cycles)
        board.loads, board.for_lds = [], False

    def carry_out(self, instruction: Instruction, match: Match) -> None:
        """What an instruction does for its op, beyond taking time."""
        event = match.event
        match event.instruction:
            case Run(op=op) as run if instruction.opcode in LOADS:
                load = self.add_to_batch(run, match)
                if instruction.opcode == "LDGSTS":
                    self.uncommitted.append(load)
                elif instruction.opcode == "UBLKCP":
                    self.bulk[op, self.program.tile_of(run, event.step)].append(load)
                else:
                    self.uncounted.append(load)
                    if instruction.writing is not None:
                        self.scoreboards[instruction.writing].loads.append(self.uncounted)
                        self.uncounted = []
            case Await(op=op) as wait:
                self.join(self.bulk.pop((op, self.program.tile_of(wait, event.step)), []))
            case Prefetch() as prefetch if not self.prefetched:
                self.prefetched = True
                self.flush()
                self.actions += filter(None, [self.loads.prefetch(prefetch, event)])

    def synchronise(self, instruction: Instruction) -> None:
        """Barriers, groups of copies and PDL."""
        match instruction.opcode:
            case "BAR":
                self.meet()
            case "LDGDEPBAR" if instruction.writing is not None:
                self.scoreboards[instruction.writing].loads.append(self.uncommitted)
                self.uncommitted = []
            case "DEPBAR":
                board = self.scoreboards[int(instruction.operands[0].removeprefix("SB"))]
                done = max(0, len(board.loads) - int(instruction.operands[1], 16))
                self.join(load for loads in board.loads[:done] for load in loads)
                del board.loads[:done]
            case "ACQBULK":  # As in the estimate, it also waits for the loads into registers before it.
                self.join(load for load in self.issued if load.pattern.takes_l1)
                self.flush()
                self.actions.append(GridWait())
            case "PREEXIT":
                self.flush()
                self.actions.append(GridRelease())

    def issue(self, step: Step) -> None:
        """Raise the instruction's scoreboards, and take its time."""
        instruction, turn = step.instruction, self.clock
        if step.lds:
            turn = self.path_free_at = max(turn, self.path_free_at) + _LONE_WARP_CYCLES * step.lds / self.costs.warps
        if instruction.writing is not None and instruction.opcode not in ("LDG", "LDGDEPBAR"):
            board = self.scoreboards[instruction.writing]
            board.zero_at, board.for_lds = (
                max(board.zero_at, turn + step.result),
                board.for_lds or instruction.opcode == "LDS",
            )
        if instruction.reading is not None:
            board = self.scoreboards[instruction.reading]
            board.zero_at = max(board.zero_at, (self.clock if step.bulk else turn) + _READING_CYCLES)
        self.stall(instruction.stall_cycles)
        self.since.take_units(step)
        if instruction.opcode in LOADS:
            self.issuing.extend(self.since)
            self.since = _Stretch()

    def stall(self, cycles: float) -> None:
        """Hold the warp for a fixed time."""
        self.since.latency += cycles
        self.since.parts[self.shown_as] += cycles
        self.clock += cycles

    def wait(self, cycles: float, shown_as: Event | None) -> None:
        """Hold the warp for a result, which other warps' instructions cannot hide."""
        self.since.delay += cycles
        self.since.parts[shown_as] += cycles
        self.clock += cycles

    def add_to_batch(self, run: Run, match: Match) -> Load:
        """The part of an op's load that leaves with this batch."""
        if not self.batch or self.since.latency + self.since.delay > _BATCH_GAP_CYCLES:
            self.flush()
        event = match.event
        if event not in self.batch:
            assert run.write
            self.issued.append(self.loads.load(run.op, run.write.access, self.program.tile_of(run, event.step), event))
            self.batch[event] = self.issued[-1], 0.0
        load, share = self.batch[event]
        self.batch[event] = load, share + match.share
        return load

    def join(self, loads: Iterable[Load]) -> None:
        """Wait for those that have not been waited for."""
        if fresh := {load.number: load for load in loads if load.number not in self.joined}:
            self.joined.update(fresh)
            self.flush()
            self.actions.append(Join(tuple(fresh), fresh[max(fresh)].event))

    def meet(self) -> None:
        """The block's barrier."""
        self.flush()
        self.actions.append(Barrier())
        self.wait(self.costs.barrier.delay, Event(self.phase, 0, Barrier()))

    def enter(self, phase: Phase) -> None:
        """ptxas mixes the phases at their edges, so the first instruction of a later one begins it."""
        if _PHASES.index(phase) > _PHASES.index(self.phase):
            self.flush()
            self.phase = phase
            self.actions.append(phase)

    def flush(self) -> None:
        """Turn all that has been passed into actions."""
        self.work(self.cost_of(self.issuing), self.issuing.parts)
        for load, share in self.batch.values():
            load.l2_bytes, load.dram_bytes = share * load.l2_bytes, share * load.dram_bytes
            self.actions.append(load)
        self.work(self.cost_of(self.since), self.since.parts)
        self.batch, self.issuing, self.since = {}, _Stretch(), _Stretch()

    def cost_of(self, stretch: _Stretch) -> Cost:
        """The busiest pipe sets the pace at which a stretch is issued."""
        issue = max(stretch.pipes.values(), default=0) * self.costs.warps / self.costs.sm.instructions_per_cycle
        return Cost(stretch.latency, stretch.delay, issue, stretch.lds, stretch.tensor, stretch.bulk)

    def work(self, cost: Cost, parts: dict[Event | None, float]) -> None:
        """Add an action, if the cost takes any time."""
        if cost.latency or cost.delay:
            busy = [cycles * ns for cycles, ns in zip(cost.busy, self.ns_per_cycle, strict=True)]
            ghz = self.costs.clock_ghz
            shown = [(event, cycles / ghz) for event, cycles in parts.items()]
            self.actions.append(Work(cost.latency / ghz, cost.delay / ghz, busy, shown))
