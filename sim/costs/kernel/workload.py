"""A kernel on a machine as a Workload."""

from functools import cache
from math import lcm

from pipelens.sim.costs.kernel.actions import RoleActions, shares_of_an_arrival
from pipelens.sim.costs.kernel.flight import iterations_in_flight
from pipelens.sim.costs.kernel.footprint import KernelFootprint
from pipelens.sim.costs.kernel.instructions import KernelCosts
from pipelens.sim.costs.kernel.stretch import KERNEL_UNITS
from pipelens.sim.costs.kernel.transfers import Transfers
from pipelens.sim.costs.launching import SETTLING_STEPS, overlap_of
from pipelens.sim.costs.occupancy import in_flight_bytes
from pipelens.sim.engine.workload import Actions, Loop, Ring, Warps, Workload
from pipelens.sim.pipeline.block_program import BlockProgram


def kernel_workload(costs: KernelCosts) -> Workload:
    """What the engine runs."""
    footprint, transfers = costs.footprint, Transfers(costs)
    block, machine = footprint.program, footprint.machine

    @cache
    def roles(skipped_steps: int) -> list[RoleActions]:
        iterations = footprint.iterations - skipped_steps
        return [RoleActions(costs, transfers, role, iterations) for role in range(len(block.roles))]

    def actions(skipped_steps: int, jobs: int) -> Actions:
        return [role.of(jobs) for role in roles(skipped_steps)]

    return Workload(
        machine,
        footprint.blocks,
        footprint.warps,
        tuple(Warps(role.name, footprint.warpgroups_of(role)) for role in block.roles),
        actions,
        _loop(block, footprint.iterations),
        sms=footprint.sms,
        resident=footprint.resident,
        in_flight_bytes=in_flight_bytes(machine, footprint.l1_bytes),
        cluster=footprint.cluster,
        persistent=block.persistent,
        in_step=_in_step(footprint),
        overlap=overlap_of(footprint.pdl_level),
        units=KERNEL_UNITS,
        rings=tuple(Ring(ring.slots, ring.arrivals * shares_of_an_arrival(footprint)) for ring in block.mbarriers),
    )


def _in_step(footprint: KernelFootprint) -> bool:
    """Nothing in a folded kernel's loop holds its warps together."""
    return footprint.iterations == 1 or not footprint.plan.is_folded


def _loop(block: BlockProgram, iterations: int) -> Loop:
    """A pipeline's timing repeats after as many steps as it has tiles in flight."""
    steps = min(program.steady_steps(iterations * block.flow.tiles_per_iteration) for program in block.programs)
    period = lcm(*iterations_in_flight(block).values())
    return Loop(steps, SETTLING_STEPS + period - 1, period)
