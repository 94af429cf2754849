"""The named GEMV kernels: which problems each serves, and with which schedules."""

from dataclasses import replace
from enum import IntEnum
from functools import lru_cache, partial

from pipelens.gpu.runtime.choices import gemm_schedule_for, remembered
from pipelens.sim.gemm.plan import suits_gemm
from pipelens.sim.gemv import families
from pipelens.sim.gemv.fusing import require_fuses
from pipelens.sim.gemv.layout import suits_tensor_cores
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.schedule import GEMV_ROWS, PDLLevel, Schedule
from pipelens.sim.machine import Machine
from pipelens.sim.tuning.search import choose

_MAX_MMA_M = 16
_MAX_OVERLAP_M = 16
"""Past this, kernels are ranked as at `ON`: overlap then counts for little, and simulating it can take seconds."""


class GEMVAlgorithm(IntEnum):
    """The kernels that `gemv_gpu_dispatch` can be told to run."""

    GEMV_KERNEL = 0
    """A warp for each output, with scalar loads."""
    GEMV_KERNEL_VECTOR = 1
    """A warp for each output, with 16-byte loads."""
    GEMV_SPLIT_K = 2
    """A block's warps share K; each weight serves `tile_m` rows of A."""
    GEVM_KERNEL_VECTOR = 3
    """B stored (K, N), with 16-byte loads, and K shared among a cluster of blocks."""
    GEVM_KERNEL = 4
    """B stored (K, N): 32 columns a block, with scalar loads."""
    MATMUL_NAIVE = 5
    """A thread for each output."""
    GEMM_MMA_CPASYNC = 6
    """Tensor cores."""


def objection(variant: GEMVAlgorithm, problem: Problem) -> str | None:
    """What `variant` needs and `problem` lacks, if anything. With N = 1, see `exchanges` first."""
    if problem.packing:
        return "plain weights"
    match variant:
        case GEMVAlgorithm.GEMV_KERNEL | GEMVAlgorithm.GEMV_KERNEL_VECTOR:
            if not (problem.n == 1 or (problem.m == 1 and problem.transpose_b)):
                return "N = 1, or M = 1 with B stored (N, K)"
        case GEMVAlgorithm.GEMV_SPLIT_K if not problem.transpose_b:
            return "B stored (N, K)"
        case GEMVAlgorithm.GEVM_KERNEL if problem.m > 1 or (problem.transpose_b and min(problem.n, problem.k) > 1):
            return "M = 1 with B stored (K, N)"
        case GEMVAlgorithm.GEVM_KERNEL_VECTOR if problem.transpose_b and min(problem.n, problem.k) > 1:
            return "B stored (K, N)"
        case GEMVAlgorithm.GEMM_MMA_CPASYNC if problem.m > _MAX_MMA_M or not suits_tensor_cores(problem):
            return f"M at most {_MAX_MMA_M}, B stored (N, K), and bf16, fp16 or fp8 operands, with no bf16 beside fp16"
    return None


def exchanges(variant: GEMVAlgorithm | None) -> bool:
    """Whether a product with N = 1 is computed transposed. That makes weights stored (N, K), which GEVM cannot take."""
    return variant not in (GEMVAlgorithm.GEVM_KERNEL_VECTOR, GEMVAlgorithm.GEVM_KERNEL)


def require_served(variant: GEMVAlgorithm, problem: Problem) -> None:
    """Refuse a problem that `variant` cannot serve, and name a variant that can."""
    if need := objection(variant, problem):
        other = GEMVAlgorithm.GEMV_SPLIT_K if problem.transpose_b else GEMVAlgorithm.GEVM_KERNEL_VECTOR
        remedy = "gemv_gpu" if problem.packing else f"{other.name}, or gemv_gpu"
        raise ValueError(f"{variant.name} needs {need}, so it cannot serve {problem}: use {remedy}")


def runs_as_gemm(problem: Problem) -> bool:
    """Whether `gemv_gpu` chooses among GEMM schedules, as it does for quantised weights at any M."""
    return suits_gemm(problem) and (problem.m > GEMV_ROWS or bool(problem.packing))


@lru_cache(maxsize=4096)
def schedule_for(variant: GEMVAlgorithm | None, problem: Problem, machine: Machine, tile_m: int = 1) -> Schedule:
    """The schedule that `variant` runs, or that `gemv_gpu` picks if it is None: the fastest in simulation."""
    require_fuses(problem)
    if variant is None and runs_as_gemm(problem) and (gemm := gemm_schedule_for(problem, machine)):
        return gemm
    return remembered(partial(_gemv_for, variant, problem, machine, tile_m), problem, machine, variant, tile_m)


def _gemv_for(variant: GEMVAlgorithm | None, problem: Problem, machine: Machine, tile_m: int) -> Schedule:
    if problem.fused and problem.pdl_level is PDLLevel.OVERLAP_AT_BEGINNING:
        # The simulator overlaps a kernel with copies of itself, where a few large blocks gain most. Between the unlike
        # kernels of a model, those lose more by leaving DRAM's order than they gain by starting early.
        problem = replace(problem, pdl_level=PDLLevel.ON, constant_weights=False)
    match variant:
        case None:
            candidates = families.fastest(problem, machine)
        case GEMVAlgorithm.GEMV_KERNEL:
            return families.warp_per_output(problem, vector=1)
        case GEMVAlgorithm.GEVM_KERNEL:
            return families.warp_per_k()
        case GEMVAlgorithm.MATMUL_NAIVE:
            return families.thread_per_output()
        case GEMVAlgorithm.GEMV_KERNEL_VECTOR:
            return families.warp_per_output(problem)
        case GEMVAlgorithm.GEMV_SPLIT_K:
            candidates = families.along_k(problem, machine, tile_m)
        case GEMVAlgorithm.GEVM_KERNEL_VECTOR:
            candidates = families.along_n(problem, machine)
        case GEMVAlgorithm.GEMM_MMA_CPASYNC:
            candidates = families.on_tensor_cores(problem, machine)
    if problem.m > _MAX_OVERLAP_M and problem.pdl_level is PDLLevel.OVERLAP_AT_BEGINNING:
        problem = replace(problem, pdl_level=PDLLevel.ON)
    try:
        return choose(candidates, problem, machine)
    except ValueError:
        if not problem.transpose_b or variant not in (None, GEMVAlgorithm.GEMV_SPLIT_K):
            raise
    return choose(families.frugal(problem, machine, None if variant is None else tile_m), problem, machine)
