"""A scheduled loop: what the simulator, the interpreter, the verifier and the CUDA generator all consume.

Every warp of a block runs the same instructions. The loop advances in *steps*. Steady steps count from 0, the
prologue's are negative, and the epilogue's follow the last steady one. In step s an instruction works on tile
`s * tiles_per_iteration + tile`, and is skipped if that tile does not exist; instructions that have no tile always
run. One program therefore serves any number of tiles, even fewer than its depth.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from pipelens.sim.pipeline.buffers import Access, Buffer
from pipelens.sim.pipeline.dataflow import Dataflow


class Phase(StrEnum):
    """The parts of a block's life. Simulated and measured spans carry these names."""

    PROLOGUE = "prologue"
    STEADY = "steady state"
    EPILOGUE = "epilogue"
    REDUCTION = "reduction"


class Ref(NamedTuple):
    """A slice of one rotating copy of a buffer: in step s, of slot `(s + turn) % copies`."""

    access: Access
    turn: int


@dataclass(frozen=True)
class Run:
    """Issue an op of the body, for iteration `step + lead`."""

    op: int
    lead: int
    tile: int
    reads: tuple[Ref, ...] = ()
    write: Ref | None = None


@dataclass(frozen=True)
class Commit:
    """Close a group of the copies that this warp has issued since its last commit. The group may be empty."""


@dataclass(frozen=True)
class Wait:
    """Stall this warp until all but its latest `pending` groups have landed. Other warps' copies need a barrier too."""

    pending: int


@dataclass(frozen=True)
class Await:
    """Stall this warp until the bulk load `op` of iteration `step + lead` has landed, whole."""

    op: int
    lead: int
    tile: int


@dataclass(frozen=True)
class Barrier:
    """Stall until every warp has arrived, its earlier stores and frags done. It waits for no asynchronous load."""


@dataclass(frozen=True)
class GridWait:
    """Stall until the previous kernel has finished and its writes are visible (programmatic dependent launch)."""


@dataclass(frozen=True)
class GridRelease:
    """Let the next kernel launch, once every block has come this far."""


@dataclass(frozen=True)
class Prefetch:
    """Ask L2 for a constant channel's data from `start`, in tiles. It is a hint: nothing waits for it or reads it."""

    channel: int
    start: Fraction


@dataclass(frozen=True)
class Reduce:
    """Add up the threads' accumulators and store the result. It has its own LDS, and its own barrier."""


Instruction = Run | Commit | Wait | Await | Barrier | GridWait | GridRelease | Prefetch | Reduce
Step = tuple[Instruction, ...]


class Event(NamedTuple):
    """An instruction as it is executed."""

    phase: Phase
    step: int
    instruction: Instruction


@dataclass(frozen=True)
class Program:
    """A body with its order, buffer slots and synchronisation fixed."""

    flow: Dataflow
    copies: Mapping[Buffer, int]
    prologue: tuple[Step, ...]
    steady: Step
    epilogue: tuple[Step, ...]
    opening: Step = ()
    """Runs before the prologue."""
    closing: Step = (Reduce(),)
    """Runs after the epilogue."""
    constant_channels: frozenset[int] = frozenset()
    """The channels that may be loaded before a GridWait."""

    @cached_property
    def reach(self) -> int:
        """The furthest tile that step 0 touches. The steady state runs while that tile exists."""
        return max((instruction.tile for instruction in self.steady if isinstance(instruction, Run)), default=0)

    def steady_steps(self, tiles: int) -> int:
        """How often the steady state runs in a loop over `tiles` tiles."""
        return max(0, -((self.reach - tiles) // self.flow.tiles_per_iteration))

    def tile_of(self, instruction: Run | Await, step: int) -> int:
        """The tile that `instruction` works on in `step`."""
        return step * self.flow.tiles_per_iteration + instruction.tile

    def slot_of(self, ref: Ref, step: int) -> int:
        """The copy of its buffer that `ref` means in `step`."""
        return (step + ref.turn) % self.copies[ref.access.buffer]

    def runs(self, instruction: Instruction, step: int, tiles: int) -> bool:
        """Whether `instruction` is executed in `step` of a loop over `tiles` tiles."""
        return not isinstance(instruction, Run | Await) or 0 <= self.tile_of(instruction, step) < tiles

    def steps(self, tiles: int) -> Iterator[tuple[Phase, int, Step]]:
        """Each step of a loop over `tiles` tiles, with its phase and number."""
        steady = self.steady_steps(tiles)
        yield Phase.PROLOGUE, -len(self.prologue), self.opening
        for step, instructions in enumerate(self.prologue, -len(self.prologue)):
            yield Phase.PROLOGUE, step, instructions
        for step in range(steady):
            yield Phase.STEADY, step, self.steady
        for step, instructions in enumerate(self.epilogue, steady):
            yield Phase.EPILOGUE, step, instructions
        yield Phase.REDUCTION, steady + len(self.epilogue), self.closing

    def unroll(self, tiles: int) -> Iterator[Event]:
        """Everything that a warp executes in a loop over `tiles` tiles, in order."""
        for phase, step, instructions in self.steps(tiles):
            for instruction in instructions:
                if self.runs(instruction, step, tiles):
                    yield Event(phase, step, instruction)
