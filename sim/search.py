"""Picks the schedule that simulates fastest."""

from collections.abc import Iterable

from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.schedule import Schedule
from pipelens.sim.machine import Machine
from pipelens.sim.simulator import predict_us

TIE = 0.04
"""About the simulator's mean error on such kernels. Among those that are closer, the candidates' order decides."""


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
    fastest = min(time for time, _ in timed)
    return next(schedule for time, schedule in timed if time <= fastest * (1 + TIE))
