"""What each instruction of a Program asks of an SM, counted from the code that is generated for it."""

from dataclasses import dataclass, replace

from pipelens.sim.costs import machine_code as code
from pipelens.sim.costs.gemv import loop_code
from pipelens.sim.costs.gemv.lanes import WORD_BYTES, Lanes, bank_passes, in_global, reading_lds, touched, writing_lds
from pipelens.sim.gemv.layout import MMA_LANES, MMA_ROWS, Arrangement
from pipelens.sim.gemv.ops import B
from pipelens.sim.gemv.plan import LINE_BYTES, Operand, Plan, ceil_div
from pipelens.sim.gemv.problem import VECTOR_BYTES
from pipelens.sim.gemv.registers import SCHEDULERS
from pipelens.sim.gemv.schedule import WARP
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.buffers import Space
from pipelens.sim.pipeline.program import Run

_MOST_LOAD_PASSES = 24
"""Of the data path. Lanes that each read the same word of another line conflict less in L1 than they would in LDS."""
_LOAD_SHARE, _COPY_SHARE = 0.42, 0.49
"""Of the passes through the banks that a load or a copy needs, those that other instructions have to wait for."""
_PER_LINE, _PER_STREAMED_LINE, _PER_PIECE_MISS = 0.38, 0.31, 0.41
"""The passes for looking up a line in L1; more for one of B, which misses; and for one that comes in pieces."""
_PER_ACCESS = 1
"""The passes of any load, copy or store, even if no lane takes part."""
_EXPOSED_CHAIN = 0.79
"""The share of the waits between MMAs on the same sums that B's frags do not fill."""
_OUTPUT_CYCLES = 1.2
"""What each of a block's outputs adds to the end of its reduction. The warps send or store them one by one."""


@dataclass(frozen=True)
class Cost:
    """One block's demand, in cycles."""

    latency: float = 0.0
    """How long a warp that has the SM to itself takes to issue it."""
    delay: float = 0.0
    """How long that warp also waits, for results."""
    issue: float = 0.0
    lds: float = 0.0
    tensor: float = 0.0
    bulk: float = 0.0

    @property
    def busy(self) -> tuple[float, ...]:
        """For how long it takes each of an SM's units."""
        return self.issue, self.lds, self.tensor, self.bulk


class Costs:
    """The costs of one plan's instructions on one machine."""

    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan, self.machine, self.sm = plan, machine, machine.sm
        self.warps = plan.tiling.threads // WARP
        self.clock_ghz = self.sm.mma_clock_ghz if plan.schedule.uses_tensor_cores else self.sm.clock_ghz
        self.set_up = self._code((1, code.SET_UP), (plan.m_blocks > 1, code.M_BLOCKS))
        self.before_wait, self.loop = self._code((1, code.BEFORE_WAIT)), self._code((1, loop_code.LOOP))
        self.barrier = Cost(delay=self.sm.barrier_cycles + self.sm.barrier_cycles_per_warp * self.warps)
        self.awaiting = self._code((1, loop_code.AWAIT))
        self._of_op: dict[int, Cost] = {}

    def _code(self, *parts: tuple[float, code.Code], delay: float = 0, passes: float = 0, share: float = 1) -> Cost:
        """Each warp, or a `share` of them, runs so many of each part, and takes `passes` of the data path."""
        warps = self.warps * share
        return Cost(
            sum(count * part.cycles for count, part in parts),
            delay,
            warps * sum(count * part.issues for count, part in parts) / self.sm.instructions_per_cycle,
            warps * passes * LINE_BYTES / self.machine.lds.bytes_per_cycle,
        )

    def of(self, run: Run) -> Cost:
        """The cost of issuing an op."""
        if run.op not in self._of_op:
            self._of_op[run.op] = self._count(run)
        return self._of_op[run.op]

    def _count(self, run: Run) -> Cost:
        plan, op = self.plan, self.plan.program.flow.ops[run.op]
        if run.write is None:
            cells = sum(len(plan.cells_of(ref.access)) for ref in run.reads) // 2
            return self._mma(cells) if op.tag == Op.MMA else self._fma(cells)
        operand, cells = plan.operands[op.channel], len(plan.cells_of(run.write.access))
        if op.tag == Op.FRAG:
            return self._frag(op.channel, cells * operand.vectors)
        if op.tag == Op.LOAD_BULK:
            return self._bulk(operand, cells)
        if op.tag == Op.STORE_LDS:
            stores, passes = cells * operand.copy_rounds, bank_passes(writing_lds(plan, op.channel))
            return self._code(
                (stores, loop_code.STORE), passes=stores * (_PER_ACCESS + passes * self._copying(operand))
            )
        return self._load(op.channel, cells, run.write.access.buffer.space)

    @property
    def _existing_k(self) -> float:
        return self.plan.problem.k / (self.plan.tiles * self.plan.tiling.tile_k * self.plan.tiling.split_k)

    def _existing(self, channel: int) -> float:
        """The share of the warps' accesses that lie inside the operand. The others are issued, but move nothing."""
        plan, layout, operand = self.plan, self.plan.layout, self.plan.operands[channel]
        if channel == B:
            return self._existing_k * operand.outer / (layout.groups * layout.own_rows)
        if layout.arrangement is Arrangement.TENSOR_CORES and operand.extent <= MMA_ROWS:
            return self._existing_k  # Its missing rows are idle lanes, not idle warps.
        return self._existing_k * operand.extent / (plan.m_blocks * operand.outer)

    def _copying(self, operand: Operand) -> float:
        """The share of the warps that have something to copy, in the mean over a cell's rounds."""
        vectors = operand.outer * self.plan.cell_k // operand.copy_vector
        return ceil_div(vectors, WARP) / (operand.copy_rounds * self.warps)

    def copying_share(self, run: Run) -> float:
        """The share of the warps that take part in a copy or a store, in the mean over its instructions."""
        assert run.write
        op = self.plan.program.flow.ops[run.op]
        if op.tag != Op.LOAD_BULK:
            return self._copying(self.plan.operands[op.channel])
        lines, existing = self._bulk_lines(self.plan.operands[op.channel], len(self.plan.cells_of(run.write.access)))
        return existing / self.warps / ceil_div(lines, self.warps)

    def _bulk_lines(self, operand: Operand, cells: int) -> tuple[int, float]:
        """The lines of a bulk copy, and how many of them exist in the mean block."""
        lines = operand.outer if operand.k_contiguous else cells * self.plan.cell_k
        return lines, lines * operand.extent / (ceil_div(operand.extent, operand.outer) * operand.outer)

    def _zeroed_words(self, channel: int, size: int) -> int:
        return ceil_div(size, WORD_BYTES) * (self.plan.ragged_k or self.plan.ragged(channel))

    def _frag(self, channel: int, vectors: int) -> Cost:
        operand = self.plan.operands[channel]
        size = operand.vector * operand.element_bytes
        reads = vectors * ceil_div(size, VECTOR_BYTES)
        # Where both operands have frags, their latencies overlap, and B's stands for both.
        through_lds = [buffer.channel for buffer in self.plan.program.copies if buffer.space is Space.LDS]
        return self._code(
            (reads, loop_code.FRAG),
            (vectors * self._zeroed_words(channel, size), loop_code.GUARDED_WORD),
            delay=self.machine.lds.latency_cycles * (channel == max(through_lds)),
            passes=reads * bank_passes(reading_lds(self.plan, channel), paired=True) * self._existing(channel),
        )

    def _bulk(self, operand: Operand, cells: int) -> Cost:
        """The warps take the lines in turn."""
        l2, slice_k = self.machine.l2, cells * self.plan.cell_k
        lines, existing = self._bulk_lines(operand, cells)
        most, mean = ceil_div(lines, self.warps), existing / self.warps
        size = operand.outer * slice_k * operand.element_bytes * self._existing_k
        arming = (1, loop_code.BULK), (self.plan.ragged_k, loop_code.BULK_GUARD_K)
        return Cost(
            latency=self._code(*arming, (most, loop_code.BULK_LINE)).latency + most * l2.bulk_line_ns * self.clock_ghz,
            issue=self._code(*arming, (mean, loop_code.BULK_LINE), (most - mean, loop_code.SKIPPED_LINE)).issue,
            lds=size / self.machine.lds.bytes_per_cycle,
            bulk=existing * max(l2.bulk_engine_ns, size / lines / l2.bulk_bandwidth_gb_s) * self.clock_ghz,
        )

    def _load(self, channel: int, cells: int, target: Space) -> Cost:
        operand, direct = self.plan.operands[channel], target is Space.REGISTERS
        vectors = cells * (operand.vectors if direct else operand.copy_rounds)
        size = (operand.vector if direct else operand.copy_vector) * operand.element_bytes
        lanes = in_global(self.plan, channel, target)
        pieces = vectors * ceil_div(size, lanes.size)
        moving = pieces * self._existing(channel) * (1 if direct else self._copying(operand))
        parts = [
            (pieces - vectors, loop_code.PIECE),
            (pieces * (lanes.size < min(size, WORD_BYTES)), loop_code.NARROW_PIECE),
            (pieces * self.plan.ragged_k, loop_code.GUARD_K),
            (vectors * (not operand.k_contiguous), loop_code.STRIDED),
            (vectors * (not operand.k_contiguous) * self.plan.ragged_k, loop_code.STRIDED_GUARD_K),
            (vectors * (size == 1), loop_code.BYTE),
        ]
        per_line = _PER_LINE
        if target is Space.LDS and lanes.size >= WORD_BYTES:
            parts += [(1, loop_code.COPY_GROUP), (vectors, loop_code.COPY)]
            in_banks = _COPY_SHARE * bank_passes(writing_lds(self.plan, channel, lanes.size))
        else:
            parts += [(vectors, loop_code.LOAD), (vectors * self._zeroed_words(channel, size), loop_code.GUARDED_WORD)]
            in_banks = _LOAD_SHARE * min(bank_passes(lanes), _MOST_LOAD_PASSES)
            if channel == B and lanes.size < size:
                per_line += _PER_PIECE_MISS * lanes.size / size
            elif channel == B and (operand.whole_sectors or not direct):
                per_line += _PER_STREAMED_LINE
        passes = pieces * _PER_ACCESS + moving * (in_banks + per_line * touched(lanes, LINE_BYTES))
        return self._code(*parts, passes=passes)

    def _fma(self, cells: int) -> Cost:
        layout, (a, b) = self.plan.layout, self.plan.operands
        k = cells * layout.passes * layout.run
        widening = (k * layout.own_m, code.WIDEN[a.dtype]), (k * layout.own_rows, code.WIDEN[b.dtype])
        cost = self._code((count := k * layout.own_m * layout.own_rows, code.FMA), *widening)
        return replace(cost, issue=max(cost.issue, self.warps * count / self.sm.fma_per_cycle))

    def _mma(self, cells: int) -> Cost:
        layout, (a, b) = self.plan.layout, self.plan.operands
        k = cells * layout.passes * layout.run
        steps = k // 4
        widened = k * (layout.own_m * (a.dtype == "fp8") + layout.own_rows * (b.dtype == "fp8"))
        cost = self._code(
            (steps * layout.own_rows, loop_code.MMA), (steps, loop_code.MMA_STEP), (widened, loop_code.MMA_FP8)
        )
        has_frags = any(buffer.space is Space.LDS and buffer.channel == B for buffer in self.plan.program.copies)
        latency = max(cost.latency, steps * self.sm.mma_latency_cycles * (_EXPOSED_CHAIN if has_frags else 1))
        return replace(cost, latency=latency, tensor=steps * layout.own_rows * self.warps / self.sm.mma_per_cycle)

    def reduction(self) -> list[Cost]:
        """Adding up within each warp and then, after a barrier, across the warps and the cluster if that is needed."""
        if self.plan.layout.parts == 1 and self.plan.tiling.split_k == 1:
            return [self._within_warps(code.OUTPUT)]
        return [self._within_warps(code.PARTIAL_SUM), self._across_warps()]

    def _within_warps(self, storing: code.Code) -> Cost:
        layout = self.plan.layout
        sums, steps, stores = layout.accumulators, layout.lanes_in_warp.bit_length() - 1, 1
        if layout.arrangement is Arrangement.TENSOR_CORES:
            sums, steps = 2 * layout.own_m * layout.own_rows, 0
            stores = bank_passes(Lanes(WORD_BYTES, MMA_LANES, 2 * WORD_BYTES, WORD_BYTES * self.plan.tiling.rows))
        elif layout.arrangement is Arrangement.ALONG_N:
            stores = bank_passes(Lanes(WORD_BYTES, WARP, WORD_BYTES * layout.own_rows, 0, min(WARP, layout.groups)))
        # The shuffles of different sums hide each other's latency.
        delay = steps * max(0, self.sm.shuffle_cycles - SCHEDULERS * sums)
        parts = (1, code.FINISH), (steps * sums, code.SHUFFLE), (sums, storing)
        return self._code(*parts, delay=delay, passes=sums * (steps + stores))

    def _across_warps(self) -> Cost:
        """Only the warps that have an output take part."""
        layout, tiling, split = self.plan.layout, self.plan.tiling, self.plan.tiling.split_k > 1
        outputs = layout.tile_m * tiling.rows
        rounds, cluster_cycles = ceil_div(outputs, tiling.threads), self.machine.launch.cluster_ns * self.clock_ghz
        return self._code(
            (rounds, code.OUTPUT_OF_PARTS),
            (rounds * layout.parts, code.PART),
            (split, code.CLUSTER),
            delay=rounds * self.machine.lds.latency_cycles + outputs * _OUTPUT_CYCLES + split * cluster_cycles,
            passes=rounds * layout.parts,
            share=ceil_div(outputs, WARP) / (rounds * self.warps),
        )
