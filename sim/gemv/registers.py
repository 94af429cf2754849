"""Registers per thread: an estimate that needs no compiler.

The generated kernel's launch bounds hold the compiler to the occupancy that the estimate implies, so the estimate has
to be generous enough that nothing spills, and need not be exact.
"""

from pipelens.sim.gemv.layout import Arrangement
from pipelens.sim.gemv.plan import Plan, ceil_div
from pipelens.sim.gemv.schedule import WARP
from pipelens.sim.pipeline.buffers import Space

# These hold for every NVIDIA card since Ampere.
MAX_REGISTERS = 255
_REGISTERS_PER_SCHEDULER = 16384
_SCHEDULERS = 4
_GRANULE = 8
_MAX_WARPS, _MAX_BLOCKS = 64, 32

_HOUSEKEEPING = 14
"""Indices, addresses and operands that are being widened."""
_LOOP = 6
_FRAG_WINDOW = 16
"""Frags are multiplied as they arrive, so few of an operand's are live at once."""


def registers_per_thread(plan: Plan) -> int:
    """What the program's buffers, sums and addresses take."""
    layout, flow = plan.layout, plan.program.flow
    loaded = {effect.write.buffer for effect in flow.effects if effect.route and effect.write}
    total = _HOUSEKEEPING + layout.accumulators + _LOOP * (plan.tiles > 1)
    if layout.arrangement is Arrangement.TENSOR_CORES:
        total += 6
    for buffer, copies in plan.program.copies.items():
        operand = plan.operands[buffer.channel]
        direct = buffer.space is Space.REGISTERS
        vectors = layout.cells * (operand.vectors if direct else operand.copy_rounds)
        size = (operand.vector if direct else operand.copy_vector) * operand.element_bytes
        words = vectors * ceil_div(size, 4)
        if buffer not in loaded:
            total += min(words, _FRAG_WINDOW) * (direct and buffer.stage == 0)
            continue
        total += copies * words * (buffer.space is not Space.LDS)
        # A loop keeps an address for each line that a thread reads; pieces narrower than a word need unpacking.
        lines = operand.vectors // layout.passes if direct else operand.copy_rounds
        total += 2 * (min(lines, 8) + 1) * (plan.tiles > 1) + 4 * (operand.piece_bytes < min(size, 4))
    return total


def register_limit(threads: int) -> int:
    """The most registers that each thread of such a block can have."""
    warps = ceil_div(threads // WARP, _SCHEDULERS)
    return min(MAX_REGISTERS, _REGISTERS_PER_SCHEDULER // (warps * WARP) // _GRANULE * _GRANULE)


def blocks_wanted(plan: Plan) -> int:
    """How many blocks an SM's registers are to hold at once."""
    per_warp = ceil_div(registers_per_thread(plan), _GRANULE) * _GRANULE * WARP
    warps = min(_MAX_WARPS, _SCHEDULERS * (_REGISTERS_PER_SCHEDULER // per_warp))
    return max(1, min(_MAX_BLOCKS, warps // (plan.tiling.threads // WARP)))
