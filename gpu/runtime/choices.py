"""Which schedule serves a problem: chosen once, a GEMM for a range of M, and kept on disk beside the kernels."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from weakref import WeakSet

import msgspec

from pipelens import sim
from pipelens.gpu.runtime.compiler import cache_folder
from pipelens.sim.gemm.families import candidates
from pipelens.sim.gemv.problem import MAX_EXTENT, Problem
from pipelens.sim.gemv.schedule import PDLLevel, Schedule
from pipelens.sim.kernel.tensor import ceil_div
from pipelens.sim.machine import Machine
from pipelens.sim.recordings.programs import StoredSchedule, fingerprint
from pipelens.sim.tuning.gemm_search import fastest_gemm, loses_to_gemv
from pipelens.timeline.files import atomic_write

_FINEST_STEP = 16
_read_back: WeakSet[Schedule] = WeakSet()


class _Choice(msgspec.Struct):
    schedule: StoredSchedule
    fingerprint: str
    """Of the program that was chosen, and found free of races."""
    loses_to_gemv: bool = False


def top_of_range(m: int) -> int:
    """The largest M that shares a choice, and so a kernel, with this one. There are four ranges to each doubling."""
    if m <= _FINEST_STEP:  # Only quantised weights come here with so few rows.
        return 1 << (m - 1).bit_length()
    step = max(_FINEST_STEP, 1 << max(0, (m - 1).bit_length() - 3))
    return min(MAX_EXTENT, ceil_div(m, step) * step)


def gemm_schedule_for(problem: Problem, machine: Machine) -> Schedule | None:
    """The GEMM that simulates fastest, or None if a GEMV is clearly faster.

    Every level of PDL is ranked as `ON`, which is the quickest to simulate.
    """
    level = PDLLevel.ON if problem.pdl_level else PDLLevel.OFF
    top = replace(problem, m=top_of_range(problem.m), pdl_level=level, constant_weights=False)
    schedule, loses = _chosen(top, machine)
    return None if loses else schedule


def was_verified(schedule: Schedule) -> bool:
    """Whether an earlier process chose this very program, and so has checked it."""
    return schedule in _read_back


def remembered(choose: Callable[[], Schedule], problem: Problem, machine: Machine, *asked: object) -> Schedule:
    """The GEMV that `choose` gives, unless an earlier process was `asked` the same."""
    return _kept(lambda: (choose(), False), problem, machine, ("GEMV", *asked))[0]


@lru_cache(maxsize=4096)
def _chosen(problem: Problem, machine: Machine) -> tuple[Schedule, bool]:
    def choose() -> tuple[Schedule, bool]:
        schedule = fastest_gemm(candidates(problem, machine), problem, machine)
        return schedule, not problem.packing and loses_to_gemv(schedule, problem, machine)

    return _kept(choose, problem, machine, "GEMM")


def _kept(
    choose: Callable[[], tuple[Schedule, bool]], problem: Problem, machine: Machine, asked: object
) -> tuple[Schedule, bool]:
    key = hashlib.sha256(repr((_simulator_stamp(), asked, problem, machine)).encode()).hexdigest()[:32]
    path = cache_folder() / f"choice-{key}.json"
    if known := _read(path, problem):
        _read_back.add(known[0])
        return known
    schedule, loses = choose()
    schedule.require_race_free()
    choice = _Choice(StoredSchedule.of(schedule), fingerprint(schedule, problem), loses)
    with suppress(OSError):  # The compiler warns of a folder that cannot be written.
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary:
            temporary.write_bytes(msgspec.json.encode(choice))
    return schedule, loses


@cache
def _simulator_stamp() -> str:
    """A digest of the simulator's source, candidates included, so that a changed one chooses afresh."""
    sources = sorted(Path(sim.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _read(path: Path, problem: Problem) -> tuple[Schedule, bool] | None:
    """A choice that is missing or damaged, or whose program has since changed, is made again."""
    with suppress(OSError, ValueError, TypeError, msgspec.MsgspecError):
        choice = msgspec.json.decode(path.read_bytes(), type=_Choice)
        if fingerprint(schedule := choice.schedule.build(), problem) == choice.fingerprint:
            return schedule, choice.loses_to_gemv
    return None
