"""The SMs' clock, which falls as the tensor cores and the memories draw more power."""

from pipelens.sim.costs.kernel.footprint import KernelFootprint
from pipelens.sim.costs.kernel.instructions import WGMMA_IN_A_LOOP
from pipelens.sim.costs.kernel.packed import unfused_costs
from pipelens.sim.costs.kernel.pressure import busiest_ns, flop_per_cycle
from pipelens.sim.costs.kernel.workload import kernel_workload
from pipelens.sim.engine.extrapolation import run_quickly


def clock_ghz(footprint: KernelFootprint) -> float:
    """The clock at the kernel's own load, which a rough simulation finds if that could be high enough to lower it."""
    machine = footprint.machine
    if not footprint.tensor_products:
        return machine.sm.clock_ghz
    lowest = clock_if_it_takes(footprint, busiest_ns(footprint), machine.sm.mma_clock_ghz)
    if lowest == machine.sm.mma_clock_ghz:
        return lowest
    rough = run_quickly(kernel_workload(unfused_costs(footprint, lowest)), budget=0)
    return clock_if_it_takes(footprint, rough.interval, lowest)


def clock_if_it_takes(footprint: KernelFootprint, time_ns: float, clock: float) -> float:
    """The clock that power allows a kernel on tensor cores, if a launch takes that long at `clock`."""
    machine, demands, products = footprint.machine, footprint.plan.demands, footprint.tensor_products
    wgmma = any(demand.wgmmas for demand in demands)
    of_a_block = sum(demands[op].flop * footprint.runs(op) / flop_per_cycle(footprint, op) for op in products)
    tensor_cycles = of_a_block * footprint.blocks / machine.sm.count * (WGMMA_IN_A_LOOP if wgmma else 1)

    l2_bytes, dram_bytes = footprint.l2_read_bytes, footprint.dram_read_bytes + footprint.dram_write_bytes
    load = min(1.0, tensor_cycles / clock / time_ns)
    return machine.tensor_clock_ghz(load, wgmma=wgmma, l2_gb_s=l2_bytes / time_ns, dram_gb_s=dram_bytes / time_ns)
