"""Schedules for quantised weights that between them use every op and every way of sharing a tile."""

from pipelens import Op, PipelineBody, Schedule, Tiling
from pipelens.sim.gemv.builtin import packed_direct, packed_folded, packed_ring, packed_wgmma
from pipelens.sim.gemv.packing import Packing


def one_role(load, tiling, depth, slices=1):
    with PipelineBody() as b:
        for channel in range(3):
            b.load(load, ch=channel)
        b.frag(Op.FRAG, ch=2)
        for sub in range(slices):
            b.frag(Op.FRAG, ch=0, sub=sub)
            b.frag(Op.FRAG, ch=1, sub=sub)
            b.op(Op.DEQUANTIZE, sub=sub)
            b.compute(Op.MMA, sub=sub)
        return Schedule(b.done(), tiling, depth)


def folded_beside_a_ring(tiling):
    with PipelineBody() as b:
        b.load(Op.LOAD_LDS, ch=1)
        b.load(Op.LOAD_LDS, ch=2)
        for sub in range(2):
            b.load(Op.LOAD_REG, ch=0, sub=sub)
            b.frag(Op.FRAG, ch=1, sub=sub)
            b.frag(Op.FRAG, ch=2, sub=sub)
            b.op(Op.DEQUANTIZE, sub=sub)
            b.compute(Op.MMA, sub=sub)
        return Schedule(b.done(), tiling, 2)


def folded_beside_a_producer(tiling):
    with PipelineBody() as b:
        with b.warps("producer", 1):
            for channel in (1, 2):
                b.load(Op.LOAD_BULK, ch=channel)
        with b.warps("consumer", tiling.threads // 32 - 1):
            b.load(Op.LOAD_REG, ch=0)
            for channel in (1, 2):
                b.frag(Op.FRAG, ch=channel)
            b.op(Op.DEQUANTIZE)
            b.compute(Op.MMA)
        return Schedule(b.done(), tiling, 3)


EVERY_PACKED = {
    "ring": packed_ring,
    "ring, a strip for each warp": lambda: packed_ring(Tiling(128, 288, 128, tile_m=8), 4),
    "ring, three strips, split": lambda: packed_ring(Tiling(48, 160, 512, tile_m=16, split_k=2), 2),
    "ring, persistent": lambda: packed_ring(Tiling(16, 160, 512, tile_m=8, persistent=True), 3),
    "wgmma": packed_wgmma,
    "wgmma, sharing K": lambda: packed_wgmma(Tiling(64, 384, 256, tile_m=24, split_k=2), 3),
    "wgmma, two strips, multicast": lambda: packed_wgmma(Tiling(256, 384, 128, tile_m=64, multicast_a=2), 3),
    "direct": packed_direct,
    "direct, many rows of A": lambda: packed_direct(Tiling(128, 128, 128, tile_m=32), 2),
    "folded": packed_folded,
    "folded, two rows, split": lambda: packed_folded(Tiling(32, 128, 512, tile_m=2, split_k=2), 2),
    "folded, four rows, two strips": lambda: packed_folded(Tiling(64, 64, 128, tile_m=4), 3),
    "folded, weights through LDS": lambda: folded_beside_a_ring(Tiling(16, 64, 512, tile_m=2)),
    "half a group at a time": lambda: one_role(Op.LOAD_LDS, Tiling(32, 64, 128, tile_m=8), 2, slices=2),
    "copies in slices": lambda: one_role(Op.LOAD_LDS, Tiling(64, 128, 256, tile_m=16), 3, slices=2),
    "bulk loads with no producer": lambda: one_role(Op.LOAD_BULK, Tiling(32, 128, 512, tile_m=8), 3),
    "folded, beside a producer": lambda: folded_beside_a_producer(Tiling(32, 160, 256, tile_m=2)),
    "folded, persistent": lambda: packed_folded(Tiling(32, 128, 256, tile_m=2, persistent=True), 2),
}

EVERY_PACKING = [
    *(
        Packing(format, group, scale, zeros)
        for format in ("int4", "int8")
        for group, scale, zeros in [
            (128, "bf16", False),
            (64, "fp16", False),
            (32, "bf16", True),
            (128, "fp16", True),
            (16, "fp32", True),
        ]
    ),
    Packing.usual("fp8-block"),
    Packing("fp8-block", 128, "bf16"),
    Packing("fp8-block", 128, "fp16"),
    Packing.usual("mxfp4"),
]
