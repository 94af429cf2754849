"""Times the schedulers against their targets, in CPU seconds, and exits with 1 if one is missed.

    uv run python benchmarks/scheduling.py

Each time includes building the graph. Loading OR-Tools, which a process does once, is reported apart.
"""

import random
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from pipelens import (
    DepEdge,
    DepKind,
    LoopGraph,
    OpDesc,
    PipelineBody,
    ResourceKind,
    annotate_ops,
    list_schedule,
    modulo_schedule,
    optimal_order,
)

EXAMPLES = Path(__file__).parent.parent / "examples"


class Case(NamedTuple):
    name: str
    build: Callable[[], LoopGraph]
    schedulers: tuple[Callable[..., object], ...]
    most_seconds: float
    most_gap: float | None


def example(name: str) -> Callable[[], LoopGraph]:
    ops = runpy.run_path(str(EXAMPLES / f"upstream_{name}.py"))["schedule"]
    return lambda: LoopGraph(ops)


def matmul(rows: int, columns: int, stages: int = 1) -> Callable[[], LoopGraph]:
    """For each stage: loads and frags of every row and column, and a grid of MMAs, with the ping-pong loop's costs."""
    names = runpy.run_path(str(EXAMPLES / "upstream_ping_pong.py"))
    op = names["Op"]
    with PipelineBody() as b:
        for stage in range(stages):
            for count, channel, load, frag in ((rows, 0, op.LOAD_A, op.FRAG_A), (columns, 1, op.LOAD_B, op.FRAG_B)):
                b.fan(count, load, ch=channel, stage=stage, k=stage)
                b.fan(count, frag, ch=channel, stage=stage)
            b.grid(rows, columns, op.MMA)
    ops = annotate_ops(b.done(), names["costs"])
    return lambda: LoopGraph(ops)


def random_graph(size: int, seed: int) -> Callable[[], LoopGraph]:
    """Ops on all four resources, each with up to three producers among the 24 before it; one in ten feeds back."""
    rng = random.Random(seed)
    resources = [ResourceKind.GLOBAL_MEM, ResourceKind.LDS, ResourceKind.MMA_UNIT, ResourceKind.VALU]
    ops = [OpDesc(0, resource=rng.choice(resources), latency=rng.randint(1, 60)) for _ in range(size)]
    edges = []
    for op in range(1, size):
        near = range(max(0, op - 24), op)
        edges += [DepEdge(rng.choice(near), op) for _ in range(rng.randint(0, 3))]
        if rng.random() < 0.1:
            edges.append(DepEdge(op, rng.choice(near), DepKind.FLOW, 1))
    return lambda: LoopGraph(ops, edges)


def tangled_graph(size: int, seed: int) -> Callable[[], LoopGraph]:
    """Two ops in three hold a unit, each has two close producers, and many long recurrences overlap."""
    rng = random.Random(seed)
    resources = [ResourceKind.GLOBAL_MEM, ResourceKind.LDS, *[ResourceKind.MMA_UNIT] * 2, *[ResourceKind.VALU] * 2]
    ops = [OpDesc(0, resource=rng.choice(resources), latency=rng.randint(1, 60)) for _ in range(size)]
    edges = [DepEdge(rng.choice(range(max(0, op - 12), op)), op) for op in range(1, size) for _ in range(2)]
    half = size // 2
    edges += [DepEdge(rng.randrange(half, size), rng.randrange(half), DepKind.FLOW, 1) for _ in range(size // 6)]
    return lambda: LoopGraph(ops, edges)


def cases() -> Iterator[Case]:
    exact = (optimal_order, modulo_schedule)
    yield Case("ping-pong", example("ping_pong"), exact, 2, 0)
    yield Case("four-wave", example("four_wave"), exact, 2, 0)
    yield Case("8 x 8 matmul", matmul(8, 8), exact, 10, 0.05)
    yield Case("2 x 11 matmul, two stages", matmul(2, 11, 2), exact, 10, 0.05)
    for seed in range(3):
        yield Case(f"random graph {seed}", random_graph(96, seed), exact, 10, 0.05)
    yield Case("tangled graph", tangled_graph(96, 1), exact, 10, 0.05)
    yield Case("30 x 30 matmul", matmul(30, 30), (list_schedule,), 1, None)
    yield Case("random graph", random_graph(1000, 0), (list_schedule,), 1, None)


def main() -> int:
    began = time.process_time()
    import ortools.sat.python.cp_model  # noqa: F401

    caption = f"Loading OR-Tools took {time.process_time() - began:.2f} s"
    table = Table("body", "ops", "scheduler", "cycles", "bound", "seconds", "target", "met", caption=caption)
    missed = 0
    for case in cases():
        for scheduler in case.schedulers:
            limit = {} if scheduler is list_schedule else {"time_limit_s": 0.9 * case.most_seconds}
            began = time.process_time()
            graph = case.build()
            result = scheduler(graph, **limit)
            seconds = time.process_time() - began
            cycles = result.ii if scheduler is modulo_schedule else result.makespan
            close = case.most_gap is None or cycles <= result.lower_bound * (1 + case.most_gap)
            met = close and seconds <= case.most_seconds
            missed += not met
            target = f"{case.most_seconds} s" + ("" if case.most_gap is None else f", {case.most_gap:.0%}")
            row = (case.name, len(graph.ops), scheduler.__name__, cycles, result.lower_bound, f"{seconds:.2f}", target)
            table.add_row(*map(str, row), "yes" if met else "NO")
    Console(width=120).print(table)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
