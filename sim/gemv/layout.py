"""How the threads of a block share a tile when they multiply it."""

from dataclasses import dataclass
from enum import StrEnum
from math import gcd

from pipelens.sim.gemv.problem import ELEMENT_BYTES, VECTOR_BYTES, Problem
from pipelens.sim.gemv.schedule import WARP, Tiling

MMA_ROWS = 8
"""The weight rows of one m16n8k16 instruction; four lanes share each of them."""
MMA_LANES = WARP // MMA_ROWS


class Arrangement(StrEnum):
    """Which way neighbouring lanes lie. Loads are coalesced when they follow B's contiguous dimension."""

    ALONG_K = "AlongK"
    ALONG_N = "AlongN"
    TENSOR_CORES = "TensorCores"


@dataclass(frozen=True)
class Layout:
    """The threads form `groups` teams of `lanes`. A team owns some outputs, and its lanes share K.

    A *cell* is the finest slice into which the body cuts a tile. In each of a cell's `passes`, a thread multiplies
    `run` consecutive elements of K, for `own_rows` outputs and `own_m` rows of A.
    """

    arrangement: Arrangement
    tile_m: int
    cells: int
    groups: int
    lanes: int
    passes: int
    run: int
    own_rows: int
    own_m: int

    @property
    def lanes_in_warp(self) -> int:
        """The lanes of a team that sit in one warp, and so can add up their sums without LDS."""
        if self.arrangement is Arrangement.TENSOR_CORES:
            return MMA_LANES
        return min(self.lanes, WARP) if self.arrangement is Arrangement.ALONG_K else max(1, WARP // self.groups)

    @property
    def parts(self) -> int:
        """The warps that each hold a part of one output's sum."""
        return self.lanes // self.lanes_in_warp

    @property
    def teams(self) -> int:
        """How many threads load each element of A. The eight teams of a warp of MMAs each load another row."""
        return self.groups // MMA_ROWS if self.arrangement is Arrangement.TENSOR_CORES else self.groups

    @property
    def reading_warps(self) -> int:
        """How many warps read each element of A. Teams in one warp share a read, which LDS broadcasts."""
        return self.groups * self.lanes_in_warp // WARP

    @property
    def accumulators(self) -> int:
        """Registers that hold a thread's sums."""
        return self.own_rows * (4 if self.arrangement is Arrangement.TENSOR_CORES else self.own_m)


def lay_out(tiling: Tiling, problem: Problem, cells: int, tensor_cores: bool) -> Layout:
    """Arrange the threads, or raise ValueError if the tiling cannot be shared evenly."""
    vector = min(tiling.vector or VECTOR_BYTES, problem.b_vector)
    if tensor_cores:
        return _on_tensor_cores(tiling, problem, cells)
    if problem.transpose_b:
        return _along_k(tiling, cells, vector)
    return _along_n(tiling, problem, cells, gcd(vector, tiling.rows))


def _along_k(tiling: Tiling, cells: int, vector: int) -> Layout:
    vectors = _pieces_of_cell(tiling, cells, vector, f"loads of {vector} elements")
    lanes = gcd(vectors, tiling.threads)
    if lanes % WARP:
        lanes = gcd(lanes, WARP)
    groups = tiling.threads // lanes
    own_rows = -(-tiling.rows // groups)
    return Layout(
        Arrangement.ALONG_K, tiling.tile_m, cells, groups, lanes, vectors // lanes, vector, own_rows, tiling.tile_m
    )


def _along_n(tiling: Tiling, problem: Problem, cells: int, vector: int) -> Layout:
    groups = tiling.rows // vector
    if tiling.threads % groups or (groups % WARP and WARP % groups):
        raise ValueError(
            f"with B stored (K, N), {tiling.rows} rows make {groups} loads of {vector}, which {tiling.threads} "
            f"threads cannot share: make rows a power of two, at most {tiling.threads * vector}"
        )
    lanes = tiling.threads // groups
    own_k = _pieces_of_cell(tiling, cells, lanes, f"the {lanes} threads that share K")
    run = gcd(own_k, VECTOR_BYTES // ELEMENT_BYTES[problem.a_dtype])
    return Layout(Arrangement.ALONG_N, tiling.tile_m, cells, groups, lanes, own_k // run, run, vector, tiling.tile_m)


def suits_tensor_cores(problem: Problem) -> bool:
    """Whether MMAs can compute the product without rounding an operand."""
    types = {problem.a_dtype, problem.b_dtype}
    return problem.transpose_b and "fp32" not in types and types != {"fp16", "bf16"}


def _on_tensor_cores(tiling: Tiling, problem: Problem, cells: int) -> Layout:
    if not suits_tensor_cores(problem):
        raise ValueError(
            "MMA needs B stored (N, K), and operands that are both bf16 or both fp16, either of which may be fp8 "
            f"instead: use FMA for {problem}"
        )
    if tiling.rows % MMA_ROWS:
        raise ValueError(f"MMA multiplies {MMA_ROWS} rows at a time: make rows a multiple of it, not {tiling.rows}")
    vector = problem.b_vector
    quads = _pieces_of_cell(tiling, cells, vector * MMA_LANES, f"a warp's step of {vector * MMA_LANES} elements")
    warps_along_k = gcd(quads, tiling.threads // WARP)
    lanes = warps_along_k * MMA_LANES
    groups = tiling.threads // lanes
    own_m = 1 if problem.m <= MMA_ROWS else 2
    own_rows = -(-tiling.rows // groups)
    passes = quads // warps_along_k
    return Layout(Arrangement.TENSOR_CORES, own_m * MMA_ROWS, cells, groups, lanes, passes, vector, own_rows, own_m)


def _pieces_of_cell(tiling: Tiling, cells: int, piece: int, what: str) -> int:
    if tiling.tile_k % (cells * piece):
        slices = f" cut into {cells} slices" if cells > 1 else ""
        raise ValueError(
            f"tile_k={tiling.tile_k}{slices} does not divide among {what}: make it a multiple of {cells * piece}"
        )
    return tiling.tile_k // (cells * piece)
