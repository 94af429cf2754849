"""A compiled kernel's instructions, each with what it belongs to and what it costs."""

from typing import NamedTuple

from pipelens.sim.costs.compiled.matching import LDS_ACCESSES, LOADS, Match, match_ops
from pipelens.sim.costs.compiled.pipes import pipe_cycles
from pipelens.sim.costs.compiled.sass import CompiledKernel, Instruction, words_moved
from pipelens.sim.costs.gemv.instructions import Costs
from pipelens.sim.pipeline.program import Event, Run

_RESULT_CYCLES = {"S2R": 25, "S2UR": 25, "LDC": 30, "SHFL": 24, "SYNCS": 24, "MUFU": 18, "I2F": 18, "F2I": 18}
"""Until the result of an instruction that raises a scoreboard, on an idle SM. These are rough, and not measured."""
_OTHER_RESULT_CYCLES = 12
_SPILL_PASSES = 2.8
"""For each word that is spilled, which L1 also writes through to L2."""


class Step(NamedTuple):
    """One instruction. Times are in cycles."""

    instruction: Instruction
    match: Match | None
    serves: Event | None
    """The op that it belongs to or prepares, which is that of the next that has one. None in the reduction."""
    pipes: dict[str, float]
    """Of the mean warp."""
    lds: float
    """For how long the whole block takes the data path of LDS and L1."""
    tensor: float
    bulk: float
    result: float
    """From its turn at that path, if it takes one, until its result is written."""


def steps_of(kernel: CompiledKernel, costs: Costs) -> list[Step]:
    """Up to the reduction's barrier, if it has one. What follows that depends on branches, which are not followed."""
    code, matches, machine = kernel.instructions, match_ops(kernel, costs), costs.machine
    if len(costs.reduction()) > 1:
        code = code[: max(number for number, each in enumerate(code) if each.opcode == "BAR")]
    steps, served = [], _served(matches, len(code), kernel.loop)
    for number, (instruction, share) in enumerate(zip(code, _shares_of_warps(code, matches, costs), strict=True)):
        match, opcode, lds, bulk = matches.get(number), instruction.opcode, 0.0, 0.0
        if match and isinstance(run := match.event.instruction, Run) and run.write:
            lds, bulk = match.share * costs.of(run).lds, match.share * costs.of(run).bulk
        elif opcode in ("SHFL", "LDL", "STL", *LDS_ACCESSES) and instruction.guard != "!PT":
            lds = costs.warps * words_moved(instruction.modifiers) * (_SPILL_PASSES if opcode == "STL" else 1)
        pipes = {pipe: share * cycles for pipe, cycles in pipe_cycles(instruction, machine).items()}
        tensor = costs.warps / machine.sm.mma_per_cycle * (opcode == "HMMA")
        result = _RESULT_CYCLES.get(opcode, _OTHER_RESULT_CYCLES)
        if opcode in ("LDS", "LDL"):  # The machine's figure is for 16 bytes a lane, and includes their four passes.
            result = max(0, round(machine.lds.latency_cycles) - 4)
        steps.append(Step(instruction, match, served[number], pipes, lds, tensor, bulk, result))
    return steps


def _served(matches: dict[int, Match], count: int, loop: range) -> list[Event | None]:
    """What follows the loop's last op, up to its branch, stays with that op."""
    ops = {number: match.event for number, match in matches.items() if isinstance(match.event.instruction, Run)}
    if loop:
        ops[loop[-1]] = ops[max(number for number in ops if number in loop)]
    served: list[Event | None] = [None] * (count + 1)
    for number in reversed(range(count)):
        served[number] = ops.get(number, served[number + 1])
    return served


def _shares_of_warps(code: tuple[Instruction, ...], matches: dict[int, Match], costs: Costs) -> list[float]:
    """The share of a block's warps that run each instruction. Those with nothing to copy branch over the copy."""
    shares = [1.0] * len(code)
    for number, branch in enumerate(code):
        if branch.target is None or not number < branch.target < len(code):
            continue
        skipped = range(number + 1, branch.target)
        copies = (
            matches[at].event.instruction for at in skipped if at in matches and code[at].opcode in (*LOADS, "STS")
        )
        if isinstance(run := next(copies, None), Run):
            shares[skipped.start : skipped.stop] = [costs.copying_share(run)] * len(skipped)
    return shares
