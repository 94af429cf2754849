"""Where Triton's code costs something else than the code that pipelens generates."""

from functools import cached_property

from pipelens.sim.costs import machine_code
from pipelens.sim.costs.kernel.footprint import KernelFootprint, Moved
from pipelens.sim.costs.kernel.instructions import KernelCosts
from pipelens.sim.costs.kernel.stretch import Cost
from pipelens.sim.costs.machine_code import Code
from pipelens.sim.engine.actions import LDS
from pipelens.sim.gemv.plan import LINE_BYTES
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.pipeline.ops import WARP, Role
from pipelens.sim.triton.loop import TritonPlan
from pipelens.sim.triton.matmul import DIVISIBILITY, Factor

# These come from the disassembly, and none from a time. `benchmarks/triton_facts.py` fits the first seven again.
SET_UP = Code(159, 344)
"""The divisions that find a block's tile in its group."""
POINTER = Code(14.6, 18.3)
"""The first address of each of a thread's loads, with the remainder that wraps it into the matrix."""
LOOP = Code(44, 84)
LOAD = Code(3.1, 8.9)
"""A load or a copy, and advancing its own 64-bit pointer."""
WGMMA = Code(2.1, 1.9)
FINISH = Code(27, 59)
SUM = Code(1.5, 2.4)
"""Rounding an accumulator, passing it through LDS, and its share of a whole vector's store."""
NARROW_STORE = Code(6, 8)
"""A store of one element, with its own address and mask."""


class TritonFootprint(KernelFootprint):
    """How Triton's launch sits on a machine."""

    miss_bytes = 64
    """Its loads do not ask L2 for the whole line, so they get the least that DRAM sends."""

    def warpgroups_of(self, role: Role) -> int:
        """Two barriers in every step hold all the warps together, so one process stands for them."""
        return 1

    @cached_property
    def moved(self) -> dict[int, Moved]:
        """Rows past a matrix's edge wrap round to its start, so tiles are loaded whole, though DRAM brings no more."""
        return {
            op: moved._replace(existing=1.0, from_dram=moved.from_dram * moved.existing)
            if self.plan.demands[op].global_read_bytes
            else moved
            for op, moved in super().moved.items()
        }


class TritonCosts(KernelCosts):
    """The tensor cores and the frags cost what they do in any kernel. The instructions around them are Triton's."""

    def __init__(self, footprint: KernelFootprint, clock_ghz: float) -> None:
        super().__init__(footprint, clock_ghz)
        assert isinstance(footprint.plan, TritonPlan)
        self.matmul = footprint.plan.matmul

    def set_up(self, role: Role) -> Cost:
        """Finding the block's tile and its addresses."""
        pointers = sum(factor.loads for factor in self.matmul.factors.values())
        return self._of_each_warp((1, SET_UP), (pointers, POINTER))

    def loop(self, role: Role) -> Cost:
        """Counting a step, finding its slots, describing them to each wgmma, and reading back spills."""
        spilled, wgmmas = self.matmul.spilled, self.matmul.instructions * self.matmul.uses_wgmma
        return self._of_each_warp((1, LOOP), (wgmmas, WGMMA), (spilled, machine_code.LOAD), passes=spilled)

    @property
    def wgmma_issue_cycles(self) -> float:
        """Issuing them is counted with the loop."""
        return 0.0

    def _op(self, op: int) -> Cost:
        kernel = self.footprint.plan.kernel
        tag, tensor = kernel.flow.ops[op].tag, kernel.operands[op].reads[0]
        if tag == Op.STORE_GLOBAL:
            return self._result()
        if tag not in (Op.LOAD_LDS, Op.LOAD_REG, Op.STORE_LDS):
            return super()._op(op)
        factor = self.matmul.factors[tensor.name]
        if tag == Op.LOAD_LDS:
            return self._copies(factor)
        code = LOAD if tag == Op.LOAD_REG else machine_code.STORE
        return self._of_each_warp((factor.loads, code), passes=_passes(factor.loads, factor.load_bytes))

    def _copies(self, factor: Factor) -> Cost:
        """Beside wgmmas, all warps issue a tile's copies in one burst, which lasts until L1 has taken the last.

        The load itself is what keeps LDS busy. Beside mma.sync, ptxas spreads the copies among the products.
        """
        cost = self._of_each_warp((factor.loads, LOAD))
        burst = LDS, 0.0, factor.tile_bytes / self.machine.lds.bytes_per_cycle
        return cost._replace(demands=(*cost.demands, burst)) if self.matmul.uses_wgmma else cost

    def _result(self) -> Cost:
        matmul, (stores, store_bytes) = self.matmul, self.matmul.stores
        barriers = 2 * matmul.store_rounds - 1, Code(0, self.barrier_cycles(self.footprint.warps))
        narrow = stores * bool(matmul.problem.n % DIVISIBILITY), NARROW_STORE
        through_lds = 2 * stores * store_bytes * WARP / LINE_BYTES
        return self._of_each_warp((1, FINISH), (matmul.sums, SUM), barriers, narrow, passes=through_lds)

    def _of_each_warp(self, *parts: tuple[float, Code], passes: float = 0.0) -> Cost:
        """Every warp runs these pieces of code, and moves so many lines through LDS or L1."""
        warps, role = self.footprint.warps, self.footprint.program.roles[0]
        lds = warps * passes * LINE_BYTES / self.machine.lds.bytes_per_cycle
        return self._cost(role, [(warps * count, code) for count, code in parts], lds=lds)


def _passes(accesses: int, nbytes: int) -> float:
    """A warp's access takes a pass for each line, and a whole one for less."""
    return accesses * max(1.0, WARP * nbytes / LINE_BYTES)
