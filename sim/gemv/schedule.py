"""A GEMV body together with its tiling, depth and order."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, fields, replace
from enum import IntEnum
from fractions import Fraction

from pipelens.sim.gemv.ops import B, GemvOp, gemv_dataflow
from pipelens.sim.pipeline.dependencies import Depth
from pipelens.sim.pipeline.lowering import Scheduled, arrange, lower
from pipelens.sim.pipeline.ops import OpDesc, whole_number
from pipelens.sim.pipeline.program import GridRelease, GridWait, Prefetch, Program, Run, Step
from pipelens.sim.pipeline.verifier import verify

WARP = 32


class PDLLevel(IntEnum):
    """How a kernel overlaps its neighbours in the stream, by programmatic dependent launch."""

    OFF = 0
    """A plain launch."""
    ON = 1
    """Wait for the previous kernel first, and release the next at the end."""
    OVERLAP_AT_END = 1
    OVERLAP_AT_BEGINNING = 2
    """Wait, and then release at once."""
    NO_WAIT_OVERLAP_AT_END = 3
    """No wait: the caller promises that nothing in flight touches the operands."""


@dataclass(frozen=True)
class Tiling:
    """A block of `threads` threads owns `rows` outputs (rows of the weights), and walks K in tiles of `tile_k`."""

    rows: int
    threads: int
    tile_k: int
    _: KW_ONLY
    tile_m: int = 1
    """Rows of A that share a block's weights. Tensor cores take 8 or 16, whichever M needs."""
    split_k: int = 1
    """Blocks that share K, as one cluster, and add up their sums through each other's LDS."""
    vector: int | None = None
    """Weights in one thread's load. The default fills 16 bytes."""
    prefetch_k: int = 0
    """With constant weights: how much more of K a block asks L2 for, beyond what it loads before the PDL wait."""

    def __post_init__(self) -> None:
        limits = {"rows": 4096, "threads": 1024, "tile_k": 2**20, "tile_m": 16, "split_k": 8}
        for name, most in limits.items():
            object.__setattr__(self, name, whole_number(f"a tiling's {name}", getattr(self, name), 1, most))
        object.__setattr__(self, "prefetch_k", whole_number("a tiling's prefetch_k", self.prefetch_k, 0, 2**20))
        if self.threads % WARP:
            raise ValueError(f"a tiling's threads must be a multiple of {WARP}, not {self.threads}")
        if self.vector is not None and whole_number("a tiling's vector", self.vector, 1) not in (1, 2, 4, 8, 16):
            raise ValueError(f"a tiling's vector must be 1, 2, 4, 8 or 16, not {self.vector}")

    def __str__(self) -> str:
        shown = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return " ".join(f"{name}={getattr(self, name)}" for name in shown)


class Schedule:
    """A GEMV kernel's description: what the simulator, the interpreter and the CUDA generator start from.

    `depth` (one number, or one for each channel) gives the buffers that loads and stores fill that many rotating
    copies, so that loads run ahead. `order` is a list of op indices or the result of a scheduler; by default the order
    is as written. A modulo schedule brings the depth that it needs. With `derive_sync=False` the body's own waits and
    barriers are all there is, and `check` tells whether they are enough.
    """

    def __init__(
        self,
        ops: Iterable[OpDesc],
        tiling: Tiling,
        depth: Depth = 1,
        *,
        order: Sequence[int] | Scheduled | None = None,
        derive_sync: bool = True,
        name: str = "schedule",
    ) -> None:
        if not isinstance(tiling, Tiling):
            raise TypeError(f"a schedule needs a Tiling(rows, threads, tile_k), not {tiling!r}")
        self._flow = gemv_dataflow(ops)
        self._tiling, self._derive_sync, self._name = tiling, derive_sync, str(name)
        self._depth = dict(depth) if isinstance(depth, Mapping) else depth
        self._placement, self._copies = arrange(self._flow, depth, order)
        self._order = order if isinstance(order, Scheduled) else self._placement.order
        self._programs: dict[tuple[PDLLevel, bool], Program] = {}
        self.program()

    @property
    def ops(self) -> list[OpDesc]:
        """The body, annotated with costs so that it can go to a scheduler."""
        return list(self._flow.ops)

    @property
    def tiling(self) -> Tiling:
        """How the work is cut into blocks and tiles."""
        return self._tiling

    @property
    def name(self) -> str:
        """What reports call this schedule."""
        return self._name

    @property
    def depth(self) -> dict[int, int]:
        """The most copies that any buffer of each channel has."""
        ranked = sorted(self._copies.items(), key=lambda item: (item[0].channel, item[1]))
        return {buffer.channel: count for buffer, count in ranked}

    @property
    def arguments(self) -> tuple[Depth, Sequence[int] | Scheduled, bool]:
        """The `depth`, `order` and `derive_sync` with which its ops and tiling make this schedule again."""
        return copy(self._depth), self._order, self._derive_sync

    @property
    def uses_tensor_cores(self) -> bool:
        """Whether the computes are MMAs."""
        return any(op.tag == GemvOp.MMA for op in self._flow.ops)

    def replace(
        self, *, tiling: Tiling | None = None, depth: Depth | None = None, name: str | None = None
    ) -> "Schedule":
        """The same body with another tiling, depth or name."""
        return Schedule(
            self.ops,
            tiling or self._tiling,
            self._depth if depth is None else depth,
            order=self._order,
            derive_sync=self._derive_sync,
            name=name or self._name,
        )

    def program(self, pdl_level: PDLLevel = PDLLevel.OFF, constant_weights: bool = False) -> Program:
        """The lowered loop. With `constant_weights`, the PDL wait stands just before the first load of A."""
        level = PDLLevel(pdl_level)
        early = bool(constant_weights) and level in (PDLLevel.ON, PDLLevel.OVERLAP_AT_BEGINNING)
        if (level, early) not in self._programs:
            plain = lower(self._flow, self._placement, self._copies, derive_sync=self._derive_sync, peel=int(early))
            self._programs[level, early] = _with_pdl(plain, level, early, self._tiling.prefetch_k > 0)
        return self._programs[level, early]

    def require_race_free(self) -> None:
        """Refuse a schedule whose own order, waits and barriers are wrong. Derived ones need no check."""
        errors = [] if self._derive_sync else [finding for finding in verify(self.program()) if finding.is_error]
        if errors:
            raise ValueError(f"{self._name} has a race, so it was not run: {errors[0]}")

    def __str__(self) -> str:
        depths = self.depth
        depth = str(depths[B]) if len(set(depths.values())) == 1 else f"A:{depths[0]},B:{depths[B]}"
        return f"{self._name} depth={depth} {self._tiling}"

    def __repr__(self) -> str:
        return f"<Schedule {self}>"


def _with_pdl(program: Program, level: PDLLevel, early_weights: bool, prefetch: bool) -> Program:
    if level is PDLLevel.OFF:
        return program
    gate: Step = () if level is PDLLevel.NO_WAIT_OVERLAP_AT_END else (GridWait(),)
    if level is PDLLevel.OVERLAP_AT_BEGINNING:
        gate += (GridRelease(),)
    else:
        program = replace(program, closing=(*program.closing, GridRelease()))
    if not early_weights:
        return replace(program, opening=gate)
    flow = program.flow
    # The program is peeled, so its prologue holds a load of A.
    number, place = next(
        (number, place)
        for number, step in enumerate(program.prologue)
        for place, item in enumerate(step)
        if isinstance(item, Run) and flow.effects[item.op].route and flow.ops[item.op].channel != B
    )
    prologue = list(program.prologue)
    if prefetch:
        before = enumerate((*prologue[:number], prologue[number][:place]), -len(prologue))
        loads = [(step, item) for step, items in before for item in items if isinstance(item, Run)]
        ends = [program.tile_of(run, step) + run.write.access.end for step, run in loads if run.write]
        gate = (Prefetch(B, max(ends, default=Fraction(0))), *gate)
    prologue[number] = (*prologue[number][:place], *gate, *prologue[number][place:])
    return replace(program, prologue=tuple(prologue), constant_channels=frozenset({B}))
