"""The schedules and kernels that `tune` ranks. Those that cannot serve the problem are for the ranking to drop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TypeVar

from pipelens.sim.gemm.families import candidates
from pipelens.sim.gemm.packed_families import packed_tilings
from pipelens.sim.gemm.plan import make_gemm_plan, suits_gemm
from pipelens.sim.gemv import families
from pipelens.sim.gemv.builtin import multistage
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.schedule import GEMV_ROWS, Schedule
from pipelens.sim.kernel.kernel import Kernel, KernelDepth
from pipelens.sim.kernel.layout import FOLDS, MMA_COLUMNS
from pipelens.sim.kernel.plan import HOPPER, Card
from pipelens.sim.kernel.tensor import Sizes, ceil_div
from pipelens.sim.launches import Tunable
from pipelens.sim.machine import Machine
from pipelens.sim.overrides import overridden

Made = TypeVar("Made")

STAGES = (1, 2, 3, 4, 6, 8)
_GEMM_TILES = ((128, 256), (256, 128), (128, 192), (128, 128), (64, 256), (64, 128), (128, 64), (64, 64))
"""tile_m and rows."""
_ALONE = {"split_k": 1, "multicast": 1, "multicast_a": 1}
_FEW_ROWS = 32
"""A tile of so few rows of A is tried where M is no larger."""
_VARIED_AXES = 3
_MOST_GEMV_M = 64
"""Beyond this, of the GEMVs only those that `gemv_gpu` chooses from are ranked."""


def built_in(problem: Problem, machine: Machine, tile_m: int | None = None) -> tuple[list[Schedule], int]:
    """What `gemv_gpu` chooses from, and variations of the built-in bodies; and how many of the first win ties.

    `tile_m` is what they will be pinned to. With quantised weights, a body runs either with folded ones or with others.
    """
    if problem.packing:
        if tile_m is not None:
            problem = replace(problem, m=1 if tile_m in FOLDS else max(problem.m, MMA_COLUMNS))
        return list(_runnable(candidates(problem, machine), problem, machine)), 0
    gemvs = (families.everything if problem.m <= _MOST_GEMV_M else families.fastest)(problem, machine)
    if problem.m <= GEMV_ROWS or not suits_gemm(problem):
        return gemvs, len(families.fastest(problem, machine))
    gemms = [*candidates(problem, machine), *_gemm_variations(multistage(), problem, machine, [4])]
    return [*_runnable(gemms, problem, machine), *gemvs], 0


def variations(schedule: Schedule, problem: Problem, machine: Machine) -> Iterator[Schedule]:
    """One body over a range of depths and tilings."""
    if schedule.dequantizes:
        stages = STAGES[:4] if schedule.tiling.tile_m in FOLDS else STAGES[1:]
        tilings = product(stages, packed_tilings(schedule.tiling, problem))
        yield from _runnable(_possible(partial(_retiled, schedule, *each) for each in tilings), problem, machine)
        return
    if schedule.is_gemm:
        yield from _gemm_variations(schedule, problem, machine, STAGES)
        return
    yield from families.variations(schedule, problem)
    if problem.m > GEMV_ROWS:
        yield from _runnable(_gemm_variations(schedule, problem, machine, STAGES), problem, machine)


def _runnable(gemms: Iterable[Schedule], problem: Problem, machine: Machine) -> Iterator[Schedule]:
    """More GEMMs can be simulated than generated, and a winner that nobody asked for by name must be able to run."""
    for schedule in gemms:
        with suppress(ValueError):
            if machine.capability:
                make_gemm_plan(schedule, problem, Card.of(machine))
            yield schedule


def _gemm_variations(
    schedule: Schedule, problem: Problem, machine: Machine, stages: Iterable[int]
) -> Iterator[Schedule]:
    """Its threads and tile_k stay. A grid that would leave most SMs idle is also tried with K split."""
    tiles = [(tile_m, rows) for tile_m, rows in _GEMM_TILES if tile_m < 2 * max(problem.m, _FEW_ROWS + 1)]
    tiles += [(_FEW_ROWS, rows) for rows in (64, 128) if problem.m <= _FEW_ROWS]
    changes: list[dict[str, int]] = [{}]
    for tile_m, rows in tiles:
        blocks, tile = (
            ceil_div(problem.m, tile_m) * ceil_div(problem.n, rows),
            _ALONE | {"tile_m": tile_m, "rows": rows},
        )
        changes.append(tile)
        if machine.capability >= HOPPER:
            changes += [tile | {"multicast": 2}] * (problem.m > tile_m)
            splits = (split for split in (2, 4) if blocks * split <= machine.sm.count)
            changes += [tile | {"split_k": split, "persistent": False} for split in splits]
    return _possible(partial(_retiled, schedule, *each) for each in product(stages, changes))


def _retiled(schedule: Schedule, depth: int, changes: Mapping[str, int]) -> Schedule:
    changed = overridden(schedule, depth, changes)
    assert isinstance(changed, Schedule)
    return changed


def kernel_variations(kernel: Kernel, shape: Sizes) -> Iterator[Kernel]:
    """A kernel over depths, and with its largest tile sizes halved and doubled."""
    axes = sorted((axis for axis, size in kernel.tile.items() if size > 1), key=lambda axis: -kernel.tile[axis])
    sizes = {axis: kernel.tile[axis] for axis in axes[:_VARIED_AXES]}
    choices = [[size, size // 2, *[2 * size] * (size < shape[axis])] for axis, size in sizes.items()]
    tiles = [dict(zip(sizes, chosen, strict=True)) for chosen in product(*choices)]
    return _possible(partial(kernel.replace, tile=tile, depth=depth) for tile, depth in product(tiles, STAGES[:5]))


def pinned(schedules: Iterable[Tunable], depth: KernelDepth | None, tiling: Mapping[str, int]) -> list[Tunable]:
    """The schedules with this depth and these fields, each once."""
    changed = _possible(partial(overridden, schedule, depth, tiling) for schedule in schedules)
    return list({str(schedule): schedule for schedule in changed}.values())


def _possible(makers: Iterable[Callable[[], Made]]) -> Iterator[Made]:
    """What those of `makers` give that do not refuse, as a body with no bulk load refuses multicast."""
    for make in makers:
        with suppress(ValueError):
            yield make()
