"""The fast mode: few SMs stand for all, and long steady states are extrapolated."""

from collections.abc import Callable

from pipelens.sim.gemv.plan import ceil_div
from pipelens.sim.model.block import Tally
from pipelens.sim.model.footprint import Footprint
from pipelens.sim.model.instructions import Costs
from pipelens.sim.model.launch import Outcome, run_launches
from pipelens.sim.model.script import write_script

_MIN_STEPS = 6
_MIN_WAVES = 1


def sm_groups(footprint: Footprint, skipped_waves: int = 0) -> list[tuple[int, int]]:
    """Blocks go round the SMs, so there are two kinds of SM: those that get one block more, and the others."""
    sms = footprint.sms
    each, more = divmod(footprint.plan.blocks, sms)
    each -= skipped_waves * footprint.resident
    return [(weight, blocks) for weight, blocks in ((more, each + 1), (sms - more, each)) if weight and blocks]


def run_exactly(footprint: Footprint, costs: Costs) -> Outcome:
    """Simulate every step of every block on every SM."""
    groups = [(1, blocks) for weight, blocks in sm_groups(footprint) for _ in range(weight)]
    return run_launches(footprint, write_script(footprint, costs), groups)


def run_quickly(footprint: Footprint, costs: Costs) -> Outcome:
    """Simulate shortened launches, and extend them by the time that a further step or wave takes."""
    plan = footprint.plan
    steps = plan.program.steady_steps(plan.tiles)
    depth = len(plan.program.prologue) + 1  # A pipeline's timing repeats after as many steps as it has in flight.
    waves = plan.blocks // (footprint.sms * footprint.resident)

    def with_steps(skipped_steps: int) -> Outcome:
        script = write_script(footprint, costs, skipped_steps)
        return _extend(
            lambda skipped: run_launches(footprint, script, sm_groups(footprint, skipped)), waves, _MIN_WAVES
        )

    return _extend(with_steps, steps, _MIN_STEPS + depth - 1, depth)


def _extend(run: Callable[[int], Outcome], count: int, least: int, period: int = 1) -> Outcome:
    """`run(0)`, from a run with `least` of the `count` repeats and a longer one, unless that would be no cheaper."""
    more = period * ceil_div(least, 2 * period)
    if count <= 2 * least + more:
        return run(0)
    short, long = run(count - least), run(count - least - more)

    def onward(first: float, second: float, least_growth: float = 0.0) -> float:
        return second + max(second - first, least_growth) * (count - least - more) / more

    # How a launch ends differs a little from run to run, and must not be multiplied; nor can DRAM's work overlap.
    body = onward(short.interval - short.tail, long.interval - long.tail, long.dram_busy - short.dram_busy)
    phases, stalls = (
        {name: onward(before.get(name, 0), time) for name, time in after.items()}
        for before, after in ((short.tally.phases, long.tally.phases), (short.tally.stalls, long.tally.stalls))
    )
    return Outcome(body + long.tail, Tally(phases, stalls), onward(short.dram_busy, long.dram_busy), long.tail)
