"""A GEMV's plan as a Workload: one role, whose warpgroups all take the same actions."""

from functools import cache
from math import lcm

from pipelens.sim.costs.gemv.actions import write_actions
from pipelens.sim.costs.gemv.footprint import Footprint
from pipelens.sim.costs.gemv.instructions import Costs
from pipelens.sim.costs.gemv.loads import k_per_line
from pipelens.sim.costs.launching import ALL_WARPS, SETTLING_STEPS, overlap_of
from pipelens.sim.costs.occupancy import in_flight_bytes
from pipelens.sim.engine.workload import Actions, Loop, Warps, Workload
from pipelens.sim.gemv.plan import Plan, ceil_div
from pipelens.sim.pipeline.program import Prefetch, Program, Run, Wait


def gemv_workload(footprint: Footprint, costs: Costs) -> Workload:
    """What the engine runs for a plan on a machine."""
    plan = footprint.plan

    @cache
    def actions(skipped_steps: int, jobs: int) -> Actions:
        return [write_actions(footprint, costs, skipped_steps)]

    return Workload(
        footprint.machine,
        plan.blocks,
        costs.warps,
        (Warps(ALL_WARPS, footprint.warpgroups),),
        actions,
        _loop(plan),
        sms=footprint.sms,
        resident=footprint.resident,
        in_flight_bytes=in_flight_bytes(footprint.machine, footprint.l1_bytes),
        cluster=plan.tiling.split_k,
        in_step=footprint.in_step,
        overlap=overlap_of(plan.problem.pdl_level),
    )


def _loop(plan: Plan) -> Loop:
    """A pipeline's timing repeats after as many steps as are in flight, and its misses after those of a line."""
    period = plan.unroll if plan.unroll > 1 else max(1, len(plan.program.prologue) + _loads_first(plan.program))
    period = lcm(period, ceil_div(k_per_line(plan), plan.tiling.tile_k))
    prefetches = any(isinstance(instruction, Prefetch) for step in plan.program.prologue for instruction in step)
    # The skipped steps are the middle ones, which must lie past what was prefetched.
    prefetched = 2 * ceil_div(plan.tiling.prefetch_k, plan.tiling.tile_k) * prefetches
    return Loop(plan.program.steady_steps(plan.tiles), SETTLING_STEPS + period - 1 + prefetched, period)


def _loads_first(program: Program) -> bool:
    """Whether a step asks for a further tile before it waits for its copies, and so has one more in flight."""
    for item in program.steady:
        if isinstance(item, Wait):
            return False
        if isinstance(item, Run) and program.flow.effects[item.op].route:
            break
    return True
