"""How a launch sits on a machine: its occupancy, which caches hold its operands, and the bytes that it moves."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from pipelens.sim.costs.occupancy import occupancy
from pipelens.sim.engine.actions import ISSUE, UNITS
from pipelens.sim.engine.workload import sms_for
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.gemv.plan import Plan, ceil_div
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.registers import SCHEDULERS, blocks_that_fit, likely_registers, registers_per_thread
from pipelens.sim.gemv.schedule import WARP
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.buffers import Access, Space
from pipelens.sim.pipeline.program import Barrier
from pipelens.sim.views.result import Traffic

_REGISTERS_ASSUMED = 65536
_MMA_MULTIPLY_ADDS = 16 * 8 * 16


def stays_in_l2(problem: Problem, machine: Machine) -> bool:
    """Whether the weights are in L2 when the kernel starts: they must have been asked to be, and fit."""
    return problem.weights_in_l2 and problem.a_bytes + problem.b_bytes <= machine.l2.bytes


def bandwidth_bound_us(problem: Problem, machine: Machine) -> float:
    """The time to read A and B once, from DRAM or, for weights that stay there, from L2."""
    source = machine.l2 if stays_in_l2(problem, machine) else machine.dram
    return (problem.a_bytes + problem.b_bytes) / source.bandwidth_gb_s / 1e3


def bounds_us(plan: Plan, machine: Machine) -> dict[str, float]:
    """The times of the bytes alone, and of the arithmetic alone on the units that the plan uses."""
    sm, multiply_adds = machine.sm, prod(plan.problem.shape)
    if plan.schedule.uses_tensor_cores:
        units, per_ns = "tensor cores", _MMA_MULTIPLY_ADDS * sm.mma_per_cycle * sm.mma_clock_ghz
    else:
        units, per_ns = "multiply-adds", WARP * min(sm.fma_per_cycle, sm.instructions_per_cycle) * sm.clock_ghz
    return {"bandwidth": bandwidth_bound_us(plan.problem, machine), units: multiply_adds / per_ns / sm.count / 1e3}


@dataclass(frozen=True)
class Footprint:
    """A plan on a machine."""

    plan: Plan
    machine: Machine
    resident: int
    """Blocks that an SM holds at once."""
    limit: str
    """What keeps it from holding more."""
    l1_bytes: int

    @classmethod
    def of(cls, plan: Plan, machine: Machine, registers: int | None = None) -> "Footprint":
        """Work out the occupancy, with a thread's `registers` if the compiler has told them."""
        beyond_estimate = (likely_registers(plan) if registers is None else registers) - registers_per_thread(plan)
        by_registers = blocks_that_fit(plan, beyond_estimate) * machine.sm.registers // _REGISTERS_ASSUMED
        return cls(plan, machine, *occupancy(machine, plan.tiling.threads, plan.lds_bytes, by_registers, plan.schedule))

    @property
    def sms(self) -> int:
        """The SMs that take blocks."""
        return sms_for(self.machine, self.plan.tiling.split_k)

    @property
    def warpgroups(self) -> int:
        """A block's warpgroups: sets of warps that run side by side, one on each of the SM's schedulers."""
        return ceil_div(self.plan.tiling.threads, SCHEDULERS * WARP)

    @cached_property
    def in_step(self) -> bool:
        """Whether a block's warps move together. With no barrier in the loop they drift apart."""
        return self.plan.tiles == 1 or Barrier() in self.plan.program.steady

    @property
    def blocks_per_sm(self) -> int:
        """Blocks that the busiest SM runs in all."""
        return ceil_div(self.plan.blocks, self.sms)

    @property
    def together(self) -> int:
        """Blocks that the busiest SM runs at once."""
        return min(self.resident, self.blocks_per_sm)

    def ns_per_busy_cycle(self, clock_ghz: float) -> list[float]:
        """For each unit, a warpgroup's part of its block's cycle. The scheduler with most warps sets the pace."""
        warps = self.plan.tiling.threads // WARP * self.together
        parts = [1 / self.warpgroups / clock_ghz] * len(UNITS)
        parts[ISSUE] *= ceil_div(warps, SCHEDULERS) * SCHEDULERS / warps
        return parts

    @property
    def weights_cached(self) -> bool:
        """Whether the weights come from L2."""
        return stays_in_l2(self.plan.problem, self.machine)

    def l2_share(self, op: int) -> float:
        """The share of a load's bytes that comes from L2, and not from L1, where an SM's blocks share A."""
        plan, description = self.plan, self.plan.program.flow.ops[op]
        if description.channel == B or description.tag != Op.LOAD_REG:
            return 1.0
        # Blocks go round the SMs, so the first wave on an SM may need only some of the parts of A.
        parts = plan.m_blocks * plan.tiling.split_k
        distinct = parts // gcd(parts, self.sms) if self.blocks_per_sm <= self.resident else parts
        needed = plan.problem.a_bytes * distinct / parts
        return min(1.0, max(distinct * self.sms / plan.blocks, 1 - self.l1_bytes / needed))

    def l2_ns_per_byte(self, channel: int) -> float:
        """Requests for one line merge on their way to L2, so only the first block that needs it pays in full."""
        first = 1 / self.plan.m_blocks if channel == B else 0.0
        return first / self.machine.l2.bandwidth_gb_s + (1 - first) / self.machine.l2.shared_bandwidth_gb_s

    def dram_share(self, channel: int) -> float:
        """The share of a channel's loads that comes from DRAM: each byte once, whichever block asks first."""
        if self.weights_cached:
            return 0.0
        return 1 / (self.plan.m_blocks if channel == B else ceil_div(self.plan.problem.n, self.plan.tiling.rows))

    def bytes_of(self, access: Access, tile: int) -> int:
        """The bytes that exist in this slice of this tile, summed over all blocks."""
        plan, operand = self.plan, self.plan.operands[access.buffer.channel]
        cells, cell_k = plan.cells_of(access), plan.cell_k
        starts = ((rank * plan.tiles + tile) * plan.tiling.tile_k for rank in range(plan.tiling.split_k))
        k = sum(max(0, min(plan.problem.k - start, cells.stop * cell_k) - cells.start * cell_k) for start in starts)
        return k * self._elements_per_k(access.buffer.channel) * operand.element_bytes

    def _elements_per_k(self, channel: int) -> int:
        plan = self.plan
        if channel == B:
            return plan.problem.n * plan.m_blocks
        return plan.problem.m * ceil_div(plan.problem.n, plan.tiling.rows)

    def accesses(self, op: int) -> Iterator[tuple[Access, int]]:
        """What an op reads and writes, and how many times over: each team of threads has its own A in registers."""
        effect, layout = self.plan.program.flow.effects[op], self.plan.layout
        for access in filter(None, (*effect.reads, effect.write)):
            space, times = access.buffer.space, 1
            if access.buffer.channel == A and space is Space.REGISTERS:
                times = layout.teams
            elif access.buffer.channel == A and space is Space.LDS and access != effect.write:
                times = layout.reading_warps
            yield access, times

    def traffic(self) -> Traffic:
        """Count the bytes of one launch."""
        plan, flow, problem = self.plan, self.plan.program.flow, self.plan.problem
        sums = plan.blocks * (plan.lds_offsets["mbarriers"] - plan.lds_offsets["sums"])
        l2, lds_read, lds_written, registers = 0.0, sums, sums, 0
        for op, effect in enumerate(flow.effects):
            for access, times in self.accesses(op):
                size = self.total_bytes(access, flow.tiles[op] % flow.tiles_per_iteration)
                l2 += size * self.l2_share(op) if effect.route else 0
                if access.buffer.space is not Space.LDS:
                    registers += times * size
                elif access == effect.write:
                    lds_written += size
                else:
                    lds_read += times * size
        dram = 0 if self.weights_cached else problem.a_bytes + problem.b_bytes
        return Traffic(dram, problem.c_bytes, round(l2), lds_read, lds_written, registers)

    def total_bytes(self, access: Access, first: int) -> int:
        """`bytes_of`, summed over every tile from `first` that an op serves."""
        plan, span = self.plan, self.plan.program.flow.tiles_per_iteration
        # Only two tiles of a block can differ from the one before: where K ends, and the one after it.
        edge = plan.problem.k // plan.tiling.tile_k % plan.tiles
        stretches = (range(edge), range(edge, edge + 1), range(edge + 1, plan.tiles))
        served = (range(part.start + (first - part.start) % span, part.stop, span) for part in stretches)
        return sum(len(tiles) * self.bytes_of(access, tiles[0]) for tiles in served if tiles)
