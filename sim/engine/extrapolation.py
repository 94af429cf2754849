"""Running a workload: in full, or in the fast mode, where few SMs stand for all and long repeats are extrapolated."""

from collections.abc import Mapping, Sequence
from math import ceil

from pipelens.sim.engine.contention import mean_queues
from pipelens.sim.engine.dispatch import Groups, launches_for, run_launches
from pipelens.sim.engine.outcome import PREVIOUS_KERNEL, Outcome, Tally
from pipelens.sim.engine.workload import Workload

_DETAIL = ((4, 8), (4, 4), (3, 4), (2, 4), (3, 1), (2, 1), (1, 1))
"""The least waves and the SMs to simulate, from the most faithful to the cheapest."""
_BUDGET = 6000
"""The warpgroups' actions in one prediction."""


def sm_groups(workload: Workload, skipped_waves: int = 0) -> Groups:
    """Blocks go round the SMs, so there are two kinds of SM: those that get one block more, and the others."""
    sms, total, resident = workload.sms, workload.blocks, workload.resident
    if workload.ends_at_once:
        sms = ceil(total / resident)  # The blocks fill up the SMs that the last launch left free.
    each, more = divmod(total, sms)
    each -= skipped_waves * resident
    return [(weight, blocks) for weight, blocks in ((more, each + 1), (sms - more, each)) if weight and blocks]


def split_groups(groups: Groups, parts: int) -> Groups:
    """About `parts` groups of SMs, of much the same size, in place of one for each kind."""
    total, smaller = sum(weight for weight, _ in groups), []
    for weight, blocks in groups:
        count = min(weight, max(1, round(parts * weight / total)))
        smaller += [(weight // count + (index < weight % count), blocks) for index in range(count)]
    return smaller


def run_exactly(workload: Workload) -> Outcome:
    """Simulate every step of every block on every SM."""
    return run_every_step(workload, [(1, blocks) for weight, blocks in sm_groups(workload) for _ in range(weight)])


def run_every_step(workload: Workload, groups: Groups, *, log: bool = False) -> Outcome:
    """Simulate `groups` of SMs with nothing skipped."""
    return run_launches(workload, 0, groups, _queues(workload), log=log)


def run_quickly(workload: Workload, budget: int = _BUDGET) -> Outcome:
    """Simulate shortened launches on a few SMs, and extend them by the time that a further step or wave takes."""
    queues, steps = _queues(workload), _samples(*workload.loop)
    waves, parts = _affordable(workload, sum(_actions_of_a_block(workload, skipped) for skipped in steps), budget)

    chips = [split_groups(sm_groups(workload, skipped), parts) for skipped in waves]
    # The interval of a short chain of launches wavers, and extending would multiply that. So lone launches are
    # extended, and the shortest chain tells what overlapping saves.
    alone = (len(steps) > 1 or len(waves) > 1) and launches_for(workload) > 1
    runs = [[run_launches(workload, skipped, groups, queues, alone=alone) for groups in chips] for skipped in steps]
    whole = _extend([_extend(outcomes, waves) for outcomes in runs], steps)
    if alone:
        chains = [run_launches(workload, skipped, chips[0], queues) for skipped in steps]
        whole.interval -= max(0.0, runs[0][0].interval - chains[0].interval)
        _add_waits_for_previous(whole, _extend(chains, steps))
    # Work grows exactly in step with the repeats, even where short runs hide it in their waits.
    gap = workload.launch_gap if launches_for(workload) == 1 else 0.0
    whole.interval = max(whole.interval, gap + max((whole.dram_busy, *whole.busy)))
    return whole


def _add_waits_for_previous(lone: Outcome, chain: Outcome) -> None:
    """In a chain, the first wave's blocks start early, and spend their first phase waiting for the launch before."""
    for tally, chained in zip(lone.tallies, chain.tallies, strict=True):
        if (waited := chained.stalls.get(PREVIOUS_KERNEL, 0.0) - tally.stalls.get(PREVIOUS_KERNEL, 0.0)) > 0:
            first_phase = next(iter(tally.phases))
            tally.phases[first_phase] += waited
            tally.stalls[PREVIOUS_KERNEL] = chained.stalls[PREVIOUS_KERNEL]


def _queues(workload: Workload) -> list[float]:
    """The mean queues at an SM's units, from a short loop."""
    steps, settling, period = workload.loop
    return mean_queues(workload, max(0, steps - settling) // period * period, sm_groups(workload))


def _actions_of_a_block(workload: Workload, skipped_steps: int) -> int:
    roles = zip(workload.roles, workload.actions(skipped_steps, 1), strict=True)
    return sum(role.warpgroups * len(actions) for role, actions in roles)


def _affordable(workload: Workload, actions: int, budget: int) -> tuple[tuple[int, ...], int]:
    """The waves to skip, and how many SMs to simulate, so that a prediction costs about the same for any shape."""
    count = workload.blocks // (workload.sms * workload.resident)
    for least, parts in _DETAIL:
        waves = _samples(count, least)
        blocks = sum(each for skipped in waves for _, each in split_groups(sm_groups(workload, skipped), parts))
        if blocks * actions * launches_for(workload) <= budget:
            break
    return waves, parts


def _samples(count: int, least: int, period: int = 1) -> tuple[int, ...]:
    """How many of `count` repeats to skip in a run of `least` and in a longer one; or none, if that is no dearer."""
    more = period * ceil(least / (2 * period))
    least += (count - least) % period
    return (0,) if count <= 2 * least + more else (count - least, count - least - more)


def _extend(outcomes: Sequence[Outcome], skipped: Sequence[int]) -> Outcome:
    """What a run that skips nothing would give."""
    if len(outcomes) == 1:
        return outcomes[0]
    short, long = outcomes

    def onward(first: float, second: float, least_growth: float = 0.0) -> float:
        return second + max(second - first, least_growth) * skipped[1] / (skipped[0] - skipped[1])

    def each_onward(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
        return {name: onward(first.get(name, 0), time) for name, time in second.items()}

    # How a launch ends differs a little from run to run, and must not be multiplied; nor can one unit's work overlap.
    works = zip((short.dram_busy, *short.busy), (long.dram_busy, *long.busy), strict=True)
    body = onward(short.interval - short.tail, long.interval - long.tail, max(more - less for less, more in works))
    tallies = [
        Tally(each_onward(first.phases, second.phases), each_onward(first.stalls, second.stalls))
        for first, second in zip(short.tallies, long.tallies, strict=True)
    ]
    busy = tuple(map(onward, short.busy, long.busy))
    return Outcome(body + long.tail, tallies, onward(short.dram_busy, long.dram_busy), long.tail, busy=busy)
