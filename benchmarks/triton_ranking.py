"""How well `pipelens.triton.matmul_model` ranks the 128 configurations of examples/triton_matmul.py.

    python benchmarks/triton_ranking.py triton.json --measure   # needs a GPU, Triton, and the gpu extra
    python benchmarks/triton_ranking.py benchmarks/triton-h100.json   # scores saved times, with none of them

The targets, on an H100: a mean error of 12%; 93% of the best speed for the top pick, and 98% for the best of the top
five; and 5 s of CPU time to rank one shape's configurations.

Triton compiles the kernels, and pipelens launches, times and checks them as it does its own (docs/recordings.md).
"""

import argparse
import struct
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import msgspec
from triton_compiling import Binary, compile_matmul, example_configs, integers_of

from pipelens import DeviceContext
from pipelens.gpu.measuring.bench import header_for
from pipelens.gpu.measuring.contenders import contender_of, time_contenders
from pipelens.gpu.measuring.measure import to_nanoseconds
from pipelens.gpu.measuring.timing import Workbench
from pipelens.gpu.runtime.context import device_of
from pipelens.sim.gemv.problem import Problem, Shape
from pipelens.sim.kernel.tensor import ceil_div
from pipelens.sim.machine import Machine, load_machine
from pipelens.sim.recordings.recording import Header, Times
from pipelens.sim.triton.matmul import Config
from pipelens.sim.views.report import Table, as_text
from pipelens.sim.workers import map_on
from pipelens.timeline.files import atomic_write
from pipelens.triton import matmul_model

SHAPES = (
    (64, 14336, 4096),
    (128, 4096, 14336),
    (256, 6144, 4096),
    (512, 4096, 4096),
    (2048, 14336, 4096),
    (4096, 4096, 4096),
)
TOP = 5
TRITON_TIMING_S = 0.125
"""For how long Triton's autotuner runs each configuration by default: 25 ms to warm up, and 100 to time it."""
_SCRATCH_POINTERS = 2
"""Triton adds these to a kernel's parameters. This kernel uses neither."""


class Timed(msgspec.Struct):
    """One configuration."""

    config: Config
    compile_s: float
    times_us: list[Times]
    """For each shape, in each replay."""


class Saved(msgspec.Struct):
    """The file."""

    header: Header
    triton: str
    shapes: list[Shape]
    configs: list[Timed]


class Score(NamedTuple):
    """One shape's ranking against its measurements. Speeds are shares of the best configuration's."""

    error: float
    pick: Config
    top_pick: float
    best_of_top: float
    speeds: list[float]
    ranking_s: float
    pruned_s: float
    """Compiling and timing the top few."""


def time_binary(bench: Workbench, config: Config, binary: Binary, problem: Problem) -> Times:
    """A wrong output raises RuntimeError."""
    from pipelens.gpu.runtime.driver import LoadedKernel

    kernel = LoadedKernel(device_of(bench.ctx), binary.cubin, "matmul", binary.lds_bytes)
    blocks = ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)
    integers = [struct.pack("i", value) for value in integers_of(problem).values() if value != 1]
    rotation, launches = bench.rotation(problem), []
    for operands in rotation:
        pointers = [struct.pack("Q", view.pointer) for view in (operands.a, operands.b, operands.c)]
        parameters = [*pointers, *integers, *[bytes(8)] * _SCRATCH_POINTERS]
        launches.append(kernel.bind(blocks, 32 * config.warps, parameters, padded=True))
    bench.poison_output(problem)
    with contender_of(bench.ctx, launches) as contender:
        time_contenders(bench.ctx, problem, [contender])
    bench.require_right_output(problem, rotation[-1], str(config))
    return to_nanoseconds(contender.times_us)


def measure(ctx: DeviceContext, shapes: Sequence[Shape], configs: Sequence[Config]) -> Saved:
    """All the shapes' sizes are multiples of 16, so one binary serves them. Those that overflow LDS are left out."""
    import triton

    device, bench, problems = device_of(ctx), Workbench(ctx), list(map(Problem.of, shapes))
    compile_one = partial(compile_matmul, problem=problems[0], capability=device.capability)
    binaries = zip(configs, map_on(compile_one, configs, items_per_worker=4), strict=True)
    fitting = {config: binary for config, binary in binaries if binary.lds_bytes <= device.lds_per_block}
    timed = [Timed(config, round(binary.seconds, 3), []) for config, binary in fitting.items()]
    for problem in problems:
        print(f"Timing {len(timed)} configurations on {problem}", flush=True)
        for each in timed:
            each.times_us.append(time_binary(bench, each.config, fitting[each.config], problem))
    return Saved(header_for(ctx), triton.__version__, list(shapes), timed)


def score(saved: Saved, place: int, predicted_us: Sequence[float], ranking_s: float) -> Score:
    """Judge the predictions for one of the shapes."""
    measured = [median(each.times_us[place]) for each in saved.configs]
    speeds = [min(measured) / time_us for time_us in measured]
    top = sorted(range(len(measured)), key=predicted_us.__getitem__)[:TOP]
    error = fmean(abs(ours / real - 1) for ours, real in zip(predicted_us, measured, strict=True))
    pruned_s = sum(saved.configs[index].compile_s + TRITON_TIMING_S for index in top)
    best_of_top = max(speeds[index] for index in top)
    return Score(error, saved.configs[top[0]].config, speeds[top[0]], best_of_top, speeds, ranking_s, pruned_s)


def score_model(saved: Saved, machine: Machine) -> list[Score]:
    """Rank each shape's configurations, in this process."""
    model, scores = matmul_model(machine, triton_version=saved.triton), []
    for place, shape in enumerate(saved.shapes):
        start = time.process_time()
        predicted_us = [1e3 * model(*shape, *each.config) for each in saved.configs]
        scores.append(score(saved, place, predicted_us, time.process_time() - start))
    return scores


def report(saved: Saved, scores: Sequence[Score], machine: str) -> str:
    """Each shape's figures, their means, and what tuning costs."""
    means = [fmean(speeds) for speeds in zip(*(each.speeds for each in scores), strict=True)]
    fixed = means.index(max(means))
    figures = [(each.error, each.top_pick, each.best_of_top, each.speeds[fixed]) for each in scores]
    rows = [
        (",".join(map(str, shape)), _named(each.pick), *(f"{figure:.1%}" for figure in row))
        for shape, each, row in zip(saved.shapes, scores, figures, strict=True)
    ]
    rows.append(("mean", "", *(f"{fmean(column):.1%}" for column in zip(*figures, strict=True))))
    title = f"Triton {saved.triton}, {saved.header.label}, ranked on {machine}; speeds as shares of the best"
    headings = "shape", "pick", "mean error", "top pick", f"best of top {TOP}", "best fixed"
    whole = sum(each.compile_s + TRITON_TIMING_S for each in saved.configs)
    ranking, pruned = fmean(each.ranking_s for each in scores), fmean(each.pruned_s for each in scores)
    tuning = [
        (f"compiling and timing all {len(saved.configs)}", f"{whole:.1f} s"),
        (f"ranking them (at worst {max(each.ranking_s for each in scores):.1f} s)", f"{ranking:.1f} s"),
        (f"compiling and timing the top {TOP}", f"{pruned:.1f} s"),
        ("saved", f"{whole - ranking - pruned:.1f} s"),
    ]
    timing = f"Tuning a first shape on one core, if Triton times each configuration for {TRITON_TIMING_S} s"
    best_fixed = f"The best fixed configuration is {_named(saved.configs[fixed].config)}."
    return as_text([Table(title, headings, rows), best_fixed, Table(timing, (), tuning)])


def _named(config: Config) -> str:
    return f"{config.block_m}x{config.block_n}x{config.block_k}, {config.warps} warps, {config.stages} stages"


def main() -> None:
    """Measure if asked to, and score."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="the measured times")
    parser.add_argument("--measure", action="store_true", help="time the kernels on the GPU, and write the file first")
    parser.add_argument("--machine", type=load_machine, help="by default, the file's card")
    arguments = parser.parse_args()
    try:
        if arguments.measure:
            with atomic_write(arguments.file) as temporary:
                temporary.write_bytes(msgspec.json.encode(measure(DeviceContext(), SHAPES, example_configs())))
        saved = msgspec.json.decode(arguments.file.read_bytes(), type=Saved)
    except (OSError, ImportError, RuntimeError, msgspec.DecodeError) as error:
        parser.error(str(error))
    machine = arguments.machine or saved.header.machine()
    print(report(saved, score_model(saved, machine), machine.label))


if __name__ == "__main__":
    main()
