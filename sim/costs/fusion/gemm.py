"""A GEMM with a fusion. Kernels for quantised weights are GEMMs, however few rows A has."""

from collections import defaultdict
from functools import cached_property

from pipelens.sim.costs import machine_code as code
from pipelens.sim.costs.fusion.tile import ADDEND, Extra, finishing, l2_cycles, starting
from pipelens.sim.costs.kernel.footprint import KernelFootprint, Moved
from pipelens.sim.costs.kernel.instructions import MMA_FLOP, KernelCosts
from pipelens.sim.costs.kernel.packed import PackedCosts, unfused_costs
from pipelens.sim.costs.kernel.stretch import Cost
from pipelens.sim.engine.actions import ISSUE
from pipelens.sim.gemv.fused import FusedTile
from pipelens.sim.gemv.fusing import FusedLaunch
from pipelens.sim.gemv.ops import A
from pipelens.sim.gemv.plan import LINE_BYTES
from pipelens.sim.gemv.problem import VECTOR_BYTES, Problem
from pipelens.sim.kernel.layout import MMA_COLUMNS
from pipelens.sim.kernel.plan import KernelPlan
from pipelens.sim.kernel.tensor import ceil_div
from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.ops import OpRole, Role

_STEP_K = 16
_SUMS_AT_ONCE = 32
"""A thread loads the addends of so many sums before it stores any."""
_STAGED_AT_ONCE = 4
_LINES_OF_A_FOLDED_ROW = 2


def gemm_footprint(plan: KernelPlan, problem: Problem, machine: Machine) -> KernelFootprint:
    """That of any GEMM."""
    if isinstance(plan, FusedLaunch):
        return _FusedFootprint(plan, machine)
    return KernelFootprint(plan, machine, problem.pdl_level, problem.weights_in_l2)


def kernel_costs(footprint: KernelFootprint, clock_ghz: float) -> KernelCosts:
    """Those of any kernel."""
    if isinstance(footprint.plan, FusedLaunch):
        costs = _FusedPackedCosts if footprint.plan.kernel.packed else _FusedCosts
        return costs(footprint, clock_ghz, footprint.plan)
    return unfused_costs(footprint, clock_ghz)


class _FusedFootprint(KernelFootprint):
    def __init__(self, plan: FusedLaunch, machine: Machine) -> None:
        self.problem = problem = plan.problem
        super().__init__(plan, machine, problem.pdl_level, problem.weights_in_l2)
        self.input_bytes, self.output_bytes = self.input_bytes + problem.fused_bytes, problem.c_bytes

    @cached_property
    def moved(self) -> dict[int, Moved]:
        """A gate halves what is stored."""
        demands, share = self.plan.demands, self.problem.c_columns / self.problem.n
        return {
            op: moved._replace(nbytes=moved.nbytes * share) if demands[op].global_write_bytes else moved
            for op, moved in super().moved.items()
        }

    @property
    def l2_read_bytes(self) -> float:
        return super().l2_read_bytes + self.problem.fused_bytes

    @property
    def dram_read_bytes(self) -> float:
        return super().dram_read_bytes + self.problem.fused_bytes * (not self.cached)


class _FusedCosts(KernelCosts):
    def __init__(self, footprint: KernelFootprint, clock_ghz: float, launch: FusedLaunch) -> None:
        super().__init__(footprint, clock_ghz)
        self.launch, self.problem, self.tile = launch, launch.problem, launch.fused_tile

    def _plus(self, cost: Cost, role: Role, extra: Extra, mmas: float = 0) -> Cost:
        """A wait takes a warp's time, and no unit's."""
        warps, machine = self.footprint.warps_of(role), self.machine
        lds = warps * extra.passes * LINE_BYTES / machine.lds.bytes_per_cycle
        tensor = warps * mmas * MMA_FLOP / machine.compute.mma_flop_per_cycle
        more = self._cost(role, [(warps * count, part) for count, part in extra.parts], lds=lds, tensor=tensor)
        return _joined(cost, more, extra.delay)

    def set_up(self, role: Role) -> Cost:
        """The warps that multiply stage the norm's weight, while the first tiles are on their way."""
        cost = super().set_up(role)
        if not self.tile or not self.launch.layouts[role].on_tensor_cores:
            return cost
        chunks = ceil_div(2 * self.tile.staged_k, VECTOR_BYTES * self.tile.threads)
        waiting = ceil_div(chunks, _STAGED_AT_ONCE) * l2_cycles(self.machine)
        staging = Extra([(chunks, code.LOAD), (4 * chunks, code.STORE)], waiting, 8 * chunks)
        return self._plus(self._plus(cost, role, staging), role, starting(self.tile, self.problem, self.machine))

    def _op(self, op: int) -> Cost:
        cost, role, kind = super()._op(op), self.footprint.role_of(op), self.launch.kernel.flow.ops[op].role
        if kind is OpRole.GLOBAL_STORE:
            extra = finishing(self.tile, self.problem, self.machine) if self.tile else self._addends(op)
            return self._plus(cost, role, extra)
        if kind is OpRole.COMPUTE and self.tile and self.tile.fused.norm:
            return self._plus(cost, role, *self._normalizing(op, self.tile))
        return cost

    def _normalizing(self, op: int, tile: FusedTile) -> tuple[Extra, float]:
        """The weight's reads and products, and the MMAs that add up the squares, for the average warp."""
        layout, issue = self.launch.layout_of(op), self.machine.compute.mma_issue_cycles
        steps = float(layout.part["k"] * self.launch.kernel.flow.effects[op].share) / _STEP_K / layout.folds
        fragments = steps * ceil_div(tile.tile_m, MMA_COLUMNS)
        mmas = fragments * tile.sums_squares / (1 if tile.all_sum_squares else layout.cuts["n"])
        products = 2 * fragments * (1 + tile.prescales)
        reads = steps / 2 if tile.staged_k else 0
        parts = [(reads, code.FRAG), (products, code.FMA), (mmas, code.Code(issue, issue))]
        return Extra(parts, passes=reads), mmas

    def _addends(self, op: int) -> Extra:
        """Threads load those of their own sums, and stall for each batch. A column's two rows share its bias."""
        launch, machine, fused = self.launch, self.machine, self.problem.fused
        sums = launch.layout_of(op).held(launch.kernel.tensors["C"]) / launch.kernel.split
        loads = sums * (bool(fused.bias) / 2 + bool(fused.residual))
        rate_gb_s = machine.l2.bandwidth_gb_s if self.footprint.cached else machine.dram.bandwidth_gb_s
        waves = ceil_div(self.footprint.blocks_per_sm, self.footprint.resident)
        moving = self.problem.fused_bytes / waves / rate_gb_s * self.clock_ghz
        waiting = ceil_div(round(sums), _SUMS_AT_ONCE) * l2_cycles(machine)
        return Extra([(loads, ADDEND)], max(moving, waiting), 2 * loads)


class _FusedPackedCosts(_FusedCosts, PackedCosts):
    def _op(self, op: int) -> Cost:
        """Beside a folded A, the norm's weight is loaded as one more row."""
        cost, description = super()._op(op), self.launch.kernel.flow.ops[op]
        loads_a = description.role is OpRole.GLOBAL_LOAD and description.channel == A
        if loads_a and self.problem.fused.norm and self.launch.layout_of(op).folds > 1:
            return _joined(cost, self.loading(op, _LINES_OF_A_FOLDED_ROW))
        return cost


def _joined(cost: Cost, more: Cost, delay: float = 0.0) -> Cost:
    busy, alone = defaultdict[int, float](float), defaultdict(float, {ISSUE: delay})
    for unit, cycles, own in (*cost.demands, *more.demands):
        busy[unit] += cycles
        alone[unit] += own
    return cost._replace(demands=tuple((unit, busy[unit], own) for unit, own in alone.items()))
