"""Picks the schedule that simulates fastest."""

from collections.abc import Iterable, Sequence

from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.schedule import Schedule
from pipelens.sim.machine import Machine
from pipelens.sim.simulator import predict_us

TIE = 0.01
"""About as much as a kernel's time differs between two cards. Among those that are closer, the order decides."""


def choose(candidates: Iterable[Schedule], problem: Problem, machine: Machine) -> Schedule:
    """The first candidate that is about as fast as any. If none fits, raise the last one's reason."""
    timed, refusal = [], ValueError(f"there is no schedule to choose from for {problem}")
    for schedule in candidates:
        try:
            timed.append((predict_us(schedule, problem, machine), schedule))
        except ValueError as error:
            refusal = error
    if not timed:
        raise refusal
    return timed[pick([time for time, _ in timed], len(timed))][1]


def pick(times: Sequence[float], preferred: int) -> int:
    """The first of the leading `preferred` times that ties with the shortest of all, or else that shortest one."""
    fastest = min(times)
    return next((index for index in range(preferred) if times[index] <= fastest * (1 + TIE)), times.index(fastest))
