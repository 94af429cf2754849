"""Picks the schedule that simulates fastest."""

from collections.abc import Iterable

from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.schedule import Schedule
from pipelens.sim.machine import Machine
from pipelens.sim.simulator import predict_us


def choose(candidates: Iterable[Schedule], problem: Problem, machine: Machine) -> Schedule:
    """The first of the fastest candidates that fit. If none does, raise the last one's reason."""
    timed, refusal = [], ValueError(f"there is no schedule to choose from for {problem}")
    for schedule in candidates:
        try:
            timed.append((predict_us(schedule, problem, machine), schedule))
        except ValueError as error:
            refusal = error
    if not timed:
        raise refusal
    return min(timed, key=lambda entry: entry[0])[1]
