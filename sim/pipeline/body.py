"""The builder with which users write a loop body."""

from typing import Self

from pipelens.sim.pipeline.ops import (
    MAX_USER_TAG,
    KOffsetKind,
    OpDesc,
    OpRole,
    ReservedTag,
    ResourceKind,
    check_size,
    whole_number,
)


class PipelineBody:
    """Collects the ops of one loop iteration, in order.

    A body means what it would do run in order, each op finishing at once. Tags 0 to 127 are yours; `ch` is an
    operand's data path, `stage` a buffer, and `sub` a slice of the tile.
    """

    def __init__(self) -> None:
        self._ops: list[OpDesc] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def load(self, tag: int, *, ch: int = -1, stage: int = 0, sub: int = 0, k: KOffsetKind = KOffsetKind.NONE) -> None:
        """Add a load from DRAM into LDS or registers."""
        self.op(tag, ch=ch, stage=stage, sub=sub, k=k)

    def store(self, tag: int, *, ch: int = -1, stage: int = 0, sub: int = 0) -> None:
        """Add a store from registers into LDS."""
        self.op(tag, ch=ch, stage=stage, sub=sub)

    def frag(self, tag: int, *, ch: int = -1, stage: int = 0, sub: int = 0) -> None:
        """Add a load from LDS into registers."""
        self.op(tag, ch=ch, stage=stage, sub=sub)

    def compute(self, tag: int, *, stage: int = 0, sub: int = 0) -> None:
        """Add a multiply-accumulate of the operands in registers."""
        self.op(tag, stage=stage, sub=sub)

    def barrier(self) -> None:
        """Add a barrier across the block. Lowering derives the ones that a body needs, so this is optional."""
        self._add([OpDesc(ReservedTag.BARRIER, resource=ResourceKind.SCALAR, role=OpRole.SYNC)])

    def wait(self, pending: int) -> None:
        """Add a wait until at most `pending` asynchronous loads are in flight. Like barriers, waits are derived."""
        self._add([OpDesc(ReservedTag.WAIT, resource=ResourceKind.SCALAR, role=OpRole.FENCE, wait_value=pending)])

    def op(self, tag: int, *, ch: int = -1, stage: int = 0, sub: int = 0, k: KOffsetKind = KOffsetKind.NONE) -> None:
        """Add any op."""
        self._add([OpDesc(_usable(tag), ch, stage, sub, k)])

    def fan(self, n: int, tag: int, *, ch: int = -1, stage: int = 0, k: KOffsetKind = KOffsetKind.NONE) -> None:
        """Add `n` ops, for subtiles 0 to n - 1."""
        n, tag = whole_number("a fan's count", n, 0), _usable(tag)
        check_size(len(self._ops) + n)
        self._add([OpDesc(tag, ch, stage, sub, k) for sub in range(n)])

    def grid(self, m: int, n: int, tag: int, *, ch: int = -1) -> None:
        """Add `m` x `n` ops, row by row: the op of row i and column j has stage i and subtile j."""
        m, n, tag = whole_number("a grid's rows", m, 0), whole_number("a grid's columns", n, 0), _usable(tag)
        check_size(len(self._ops) + m * n)
        self._add([OpDesc(tag, ch, *divmod(cell, n), in_grid=True) for cell in range(m * n)])

    def extend(self, other: "PipelineBody") -> None:
        """Add the ops of another builder, which stays as it is."""
        if not isinstance(other, PipelineBody):
            raise TypeError(f"extend takes a PipelineBody, not {type(other).__name__}")
        self._add(other.done())

    def done(self) -> list[OpDesc]:
        """Return the ops so far. The builder keeps them."""
        return list(self._ops)

    def _add(self, ops: list[OpDesc]) -> None:
        check_size(len(self._ops) + len(ops))
        self._ops += ops


def _usable(tag: int) -> int:
    if whole_number("a tag", tag, 0) > MAX_USER_TAG and tag != ReservedTag.BARRIER:
        raise ValueError(f"tag {tag} is reserved: use 0 to {MAX_USER_TAG}, or barrier() and wait()")
    return tag
