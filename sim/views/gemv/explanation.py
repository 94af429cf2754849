"""From a simulated launch to the summary, the pressure on each resource, and the bottleneck."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from math import prod

from pipelens.sim.costs.compiled.sass import CompiledKernel
from pipelens.sim.costs.compiled.workload import compiled_demands
from pipelens.sim.costs.gemv.footprint import Footprint, bounds_us
from pipelens.sim.costs.gemv.instructions import Cost, Costs
from pipelens.sim.costs.gemv.lanes import row_bytes
from pipelens.sim.costs.gemv.loads import Loads
from pipelens.sim.costs.launching import ALL_WARPS
from pipelens.sim.engine.actions import UNITS
from pipelens.sim.engine.outcome import Outcome
from pipelens.sim.gemv.ops import B
from pipelens.sim.gemv.plan import LINE_BYTES
from pipelens.sim.gemv.registers import likely_registers, register_limit
from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.listing import describe
from pipelens.sim.pipeline.program import Phase, Run
from pipelens.sim.views.bottleneck import find_bottleneck
from pipelens.sim.views.result import RoleTime, Simulation
from pipelens.timeline.model import Timeline

_NANOSECOND = 1e-3
_WORTH_TELLING = 0.1
_TIGHT = 0.75
"""Above this share of the limit on registers, the development recording's kernels spill ten times as often."""


def explain(
    title: str,
    footprint: Footprint,
    costs: Costs,
    outcome: Outcome,
    draw: Callable[[], Timeline],
    predict: Callable[[Machine], float],
    code: CompiledKernel | None = None,
) -> Simulation:
    """Put the figures of `outcome` into a result. `predict` gives the same launch's time on another machine.

    `code` is the machine code, if that is what was simulated.
    """
    plan, machine, per_block = footprint.plan, footprint.machine, 1e3 * footprint.blocks_per_sm
    (tally,), loads = outcome.tallies, Loads(footprint, costs)
    registers = code.registers if code else likely_registers(plan)
    bound_by, bound_us = max(bounds_us(plan, machine).items(), key=lambda item: item[1])
    by_op = {
        name: {resource: busy / outcome.interval for resource, busy in demands.items() if busy}
        for name, demands in _demands(footprint, costs, loads, code)
    }
    pressure: dict[str, float] = defaultdict(float)
    for shares in by_op.values():
        for resource, share in shares.items():
            pressure[resource] += share
    longest_first = sorted(tally.stalls.items(), key=lambda item: -item[1])
    stalls = {cause: time / per_block for cause, time in longest_first if time / per_block >= _NANOSECOND}
    phases = {str(phase): tally.phases[phase] / per_block for phase in Phase if phase in tally.phases}
    facts = {
        "blocks": f"{plan.blocks} of {plan.tiling.threads} threads; tiles per block: {plan.tiles}",
        "occupancy": f"{footprint.resident} per SM, limited by {footprint.limit}",
        "waves": f"{plan.blocks / (footprint.resident * footprint.sms):.2f}",
        "a block takes": f"{plan.lds_bytes} bytes of LDS, and {'' if code else 'about '}{registers} registers a thread",
        **({"compiled to": _size_of(code)} if code else {}),
        **_alignment(footprint, loads),
    }
    return Simulation(
        title=title,
        machine=machine.name,
        calibrated=machine.calibrated,
        time_us=outcome.interval / 1e3,
        bound_us=bound_us,
        traffic=footprint.traffic(),
        facts=facts,
        phases_us=phases,
        stalls_us=stalls,
        pressure=dict(pressure),
        pressure_by_op=by_op,
        diagnose=lambda: find_bottleneck(predict, machine, pressure),
        chain=tuple(_chain(footprint, stalls)),
        draw=draw,
        bound_by=bound_by,
        flop=2 * prod(plan.problem.shape),
        occupancy=footprint.resident,
        registers=registers,
        compiled=code is not None,
        may_spill=code is None and registers > _TIGHT * register_limit(plan.tiling.threads),
        lds_bytes=plan.lds_bytes,
        roles={ALL_WARPS: RoleTime(phases, stalls)},
    )


def _size_of(code: CompiledKernel) -> str:
    loop = f"{len(code.loop)} of them in the loop" if code.loop else "with no loop"
    return f"{len(code.instructions)} instructions, {loop}; it {'spills' if code.spills else 'does not spill'}"


def _demands(
    footprint: Footprint, costs: Costs, loads: Loads, code: CompiledKernel | None
) -> Iterator[tuple[str, dict[str, float]]]:
    """For each op, the nanoseconds for which it keeps the chip's memories and the busiest SM's units busy."""
    plan, machine, flow = footprint.plan, footprint.machine, footprint.plan.program.flow
    compiled = compiled_demands(costs, code) if code else None

    def on_sm(times: float, *parts: Cost) -> dict[str, float]:
        scale = times * footprint.blocks_per_sm / costs.clock_ghz
        return {name: scale * sum(part.busy[unit] for part in parts) for unit, name in enumerate(UNITS)}

    for run in sorted((item for item in plan.program.steady if isinstance(item, Run)), key=lambda run: run.op):
        tiles = range(flow.tiles[run.op] % flow.tiles_per_iteration, plan.tiles, flow.tiles_per_iteration)
        memory = {}
        if flow.effects[run.op].route and run.write:
            size, channel = footprint.total_bytes(run.write.access, tiles.start), flow.ops[run.op].channel
            memory["DRAM"] = size * footprint.dram_share(channel) / machine.dram.bandwidth_gb_s
            memory["L2"] = size * footprint.l2_share(run.op) * loads.l2_ns_per_byte(run.op, run.write.access)
        yield (
            f"{run.op}: {flow.ops[run.op]}",
            memory | (on_sm(1, *compiled[run.op]) if compiled else on_sm(len(tiles), costs.of(run))),
        )
    yield "reduction", on_sm(1, *(compiled[None] if compiled else costs.reduction()))


def _alignment(footprint: Footprint, loads: Loads) -> dict[str, str]:
    """A line for the summary, if the rows of B begin where its loads cost L2 more than they need to."""
    plan, pitch = footprint.plan, row_bytes(footprint.plan, B)
    fills = [(op, each.write) for op, each in enumerate(plan.program.flow.effects) if each.route and each.write]
    extra = max(loads.misalignment(op, target) for op, target in fills if target.buffer.channel == B) - 1
    if extra < _WORTH_TELLING:
        return {}
    return {
        "alignment": f"rows of B lie {pitch} bytes apart, so its loads straddle lines and cost L2 {extra:.0%} more "
        f"than if that were a multiple of {LINE_BYTES}"
    }


def _chain(footprint: Footprint, stalls: Mapping[str, float]) -> Iterator[str]:
    """The way of a tile of weights from its load to its compute, and what then lets the load run again."""
    program, flow = footprint.plan.program, footprint.plan.program.flow
    runs = {item.op: item for item in program.steady if isinstance(item, Run)}
    path = [next(op for op, effect in enumerate(flow.effects) if effect.accumulator is not None)]
    while not flow.effects[path[0]].route:
        path.insert(0, next(source.producer for source in flow.sources[path[0]] if source.access.buffer.channel == B))
    load, source = runs[path[0]], "L2" if footprint.weights_cached else "DRAM"
    yield describe(program, load)
    for place, op in enumerate(path[1:]):
        waited = (
            f"waits for {source}, {stalls.get(source, 0):.2f} us a block" if place == 0 else "waits for the op above"
        )
        yield f"{describe(program, runs[op])}: {waited}"
    if footprint.plan.tiles > 1 and load.write:
        copies = program.copies[load.write.access.buffer]
        slot = f"one of its {copies} slots" if copies > 1 else "its only slot"
        yield f"op {load.op} again (loop-carried): it waits for op {path[1]} to free {slot}"
