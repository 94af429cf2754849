"""Small annotated bodies, upstream's bodies, and an independent check of a modulo schedule."""

import json
import runpy
from functools import cache
from pathlib import Path

from pipelens.sim.pipeline.body import PipelineBody
from pipelens.sim.pipeline.costs import OpCost, TargetCostModel, annotate_ops
from pipelens.sim.pipeline.dependencies import DepEdge
from pipelens.sim.pipeline.ops import OpDesc, OpRole, ResourceKind

LOAD, STORE, FRAG, MMA = range(4)
SERIAL = (ResourceKind.MMA_UNIT, ResourceKind.VALU)


def costed(b, *, load=100, store=10, frag=10, mma=30, nbytes=0):
    costs = TargetCostModel()
    costs.set_cost(LOAD, OpCost(ResourceKind.GLOBAL_MEM, load, OpRole.GLOBAL_LOAD, nbytes=nbytes))
    costs.set_cost(STORE, OpCost(ResourceKind.LDS, store, OpRole.SHARED_STORE, nbytes=nbytes))
    costs.set_cost(FRAG, OpCost(ResourceKind.LDS, frag, OpRole.FRAGMENT_LOAD, nbytes=nbytes))
    costs.set_cost(MMA, OpCost(ResourceKind.MMA_UNIT, mma, OpRole.COMPUTE))
    return annotate_ops(b.done(), costs)


def chain(*tags, **costs):
    """One op of each tag on channel 0, and then an MMA."""
    with PipelineBody() as b:
        for tag in tags:
            b.op(tag, ch=0)
        b.compute(MMA)
    return costed(b, **costs)


@cache
def upstream_cases(test_data):
    return json.loads((test_data / "upstream" / "outputs.json").read_text())["cases"]


def ops_of(rows):
    return [OpDesc(*row[:8]) for row in rows]


def edges_of(case):
    return [DepEdge(*row) for row in case["edges"]]


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"upstream_{name}.py"))


def runs_at(ops, edges, start, ii):
    """Whether those starts keep every edge, and never ask a serial unit for the same cycle twice."""
    held = [
        (op.resource, (begin + cycle) % ii)
        for op, begin in zip(ops, start, strict=True)
        if op.resource in SERIAL
        for cycle in range(op.latency)
    ]
    late = [e for e in edges if start[e.consumer] + ii * e.loop_distance < start[e.producer] + ops[e.producer].latency]
    return len(held) == len(set(held)) and not late
