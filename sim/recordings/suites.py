"""The sets of cases that `pipelens bench` records. They are seeded, and the same on every card."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from random import Random
from typing import NamedTuple

from pipelens.sim.gemv import families
from pipelens.sim.gemv.builtin import direct, ping_pong, ring, single_buffer
from pipelens.sim.gemv.problem import Problem, Shape
from pipelens.sim.gemv.schedule import PDLLevel, Schedule
from pipelens.sim.recordings.body_draws import RANDOM_BODIES
from pipelens.sim.recordings.draws import (
    Weights,
    design_ring,
    draw_trials,
    draw_weights,
    plan_for_suite,
    reference_machine,
)
from pipelens.sim.recordings.gemm_draws import Layer, draw_layers
from pipelens.sim.recordings.gemm_suites import GEMM_SUITES, gemm_trials, layers_in_use, random_gemm_trials
from pipelens.sim.recordings.programs import fingerprint
from pipelens.sim.recordings.quantized_suite import (
    QUANTIZED_DEVELOPMENT,
    QUANTIZED_HELD_OUT,
    QUANTIZED_SUITE,
    development_layers,
    development_trials,
    held_out_layers,
    held_out_trials,
    quantized_trials,
    random_quantized_trials,
)
from pipelens.sim.recordings.trials import CHOSEN, Trial

HELD_OUT_SEED = 2
TUNING_SEED = 5
MIXED_SEED = 3
"""These draw three suites. Change one, and record again, once its recording has shaped a choice."""

SUITES = (
    "ten",
    "speed",
    "compare",
    "development",
    "bodies-development",
    "held-out",
    "tuning",
    "tuning-development",
    *GEMM_SUITES,
    QUANTIZED_SUITE,
    QUANTIZED_DEVELOPMENT,
    QUANTIZED_HELD_OUT,
    "mixed-development",
    "mixed-held-out",
)
_OPEN_TO_SCHEDULES = ("ten", "compare", "gemm", "gemm-compare", QUANTIZED_SUITE)

TEN_SHAPES = (
    (256, 7168),
    (2048, 2048),
    (1024, 4096),
    (4096, 4096),
    (6144, 4096),
    (4096, 14336),
    (8192, 8192),
    (28672, 4096),
    (8192, 28672),
    (128256, 4096),
)
"""(N, K) of the layers of language models, from a router to a vocabulary head."""
OTHER_SHAPES = (
    (1536, 7168),
    (2880, 2880),
    (5120, 2880),
    (3584, 3584),
    (50257, 768),
    (11008, 4096),
    (3584, 18944),
    (5120, 13824),
)
"""More such layers, which show whether a gain carries over."""

LEAST_FP8_BYTES = 32_000_000
"""The speed of fp8 is judged on weights of this size or more."""
_TUNING_CANDIDATES = 64
_FEW_CANDIDATES = 24


class _Mix(NamedTuple):
    """How many cases of each kind a mixed suite has."""

    gemvs: int
    random_bodies: int
    gemms: int
    quantized: int


_MIX_FOR_DEVELOPMENT, _MIX_HELD_OUT = _Mix(100, 400, 240, 288), _Mix(140, 105, 95, 80)


def trials_of(suite: str, shapes: Sequence[Shape] = (), schedules: Sequence[Schedule] = ()) -> list[Trial]:
    """The cases of a suite, with any `shapes` and `schedules` in place of its own."""
    if suite not in SUITES:
        raise ValueError(f"unknown suite {suite!r}: use one of {', '.join(SUITES)}")
    if schedules and suite not in _OPEN_TO_SCHEDULES:
        raise ValueError(
            f"the {suite} suite picks its own schedules: to time yours, use one of {', '.join(_OPEN_TO_SCHEDULES)}"
        )
    if shapes and suite.endswith(("development", "held-out")):
        raise ValueError(f"the {suite} suite draws its own shapes: leave the shapes out, or use another suite")
    if suite == QUANTIZED_SUITE:
        return quantized_trials(shapes, schedules)
    if suite == QUANTIZED_DEVELOPMENT:
        return list(development_trials())
    if suite == QUANTIZED_HELD_OUT:
        return list(held_out_trials())
    if suite in GEMM_SUITES:
        return gemm_trials(suite, shapes, schedules)
    problems = [Problem.of(shape) for shape in shapes or [(1, *shape) for shape in TEN_SHAPES]]
    match suite:
        case "ten" if schedules:
            return [Trial(schedule.name, schedule, problem) for problem in problems for schedule in schedules]
        case "ten":
            return [Trial(CHOSEN, None, problem) for problem in problems]
        case "speed":
            layers = [shape[1:] for shape in shapes] or [*TEN_SHAPES, *OTHER_SHAPES]
            return [Trial(CHOSEN, None, problem) for n, k in layers for problem in _speed_problems(n, k)]
        case "compare":
            schedules = schedules or _compared()
            return [Trial(each.name, each, problem, True, True) for problem in problems for each in schedules]
        case "development":
            return draw_trials("development", 2000, _development_weights())
        case "held-out":
            return draw_trials(f"held-out {HELD_OUT_SEED}", 400, _held_out_weights())
        case "bodies-development":
            return draw_trials("bodies for development", 400, _development_weights(), [RANDOM_BODIES])
        case "mixed-development":
            return _mixed_trials("mixed development", _MIX_FOR_DEVELOPMENT, *_mixed_development_shapes())
        case "mixed-held-out":
            return _mixed_trials(f"mixed {MIXED_SEED}", _MIX_HELD_OUT, *_mixed_held_out_shapes())
        case "tuning-development":
            return [
                trial for problem in _tuning_development_problems() for trial in _candidates(problem, _FEW_CANDIDATES)
            ]
    return [trial for problem in (problems if shapes else _tuning_problems()) for trial in _candidates(problem)]


def _speed_problems(n: int, k: int) -> Iterator[Problem]:
    plain = Problem(1, n, k)
    usual = replace(plain, pdl_level=PDLLevel.ON)
    yield from (plain, usual, replace(plain, pdl_level=PDLLevel.OVERLAP_AT_BEGINNING, constant_weights=True))
    yield from (replace(usual, m=m) for m in (4, 8, 16))
    yield replace(usual, transpose_b=False)
    if n * k >= LEAST_FP8_BYTES:
        yield from (replace(problem, b_dtype="fp8") for problem in (plain, usual))


def _compared() -> list[Schedule]:
    return [direct(), single_buffer(), ping_pong(), *(ring(depth=d) for d in (1, 2, 3, 4, 8, 16)), design_ring()]


def _taken(*pools: list[Weights]) -> set[tuple[int, int]]:
    return {*TEN_SHAPES, *OTHER_SHAPES, *((weights.n, weights.k) for pool in pools for weights in pool)}


def _development_weights() -> list[Weights]:
    return draw_weights("development", 160, _taken())


def _held_out_weights() -> list[Weights]:
    return draw_weights(f"held-out {HELD_OUT_SEED}", 130, _taken(_development_weights()))


def _mixed_shapes(seed: str, taken: set[tuple[int, int]]) -> tuple[list[Weights], list[Layer]]:
    """For GEMVs, and for the other kernels. They are not `taken`, and no suite of one kind has them."""
    taken = taken | _taken(_development_weights(), _held_out_weights(), _tuning_development_weights())
    taken |= {*layers_in_use(), *development_layers(), *held_out_layers()}
    return draw_weights(seed, 100, taken), draw_layers(seed, 80, taken, (6e6, 3e8))


def _mixed_development_shapes() -> tuple[list[Weights], list[Layer]]:
    return _mixed_shapes("mixed development", set())


def _mixed_held_out_shapes() -> tuple[list[Weights], list[Layer]]:
    pool, layers = _mixed_development_shapes()
    return _mixed_shapes(f"mixed {MIXED_SEED}", {*_taken(pool, _tuning_weights()), *layers})


def _mixed_trials(seed: str, mix: _Mix, pool: list[Weights], layers: list[Layer]) -> list[Trial]:
    """Kernels of every kind."""
    return [
        *draw_trials(seed, mix.gemvs, pool),
        *draw_trials(f"{seed}, bodies", mix.random_bodies, pool, [RANDOM_BODIES]),
        *random_gemm_trials(seed, layers, mix.gemms),
        *random_quantized_trials(f"{seed}, quantised", layers, mix.quantized),
    ]


def _draw_tuning_weights(seed: str, count: int, *taken: list[Weights]) -> list[Weights]:
    others = _taken(_development_weights(), _held_out_weights(), *taken)
    return draw_weights(seed, count, others, sizes=(4e6, 3e8), lengths=(2048, 16_000), dtypes=("bf16",))


def _tuning_development_weights() -> list[Weights]:
    return _draw_tuning_weights("tuning development", 48)


def _tuning_development_problems() -> list[Problem]:
    """They take turns at the rows of A, B's layout and PDL."""
    kinds = cycle(((1, True), (1, True), (4, True), (1, True), (1, False), (8, True), (1, True)))
    levels = cycle((PDLLevel.OFF, PDLLevel.OFF, PDLLevel.ON))
    turns = zip(_tuning_development_weights(), kinds, levels, strict=False)
    return [Problem(m, w.n, w.k, transpose_b=layout, pdl_level=level) for w, (m, layout), level in turns]


def _tuning_weights() -> list[Weights]:
    return _draw_tuning_weights(
        f"tuning {TUNING_SEED}", 10, _tuning_development_weights(), _mixed_development_shapes()[0]
    )


def _tuning_problems() -> list[Problem]:
    pool, unusual = _tuning_weights(), {2: (4, True), 4: (1, False), 6: (8, True)}
    kinds = [unusual.get(number, (1, True)) for number in range(len(pool))]
    return [Problem(m, w.n, w.k, transpose_b=layout) for w, (m, layout) in zip(pool, kinds, strict=True)]


def _candidates(problem: Problem, count: int = _TUNING_CANDIDATES) -> list[Trial]:
    """All that `gemv_gpu` chooses from, and a seeded sample of the rest of what `tune` ranks."""
    machine, found = reference_machine(), dict[str, Trial]()
    fastest, rest = families.fastest(problem, machine), families.everything(problem, machine)
    Random(str(problem)).shuffle(rest)
    for schedule in (*fastest, *rest):
        try:
            plan_for_suite(schedule, problem)
        except ValueError:
            continue
        found.setdefault(fingerprint(schedule, problem), Trial(schedule.name, schedule, problem))
        if len(found) >= max(count, len(fastest) + count // 2):
            break
    return list(found.values())
