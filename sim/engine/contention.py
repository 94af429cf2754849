"""How often warps that are not in step meet at an SM's units.

Simulated warpgroups keep perfect time, and so fall into a rhythm in which they never meet. Real ones are scattered by
the memory's latency. Mean value analysis of a closed queueing network gives the mean queue that one of them finds.
"""

from collections.abc import Sequence

from pipelens.sim.engine.actions import Action, Work
from pipelens.sim.engine.dispatch import Groups, run_launches
from pipelens.sim.engine.outcome import BARRIER, PREVIOUS_KERNEL
from pipelens.sim.engine.workload import Workload


def mean_queues(workload: Workload, skipped_steps: int, groups: Groups) -> list[float]:
    """The others that a user finds at each unit of a full SM, in the role that has the most work.

    A user is a block, or a warpgroup of a block that is not in step. How long it stays away from the units is found by
    simulating the first wave of `groups` without these meetings.
    """
    queues = [0.0] * len(workload.units)
    if workload.in_step and workload.together == 1:
        return queues
    demands = [_demands(actions, len(queues)) for actions in workload.actions(skipped_steps, 1)]
    own = max(demands, key=sum)
    role = demands.index(own)
    warpgroups = workload.roles[role].warpgroups
    each_user = warpgroups if workload.in_step else 1
    users = workload.together * warpgroups // each_user
    if users == 1:
        return queues

    wave = [(weight, min(blocks, workload.resident)) for weight, blocks in groups]
    tally = run_launches(workload, skipped_steps, wave, queues, alone=True).tallies[role]
    waiting = sum(tally.stalls[cause] for cause in (*workload.units, BARRIER, PREVIOUS_KERNEL))
    life = (sum(tally.phases.values()) - waiting) / wave[0][1]
    refill = workload.refill_ns * (workload.blocks_per_sm > workload.resident)
    away = max(0.0, life + refill - sum(own))
    for others in range(1, users):
        stays = [each_user * busy * (1 + queue) for busy, queue in zip(own, queues, strict=True)]
        queues = [others * stay / (away + sum(stays)) for stay in stays]
    return queues


def _demands(actions: Sequence[Action], units: int) -> list[float]:
    """For how long a warpgroup's own instructions take each unit."""
    work = [action.busy for action in actions if isinstance(action, Work)]
    return [sum(busy) for busy in zip(*work, strict=True)] or [0.0] * units
