"""Which kernels can do a norm and a gate, and what a fusion adds to the plan of a GEMM."""

from dataclasses import dataclass, fields

from pipelens.sim.gemv.fused import FusedTile
from pipelens.sim.gemv.problem import VECTOR_BYTES, Problem
from pipelens.sim.gemv.schedule import GEMV_ROWS, Schedule
from pipelens.sim.kernel.layout import MMA_COLUMNS, MMA_ROWS, PACKED_K
from pipelens.sim.kernel.plan import KernelPlan
from pipelens.sim.kernel.registers import Registers
from pipelens.sim.kernel.tensor import ceil_div
from pipelens.sim.pipeline.ops import OpRole

PAIR_OF_STRIPS = 2 * MMA_ROWS
"""Quantised weights come in strips, and a block needs one of up's for each of the gate's."""
_MOST_STAGED_K = 32768
_NORM_REGISTERS = 8
"""For each eight rows of A, as ptxas allocates them."""
_APART = "do those two steps outside the product"


def fuses(problem: Problem) -> bool:
    """Whether the kernels that `gemv_gpu` chooses from can do all of a problem's fusion."""
    return problem.fused.is_elementwise or (problem.m <= GEMV_ROWS and _lacking(problem) is None)


def require_fuses(problem: Problem) -> None:
    """Refuse a problem unless it `fuses`."""
    require_fusable(problem)
    if not fuses(problem):
        raise ValueError(f"a fused norm or gate needs M of at most {GEMV_ROWS}, unlike {problem}: {_APART}")


def require_fusable(problem: Problem) -> None:
    """Refuse a fusion that no schedule can do."""
    if not problem.fused.is_elementwise and (need := _lacking(problem)):
        raise ValueError(f"a fused {need}, unlike {problem}: change that, or {_APART}")


def _lacking(problem: Problem) -> str | None:
    fused = problem.fused
    if not problem.transpose_b:
        return "norm or gate needs B stored (N, K)"
    if fused.norm and (fused.norm != problem.a_dtype or fused.norm == "fp8"):
        return f"norm needs A and norm_weight, which is {fused.norm}, to be both bf16, both fp16 or both fp32"
    if problem.packing and fused.norm and problem.k > _MOST_STAGED_K:
        return f"norm with quantised weights needs K of at most {_MOST_STAGED_K}"
    if problem.packing and fused.gate and problem.n % PAIR_OF_STRIPS:
        return f"gate with quantised weights needs N to be a multiple of {PAIR_OF_STRIPS}"
    return None


@dataclass(frozen=True, eq=False)
class FusedLaunch(KernelPlan):
    """The plan of a GEMM with a fusion."""

    problem: Problem
    fused_tile: FusedTile | None
    """None if the bias and the residual are added as an epilogue is, by whichever thread holds the sum."""

    @property
    def fused_offset(self) -> int:
        """Where the fused tile starts in LDS."""
        return ceil_div(self.lds.end, VECTOR_BYTES) * VECTOR_BYTES

    @property
    def lds_bytes(self) -> int:
        """The LDS that a block takes."""
        return self.fused_offset + self.fused_tile.lds_bytes if self.fused_tile else self.lds.end


def with_fusion(plan: KernelPlan, schedule: Schedule, problem: Problem) -> FusedLaunch:
    """The same launch with the problem's fusion, or ValueError if this schedule cannot do that."""
    require_fusable(problem)
    tile, fused = _tile_of(plan, schedule, problem), problem.fused
    if not tile and not fused.is_elementwise:
        raise ValueError(
            f"{schedule} cannot do a norm or a gate: use a GEMV or, for quantised weights, MMAs and a tile_m up to "
            "16 with neither multicast nor persistent blocks"
        )
    if fused.gate and schedule.tiling.rows % PAIR_OF_STRIPS:
        raise ValueError(f"{schedule} cannot do a gate, which pairs strips: make rows a multiple of {PAIR_OF_STRIPS}")
    plain = {field.name: getattr(plan, field.name) for field in fields(plan)}
    plain["registers"] = _registers(plan, tile)
    launch = FusedLaunch(**plain, problem=problem, fused_tile=tile)
    if launch.lds_bytes > plan.card.lds_per_block:
        raise ValueError(
            f"with its fusion {schedule} needs {launch.lds_bytes} bytes of LDS (shared memory) a block, and "
            f"{plan.card.name} allows {plan.card.lds_per_block}: lower the depth, or make the tile smaller"
        )
    return launch


def _registers(plan: KernelPlan, tile: FusedTile | None) -> Registers:
    """A norm keeps more of A live. Roles with budgets of their own already have all that there is."""
    at_launch, by_role = plan.registers
    if not tile or not tile.fused.norm or set(by_role) != {at_launch}:
        return plan.registers
    limit = plan.card.registers.limit(plan.kernel.threads, plan.card.warp_threads)
    needed = min(limit, at_launch + _NORM_REGISTERS * ceil_div(tile.tile_m, MMA_COLUMNS))
    return Registers(needed, (needed,) * len(by_role))


def _tile_of(plan: KernelPlan, schedule: Schedule, problem: Problem) -> FusedTile | None:
    tiling, ops = schedule.tiling, plan.kernel.flow.ops
    layout = plan.layout_of(next(index for index, op in enumerate(ops) if op.role is OpRole.COMPUTE))
    has_few_rows = tiling.tile_m <= GEMV_ROWS
    if not problem.packing or not has_few_rows or layout.wgmmas or tiling.persistent or plan.kernel.multicast > 1:
        return None
    is_staged = bool(problem.fused.norm) and layout.folds == 1  # Beside a folded A, the weight goes to registers.
    staged_k, parts = plan.tiles * tiling.tile_k * is_staged, layout.cuts.get("k", 1)
    tile = FusedTile(problem.fused, tiling.tile_m, tiling.rows, layout.threads, parts, tiling.split_k, True, staged_k)
    # Where a warp has more of a tile's K, a branch in the loop makes ptxas spill.
    return tile._replace(all_sum_squares=tile.sums_squares and (layout.part["k"] > PACKED_K or not is_staged))
