"""What a body means when run in order: which write each read sees, and which K tile each op carries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from pipelens.sim.pipeline.buffers import Access, Buffer, Effect, Route, effects_of
from pipelens.sim.pipeline.costs import require_costs
from pipelens.sim.pipeline.ops import KOffsetKind, OpDesc, OpRole, as_ops


class Source(NamedTuple):
    """A piece of a read: `producer` wrote it, `distance` (0 or 1) iterations earlier."""

    access: Access
    producer: int
    distance: int


class Overwrite(NamedTuple):
    """`writer` is the next op to write a piece that `earlier` read or wrote.

    `wraps` says that the writer belongs to a later iteration than the data that it destroys, so that rotating copies
    of the buffer put it off. `age` is how many iterations old that data was when `earlier` used it.
    """

    earlier: int
    writer: int
    buffer: Buffer
    after_read: bool
    wraps: bool
    age: int

    def distance(self, copies: int) -> int:
        """Iterations from `earlier` to `writer` when the buffer has that many copies."""
        return copies - self.age if self.wraps else 0


@dataclass(frozen=True)
class Dataflow:
    """A body and its meaning. Tuples are indexed by op."""

    ops: tuple[OpDesc, ...]
    effects: tuple[Effect, ...]
    sources: tuple[tuple[Source, ...], ...]
    overwrites: tuple[Overwrite, ...]
    tiles_per_iteration: int
    tiles: tuple[int, ...]
    """In iteration i an op carries tile i * tiles_per_iteration + this, and runs only if that tile exists."""

    @property
    def buffers(self) -> list[Buffer]:
        """Every buffer that is written."""
        return sorted({effect.write.buffer for effect in self.effects if effect.write})

    def describe(self, op: int) -> str:
        """Name an op in a message."""
        return f"op {op}, {self.ops[op]}"


def analyse(ops: Iterable[OpDesc], routes: Mapping[int, Route] | None = None) -> Dataflow:
    """Derive the dataflow of an annotated body. `routes` is as for `effects_of`."""
    body = as_ops(ops)
    require_costs(body)
    if routes:
        body = tuple(replace(op, route=routes[op.tag]) if op.tag in routes else op for op in body)
    effects = effects_of(body)
    uses: dict[Buffer, list[_Use]] = defaultdict(list)
    for index, effect in enumerate(effects):
        for access in effect.reads:
            uses[access.buffer].append(_Use(index, access, writes=False))
        if effect.write:
            uses[effect.write.buffer].append(_Use(index, effect.write, writes=True))

    sources: list[list[Source]] = [[] for _ in body]
    overwrites: set[Overwrite] = set()
    for buffer in sorted(uses):
        history = _History(buffer, uses[buffer])
        for reader, source in history.sources(body):
            sources[reader].append(source)
        overwrites.update(history.overwrites())

    span = 2 if any(op.k_offset is KOffsetKind.K1 for op in body if op.role is OpRole.GLOBAL_LOAD) else 1
    tiles = _carried_tiles(body, sources, span)
    return Dataflow(body, effects, tuple(map(tuple, sources)), tuple(sorted(overwrites)), span, tiles)


class _Use(NamedTuple):
    op: int
    access: Access
    writes: bool


class _History:
    """The uses of one buffer in body order, cut into pieces that each use covers wholly or not at all."""

    def __init__(self, buffer: Buffer, uses: list[_Use]) -> None:
        self.buffer = buffer
        self.cuts = sorted({edge for use in uses for edge in (use.access.start, use.access.end)})
        position = {cut: index for index, cut in enumerate(self.cuts)}
        self.uses = [(use, range(position[use.access.start], position[use.access.end])) for use in uses]

    def sources(self, ops: Sequence[OpDesc]) -> Iterator[tuple[int, Source]]:
        latest = {piece: (use.op, 1) for use, pieces in self.uses if use.writes for piece in pieces}
        for use, pieces in self.uses:
            if use.writes:
                latest.update(dict.fromkeys(pieces, (use.op, 0)))
                continue
            for writer, group in groupby(pieces, latest.get):
                run = list(group)
                access = Access(self.buffer, self.cuts[run[0]], self.cuts[run[-1] + 1])
                if writer is None:
                    raise ValueError(
                        f"op {use.op}, {ops[use.op]}, reads {self.buffer} from {access.start} to {access.end} of the "
                        "tile, which no op writes: add the load, store or frag that fills it"
                    )
                yield use.op, Source(access, *writer)

    def overwrites(self) -> Iterator[Overwrite]:
        first = {piece: use.op for use, pieces in reversed(self.uses) if use.writes for piece in pieces}
        following: dict[int, int] = {}
        for use, pieces in reversed(self.uses):
            found = set()
            for piece in pieces:
                carried = use.op < first[piece]
                found.add((following.get(piece, first[piece]), carried or piece not in following, int(carried)))
            for writer, wraps, age in found:
                yield Overwrite(use.op, writer, self.buffer, not use.writes, wraps, age)
            if use.writes:
                following.update(dict.fromkeys(pieces, use.op))


def _carried_tiles(ops: Sequence[OpDesc], sources: Sequence[Sequence[Source]], span: int) -> tuple[int, ...]:
    offsets = {KOffsetKind.K1: 1, KOffsetKind.K_NEXT: span, KOffsetKind.K_PREV: -1}
    tiles = [offsets.get(op.k_offset, 0) if op.role is OpRole.GLOBAL_LOAD else 0 for op in ops]
    for role in (OpRole.SHARED_STORE, OpRole.FRAGMENT_LOAD, OpRole.COMPUTE):
        for index, op in enumerate(ops):
            if op.role is role and sources[index]:
                tiles[index] = min(tiles[source.producer] - source.distance * span for source in sources[index])
    return tuple(tiles)
