"""The rules that a body must keep to become a kernel for quantised weights."""

from pipelens.sim.gemv.ops import SCALES, A, B
from pipelens.sim.gemv.packing import Records
from pipelens.sim.kernel.layout import PACKED_K, Layout
from pipelens.sim.kernel.plan import KernelPlan
from pipelens.sim.pipeline.buffers import Route, Space

_STEP_K, _MOST_IN_A_BOX = 16, 256


def require_packable(launch: KernelPlan, layout: Layout, codes: Records, scales: Records) -> None:
    """Refuse an op that the generator has no code for."""
    flow, records, own_k = launch.kernel.flow, {B: codes, SCALES: scales}, layout.part["k"]
    for index, (op, effect) in enumerate(zip(flow.ops, flow.effects, strict=True)):
        if not effect.write:
            continue
        space, packed, problem = effect.write.buffer.space, records.get(op.channel), None
        unit = PACKED_K if layout.folds > 1 else packed.k if packed else _STEP_K
        is_direct = effect.route is Route.REGISTERS and space is Space.REGISTERS
        if effect.cell:
            problem = "is one of a grid, but with quantised weights products can only slice K: use b.fan"
        elif packed and space is Space.STAGING:
            problem = "goes through registers into LDS, which codes and scales cannot: use LOAD_LDS or LOAD_BULK"
        elif packed and index in launch.kernel.multicast_ops:
            problem = "is shared by a cluster, which codes and scales cannot be: use multicast_a, or none"
        elif space is not Space.REGISTERS and effect.share < 1:
            problem = "brings a slice into LDS, but with quantised weights tiles come whole: leave out sub"
        elif op.channel == A and layout.folds > 1 and not is_direct:
            problem = "takes A through LDS, which needs a tile_m that is a multiple of 8: use that, or LOAD_REG alone"
        elif op.channel == A and layout.folds == 1 and is_direct and own_k < launch.tile["k"]:
            problem = "skips LDS, which 8 rows of A cannot where warps share K: use LOAD_LDS and a frag, or more rows"
        elif own_k * effect.share % unit:
            problem = f"takes a slice of a warp's {own_k} of K that is no multiple of {unit}: use fewer slices"
        elif packed and effect.route is Route.BULK and launch.tile["k"] > _MOST_IN_A_BOX * packed.k:
            problem = f"is too large for TMA: keep tile_k within {_MOST_IN_A_BOX * packed.k}"
        if problem:
            raise ValueError(f"{flow.describe(index)}, {problem}")
