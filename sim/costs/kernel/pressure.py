"""The work that a launch gives each resource, and the times that it cannot beat. They need no simulation."""

from collections import defaultdict

from pipelens.sim.costs.kernel.footprint import KernelFootprint
from pipelens.sim.costs.kernel.instructions import KernelCosts
from pipelens.sim.costs.kernel.packed import unfused_costs
from pipelens.sim.costs.kernel.stretch import KERNEL_UNITS
from pipelens.sim.costs.kernel.transfers import Transfers
from pipelens.sim.kernel.op_table import Op


def busy_ns(costs: KernelCosts) -> dict[int, dict[str, float]]:
    """For each op, how long it keeps the chip's memories and the busiest SM's units busy in a launch."""
    footprint, transfers = costs.footprint, Transfers(costs)
    by_op: dict[int, dict[str, float]] = {}
    for op, description in enumerate(footprint.program.flow.ops):
        if not description.is_work:
            continue
        of_a_block = footprint.runs(op) * footprint.warpgroups_of(footprint.role_of(op))
        busy = by_op[op] = defaultdict(float)
        units = [(unit, cycles / costs.clock_ghz) for unit, cycles, _ in costs.of(op).demands]
        if op in footprint.moved:
            memories, carrying = transfers.demands(op)
            busy |= {memory: time * of_a_block * footprint.blocks for memory, time in memories.items()}
            units += carrying
        for unit, time in units:
            busy[KERNEL_UNITS[unit]] += time * of_a_block * footprint.blocks_per_sm
    return by_op


def bounds_us(footprint: KernelFootprint) -> dict[str, float]:
    """The times of the bytes alone, and of the arithmetic alone on each kind of unit that the kernel uses."""
    machine, plan = footprint.machine, footprint.plan
    if footprint.cached:
        moving = footprint.input_bytes / max(machine.tiles.distinct_gb_s, machine.tiles.multicast_gb_s / 2)
    else:  # What L2 has room for need not reach DRAM before the kernel ends.
        written = max(0, footprint.output_bytes - machine.l2.bytes)
        moving = footprint.input_bytes / machine.dram.bandwidth_gb_s + written / machine.tiles.dram_write_gb_s
    times: dict[str, float] = defaultdict(float, bandwidth=moving)
    padded = sum(demand.flop * footprint.runs(op) for op, demand in enumerate(plan.demands)) * footprint.blocks
    for op, demand in enumerate(plan.demands):
        if demand.flop:
            unit, rate = _peak(footprint, op)
            times[unit] += demand.flop * footprint.runs(op) * footprint.blocks * min(1, plan.flop / padded) / rate
    return {resource: time / 1e3 for resource, time in times.items()}


def least_time_us(footprint: KernelFootprint) -> float:
    """The bound, or the time of the resource to which this plan gives most work, if that is longer."""
    return max(*bounds_us(footprint).values(), busiest_ns(footprint) / 1e3)


def busiest_ns(footprint: KernelFootprint) -> float:
    """The work of the busiest resource, at the highest clock that the kernel can have."""
    machine, totals = footprint.machine, defaultdict[str, float](float)
    fastest = machine.sm.mma_clock_ghz if footprint.tensor_products else machine.sm.clock_ghz
    for busy in busy_ns(unfused_costs(footprint, fastest)).values():
        for resource, time in busy.items():
            totals[resource] += time
    return max(totals.values())


def flop_per_cycle(footprint: KernelFootprint, op: int) -> float:
    """The most that an SM can do of a product."""
    machine, tag = footprint.machine, footprint.program.flow.ops[op].tag
    if tag == Op.FMA:
        return 2 * machine.sm.fma_per_cycle * machine.sm.warp_threads
    rate = machine.compute.wgmma_flop_per_cycle if tag == Op.WGMMA else machine.compute.mma_flop_per_cycle
    return rate * 16 / footprint.plan.kernel.operands[op].reads[0].bits


def _peak(footprint: KernelFootprint, op: int) -> tuple[str, float]:
    """The units that run a product, and the chip's FLOP a nanosecond when they never rest."""
    machine, tag = footprint.machine, footprint.program.flow.ops[op].tag
    per_cycle = flop_per_cycle(footprint, op) * machine.sm.count
    if tag == Op.FMA:
        return "multiply-adds", per_cycle * machine.sm.clock_ghz
    return "tensor cores", per_cycle * machine.tensor_clock_ghz(1.0, wgmma=tag == Op.WGMMA)
