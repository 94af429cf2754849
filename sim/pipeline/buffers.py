"""Which slice of which buffer each op of a body reads and writes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction
from itertools import chain, repeat
from typing import NamedTuple

from pipelens.sim.pipeline.ops import KOffsetKind, OpDesc, OpRole
from pipelens.sim.pipeline.ops import Route as Route


class Space(StrEnum):
    """Where a buffer lives. Registers are private to a thread; every warp of the block reads and writes LDS."""

    STAGING = "staging"
    """Registers that hold data on its way to LDS."""
    LDS = "lds"
    REGISTERS = "registers"
    """Registers that computes read."""


class Buffer(NamedTuple):
    """Room for one tile of one channel."""

    space: Space
    channel: int
    stage: int

    def __str__(self) -> str:
        return f"{self.space}(ch={self.channel}, stage={self.stage})"


class Access(NamedTuple):
    """The slice from `start` to `end`, as fractions of the tile, of a buffer."""

    buffer: Buffer
    start: Fraction
    end: Fraction


@dataclass(frozen=True)
class Effect:
    """What one op does to the buffers."""

    reads: tuple[Access, ...] = ()
    write: Access | None = None
    route: Route | None = None
    """Set for global loads."""
    accumulator: tuple[int, int] | None = None
    """Set for computes. Those that share an accumulator keep their order, so that results never change."""


def effects_of(ops: Sequence[OpDesc], routes: Mapping[int, Route] | None = None) -> tuple[Effect, ...]:
    """Work out each op's effect from its role.

    `routes` gives the route of each load's tag, and defaults to those that the loads carry. With neither, a load is a
    copy into LDS if a frag reads its buffer and no store fills it, and goes to registers otherwise; and computes may
    form a grid.
    """
    layout = _Layout(ops, routes or {op.tag: op.route for op in ops if op.route})
    return tuple(layout.effect(op) for op in ops)


class _Layout:
    def __init__(self, ops: Sequence[OpDesc], routes: Mapping[int, Route]) -> None:
        self.routes = routes
        self.stored = {(op.channel, op.stage) for op in ops if op.role is OpRole.SHARED_STORE}
        self.fragged = {(op.channel, op.stage) for op in ops if op.role is OpRole.FRAGMENT_LOAD}
        self.channels = sorted({op.channel for op in ops if op.role in (OpRole.GLOBAL_LOAD, OpRole.FRAGMENT_LOAD)})
        self.slices = _slice_counts(ops)
        self.grid = None if routes else _grid_shape(ops)

    def effect(self, op: OpDesc) -> Effect:
        match op.role:
            case OpRole.GLOBAL_LOAD:
                route = self.route(op)
                staged = (op.channel, op.stage) in self.stored
                registers = Space.STAGING if staged else Space.REGISTERS
                return Effect(write=self.access(op, registers if route is Route.REGISTERS else Space.LDS), route=route)
            case OpRole.SHARED_STORE:
                return Effect((self.access(op, Space.STAGING),), self.access(op, Space.LDS))
            case OpRole.FRAGMENT_LOAD:
                return Effect((self.access(op, Space.LDS),), self.access(op, Space.REGISTERS))
            case OpRole.COMPUTE if self.grid:
                return Effect(self.cell_operands(op, *self.grid), accumulator=(op.stage, op.subtile))
            case OpRole.COMPUTE:
                return Effect(tuple(self.access(op, Space.REGISTERS, ch) for ch in self.channels), accumulator=(0, 0))
        return Effect()

    def cell_operands(self, op: OpDesc, rows: int, columns: int) -> tuple[Access, ...]:
        """The row's slice of the first channel and the column's of the second. A lone or further one is read whole."""
        cuts = [(op.stage, rows), (op.subtile, columns)] if len(self.channels) > 1 else []
        return tuple(
            Access(Buffer(Space.REGISTERS, channel, 0), Fraction(index, count), Fraction(index + 1, count))
            for channel, (index, count) in zip(self.channels, chain(cuts, repeat((0, 1))), strict=False)
        )

    def route(self, op: OpDesc) -> Route:
        if op.tag in self.routes:
            return self.routes[op.tag]
        key = (op.channel, op.stage)
        return Route.COPY if key in self.fragged and key not in self.stored else Route.REGISTERS

    def access(self, op: OpDesc, space: Space, channel: int | None = None) -> Access:
        # A grid's computes use `stage` for their row, so its operand registers cannot have stages.
        stage = 0 if self.grid and space is Space.REGISTERS else op.stage
        count = self.slices[op.tag, op.channel, op.stage, op.k_offset]
        buffer = Buffer(space, op.channel if channel is None else channel, stage)
        return Access(buffer, Fraction(op.subtile, count), Fraction(op.subtile + 1, count))


def _slice_counts(ops: Sequence[OpDesc]) -> dict[tuple[int, int, int, KOffsetKind], int]:
    """Ops that differ only in `sub` split the tile evenly.

    Where a K offset has only some of the subtiles, the loads of that buffer split it together: one slice can then be
    fetched an iteration later than the others.
    """
    families: dict[tuple[int, int, int], dict[KOffsetKind, set[int]]] = defaultdict(lambda: defaultdict(set))
    for op in ops:
        families[op.tag, op.channel, op.stage][op.k_offset].add(op.subtile)
    counts = {}
    for family, by_offset in families.items():
        complete = all(len(subs) == max(subs) + 1 for subs in by_offset.values())
        together = max(max(subs) for subs in by_offset.values()) + 1
        for offset, subs in by_offset.items():
            counts[*family, offset] = len(subs) if complete else together
    return counts


def _grid_shape(ops: Sequence[OpDesc]) -> tuple[int, int] | None:
    """The rows and columns of the accumulator, if the computes form a grid.

    They do if they come from `grid`, visit a cell of a block of several rows and columns twice, or name a stage that
    nothing fills.
    """
    computes = [op for op in ops if op.role is OpRole.COMPUTE]
    if not computes:
        return None
    rows, columns = max(op.stage for op in computes) + 1, max(op.subtile for op in computes) + 1
    revisited = min(rows, columns) > 1 and max(Counter((op.stage, op.subtile) for op in computes).values()) > 1
    filled = {op.stage for op in ops if op.role in (OpRole.GLOBAL_LOAD, OpRole.FRAGMENT_LOAD)}
    unfilled = any(op.stage not in filled for op in computes)
    return (rows, columns) if revisited or unfilled or any(op.in_grid for op in computes) else None
