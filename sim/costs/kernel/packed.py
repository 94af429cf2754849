"""The costs of kernels for quantised weights, whose instructions limit them as often as their bytes do.

The sizes of the pieces of code were read from the disassembly, and then fitted to the development recordings' times.
"""

from math import lcm, log2, prod

from pipelens.sim.costs.kernel.footprint import KernelFootprint
from pipelens.sim.costs.kernel.instructions import KernelCosts
from pipelens.sim.costs.kernel.stretch import Cost
from pipelens.sim.costs.kernel.weaving import pooled, unqueued, with_late_release
from pipelens.sim.costs.machine_code import Code
from pipelens.sim.engine.actions import ISSUE, Action
from pipelens.sim.kernel.layout import MMA_COLUMNS, MMA_ROWS, PACKED_K
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.kernel.tensor import Tensor, ceil_div
from pipelens.sim.pipeline.buffers import Space
from pipelens.sim.pipeline.ops import WARP, WARPGROUP_WARPS, Role
from pipelens.sim.pipeline.program import Program, Step

FOLDED_SET_UP = Code(40, 120)
"""All that a warp of a folded kernel runs before its first load."""

DEQUANTIZING = Code(1.2, 1.4)
"""Each instruction that `dequantizing` counts. Most take a pipe that accepts a warp only every other cycle."""
FOLDED_DEQUANTIZING = Code(1.4, 2.0)
"""The same in a folded kernel, which also picks out each stretch's sums."""
_FP4_SHARE = 0.87
"""Of the instructions that are counted for MXFP4, those that are left when ptxas has merged shifts and masks."""
EXPONENT = Code(0.25, 10)
"""Turning one of MXFP4's scales into a number, in each fold."""
SCALE = Code(1.6, 1.5)
"""Picking a scale or a zero out of its word."""
FRAG = Code(1.2, 1.5)
LOAD = Code(4.7, 12)
GUARD = Code(2.8, 4.2)
"""What a load gains if the last tile overhangs K: a comparison, and zeros for its registers."""
COPY = Code(7.7, 17)

CONSUMER_STEP = Code(78, 52)
"""Finding the slots and phases of a step, and the addresses in them."""
PRODUCER_STEP = Code(13, 55)
BARRIER_STEP = Code(10, 78)
FOLDED_STEP = Code(0, 8.4)

PARTIAL_SUMS = Code(5.3, 9.4)
"""Reading a *quad*, 16 by 8 sums, that another warp has put into LDS, and adding it."""
RESULT = Code(20, 49)
"""Finding where a warp's results go."""

WGMMA_HOLD, LONE_WGMMA_HOLD = 0.71, 0.35
"""The share of its time for which a wgmma keeps its schedulers from dequantising; and with one warpgroup only."""

_WORD_BYTES, _VECTOR_WORDS = 4, 4
_QUAD_BYTES = _WORD_BYTES * MMA_ROWS * MMA_COLUMNS


def unfused_costs(footprint: KernelFootprint, clock_ghz: float) -> KernelCosts:
    """Those of any kernel, leaving out its fusion."""
    return (PackedCosts if footprint.plan.kernel.packed else KernelCosts)(footprint, clock_ghz)


class PackedCosts(KernelCosts):
    """Counts what each warp runs."""

    loads_leave_together = True  # Else the scales and A would queue behind all blocks' codes.

    def __init__(self, footprint: KernelFootprint, clock_ghz: float) -> None:
        super().__init__(footprint, clock_ghz)
        plan, kernel = footprint.plan, footprint.plan.kernel
        pairs = zip(kernel.flow.ops, kernel.operands, strict=True)
        self._scales = {operands.reads[1] for op, operands in pairs if op.tag == Op.DEQUANTIZE}
        self._is_ragged = plan.tiles * kernel.split * plan.tile[kernel.loop] > plan.shape[kernel.loop]

    def set_up(self, role: Role) -> Cost:
        """Finding the block's tile and its addresses."""
        is_folded = self.footprint.plan.layouts[role].folds > 1
        return self._of_each_warp(role, (1, FOLDED_SET_UP)) if is_folded else super().set_up(role)

    def loop(self, role: Role) -> Cost:
        """Counting a step, and turning the rings."""
        layout = self.footprint.plan.layouts[role]
        if self.footprint.program.mbarriers:
            return self._of_each_warp(role, (1, CONSUMER_STEP if layout.cuts else PRODUCER_STEP))
        return self._of_each_warp(role, (1, FOLDED_STEP if layout.folds > 1 else BARRIER_STEP))

    @property
    def wgmma_issue_cycles(self) -> float:
        """Nothing, since ptxas weaves the wgmmas in among the dequantising."""
        return 0.0

    @property
    def proxy_fence_cycles(self) -> float:
        """Nothing, for the same reason."""
        return 0.0

    def reordered(self, step: Step) -> Step:
        """A ring's slot is freed only after the dequantising."""
        return with_late_release(self.footprint.program.flow, step)

    def woven(self, role: int, actions: list[Action]) -> list[Action]:
        """Short pieces of work do not queue behind other warps' dequantising."""
        block = self.footprint.program
        return unqueued(actions) if block.runs_in_one_warp(role) else pooled(block.flow, actions)

    def draining_steps(self, role: Role, program: Program, tiles: int) -> set[int]:
        """The loop is unrolled until its registers come round, and the loads that cross its edge share one scoreboard.

        So a wait for any is a wait for all. That comes as each trip starts, and after the last. In a folded kernel the
        other loads share it too, and a trip's last step waits for those.
        """
        plan, copies = self.footprint.plan, self.footprint.program.copies
        unroll = lcm(*(count for buffer, count in copies.items() if buffer.space is not Space.LDS))
        if unroll == 1 or program.steady_steps(plan.tiles) < 2 * unroll:
            return set()
        looped = program.steady_steps(tiles) // unroll * unroll
        last_steps = range(unroll - 1, looped, unroll) if plan.layouts[role].folds > 1 else ()
        return {*range(0, looped + 1, unroll), *last_steps}

    def beside_wgmma(self, op: int) -> Cost:
        """Its factor and its sums pass through the registers, which the schedulers' own instructions then wait for."""
        demand, compute = self.footprint.plan.demands[op], self.machine.compute
        assert demand.wgmma
        running = compute.wgmma_cycles(demand.wgmma.columns, a_in_lds=False)
        role = self.footprint.role_of(op)
        share = WGMMA_HOLD if self.footprint.warpgroups_of(role) > 1 else LONE_WGMMA_HOLD
        held = Code(max(compute.wgmma_least_cycles, share * running), 0)
        return self._cost(role, [(WARPGROUP_WARPS * demand.wgmmas, held)])

    def block_sum(self, op: int) -> Cost:
        """Before the store `op`, folds are added up by shuffles, and the sums of warps that share K through LDS."""
        plan, sm, role = self.footprint.plan, self.machine.sm, self.footprint.role_of(op)
        layout, warps = plan.layouts[role], self.footprint.warps_of(role)
        sharing = layout.cuts.get(plan.kernel.loop, 1)
        quads = ceil_div(layout.held(plan.kernel.operands[op].reads[0]), _VECTOR_WORDS)
        received = quads * (sharing - 1)
        # Only the first of those that share K goes on, so the mean warp issues just a part of what it waits for.
        adding = Code(PARTIAL_SUMS.issues / sharing, PARTIAL_SUMS.cycles)
        lds = 2 * received * _QUAD_BYTES / sharing / self.machine.lds.bytes_per_cycle
        meeting = self.barrier_cycles(warps) + self.machine.lds.latency_cycles if received else 0.0
        cost = self._of_each_warp(role, (1, RESULT), (received, adding), passes=lds)
        return cost._replace(latency=log2(layout.folds) * sm.shuffle_cycles + meeting)

    def loading(self, op: int, lines: float) -> Cost:
        """A load straight into a factor's registers, each of whose instructions touches so many lines."""
        count = self._reads(op, self.footprint.plan.kernel.operands[op].reads[0])
        parts = (count, LOAD), (count * self._is_ragged, GUARD)
        return self._of_each_warp(self.footprint.role_of(op), *parts, passes=count * lines)

    def _op(self, op: int) -> Cost:
        plan, role, cost = self.footprint.plan, self.footprint.role_of(op), super()._op(op)
        demand, write, reads = plan.demands[op], plan.kernel.flow.effects[op].write, plan.kernel.operands[op].reads
        warps, lanes = self.footprint.warps_of(role), self.machine.sm.warp_threads
        match plan.kernel.flow.ops[op].tag:
            case Op.LOAD_REG if write and write.buffer.space is Space.REGISTERS:
                return self.loading(op, self._lines(op, reads[0]))
            case Op.LOAD_LDS:
                return self._cost(role, [(demand.global_read_bytes / (_VECTOR_WORDS * _WORD_BYTES * lanes), COPY)])
            case Op.FRAG:
                count = self._reads(op, reads[0])
                passes = max(count, demand.lds_read_bytes / warps / self.machine.compute.ldmatrix_bytes_per_cycle)
                return cost._replace(demands=self._of_each_warp(role, (count, FRAG), passes=passes).demands)
            case Op.DEQUANTIZE:
                folds = plan.layout_of(op).folds
                fields = 2 * self._reads(op, reads[1]) * (1 + _has_zeros(reads[1]))  # A lane has two rows of a strip.
                widening = FOLDED_DEQUANTIZING if plan.is_folded else DEQUANTIZING
                count = demand.lane_operations / lanes / warps * (_FP4_SHARE if reads[0].dtype == "fp4" else 1)
                parts = (count, widening), (fields, SCALE), (fields * folds * (reads[1].dtype == "e8m0"), EXPONENT)
                return cost._replace(demands=self._of_each_warp(role, *parts).demands)
            case Op.MMA:  # They are issued while the warp waits between its other instructions.
                demands = [(unit, busy, 0.0 if unit == ISSUE else alone) for unit, busy, alone in cost.demands]
                return cost._replace(demands=tuple(demands))
        return cost

    def _reads(self, op: int, tensor: Tensor) -> float:
        """The loads or frags that bring a warp the part of a tile that `op` covers."""
        kernel, layout = self.footprint.plan.kernel, self.footprint.plan.layout_of(op)
        share = float(kernel.flow.effects[op].share)
        if tensor in self._scales:
            # One brings a group's scales for a strip or, unless zeros come with them, those of a group in each fold.
            together = 1 if _has_zeros(tensor) else max(1, min(layout.folds, PACKED_K // tensor.groups[-1]))
            return share * tensor.elements(layout.part) / MMA_ROWS * WARP / layout.unit_threads / together
        words = share * layout.held(tensor) * tensor.bits / 8 / _WORD_BYTES
        if tensor in kernel.packed:
            return words / _VECTOR_WORDS
        if kernel.flow.ops[op].tag == Op.FRAG:
            return words / (_VECTOR_WORDS if self._rows(op, tensor) > MMA_COLUMNS else 2)
        return words

    def _lines(self, op: int, tensor: Tensor) -> int:
        """Those of L1 that a warp's load touches. Each takes a pass."""
        if tensor in self.footprint.plan.kernel.packed:
            return 1 if tensor in self._scales else _VECTOR_WORDS
        return min(MMA_COLUMNS, 2 * self._rows(op, tensor))  # The folds of a row span two.

    def _rows(self, op: int, tensor: Tensor) -> int:
        return prod(self.footprint.plan.layout_of(op).part[axis] for axis in tensor.axes[:-1])

    def _of_each_warp(self, role: Role, *parts: tuple[float, Code], passes: float = 0.0) -> Cost:
        """Every warp runs these pieces of code, and takes the data path of LDS and L1 for so many cycles."""
        warps = self.footprint.warps_of(role)
        return self._cost(role, [(warps * count, code) for count, code in parts], lds=warps * passes)


def _has_zeros(scales: Tensor) -> bool:
    return scales.dtype.endswith("+zero")
