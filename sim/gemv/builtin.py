"""The built-in schedules, written with the public builder as a user would write them."""

from collections.abc import Callable

from pipelens.sim.gemv.ops import A, B, GemvOp
from pipelens.sim.gemv.schedule import Schedule, Tiling
from pipelens.sim.pipeline.body import PipelineBody
from pipelens.sim.pipeline.dependencies import Depth
from pipelens.sim.pipeline.ops import KOffsetKind

_DIRECT_TILING = Tiling(rows=2, threads=256, tile_k=4096)
_LDS_TILING = Tiling(rows=16, threads=256, tile_k=128)
_BULK_TILING = Tiling(rows=4, threads=256, tile_k=1024)


def direct(
    tiling: Tiling = _DIRECT_TILING, depth: Depth = 1, compute: GemvOp = GemvOp.FMA, slices: int = 1
) -> Schedule:
    """From DRAM straight to registers. More `slices` leave fewer threads along K, each with more loads in flight."""
    with PipelineBody() as b:
        b.load(GemvOp.LOAD_REG, ch=B)
        b.load(GemvOp.LOAD_REG, ch=A)
        b.fan(slices, compute)
        return Schedule(b.done(), tiling, depth, name="direct")


def staggered(tiling: Tiling) -> Schedule:
    """Like `direct`, but half of the weights load after A, and so after the PDL wait, by when they are in L2."""
    with PipelineBody() as b:
        b.load(GemvOp.LOAD_REG, ch=B, sub=0)
        b.load(GemvOp.LOAD_REG, ch=A)
        b.load(GemvOp.LOAD_REG, ch=B, sub=1)
        b.fan(2, GemvOp.FMA)
        return Schedule(b.done(), tiling, name="staggered")


def single_buffer(tiling: Tiling = _LDS_TILING, depth: Depth = 1, compute: GemvOp = GemvOp.FMA) -> Schedule:
    """Through registers into one LDS buffer. The next tile travels to the registers while this one is multiplied."""
    with PipelineBody() as b:
        b.store(GemvOp.STORE_LDS, ch=B)
        b.store(GemvOp.STORE_LDS, ch=A)
        b.load(GemvOp.LOAD_REG, ch=B, k=KOffsetKind.K_NEXT)
        b.load(GemvOp.LOAD_REG, ch=A, k=KOffsetKind.K_NEXT)
        b.frag(GemvOp.FRAG, ch=B)
        b.frag(GemvOp.FRAG, ch=A)
        b.compute(compute)
        return Schedule(b.done(), tiling, depth, name="single-buffer")


def ping_pong(tiling: Tiling = _LDS_TILING, depth: Depth = 1, compute: GemvOp = GemvOp.FMA) -> Schedule:
    """Two LDS buffers, unrolled by hand: one fills while the other is read."""
    with PipelineBody() as b:
        for stage, next_tile in ((0, KOffsetKind.K1), (1, KOffsetKind.K_NEXT)):
            b.load(GemvOp.LOAD_LDS, ch=A, stage=1 - stage, k=next_tile)
            b.load(GemvOp.LOAD_LDS, ch=B, stage=1 - stage, k=next_tile)
            b.frag(GemvOp.FRAG, ch=B, stage=stage)
            b.frag(GemvOp.FRAG, ch=A, stage=stage)
            b.compute(compute, stage=stage)
        return Schedule(b.done(), tiling, depth, name="ping-pong")


def ring(tiling: Tiling = _LDS_TILING, depth: Depth = 4, compute: GemvOp = GemvOp.FMA) -> Schedule:
    """Asynchronous copies into a ring of LDS slots."""
    return _ring(GemvOp.LOAD_LDS, tiling, depth, compute, "ring")


def bulk_ring(tiling: Tiling = _BULK_TILING, depth: Depth = 4, compute: GemvOp = GemvOp.FMA) -> Schedule:
    """A ring that the bulk copy engine (TMA) fills. It needs Hopper, and operands aligned to 16 bytes."""
    return _ring(GemvOp.LOAD_BULK, tiling, depth, compute, "bulk-ring")


def _ring(load: GemvOp, tiling: Tiling, depth: Depth, compute: GemvOp, name: str) -> Schedule:
    with PipelineBody() as b:
        b.load(load, ch=B)
        b.load(load, ch=A)
        b.frag(GemvOp.FRAG, ch=A)  # The later load is read first, so that one wait covers both.
        b.frag(GemvOp.FRAG, ch=B)
        b.compute(compute)
        return Schedule(b.done(), tiling, depth, name=name)


BUILTIN: dict[str, Callable[..., Schedule]] = {
    "direct": direct,
    "single-buffer": single_buffer,
    "ping-pong": ping_pong,
    "ring": ring,
    "bulk-ring": bulk_ring,
}
