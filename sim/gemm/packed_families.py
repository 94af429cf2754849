"""The schedules that suit quantised weights. They come in no order of preference: the simulator picks among them."""

from collections.abc import Iterator
from itertools import product

from pipelens.sim.gemv.builtin import packed_direct, packed_folded, packed_ring, packed_wgmma
from pipelens.sim.gemv.packing import CODE_TYPES
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.schedule import GEMV_ROWS, Schedule, Tiling
from pipelens.sim.kernel.layout import (
    FOLDS,
    MMA_COLUMNS,
    MMA_ROWS,
    PACKED_K,
    WGMMA_MOST_COLUMNS,
    WGMMA_ROWS,
    folded_rows,
)
from pipelens.sim.kernel.plan import STAGING_BYTES
from pipelens.sim.kernel.tensor import BITS, ceil_div
from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.ops import WARP, WARPGROUP_WARPS

_MOST_FOLDED_M = 2
"""With four rows, the registers that A takes cost more than a ring's handoffs."""
_FOLDED_SHAPES = ((16, 1), (16, 2), (8, 1), (8, 2))
"""Warps, and the KB of codes that each asks for at once."""
_RING_STAGE_BYTES, _RING_DEPTH = 16384, 3
"""The codes of one stage of all an SM's blocks, and the stages. With more in flight, kernels measured slower."""
_RING_LEAST_WARPS, _RING_MOST_WARPS, _RING_MOST_BLOCKS = 4, 8, 8
_WGMMA_SHAPES = ((1, 2, 64), (1, 1, 128), (2, 1, 64), (2, 1, 128), (2, 1, 192), (2, 1, 256), (4, 1, 64))
"""Pieces of 64 rows, the warpgroups that share the K of each, and the most rows of A."""
_MOST_DEPTH = 5
_SPARE_LDS_BYTES = 1024
_DIRECT_TILES = ((32, 256, 512), (64, 256, 256), (128, 256, 128))
"""rows, threads and tile_k."""
_MOST_OF_A = 8192
"""The elements of A in such a tile. The addresses for copying more would not fit in registers."""


def packed_candidates(problem: Problem, machine: Machine, *, by_tma: bool) -> list[Schedule]:
    """`packed-folded`, and as M grows `packed-ring` and `packed-wgmma`, or without TMA `packed-direct`.

    Some may not fit the card.
    """
    if problem.m <= (_MOST_FOLDED_M if by_tma else max(FOLDS)):
        # A norm in fp16 reads A once before the loop, while only a ring's producer can start on the weights.
        return [*_folded(problem), *(_rings(problem, machine) if by_tma and problem.fused.norm == "fp16" else ())]
    if not by_tma:
        tile_m = _filled(problem.m, WGMMA_ROWS)
        return [
            packed_direct(Tiling(*tile, tile_m=tile_m), 2) for tile in _DIRECT_TILES if tile_m * tile[2] <= _MOST_OF_A
        ]
    if problem.m <= GEMV_ROWS:
        return list(_rings(problem, machine))
    depths = {tiling: _depth(tiling, problem, machine) for tiling in _wgmma_tilings(problem, machine)}
    return [packed_wgmma(tiling, depth) for tiling, depth in depths.items() if depth > 1]


def _filled(m: int, most: int) -> int:
    """The tile_m that covers M evenly, in as few tiles as it can."""
    return ceil_div(m, ceil_div(m, most) * MMA_COLUMNS) * MMA_COLUMNS


def _folded(problem: Problem) -> Iterator[Schedule]:
    """Blocks of one strip, or of a gate's pair. More warps hide the latency better than more depth does."""
    strips, tile_m = 2 if problem.fused.gate else 1, folded_rows(problem.m)
    for warps, kilobytes in _FOLDED_SHAPES:
        if groups := 4 * kilobytes // BITS[CODE_TYPES[problem.b_dtype]]:
            tile_k = PACKED_K * groups * warps // strips
            yield packed_folded(Tiling(MMA_ROWS * strips, WARP * warps, tile_k, tile_m=tile_m), 1)


def _rings(problem: Problem, machine: Machine) -> Iterator[Schedule]:
    """Blocks of one or two strips, if an SM can hold all that it gets, and blocks of which it gets just two."""
    strip_k_bytes = MMA_ROWS * BITS[CODE_TYPES[problem.b_dtype]] // 8
    of_an_sm = ceil_div(problem.n, MMA_ROWS * machine.sm.count)
    halves = min(_RING_MOST_WARPS, ceil_div(of_an_sm, 2))
    # A gate needs an even number, and rounding up can cost a second block its worth. One block then takes them all.
    large = {halves}
    if problem.fused.gate:
        large = {strips + strips % 2 for strips in (halves, min(2 * _RING_MOST_WARPS, of_an_sm))}
    for strips in sorted({2, *large} if problem.fused.gate else {1, 2, *large}):
        blocks = ceil_div(of_an_sm, strips)
        if strips in large or (blocks <= _RING_MOST_BLOCKS and strips <= of_an_sm):
            unit_bytes = blocks * strips * strip_k_bytes * PACKED_K
            fitting = 1 << max(1, _RING_STAGE_BYTES // unit_bytes).bit_length() - 1
            units = min(_RING_MOST_WARPS, max(fitting, _RING_LEAST_WARPS // strips))
            most = _RING_LEAST_WARPS if min(blocks, strips) > 1 else _RING_MOST_WARPS
            warps = strips * min(units, max(1, most // strips))
            tiling = Tiling(
                MMA_ROWS * strips, WARP * (1 + warps), PACKED_K * units, tile_m=_filled(problem.m, GEMV_ROWS)
            )
            yield packed_ring(tiling, _RING_DEPTH - (2 * units * unit_bytes > 3 * _RING_STAGE_BYTES))


def _wgmma_tilings(problem: Problem, machine: Machine) -> Iterator[Tiling]:
    """Two warpgroups, or one. Tiles for few rows of A are twice as long, so that they outlast the waits round them."""
    for pieces, k_units, most in _WGMMA_SHAPES:
        tile_m, rows = _filled(problem.m, most), WGMMA_ROWS * pieces
        threads = WARP * WARPGROUP_WARPS * (1 + min(2, pieces * k_units))
        jobs = ceil_div(problem.m, tile_m) * ceil_div(problem.n, rows)
        is_long = tile_m * k_units <= WGMMA_ROWS and pieces <= 2 and jobs <= machine.sm.count
        tile_k = k_units * PACKED_K * (1 + is_long)
        if jobs <= machine.sm.count or pieces > 1:
            yield Tiling(rows, threads, tile_k, tile_m=tile_m)
        if 2 * jobs <= machine.sm.count and problem.k >= 4 * tile_k:
            yield Tiling(rows, threads, tile_k, tile_m=tile_m, split_k=2)
        if jobs > machine.sm.count and pieces == 2 and WGMMA_ROWS < tile_m <= 2 * WGMMA_ROWS:
            yield Tiling(rows, threads, tile_k, tile_m=tile_m, persistent=True)


def _depth(tiling: Tiling, problem: Problem, machine: Machine) -> int:
    """As many stages as fit beside what the results need."""
    assert problem.packing
    stage = 2 * tiling.tile_m * tiling.tile_k + problem.packing.nbytes(tiling.rows, tiling.tile_k) + _SPARE_LDS_BYTES
    sums = 4 * tiling.tile_m * tiling.rows
    shares_k = tiling.rows == WGMMA_ROWS and tiling.threads > 2 * WARP * WARPGROUP_WARPS
    results = (
        sums * shares_k + sums // 2 * (tiling.split_k > 1) + 2 * WARPGROUP_WARPS * STAGING_BYTES * tiling.persistent
    )
    return min(_MOST_DEPTH, (machine.lds.bytes_per_block - _SPARE_LDS_BYTES - results) // stage)


def packed_tilings(tiling: Tiling, problem: Problem) -> Iterator[dict[str, int]]:
    """Changes to try on a user's tiling. Its threads stay, and a folded one stays folded."""
    heights, lengths = {tiling.tile_m, _filled(problem.m, WGMMA_MOST_COLUMNS)}, [128, 256, 512, 1024]
    if tiling.tile_m in FOLDS:
        heights, lengths = {folded_rows(problem.m)}, [*lengths, 2048, 4096]
    for tile_m, rows, tile_k, split in product(heights, (16, 32, 64, 128), lengths, (1, 2)):
        if split == 1 or not tiling.persistent:
            yield {"tile_m": tile_m, "rows": rows, "tile_k": tile_k, "split_k": split}
