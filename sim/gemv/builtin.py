"""The built-in schedules, written with the public builder as a user would write them."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from pipelens.sim.gemv.ops import SCALES, A, B
from pipelens.sim.gemv.schedule import WARP, Schedule, Tiling
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.pipeline.body import PipelineBody
from pipelens.sim.pipeline.dependencies import Depth
from pipelens.sim.pipeline.ops import KOffsetKind

_DIRECT_TILING = Tiling(rows=2, threads=256, tile_k=4096)
_LDS_TILING = Tiling(rows=16, threads=256, tile_k=128)
_BULK_TILING = Tiling(rows=4, threads=256, tile_k=1024)
_MULTISTAGE_TILING = Tiling(rows=128, threads=128, tile_k=32, tile_m=128)
_HOPPER_TILING = Tiling(rows=256, threads=384, tile_k=64, tile_m=128, persistent=True)
_PACKED_RING_TILING = Tiling(rows=32, threads=288, tile_k=1024, tile_m=8)
_PACKED_WGMMA_TILING = Tiling(rows=128, threads=384, tile_k=128, tile_m=128, persistent=True)
_PACKED_DIRECT_TILING = Tiling(rows=32, threads=256, tile_k=512, tile_m=8)
_PACKED_FOLDED_TILING = Tiling(rows=16, threads=256, tile_k=2048)
_PRODUCER_WARPS = 4
_MMA_K = 16


def direct(tiling: Tiling = _DIRECT_TILING, depth: Depth = 1, compute: Op = Op.FMA, slices: int = 1) -> Schedule:
    """From DRAM straight to registers. More `slices` leave fewer threads along K, each with more loads in flight."""
    with PipelineBody() as b:
        b.load(Op.LOAD_REG, ch=B)
        b.load(Op.LOAD_REG, ch=A)
        b.fan(slices, compute)
        return Schedule(b.done(), tiling, depth, name="direct")


def staggered(tiling: Tiling) -> Schedule:
    """Like `direct`, but half of the weights load after A, and so after the PDL wait, by when they are in L2."""
    with PipelineBody() as b:
        b.load(Op.LOAD_REG, ch=B, sub=0)
        b.load(Op.LOAD_REG, ch=A)
        b.load(Op.LOAD_REG, ch=B, sub=1)
        b.fan(2, Op.FMA)
        return Schedule(b.done(), tiling, name="staggered")


def single_buffer(tiling: Tiling = _LDS_TILING, depth: Depth = 1, compute: Op = Op.FMA) -> Schedule:
    """Through registers into one LDS buffer. The next tile travels to the registers while this one is multiplied."""
    with PipelineBody() as b:
        b.store(Op.STORE_LDS, ch=B)
        b.store(Op.STORE_LDS, ch=A)
        b.load(Op.LOAD_REG, ch=B, k=KOffsetKind.K_NEXT)
        b.load(Op.LOAD_REG, ch=A, k=KOffsetKind.K_NEXT)
        b.frag(Op.FRAG, ch=B)
        b.frag(Op.FRAG, ch=A)
        b.compute(compute)
        return Schedule(b.done(), tiling, depth, name="single-buffer")


def ping_pong(tiling: Tiling = _LDS_TILING, depth: Depth = 1, compute: Op = Op.FMA) -> Schedule:
    """Two LDS buffers, unrolled by hand: one fills while the other is read."""
    with PipelineBody() as b:
        for stage, next_tile in ((0, KOffsetKind.K1), (1, KOffsetKind.K_NEXT)):
            b.load(Op.LOAD_LDS, ch=A, stage=1 - stage, k=next_tile)
            b.load(Op.LOAD_LDS, ch=B, stage=1 - stage, k=next_tile)
            b.frag(Op.FRAG, ch=B, stage=stage)
            b.frag(Op.FRAG, ch=A, stage=stage)
            b.compute(compute, stage=stage)
        return Schedule(b.done(), tiling, depth, name="ping-pong")


def ring(tiling: Tiling = _LDS_TILING, depth: Depth = 4, compute: Op = Op.FMA) -> Schedule:
    """Asynchronous copies into a ring of LDS slots."""
    return _ring(Op.LOAD_LDS, tiling, depth, compute, "ring")


def bulk_ring(tiling: Tiling = _BULK_TILING, depth: Depth = 4, compute: Op = Op.FMA) -> Schedule:
    """A ring that the bulk copy engine (TMA) fills. It needs Hopper, and operands aligned to 16 bytes."""
    return _ring(Op.LOAD_BULK, tiling, depth, compute, "bulk-ring")


def _ring(load: Op, tiling: Tiling, depth: Depth, compute: Op, name: str) -> Schedule:
    with PipelineBody() as b:
        b.load(load, ch=B)
        b.load(load, ch=A)
        b.frag(Op.FRAG, ch=A)  # The later load is read first, so that one wait covers both.
        b.frag(Op.FRAG, ch=B)
        b.compute(compute)
        return Schedule(b.done(), tiling, depth, name=name)


def multistage(tiling: Tiling = _MULTISTAGE_TILING, depth: Depth = 4) -> Schedule:
    """A GEMM for Ampere and later: asynchronous copies into a ring, `ldmatrix` and `mma.sync`, one barrier a tile.

    Each slice's fragments are read while the slice before is multiplied. So the next tile's first are read before this
    tile's last MMAs, which hide the barrier.
    """
    slices = max(2, tiling.tile_k // _MMA_K)
    with PipelineBody() as b:
        for sub in range(slices):
            if sub == slices - 1:
                b.load(Op.LOAD_LDS, ch=A)
                b.load(Op.LOAD_LDS, ch=B)
            b.frag(Op.FRAG, ch=A, sub=(sub + 1) % slices)
            b.frag(Op.FRAG, ch=B, sub=(sub + 1) % slices)
            b.compute(Op.MMA, sub=sub)
        return Schedule(b.done(), tiling, depth, name="multistage")


def producer_consumer(tiling: Tiling = _HOPPER_TILING, depth: Depth = 4) -> Schedule:
    """A GEMM for Hopper: one warpgroup fills a ring by TMA, and the block's others multiply from it with wgmmas."""
    consumers = tiling.threads // WARP - _PRODUCER_WARPS
    if consumers < 1:
        raise ValueError(f"producer-consumer needs 256 threads or more, not {tiling.threads}: 128 are the producer's")
    with PipelineBody() as b:
        with b.warps("producer", _PRODUCER_WARPS):
            b.load(Op.LOAD_BULK, ch=A)
            b.load(Op.LOAD_BULK, ch=B)
        with b.warps("consumer", consumers):
            b.compute(Op.WGMMA)
        return Schedule(b.done(), tiling, depth, name="producer-consumer")


def packed_ring(tiling: Tiling = _PACKED_RING_TILING, depth: Depth = 3) -> Schedule:
    """For quantised weights and few rows of A, on Hopper: one warp fills a ring by TMA, and the others use MMAs."""
    with PipelineBody() as b:
        with _fed_by_tma(b, "packed-ring", tiling, 1):
            for channel in (B, SCALES, A):
                b.frag(Op.FRAG, ch=channel)
            b.op(Op.DEQUANTIZE)
            b.compute(Op.MMA)
        return Schedule(b.done(), tiling, depth, name="packed-ring")


def packed_wgmma(tiling: Tiling = _PACKED_WGMMA_TILING, depth: Depth = 3) -> Schedule:
    """For quantised weights and more rows of A: half of a tile is dequantised while wgmmas multiply the other half."""
    with PipelineBody() as b:
        with _fed_by_tma(b, "packed-wgmma", tiling, _PRODUCER_WARPS):
            b.frag(Op.FRAG, ch=B)
            b.frag(Op.FRAG, ch=SCALES)
            for half in (0, 1):
                b.op(Op.DEQUANTIZE, sub=half)
                b.compute(Op.WGMMA, sub=half)
        return Schedule(b.done(), tiling, depth, name="packed-wgmma")


def _fed_by_tma(b: PipelineBody, name: str, tiling: Tiling, producers: int) -> AbstractContextManager[None]:
    """Add a producer of codes, scales and A, and return the role of the other warps."""
    if tiling.threads <= WARP * producers:
        raise ValueError(f"{name} needs more than {tiling.threads} threads: {WARP * producers} are the producer's")
    with b.warps("producer", producers):
        for channel in (B, SCALES, A):
            b.load(Op.LOAD_BULK, ch=channel)
    return b.warps("consumer", tiling.threads // WARP - producers)


def packed_direct(tiling: Tiling = _PACKED_DIRECT_TILING, depth: Depth = 2) -> Schedule:
    """For quantised weights, on Ampere and later and with any A: they go straight to registers, and A through LDS."""
    with PipelineBody() as b:
        b.load(Op.LOAD_REG, ch=B)
        b.load(Op.LOAD_REG, ch=SCALES)
        b.load(Op.LOAD_LDS, ch=A)
        b.frag(Op.FRAG, ch=A)
        b.op(Op.DEQUANTIZE)
        b.compute(Op.MMA)
        return Schedule(b.done(), tiling, depth, name="packed-direct")


def packed_folded(tiling: Tiling = _PACKED_FOLDED_TILING, depth: Depth = 1) -> Schedule:
    """For quantised weights and a tile_m of 1, 2 or 4: all goes straight to registers, and no warp waits."""
    with PipelineBody() as b:
        for channel in (B, SCALES, A):
            b.load(Op.LOAD_REG, ch=channel)
        b.op(Op.DEQUANTIZE)
        b.compute(Op.MMA)
        return Schedule(b.done(), tiling, depth, name="packed-folded")


BUILTIN: dict[str, Callable[..., Schedule]] = {
    "direct": direct,
    "single-buffer": single_buffer,
    "ping-pong": ping_pong,
    "ring": ring,
    "bulk-ring": bulk_ring,
}
"""The GEMVs."""
GEMM_BUILTIN: dict[str, Callable[..., Schedule]] = {"multistage": multistage, "producer-consumer": producer_consumer}
PACKED_BUILTIN: dict[str, Callable[..., Schedule]] = {
    "packed-ring": packed_ring,
    "packed-wgmma": packed_wgmma,
    "packed-direct": packed_direct,
    "packed-folded": packed_folded,
}
"""For quantised weights."""
EVERY_BUILTIN = BUILTIN | GEMM_BUILTIN | PACKED_BUILTIN
