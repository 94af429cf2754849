"""Turns a placed body into a Program: slots, a prologue and an epilogue, waits and barriers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from pipelens.sim.pipeline.buffers import Buffer, Route
from pipelens.sim.pipeline.dataflow import Dataflow, analyse
from pipelens.sim.pipeline.dependencies import Depth, copies_for, derive_edges
from pipelens.sim.pipeline.ops import MAX_USER_TAG, OpDesc, OpRole, ReservedTag
from pipelens.sim.pipeline.placement import Placement, copies_needed, run_loads_ahead
from pipelens.sim.pipeline.program import Barrier, Commit, Instruction, Program, Ref, Run, Wait
from pipelens.sim.pipeline.sync import add_sync


@runtime_checkable
class Scheduled(Protocol):
    """The result of a scheduler."""

    @property
    def placement(self) -> Placement:
        """Its order, and how far each op runs ahead."""


def lower_body(
    ops: Iterable[OpDesc], depth: Depth = 1, *, order: Sequence[int] | Scheduled | None = None, derive_sync: bool = True
) -> Program:
    """The program of any annotated body. The other arguments mean what they do for a `Schedule`."""
    flow = analyse(ops)
    return lower(flow, *arrange(flow, depth, order), derive_sync=derive_sync)


def arrange(
    flow: Dataflow, depth: Depth, order: Sequence[int] | Scheduled | None
) -> tuple[Placement, dict[Buffer, int]]:
    """Place the ops and count the copies. A modulo schedule brings its own leads, and the depth that they need."""
    copies = copies_for(flow, depth)
    if not isinstance(order, Scheduled):
        return run_loads_ahead(flow, copies, order), copies
    placement = order.placement
    if len(placement.order) != len(flow.ops):
        raise ValueError(
            f"the order was made for a body of {len(placement.order)} ops, and this one has {len(flow.ops)}: "
            "schedule the same body"
        )
    if not any(placement.leads):
        return run_loads_ahead(flow, copies, placement.order), copies
    return placement, {buffer: max(count, copies[buffer]) for buffer, count in copies_needed(flow, placement).items()}


def lower(
    flow: Dataflow, placement: Placement, copies: Mapping[Buffer, int], *, derive_sync: bool = True, peel: int = 0
) -> Program:
    """Build the program.

    With `derive_sync` off, the order, waits and barriers are taken as they are, right or wrong, for the verifier to
    judge; only bulk loads, which a body has no way to wait for, still get their waits. `peel` moves that many steady
    steps into the prologue.
    """
    if not any(_is_work(flow, op) for op in placement.order):
        raise ValueError("the body has no op to run: add at least one load or compute")
    if derive_sync:
        _require_legal(flow, placement, copies)
    written = list(_steady_step(flow, placement, peel))
    placed = add_sync(flow, copies, written, only_awaits=not derive_sync)

    span = flow.tiles_per_iteration
    tiles = [item.tile for item in written if isinstance(item, Run)]
    reach, nearest = max(tiles), min(tiles)
    # Commits stay even where their load goes, so that a wait's count means the same in every step.
    prologue = tuple(
        tuple(item for item, need in placed if need is None or step * span + need.low >= 0)
        for step in range(-(reach // span), 0)
    )
    # The steady state has stopped, so the tile that the next step would reach does not exist.
    epilogue = tuple(
        tuple(item for item, need in placed if need is None or step * span + need.high < reach)
        for step in range(-((nearest - reach) // span))
    )
    return Program(flow, dict(copies), prologue, tuple(item for item, _ in placed), epilogue)


def _require_legal(flow: Dataflow, placement: Placement, copies: Mapping[Buffer, int]) -> None:
    if broken := placement.broken(derive_edges(flow, copies)):
        edge = broken[0]
        raise ValueError(
            f"the order puts {flow.describe(edge.consumer)}, before {flow.describe(edge.producer)}, on which it "
            f"depends ({edge.kind.name}): move it later, or pass derive_sync=False to have the order checked as it is"
        )


def _is_work(flow: Dataflow, op: int) -> bool:
    return flow.ops[op].tag <= MAX_USER_TAG and flow.ops[op].role is not OpRole.SYNC


def _steady_step(flow: Dataflow, placement: Placement, peel: int) -> Iterator[Instruction]:
    span = flow.tiles_per_iteration
    # Steps are numbered so that step 0 is the first in which every op has a tile.
    first = min(placement.leads[op] + flow.tiles[op] // span for op in placement.order if _is_work(flow, op))
    for op in placement.order:
        description, effect = flow.ops[op], flow.effects[op]
        if _is_work(flow, op):
            lead = placement.leads[op] - first + peel
            reads = tuple(Ref(source.access, lead - source.distance) for source in flow.sources[op])
            yield Run(op, lead, lead * span + flow.tiles[op], reads, effect.write and Ref(effect.write, lead))
            if effect.route is Route.COPY:
                yield Commit()
        elif description.tag == ReservedTag.WAIT:
            yield Wait(description.wait_value)
        elif description.tag == ReservedTag.BARRIER or description.role is OpRole.SYNC:
            yield Barrier()
