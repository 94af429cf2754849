"""Registers per thread: an estimate that needs no compiler. Its constants describe the code that ptxas makes."""

from pipelens.sim.gemv.layout import Arrangement
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.gemv.plan import Plan, ceil_div
from pipelens.sim.gemv.problem import VECTOR_BYTES
from pipelens.sim.gemv.schedule import WARP
from pipelens.sim.pipeline.buffers import Buffer, Route, Space

# These hold for every NVIDIA card since Ampere.
MAX_REGISTERS = 255
_REGISTERS_PER_SCHEDULER = 16384
SCHEDULERS = 4
_GRANULE = 8
_MAX_WARPS, _MAX_BLOCKS = 64, 32

_HOUSEKEEPING = 10
"""Indices, and operands that are being widened."""
_LOOP, _SECOND_STAGE, _RUNNING_AHEAD, _FRAGMENTS = 7, 7, 2, 2
_MOST_ADDRESSES = 8
_NORM = 4
"""The address of its weight, and elements on their way to being multiplied by it."""
_FRAG_WINDOW = 24
"""Frags are multiplied as they arrive, so only so many of an operand's registers are live at once."""
_PASSING = 0.8
"""The share of staged and frag registers that count, since each kind is dead for part of a step."""
_PER_COPY, _PER_FURTHER_FRAGMENT = 1.5, 6
"""Registers beyond the estimate: for each of a thread's copies of B, and each further eight rows of an MMA."""
_PER_GUARDED_ROW, _PER_ROW = 1, 2.2
"""Registers for each of a thread's rows of B: those that a guard adds, and that a loop with no guard on K saves."""
_ALONG_N, _SHORT_RUNS = 2, 8
"""Registers beyond the estimate with B stored (K, N): as a rule, and if a loop loads A in less than vectors."""
_LOADING_EARLY = 0.2
"""The share of the estimate that ptxas adds where constant weights load before A, and so are live beside all of it."""
_SLACK = 10
"""The launch bounds allow this many more than the estimate, so that the compiler seldom has to spill."""


def registers_per_thread(plan: Plan) -> int:
    """What the program's buffers, sums and addresses take."""
    layout, program, looped = plan.layout, plan.program, plan.tiles > 1
    routes = {effect.write.buffer: effect.route for effect in program.flow.effects if effect.write}
    total: float = _HOUSEKEEPING + layout.accumulators + _LOOP * looped + _RUNNING_AHEAD * min(4, len(program.prologue))
    total += _FRAGMENTS * (layout.arrangement is Arrangement.TENSOR_CORES)
    total += _SECOND_STAGE * any(buffer.stage for buffer in routes)
    for buffer, copies in program.copies.items():
        operand, multiplied = plan.operands[buffer.channel], buffer.space is Space.REGISTERS
        words = layout.cells * words_per_cell(plan, buffer)
        if routes[buffer] is Route.REGISTERS:
            total += (min(copies, plan.tiles) - (0 if multiplied else 1 - _PASSING)) * words
        elif multiplied and buffer.stage == 0:
            total += _PASSING * min(words, _FRAG_WINDOW)
        if looped and routes[buffer] in (Route.REGISTERS, Route.COPY) and buffer.stage == 0:
            # A loop keeps an address for each line that a thread reads. Those of A share a base.
            rows = layout.own_rows if operand.k_contiguous else ceil_div(operand.vectors, 2)
            total += 2 * min(rows * (buffer.channel == B) if multiplied else operand.copy_rounds, _MOST_ADDRESSES)
    return round(total) + _for_fusion(plan)


def vectors_per_cell(plan: Plan, buffer: Buffer) -> int:
    """A thread's part of one cell: what it multiplies, or else what it moves to LDS."""
    operand = plan.operands[buffer.channel]
    return operand.vectors if buffer.space is Space.REGISTERS else operand.copy_rounds


def words_per_cell(plan: Plan, buffer: Buffer) -> int:
    """The registers that those vectors take."""
    operand = plan.operands[buffer.channel]
    elements = operand.vector if buffer.space is Space.REGISTERS else operand.copy_vector
    return vectors_per_cell(plan, buffer) * ceil_div(elements * operand.element_bytes, 4)


def _for_fusion(plan: Plan) -> int:
    """The addends of a thread's first output and, with a norm, its squares and a weight for each k that it holds."""
    if not (tile := plan.fused_tile):
        return 0
    layout, total = plan.layout, tile.addends
    if tile.fused.norm:
        held = (at for at in plan.program.copies if at.channel == A and at.space is Space.REGISTERS)
        vectors = sum(min(plan.program.copies[at], plan.tiles) for at in held) * layout.cells * layout.passes
        total += vectors * ceil_div(layout.run * plan.operands[A].element_bytes, 4) + layout.own_m + _NORM
    return total


def register_limit(threads: int) -> int:
    """The most registers that each thread of such a block can have."""
    warps = ceil_div(threads // WARP, SCHEDULERS)
    return min(MAX_REGISTERS, _REGISTERS_PER_SCHEDULER // (warps * WARP) // _GRANULE * _GRANULE)


def blocks_that_fit(plan: Plan, slack: int = 0) -> int:
    """How many blocks an SM's registers hold."""
    per_warp = ceil_div(registers_per_thread(plan) + slack, _GRANULE) * _GRANULE * WARP
    warps = min(_MAX_WARPS, SCHEDULERS * (_REGISTERS_PER_SCHEDULER // per_warp))
    return max(1, min(_MAX_BLOCKS, warps // (plan.tiling.threads // WARP)))


def blocks_wanted(plan: Plan) -> int:
    """The kernel's launch bound. Without one, ptxas saves registers by delaying loads, or spends them freely."""
    return blocks_that_fit(plan, _SLACK)


def spare_registers(plan: Plan) -> int:
    """How many more than the estimate the launch bound allows."""
    return max(0, register_limit(plan.tiling.threads * blocks_wanted(plan)) - registers_per_thread(plan))


def likely_registers(plan: Plan) -> int:
    """What ptxas takes. In an unrolled loop that no bulk copy cuts up, it spends all on overlapping the steps."""
    spare = spare_registers(plan)
    if plan.unroll > 1 and plan.looped_steps(plan.tiles) > 0 and not plan.bulk_loads:
        return registers_per_thread(plan) + spare
    return registers_per_thread(plan) + min(spare, round(_beyond_estimate(plan)))


def _beyond_estimate(plan: Plan) -> float:
    """How many more or fewer than the estimate B's loads take, as `ptxas -v` shows."""
    layout, looped = plan.layout, plan.tiles > 1
    effects = plan.program.flow.effects
    load = next(each for each in effects if each.route and each.write and each.write.buffer.channel == B)
    if load.route is Route.COPY:
        return _PER_COPY * min(2 * _MOST_ADDRESSES, plan.operands[B].copy_rounds * layout.cells)
    if not load.write or load.write.buffer.space is not Space.REGISTERS:
        return 0
    rows = min(layout.own_rows, _MOST_ADDRESSES)
    if layout.arrangement is Arrangement.TENSOR_CORES:
        return _PER_FURTHER_FRAGMENT * (rows - 1) - 1 if looped else 0
    if layout.arrangement is Arrangement.ALONG_N:
        has_short_runs = layout.run * plan.operands[A].element_bytes < VECTOR_BYTES
        return _SHORT_RUNS if looped and has_short_runs else _ALONG_N
    if plan.problem.constant_weights and plan.problem.pdl_level:
        return _LOADING_EARLY * registers_per_thread(plan)
    # With no guard on K, one address serves all of a thread's rows.
    return rows * (_PER_GUARDED_ROW * (plan.ragged_k or plan.ragged(B)) - _PER_ROW * (looped and not plan.ragged_k))
