"""A GEMV's instructions in the order that ptxas is likely to give them, each with the loads that it waits for.

ptxas works on *basic blocks*: stretches of code that no branch enters or leaves. Two of its habits decide how many
loads into registers are in flight, whatever depth the program asks for:

- A load that is first used in a later basic block gets one scoreboard, the same for all such loads. So a wait for any
  of them is a wait for all that have been issued.
- Within a basic block, a load moves up for as long as there are spare registers to hold it, though not past a barrier.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipelens.sim.gemv.plan import Plan
from pipelens.sim.gemv.registers import spare_registers, vectors_per_cell, words_per_cell
from pipelens.sim.pipeline.buffers import Buffer, Route, Space
from pipelens.sim.pipeline.program import Await, Barrier, Commit, Event, Phase, Run

_MOST_PREDICATED = 2
"""The cells of a copy that only some threads make, up to which ptxas guards it with a predicate and not a branch."""
_LOADS_BEFORE_WAIT = 4
"""The load instructions that a basic block issues before it first uses the loads of an earlier one."""


@dataclass(slots=True, eq=False)
class Statement:
    """An instruction of the program, as it is executed."""

    event: Event
    basic_block: int
    route: Route | None
    """That of a load."""
    ends_trip: bool = False
    """Whether the loop branches back after it."""
    waits: list["Statement"] = field(default_factory=list)
    """The loads into registers that must have landed before it."""
    shares_scoreboard: bool = False
    """Whether it is a load into registers that is first used in a later basic block."""
    used_in_its_step: bool = False
    """Whether it is one that the same step of the program uses."""
    instructions: int = 0
    words: int = 0
    """What it takes of each, if it is a load into registers."""
    overtaking_words: int = 0
    """The registers of the loads that have moved up past it."""


def statements_of(plan: Plan, tiles: int) -> list[Statement]:
    """Those of a block that walks so many tiles."""
    statements = list(_in_program_order(plan, tiles))
    _find_first_uses(plan, statements)
    _share_scoreboard(statements)
    statements = _with_loads_moved_up(plan, statements)
    _wait_early(statements)
    return statements


def _in_program_order(plan: Plan, tiles: int) -> Iterator[Statement]:
    program, looped, unroll, block = plan.program, plan.looped_steps(tiles), plan.unroll, 0
    branching = _ops_behind_branches(plan)
    for phase, step, instructions in program.steps(tiles):
        block += bool(looped) and 0 <= step <= looped and step % unroll == 0
        ends_trip = phase is Phase.STEADY and step < looped and (step + 1) % unroll == 0
        running = [instruction for instruction in instructions if program.runs(instruction, step, tiles)]
        for place, instruction in enumerate(running, 1):
            op = instruction.op if isinstance(instruction, Run) else None
            route = None if op is None else program.flow.effects[op].route
            branches = op in branching or isinstance(instruction, Await)
            event = Event(phase, step, instruction)
            yield Statement(event, block + branches, route, ends_trip and place == len(running))
            block += 2 * branches


def _ops_behind_branches(plan: Plan) -> set[int]:
    """Bulk copies, and the longer of the ops that move a tile to LDS with only some of the threads."""
    found = set(plan.bulk_loads)
    for op, effect in enumerate(plan.program.flow.effects):
        if effect.write and effect.write.buffer.space is not Space.REGISTERS:
            channel = effect.write.buffer.channel
            operand, ragged = plan.operands[channel], plan.ragged_k or plan.ragged(channel)
            some_idle = operand.outer * plan.cell_k // operand.copy_vector % plan.tiling.threads
            long = len(plan.cells_of(effect.write)) > _MOST_PREDICATED or (ragged and effect.route is not Route.COPY)
            if some_idle and long:
                found.add(op)
    return found


def _find_first_uses(plan: Plan, statements: list[Statement]) -> None:
    """Size each load into registers, and make the op that first reads them wait for it."""
    unread: dict[tuple[Buffer, int], list[tuple[range, Statement]]] = defaultdict(list)
    for statement in statements:
        _, step, run = statement.event
        if not isinstance(run, Run):
            continue
        for ref in run.reads:
            if loads := unread.get((ref.access.buffer, plan.program.slot_of(ref, step))):
                read = plan.cells_of(ref.access)
                statement.waits += [load for at, load in loads if at.start < read.stop and read.start < at.stop]
                loads[:] = [(cells, load) for cells, load in loads if load not in statement.waits]
        for load in statement.waits:
            load.used_in_its_step = load.event.step == step
            load.shares_scoreboard = load.basic_block != statement.basic_block
        if statement.route is Route.REGISTERS and run.write:
            buffer, cells = run.write.access.buffer, plan.cells_of(run.write.access)
            unread[buffer, plan.program.slot_of(run.write, step)].append((cells, statement))
            statement.instructions = len(cells) * vectors_per_cell(plan, buffer)
            statement.words = len(cells) * words_per_cell(plan, buffer)


def _share_scoreboard(statements: list[Statement]) -> None:
    """A wait for a load on the shared scoreboard takes in all others there, and those need no wait of their own."""
    pending: list[Statement] = []
    for statement in statements:
        if statement.waits:
            own = [load for load in statement.waits if not load.shares_scoreboard]
            if any(load in pending for load in statement.waits):
                own, pending = own + pending, []
            statement.waits = own
        if statement.shares_scoreboard:
            pending.append(statement)


def _with_loads_moved_up(plan: Plan, statements: list[Statement]) -> list[Statement]:
    spare, ordered = spare_registers(plan), list[Statement]()
    for statement in statements:
        place = len(ordered)
        while statement.words and place and _may_overtake(statement, ordered[place - 1], spare):
            place -= 1
            ordered[place].overtaking_words += statement.words
        ordered.insert(place, statement)
        if statement.ends_trip:
            statement.ends_trip, ordered[-1].ends_trip = False, True
    return ordered


def _may_overtake(load: Statement, earlier: Statement, spare: int) -> bool:
    if earlier.event.phase is not load.event.phase or earlier.basic_block != load.basic_block:
        return False
    if earlier.route is Route.COPY or isinstance(earlier.event.instruction, Commit):
        return load.used_in_its_step
    if load.shares_scoreboard:
        return False  # A later basic block expects it in certain registers, which are not free any sooner.
    if earlier.route:
        return earlier.shares_scoreboard
    return isinstance(earlier.event.instruction, Run) and earlier.overtaking_words + load.words <= spare


def _wait_early(statements: list[Statement]) -> None:
    """ptxas takes the loads of earlier basic blocks to have landed, so it puts their first use among its own loads."""
    basic_block, instructions, overtaken = 0, 0, None
    for statement in statements:
        if statement.basic_block != basic_block or isinstance(statement.event.instruction, Barrier):
            basic_block, instructions, overtaken = statement.basic_block, 0, None
        if overtaken:
            overtaken.waits += [load for load in statement.waits if load.basic_block != basic_block]
            statement.waits = [load for load in statement.waits if load.basic_block == basic_block]
        instructions += statement.instructions
        if instructions > _LOADS_BEFORE_WAIT and not overtaken:
            overtaken = statement
