"""The ops of a GEMV body, and the rules that make a body a matrix product."""

from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from fractions import Fraction

from pipelens.sim.pipeline.buffers import Route
from pipelens.sim.pipeline.costs import OpCost
from pipelens.sim.pipeline.dataflow import Dataflow, analyse
from pipelens.sim.pipeline.ops import KOffsetKind, OpDesc, OpRole, ReservedTag, ResourceKind, as_ops

A, B = 0, 1
"""The channels: the activations and the weights."""


class GemvOp(IntEnum):
    """The tags of a GEMV body."""

    LOAD_REG = 0
    """DRAM to registers."""
    LOAD_LDS = 1
    """DRAM to LDS, by asynchronous copies."""
    LOAD_BULK = 2
    """DRAM to LDS, by the bulk copy engine (TMA)."""
    STORE_LDS = 3
    """Registers to LDS."""
    FRAG = 4
    """LDS to registers."""
    FMA = 5
    """Multiply and accumulate in fp32."""
    MMA = 6
    """Multiply and accumulate on tensor cores."""


_ROUTES: dict[int, Route] = {
    GemvOp.LOAD_REG: Route.REGISTERS,
    GemvOp.LOAD_LDS: Route.COPY,
    GemvOp.LOAD_BULK: Route.BULK,
}

# Round figures for the schedulers, used for ops that the user has not annotated. The simulator does not use them.
_COSTS: dict[int, OpCost] = {
    **dict.fromkeys(_ROUTES, OpCost(ResourceKind.GLOBAL_MEM, 800, OpRole.GLOBAL_LOAD)),
    GemvOp.STORE_LDS: OpCost(ResourceKind.LDS, 30, OpRole.SHARED_STORE),
    GemvOp.FRAG: OpCost(ResourceKind.LDS, 30, OpRole.FRAGMENT_LOAD),
    GemvOp.FMA: OpCost(ResourceKind.VALU, 128, OpRole.COMPUTE),
    GemvOp.MMA: OpCost(ResourceKind.MMA_UNIT, 128, OpRole.COMPUTE),
}


def gemv_dataflow(ops: Iterable[OpDesc]) -> Dataflow:
    """Analyse a GEMV body, and refuse it unless it multiplies each slice of K exactly once."""
    body = [_annotated(index, op) for index, op in enumerate(as_ops(ops))]
    if len({op.tag for op in body if op.role is OpRole.COMPUTE}) != 1:
        raise ValueError("a GEMV body needs computes of one kind: either GemvOp.FMA or GemvOp.MMA")
    for channel, name in ((A, "A"), (B, "B")):
        if not any(op.channel == channel and op.role is OpRole.GLOBAL_LOAD for op in body):
            raise ValueError(f"the body never loads {name}: add a load with ch={channel}")
    flow = analyse(body, _ROUTES)
    _require_matching_tiles(flow)
    _require_each_slice_once(flow)
    _require_no_dead_ops(flow)
    return flow


def _annotated(index: int, op: OpDesc) -> OpDesc:
    if op.tag in set(ReservedTag):
        return op
    if op.tag not in _COSTS:
        raise ValueError(f"op {index}, {op}, is not a GEMV op: use one of GemvOp.{', '.join(GemvOp.__members__)}")
    cost = _COSTS[op.tag]
    op = replace(op, tag=GemvOp(op.tag), role=cost.role)
    if cost.role is not OpRole.COMPUTE and op.channel not in (A, B):
        raise ValueError(f"op {index}, {op}, needs a channel: ch=0 for A or ch=1 for B")
    if cost.role is not OpRole.GLOBAL_LOAD and op.k_offset is not KOffsetKind.NONE:
        raise ValueError(f"op {index}, {op}, has a K offset, which only loads take: leave out k")
    return replace(op, resource=cost.resource, latency=cost.latency) if op.resource is ResourceKind.NONE else op


def _require_matching_tiles(flow: Dataflow) -> None:
    for reader, sources in enumerate(flow.sources):
        tiles = {flow.tiles[s.producer] - s.distance * flow.tiles_per_iteration: s.producer for s in sources}
        if len(tiles) > 1:
            (tile, first), (other_tile, second), *_ = tiles.items()
            raise ValueError(
                f"{flow.describe(reader)}, mixes K tiles: it reads tile {tile:+} from {flow.describe(first)}, and "
                f"tile {other_tile:+} from {flow.describe(second)}. Change a load's k, or the order of the ops"
            )


def _require_each_slice_once(flow: Dataflow) -> None:
    span = flow.tiles_per_iteration
    covered, previous = Fraction(0), 0
    slices = sorted(
        (flow.tiles[op] % span + effect.reads[0].start, flow.tiles[op] % span + effect.reads[0].end, op)
        for op, effect in enumerate(flow.effects)
        if effect.accumulator is not None
    )
    for start, end, op in [*slices, (Fraction(span), Fraction(span), -1)]:
        if start < covered:
            raise ValueError(
                f"{flow.describe(previous)}, and {flow.describe(op)}, multiply the same slice of K: each slice must "
                "be multiplied exactly once, so remove one, give it another sub, or load its tile with k=KOffsetKind.K1"
            )
        if start > covered:
            raise ValueError(
                f"no compute multiplies the slice of K from {covered} to {start} (in tiles, of the {span} that an "
                "iteration covers): each slice must be multiplied exactly once, so add a compute for it"
            )
        covered, previous = end, op


def _require_no_dead_ops(flow: Dataflow) -> None:
    """The compiler would delete an op whose data is never used, and the kernel would differ from the simulation."""
    used = [Fraction(0)] * len(flow.ops)
    for producer, access in {(source.producer, source.access) for sources in flow.sources for source in sources}:
        used[producer] += access.end - access.start
    for op, effect in enumerate(flow.effects):
        if effect.write and used[op] < effect.write.end - effect.write.start:
            raise ValueError(
                f"{flow.describe(op)}, writes data to {effect.write.buffer} that is never read: remove the op, or "
                "read its data before it is overwritten"
            )
