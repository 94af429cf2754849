"""Turns a placed body into a Program: slots, a prologue and an epilogue, waits and barriers."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from pipelens.sim.pipeline.buffers import Buffer, Route
from pipelens.sim.pipeline.dataflow import Dataflow
from pipelens.sim.pipeline.dependencies import derive_edges
from pipelens.sim.pipeline.ops import MAX_USER_TAG, OpRole, ReservedTag
from pipelens.sim.pipeline.placement import Placement
from pipelens.sim.pipeline.program import Await, Barrier, Commit, Instruction, Program, Ref, Run, Step, Wait
from pipelens.sim.pipeline.sync import Placed, add_sync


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
    placed = add_sync(flow, copies, written)
    if not derive_sync:
        placed = [item for item in placed if not item.purposes or isinstance(item.instruction, Await)]

    span = flow.tiles_per_iteration
    reach = max(item.tile for item in written if isinstance(item, Run))
    nearest = min(item.tile for item in written if isinstance(item, Run))
    prologue = [_partial(placed, step, lambda run, s: s * span + run.tile >= 0) for step in range(-(reach // span), 0)]
    drain = range(-((nearest - reach) // span))
    epilogue = [_partial(placed, step, lambda run, s: s * span + run.tile < reach) for step in drain]
    return Program(flow, dict(copies), tuple(prologue), tuple(item.instruction for item in placed), tuple(epilogue))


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


def _partial(placed: Sequence[Placed], step: int, may_run: Callable[[Run, int], bool]) -> Step:
    """The part of the steady step that can matter in a step of the prologue or the epilogue.

    Commits stay even where their load goes, so that a wait's count means the same in every step.
    """

    def matters(item: Placed) -> bool:
        if isinstance(item.instruction, Run):
            return may_run(item.instruction, step)
        return not item.purposes or any(
            may_run(purpose.earlier, step + purpose.earlier_step) and may_run(purpose.later, step + purpose.later_step)
            for purpose in item.purposes
        )

    return tuple(item.instruction for item in placed if matters(item))
