"""Time plotting and saving large timelines, and a comparison from a cold start. Exits with 1 if a target is missed.

Times are CPU seconds, so that other load on the machine matters little.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pipelens.plots import plot_timeline, save_figure
from pipelens.timeline.model import Span, Timeline

EPOCH_NS = 1_700_000_000_000_000_000
SPANS = 1_000_000
MOST_S, MOST_GROWTH, MOST_COLD_S = 10.0, 12.0, 2.0
COLD_START = """
import sys, time
from pipelens.plots import plot_comparison, save_figure
from support.kernel_timelines import kernel_timeline
save_figure(plot_comparison(kernel_timeline(), kernel_timeline(simulated=False)), sys.argv[1])
print(time.process_time())
"""


def nested(count: int) -> list[Span]:
    """Calls five deep on eight threads, as in a PyTorch profile."""
    rng = random.Random(0)
    spans = []
    for call in range(count // 5):
        start_ns, duration_ns = EPOCH_NS + call * 1_000, rng.randrange(500, 8_000)
        for level, category in enumerate(("user_annotation", "cpu_op", "cpu_op", "cpu_op", "cuda_runtime")):
            name = f"aten::op_{rng.randrange(300)}"
            spans.append(Span(name, category, f"thread {call % 8}", start_ns + level * 10, duration_ns - level * 20))
    return spans


def overlapping(count: int) -> list[Span]:
    """Thousands of spans open at once on one track, every one wider than a pixel."""
    rng = random.Random(0)
    return [
        Span("request", f"kind {index % 6}", "requests", EPOCH_NS + index, rng.randrange(count // 500, count // 100))
        for index in range(count)
    ]


def scattered(count: int) -> list[Span]:
    """A track for every ten spans."""
    return [Span("task", "", f"worker {index // 10}", EPOCH_NS + index, 700) for index in range(count)]


def named(count: int) -> list[Span]:
    """Coloured ranges on one thread, each with a name made at run time."""
    return [Span(f"step {index}", "", "main", EPOCH_NS + index * 9, 7, 0x76B900 + index % 5) for index in range(count)]


def plot_seconds(make: Callable[[int], list[Span]], count: int, folder: Path) -> float:
    timeline = Timeline(make(count))
    start = time.process_time()
    save_figure(plot_timeline(timeline), folder / "timeline.png")
    return time.process_time() - start


def cold_seconds(folder: Path) -> float:
    """A new interpreter's time to draw and save a comparison, once a first run has compiled the bytecode."""
    tests = Path(__file__).parents[1] / "tests"
    environment = {**os.environ, "PYTHONPATH": str(tests), "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", COLD_START, str(folder / "comparison.png")]
    return min(float(subprocess.check_output(command, env=environment, cwd=folder)) for _ in range(3))


def main() -> int:
    met = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plot_seconds(nested, 100, folder)  # Loads the fonts, which would otherwise flatter the first growth figure.
        for make in (nested, overlapping, scattered, named):
            small_s, large_s = (plot_seconds(make, count, folder) for count in (SPANS // 10, SPANS))
            print(f"{make.__name__:12} {SPANS:,} spans: {large_s:.1f} s, {large_s / small_s:.1f}x a tenth of them")
            met += [large_s <= MOST_S, large_s / small_s <= MOST_GROWTH]
        cold_s = cold_seconds(folder)
    print(f"plot_comparison, with imports and saving: {cold_s:.2f} s")
    print(f"targets: {MOST_S:g} s, {MOST_GROWTH:g}x and {MOST_COLD_S:g} s")
    return 0 if all(met) and cold_s <= MOST_COLD_S else 1


if __name__ == "__main__":
    sys.exit(main())
