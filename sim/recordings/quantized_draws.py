"""Seeded random problems and schedules for quantised weights. The simulator has no say in them."""

from collections.abc import Callable, Sequence
from random import Random

from pipelens.sim.gemv.builtin import packed_direct, packed_folded, packed_ring, packed_wgmma
from pipelens.sim.gemv.packing import Packing
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.schedule import Schedule, Tiling
from pipelens.sim.kernel.layout import MMA_COLUMNS, MMA_ROWS, PACKED_K, WGMMA_ROWS, folded_rows
from pipelens.sim.pipeline.ops import WARP, WARPGROUP_WARPS
from pipelens.sim.recordings.gemm_draws import LAUNCHES, Layer, draw_fitting

_ANY_M = {
    "packed-ring": (1, 1, 1, 1, 1, 2, 3, 4, 8, 8, 12, 16, 16, 32),
    "packed-wgmma": (16, 24, 32, 48, 64, 64, 100, 128, 200, 256, 512, 1000, 1024, 2048, 2048),
    "packed-direct": (1, 1, 1, 4, 8, 16, 32, 64, 256),
    "packed-folded": (1, 1, 1, 1, 2, 2, 3, 4, 4, 8),
}


def _tile_m(rng: Random, problem: Problem, sizes: Sequence[int]) -> int:
    """From an eighth of M, if the sizes reach that far, to twice M."""
    least, most = min(problem.m // 8, sizes[-1]), max(MMA_COLUMNS, 2 * problem.m)
    return rng.choice([size for size in sizes if least <= size <= most])


def _sharing_warps(rng: Random, problem: Problem, producers: int, tiles_m: Sequence[int]) -> Tiling:
    """For `mma.sync`: some warps side by side along N, times some along K."""
    across, along = rng.choice(((1, 4), (1, 8), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1), (2, 1), (3, 2)))
    return Tiling(
        MMA_ROWS * across * rng.choice((1, 1, 2)),
        WARP * (producers + across * along),
        PACKED_K * along * rng.choice((1, 1, 2)),
        tile_m=_tile_m(rng, problem, tiles_m),
        split_k=rng.choice((1, 1, 1, 2, 4)),
    )


def _draw_ring(rng: Random, problem: Problem) -> Schedule:
    return packed_ring(_sharing_warps(rng, problem, 1, (8, 16)), rng.choice((1, 2, 2, 3, 3, 4, 6, 8)))


def _draw_direct(rng: Random, problem: Problem) -> Schedule:
    return packed_direct(_sharing_warps(rng, problem, 0, (8, 16, 32, 64)), rng.choice((1, 2, 2, 3, 4)))


def _draw_folded(rng: Random, problem: Problem) -> Schedule:
    across, along = rng.choice(((1, 4), (1, 8), (1, 8), (1, 16), (2, 2), (2, 4), (2, 8), (4, 1), (4, 2)))
    tiling = Tiling(
        MMA_ROWS * across,
        WARP * across * along,
        PACKED_K * along * rng.choice((1, 1, 2)),
        tile_m=folded_rows(problem.m),
        split_k=rng.choice((1, 1, 1, 1, 2)),
    )
    return packed_folded(tiling, rng.choice((1, 2, 2, 3, 4)))


def _draw_wgmma(rng: Random, problem: Problem) -> Schedule:
    across, along = rng.choice(((1, 1), (1, 2), (2, 1), (2, 1)))
    split_k = rng.choice((1, 1, 2, 4)) if problem.m <= 256 else 1
    tiling = Tiling(
        WGMMA_ROWS * across * rng.choice((1, 1, 2)),
        WARP * WARPGROUP_WARPS * (1 + across * along),
        PACKED_K * along * rng.choice((1, 1, 2)),
        tile_m=_tile_m(rng, problem, (16, 32, 64, 128, 192, 256)),
        split_k=split_k,
        persistent=split_k == 1 and rng.random() < 0.4,
    )
    return packed_wgmma(tiling, rng.choice((2, 3, 3, 4, 5)))


FAMILIES: dict[str, Callable[[Random, Problem], Schedule]] = {
    "packed-ring": _draw_ring,
    "packed-wgmma": _draw_wgmma,
    "packed-direct": _draw_direct,
    "packed-folded": _draw_folded,
}


def _draw_packing(rng: Random, format: str) -> Packing:
    """Half of the integers have the groups, the fp16 scales and perhaps the zeros of GPTQ and AWQ."""
    if format not in ("int4", "int8") or rng.random() < 0.5:
        return Packing.usual(format)
    return Packing(format, rng.choice((128, 128, 64, 32)), "fp16", rng.random() < 0.5)


def draw_case(seed: str, family: str, format: str, layers: Sequence[Layer]) -> tuple[Schedule, Problem]:
    """A schedule of `family`, good or bad, and a problem with weights in `format` that it serves."""

    def draw_problem(rng: Random) -> Problem:
        shape, a = (rng.choice(_ANY_M[family]), *rng.choice(layers)), rng.choice(("bf16", "bf16", "fp16"))
        return Problem(*shape, a, format, a, True, *rng.choice(LAUNCHES), packing=_draw_packing(rng, format))

    return draw_fitting(Random(seed), family, draw_problem, FAMILIES[family])
