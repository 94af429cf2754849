"""Registers per thread: an estimate that needs no compiler. Its constants describe the code that ptxas makes."""

from pipelens.sim.gemv.layout import Arrangement
from pipelens.sim.gemv.ops import B
from pipelens.sim.gemv.plan import Plan, ceil_div
from pipelens.sim.gemv.schedule import WARP
from pipelens.sim.pipeline.buffers import Route, Space

# These hold for every NVIDIA card since Ampere.
MAX_REGISTERS = 255
_REGISTERS_PER_SCHEDULER = 16384
_SCHEDULERS = 4
_GRANULE = 8
_MAX_WARPS, _MAX_BLOCKS = 64, 32

_HOUSEKEEPING = 7
"""Indices, and operands that are being widened."""
_LOOP, _GUARDS, _FRAGMENTS = 6, 7, 4
_MOST_ADDRESSES = 8
_FRAG_WINDOW = 32
"""Frags are multiplied as they arrive, so only so many of an operand's registers are live at once."""
_SLACK = 12
"""How far above the estimate the launch bounds let the compiler go, so that it need not spill."""


def registers_per_thread(plan: Plan) -> int:
    """What the program's buffers, sums and addresses take."""
    layout, looped = plan.layout, plan.tiles > 1
    routes = {effect.write.buffer: effect.route for effect in plan.program.flow.effects if effect.write}
    total = _HOUSEKEEPING + layout.accumulators + looped * (_LOOP + _GUARDS * plan.ragged_k)
    if layout.arrangement is Arrangement.TENSOR_CORES:
        total += _FRAGMENTS * (1 + looped * layout.own_m)
    for buffer, copies in plan.program.copies.items():
        operand, multiplied = plan.operands[buffer.channel], buffer.space is Space.REGISTERS
        vectors = layout.cells * (operand.vectors if multiplied else operand.copy_rounds)
        words = vectors * ceil_div((operand.vector if multiplied else operand.copy_vector) * operand.element_bytes, 4)
        if routes[buffer] is Route.REGISTERS:
            total += copies * words
        elif multiplied and buffer.stage == 0:
            total += min(words, _FRAG_WINDOW)
        if routes[buffer] in (Route.REGISTERS, Route.COPY) and buffer.stage == 0:
            # Each line that a thread reads has an address, which a loop has to keep. Those of A share a base.
            rows = layout.own_rows if operand.k_contiguous else ceil_div(operand.vectors, 2)
            lines = rows * (buffer.channel == B) if multiplied else operand.copy_rounds + 1
            total += (3 if looped else 1) * min(lines, _MOST_ADDRESSES)
    return total


def register_limit(threads: int) -> int:
    """The most registers that each thread of such a block can have."""
    warps = ceil_div(threads // WARP, _SCHEDULERS)
    return min(MAX_REGISTERS, _REGISTERS_PER_SCHEDULER // (warps * WARP) // _GRANULE * _GRANULE)


def blocks_that_fit(plan: Plan, slack: int = 0) -> int:
    """How many blocks an SM's registers hold."""
    per_warp = ceil_div(registers_per_thread(plan) + slack, _GRANULE) * _GRANULE * WARP
    warps = min(_MAX_WARPS, _SCHEDULERS * (_REGISTERS_PER_SCHEDULER // per_warp))
    return max(1, min(_MAX_BLOCKS, warps // (plan.tiling.threads // WARP)))


def blocks_wanted(plan: Plan) -> int:
    """The kernel's launch bound. Without one, ptxas saves registers by delaying loads, or spends them freely."""
    return blocks_that_fit(plan, _SLACK)
