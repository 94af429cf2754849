"""Finds the fastest schedule for a shape by simulation, and can confirm the best few on a GPU."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace

from pipelens.gpu.codegen import generate
from pipelens.gpu.measuring.measure import measure
from pipelens.gpu.measuring.timing import Workbench
from pipelens.gpu.runtime.compiler import compile_all
from pipelens.gpu.runtime.context import DeviceContext, device_of
from pipelens.gpu.runtime.launch import machine_of, plan_on
from pipelens.problems import AnyShape, pdl_warnings, problem_for
from pipelens.sim.gemv.loading import ScheduleSpec, load_schedule
from pipelens.sim.gemv.problem import Problem, as_launched
from pipelens.sim.gemv.schedule import PDLLevel, Schedule
from pipelens.sim.kernel.kernel import Kernel, KernelDepth
from pipelens.sim.launches import AnyProblem, KernelProblem, Tunable, first_race
from pipelens.sim.machine import Machine, load_machine
from pipelens.sim.overrides import Overrides, as_overrides, require_tiling_fields
from pipelens.sim.pipeline.ops import whole_number
from pipelens.sim.tuning.candidates import built_in, kernel_variations, pinned, variations
from pipelens.sim.tuning.ranking import rank
from pipelens.sim.tuning.result import Tuning
from pipelens.sim.workers import Progress, no_progress


def tune(
    shape: AnyShape | None,
    schedule: ScheduleSpec | None = None,
    machine: Machine | str | os.PathLike[str] | None = None,
    *,
    depth: KernelDepth | None = None,
    tiling: Overrides | None = None,
    dtype: str = "bf16",
    transpose_b: bool = True,
    pdl_level: PDLLevel = PDLLevel.OFF,
    constant_weights: bool = False,
    weights_in_l2: bool = False,
    confirm: int = 0,
    executor: Executor | None = None,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> Tuning:
    """Rank depths and tilings of `schedule`'s body, or by default of every built-in one.

    `shape` is (M, N, K) or, for a Kernel, its axes' sizes by name. `depth` and the fields in `tiling` are not varied.
    `confirm` measures that many of the best on the GPU, and `machine` then defaults to that card rather than `h100`.
    The simulations run on `executor`, or else in `jobs` local processes (by default, one for each core).
    """
    fixed = as_overrides(tiling)
    own = None if schedule is None else load_schedule(schedule, depth, fixed)
    if isinstance(own, list):
        raise ValueError("a bare body has no tiling to tune: write it as a Schedule or a Kernel")
    asked = problem_for(
        own,
        shape,
        dtype=dtype,
        transpose_b=transpose_b,
        pdl_level=pdl_level,
        constant_weights=constant_weights,
        weights_in_l2=weights_in_l2,
    )
    if whole_number("confirm", confirm, 0) and isinstance(own, Kernel):
        raise ValueError(f"{own.name} is a Kernel, and only matrix products run on a GPU: leave out confirm")
    ctx = DeviceContext() if confirm else None
    machine = machine_of(ctx) if ctx and machine is None else load_machine("h100" if machine is None else machine)
    is_gemv = isinstance(asked, Problem) and not (isinstance(own, Schedule) and own.is_gemm)
    problem = as_launched(asked) if isinstance(asked, Problem) and is_gemv else asked
    schedules, preferred = _candidates(own, problem, machine, fixed.get("tile_m"))
    if depth is not None or fixed:
        require_tiling_fields(fixed if own is None else ())
        schedules, preferred = pinned(schedules, depth, fixed), 0
    result = rank(schedules, problem, machine, preferred=preferred, executor=executor, jobs=jobs, progress=progress)
    result = replace(result, notes=tuple(_notes(asked, result, own)))
    return _confirmed(result, confirm, ctx) if ctx else result


def _candidates(
    own: Tunable | None, problem: AnyProblem, machine: Machine, tile_m: int | None
) -> tuple[Sequence[Tunable], int]:
    """What to rank, and how many of the first win ties."""
    if isinstance(problem, KernelProblem):
        assert isinstance(own, Kernel)
        shaped = own.replace(shape=problem.shape)
        return [shaped, *kernel_variations(shaped, problem.shape)], 0
    if isinstance(own, Schedule):
        return [own, *variations(own, problem, machine)], 0
    return built_in(problem, machine, tile_m)


def _notes(asked: AnyProblem, result: Tuning, own: Tunable | None) -> Iterator[str]:
    if result.problem.shape != asked.shape:
        shape = ",".join(map(str, result.problem.shape))
        yield f"With N = 1, the matrix A takes the place of the weights, so the kernel runs the shape {shape}."
    if own is not None and (race := first_race(own, asked)):
        yield f"WARNING: {own.name} has a race: {race}\nOnly its variations that have no race are ranked."
    for warning in (*result.best.prediction.warnings, *pdl_warnings(asked, result.machine)):
        yield f"WARNING: {warning}"


def _confirmed(result: Tuning, count: int, ctx: DeviceContext) -> Tuning:
    bench, candidates, problem = Workbench(ctx), list(result.candidates), result.problem
    assert isinstance(problem, Problem)
    places = list(dict.fromkeys([result.favourite, *range(len(candidates))]))[:count]
    chosen = {at: schedule for at in places if isinstance(schedule := candidates[at].schedule, Schedule)}
    compile_all([generate(plan_on(ctx, schedule, problem)) for schedule in chosen.values()], device_of(ctx).capability)
    for place, schedule in chosen.items():
        candidates[place] = replace(candidates[place], measured_us=measure(bench, schedule, problem).time_us)
    return replace(result, candidates=candidates, measured_on=ctx.name)
