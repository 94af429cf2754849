"""What each instruction of a Program asks of an SM, counted from the code that is generated for it."""

from dataclasses import dataclass

from pipelens.sim.gemv.layout import Arrangement
from pipelens.sim.gemv.ops import A, B, GemvOp
from pipelens.sim.gemv.plan import LINE_BYTES, Operand, Plan, ceil_div
from pipelens.sim.gemv.problem import VECTOR_BYTES
from pipelens.sim.gemv.schedule import WARP
from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.buffers import Space
from pipelens.sim.pipeline.program import Run

_SCHEDULERS = 4
_ADDRESS = 3
"""Instructions that form a 64-bit address."""
_SET_UP, _LOOP, _STORE = 20, 6, 16
"""Instructions that find a block's operands, that close the loop, and that round and store an output."""
_BULK, _BULK_LINE = 30, 20
"""Instructions that arm a bulk load's token, and that find each of its lines."""
_WIDEN = {"fp32": 0.0, "fp16": 1.0, "bf16": 1.0, "fp8": 2.5}
"""Issue slots that turn an element into fp32. The conversions of fp8 run at half rate."""


@dataclass(frozen=True)
class Cost:
    """One block's demand, in cycles: how long it takes a warp that has the SM to itself, and each unit's busy time."""

    latency: float = 0.0
    issue: float = 0.0
    lds: float = 0.0
    tensor: float = 0.0
    bulk: float = 0.0


class Costs:
    """The costs of one plan's instructions on one machine."""

    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan, self.sm, self.lds = plan, machine.sm, machine.lds
        self.warps = plan.tiling.threads // WARP
        self.bulk_line_cycles = machine.l2.bulk_line_ns * machine.sm.clock_ghz
        self.bulk_engine_cycles = machine.l2.bulk_engine_ns * machine.sm.clock_ghz
        self.cluster_cycles = machine.launch.cluster_ns * machine.sm.clock_ghz
        self.set_up, self.loop = self._code(_SET_UP, _SET_UP), self._code(_LOOP, _LOOP)
        self.barrier = Cost(self.sm.barrier_cycles + self.sm.barrier_cycles_per_warp * self.warps)

    def _code(
        self,
        count: float,
        chain: float = 0,
        *,
        delay: float = 0,
        lds_bytes: float = 0,
        own_bytes: float | None = None,
        mmas: int = 0,
    ) -> Cost:
        """`count` instructions a warp, `chain` of which wait for each other.

        A lone warp issues one a cycle, and has only its own scheduler's share of the data path.
        """
        moving = (lds_bytes if own_bytes is None else own_bytes) * _SCHEDULERS / self.lds.bytes_per_cycle
        multiplying = mmas * _SCHEDULERS / self.sm.mma_per_cycle
        return Cost(
            max(count, chain * self.sm.alu_latency_cycles, moving, multiplying) + delay,
            count * self.warps / self.sm.instructions_per_cycle,
            lds_bytes * self.warps / self.lds.bytes_per_cycle,
            mmas * self.warps / self.sm.mma_per_cycle,
        )

    def of(self, run: Run) -> Cost:
        """The cost of issuing an op."""
        op = self.plan.program.flow.ops[run.op]
        if run.write is None:
            cells = sum(len(self.plan.cells_of(ref.access)) for ref in run.reads) // 2
            return self._mma(cells) if op.tag == GemvOp.MMA else self._fma(cells)
        operand, cells = self.plan.operands[op.channel], len(self.plan.cells_of(run.write.access))
        size = operand.vector * operand.element_bytes
        if op.tag == GemvOp.FRAG:
            reads = cells * operand.vectors * ceil_div(size, VECTOR_BYTES)
            # The pieces of a vector wider than 16 bytes lie a vector apart, so lanes meet in the banks.
            lds_bytes = reads * max(LINE_BYTES, WARP * size)
            return self._code(reads + 1, delay=self.lds.latency_cycles * (op.channel == B), lds_bytes=lds_bytes)
        if op.tag == GemvOp.LOAD_BULK:
            lines = operand.outer if operand.k_contiguous else self.plan.tiling.tile_k * cells // self.plan.layout.cells
            own = ceil_div(lines, self.warps)
            issuing = self._code(_BULK + _BULK_LINE * own, delay=own * self.bulk_line_cycles)
            lds = self._cell_bytes(operand) * cells / self.lds.bytes_per_cycle
            return Cost(issuing.latency, issuing.issue, lds, bulk=lines * self.bulk_engine_cycles)
        if run.write.access.buffer.space is Space.REGISTERS:
            shared = op.channel == A and self.plan.layout.arrangement is not Arrangement.TENSOR_CORES
            runs = 1 if shared else WARP * size // operand.run_bytes
            return self._loads(operand, cells * operand.vectors, size, runs * ceil_div(operand.run_bytes, LINE_BYTES))
        # Only the warps that have a share take part, but a warp that has one takes the whole time.
        size = operand.copy_vector * operand.element_bytes
        share = self._cell_bytes(operand) / (operand.copy_rounds * size * self.plan.tiling.threads)
        if op.tag == GemvOp.STORE_LDS:
            cost = self._code(cells * operand.copy_rounds + 1, lds_bytes=cells * operand.copy_rounds * WARP * size)
        else:
            line = self._cell_bytes(operand) // operand.outer if operand.k_contiguous else operand.pitch_bytes
            lines = ceil_div(WARP * size, min(line, LINE_BYTES))
            cost = self._loads(operand, cells * operand.copy_rounds, size, lines, _ADDRESS)
        return Cost(cost.latency, cost.issue, cost.lds * share)

    def _cell_bytes(self, operand: Operand) -> int:
        return operand.outer * self.plan.tiling.tile_k // self.plan.layout.cells * operand.element_bytes

    def _loads(self, operand: Operand, vectors: int, size: int, lines: int, extra: int = 0) -> Cost:
        """L1 looks up one line a cycle, and each narrow piece of a vector touches all of the vector's lines again."""
        pieces = ceil_div(size, operand.piece_bytes)
        guards = 3 * (self.plan.ragged_k or operand.extent % operand.outer != 0)
        count = vectors * (_ADDRESS + extra + pieces * (1 + guards / 2 + (operand.piece_bytes < min(size, 4))))
        return self._code(count, lds_bytes=vectors * pieces * lines * LINE_BYTES, own_bytes=vectors * WARP * size)

    def _fma(self, cells: int) -> Cost:
        layout, (a, b) = self.plan.layout, self.plan.operands
        chain = cells * layout.passes * layout.run
        widening = _WIDEN[a.dtype] * layout.own_m + _WIDEN[b.dtype] * layout.own_rows
        return self._code(chain * (layout.own_m * layout.own_rows + widening), chain + 1)

    def _mma(self, cells: int) -> Cost:
        layout = self.plan.layout
        chain = cells * layout.passes * layout.run // 4
        lines = {A: layout.own_m, B: layout.own_rows}
        widening = sum(8 * lines[channel] for channel in lines if self.plan.operands[channel].dtype == "fp8")
        count = chain * (layout.own_rows + 2 * layout.own_m + widening)
        latency = chain * self.sm.mma_latency_cycles
        return self._code(count, delay=max(0, latency - count), mmas=chain * layout.own_rows)

    def reduction(self) -> list[Cost]:
        """Adding up within each warp, then across the warps, then across the cluster, as far as each is needed."""
        split = self.plan.tiling.split_k > 1
        costs = [self._within_warps(), self._across_warps(), Cost(self.cluster_cycles)]
        return costs[: 3 if split else 2 if self.plan.layout.parts > 1 else 1]

    def _within_warps(self) -> Cost:
        layout = self.plan.layout
        steps = 0 if layout.arrangement is Arrangement.TENSOR_CORES else layout.lanes_in_warp.bit_length() - 1
        shuffles = steps * layout.accumulators
        count = 2 * shuffles + layout.accumulators + _STORE
        return self._code(count, delay=steps * self.sm.shuffle_cycles, lds_bytes=shuffles * LINE_BYTES)

    def _across_warps(self) -> Cost:
        """Only the warps that have an output take part."""
        layout, tiling = self.plan.layout, self.plan.tiling
        outputs = layout.tile_m * tiling.rows
        count = ceil_div(outputs, tiling.threads) * (2 * layout.parts + _STORE)
        share = min(1.0, ceil_div(outputs, WARP) / self.warps)
        cost = self._code(count, _STORE, delay=self.barrier.latency + 2 * self.lds.latency_cycles)
        lds = 2 * layout.parts * ceil_div(4 * outputs, LINE_BYTES) * LINE_BYTES / self.lds.bytes_per_cycle
        return Cost(cost.latency, cost.issue * share, lds)
