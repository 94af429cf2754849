"""The cases of `pipelens bench` for quantised weights."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice, product

from pipelens.sim.gemv.packing import CODE_TYPES
from pipelens.sim.gemv.problem import Problem, Shape
from pipelens.sim.gemv.schedule import Schedule
from pipelens.sim.recordings.gemm_draws import Layer, draw_layers
from pipelens.sim.recordings.quantized_draws import draw_case
from pipelens.sim.recordings.trials import CHOSEN, Trial

QUANTIZED_SUITE, QUANTIZED_DEVELOPMENT, QUANTIZED_HELD_OUT = "quantized", "quantized-development", "quantized-held-out"
HELD_OUT_SEED = 1
"""Change it, and record again, once the held-out recording has shaped a choice."""

SEVEN_LAYERS = ((2048, 2048), (4096, 4096), (6144, 4096), (4096, 14336), (8192, 8192), (28672, 4096), (8192, 28672))
"""(N, K), from the smallest."""
LARGE_LAYERS = SEVEN_LAYERS[3:]
_INT4_M = (8, 16, 64, 2048)
_DEVELOPMENT_CASES, _HELD_OUT_CASES = 240, 120
_LAYER_SIZES = 6e6, 4e8
"""In bytes, as 16-bit weights: so 3 to 200 million weights."""
_RANDOM_TURNS = ("packed-ring", "packed-wgmma", "packed-ring", "packed-wgmma", "packed-direct", "packed-folded")


def quantized_trials(shapes: Sequence[Shape] = (), schedules: Sequence[Schedule] = ()) -> list[Trial]:
    """With no PDL: int4 at M = 1, and on the large layers more rows and the other formats; or all on `shapes`."""
    problems = [Problem.of(shape, format) for shape in shapes for format in CODE_TYPES] or [
        *(Problem.of((1, *layer), "int4") for layer in SEVEN_LAYERS),
        *(Problem.of((m, *layer), "int4") for layer in LARGE_LAYERS for m in _INT4_M),
        *(Problem.of((1, *layer), format) for layer in LARGE_LAYERS for format in CODE_TYPES if format != "int4"),
    ]
    if schedules:
        return [Trial(each.name, each, problem) for problem in problems for each in schedules]
    return [Trial(CHOSEN, None, problem) for problem in problems]


def development_trials() -> Iterator[Trial]:
    """Random cases, for work on the simulator."""
    return random_quantized_trials("quantised development", development_layers(), _DEVELOPMENT_CASES)


def held_out_trials() -> Iterator[Trial]:
    """More of them, on other layers."""
    return random_quantized_trials(f"quantised held-out {HELD_OUT_SEED}", held_out_layers(), _HELD_OUT_CASES)


def random_quantized_trials(seed: str, layers: Sequence[Layer], count: int) -> Iterator[Trial]:
    """Each format gets as many, and the same mix of bodies."""
    for number, (family, format) in enumerate(islice(cycle(product(_RANDOM_TURNS, CODE_TYPES)), count)):
        yield Trial(family, *draw_case(f"{seed}, case {number}", family, format, layers))


def development_layers() -> list[Layer]:
    """Those of `development_trials`."""
    return draw_layers("quantised development", 40, SEVEN_LAYERS, _LAYER_SIZES)


def held_out_layers() -> list[Layer]:
    """Those of `held_out_trials`."""
    return draw_layers(f"quantised held-out {HELD_OUT_SEED}", 40, [*SEVEN_LAYERS, *development_layers()], _LAYER_SIZES)
