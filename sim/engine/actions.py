"""What a warpgroup can do. Times are in nanoseconds.

An action that outlasts its issue, a Load or a Task, has a number, by which a later Join waits for it.
"""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from pipelens.sim.pipeline.program import Barrier, Event, GridRelease, GridWait, Phase

UNITS = ("issue", "LDS", "tensor cores", "the copy engine")
"""The parts of an SM that its warps share."""
ISSUE, LDS, TENSOR_CORES, COPY_ENGINE = range(len(UNITS))


@dataclass(slots=True)
class Work:
    """Instructions that the warpgroup runs before it goes on."""

    latency: float = 0.0
    """How long a warp that has the SM to itself takes to issue them."""
    delay: float = 0.0
    """How long that warp also waits, for their results."""
    busy: list[float] = field(default_factory=lambda: [0.0] * len(UNITS))
    """For how long the warpgroup takes each unit."""
    parts: list[tuple[Event | None, float]] = field(default_factory=list)
    """The instructions that were merged into it, each with its time."""


@dataclass(slots=True)
class Task:
    """Work that the SM's units do while the warpgroup goes on."""

    number: int
    event: Event
    busy: tuple[tuple[int, float], ...]
    """Each unit that it takes, and for how long."""
    delay: float
    """From when the last of them is done with it until its result can be used."""
    cause: str
    """What a warpgroup that stalls for it is said to wait for."""
    queued: float = inf
    """How much of its units' work may be left when the warpgroup goes on. Until then it is still issuing it."""


class Pattern(NamedTuple):
    """What an op's addresses mean for the memories, whichever tile it loads."""

    l2_ns_per_byte: float = 0.0
    dram_ns_per_byte: float = 0.0
    missing: float = 0.0
    """The share of its waits that are for DRAM."""
    latency_ns: float = 0.0
    """Of one request, on an idle chip."""
    slowest_ns: float = 0.0
    """How much later the slowest of the requests that are waited for together arrives."""
    from_l1: bool = False
    """Whether later waves find its data in L1."""
    takes_l1: bool = False
    """Whether each of its requests holds a line of L1, as those of loads into registers do."""
    in_order: bool = False
    """Whether it keeps its place among the warp's loads that take L1, as a cp.async does. L1 answers them in order."""
    cause: str = ""
    """What a warpgroup that stalls for it is said to wait for, if not the memory that it comes from."""
    first_wave_ns: float = 0.0
    """How much longer it takes the first blocks on an SM, for which it may have left L2."""
    queueing: float = 1.0
    """How many times the machine's `dram.queue_ns` it waits under load."""


class Turn(NamedTuple):
    """A use of one of the block's rings of mbarriers, counted from the first use in the job."""

    ring: int
    use: int


@dataclass(slots=True)
class Load:
    """Bytes of global memory that one warpgroup asks for."""

    number: int
    event: Event
    pattern: Pattern
    l2_bytes: float
    """What travels from L2 to the SM."""
    dram_bytes: float
    misses: bool
    """Whether it waits for DRAM."""
    after: int | None = None
    """The prefetch or the earlier load that brings some of its data into L2."""
    through: tuple[tuple[int, float], ...] = ()
    """The units that carry it while the warpgroup goes on, and for how long. The first sets its requests' pace."""
    signals: tuple[Turn, int] | None = None
    """The mbarrier that counts its bytes, and how many."""


class Store(NamedTuple):
    """Write to global memory, and stall until L2 has taken the bytes."""

    event: Event
    unit: int
    """The SM's way to L2."""
    unit_ns: float
    l2_ns: float
    dram_ns: float = 0.0
    """What DRAM then spends on them, while the warpgroup goes on."""


class ColdMiss(NamedTuple):
    """Stall for something that the first blocks on an SM fetch, and later ones find cached."""

    duration: float
    cause: str


class Join(NamedTuple):
    """Stall until these loads have landed and these tasks are done."""

    numbers: tuple[int, ...]
    event: Event


class Arrival(NamedTuple):
    """Arrive at an mbarrier, and have it expect some bytes."""

    turn: Turn
    arrivals: int
    expected_bytes: int
    delay: float
    """Until a warp that waits can go on."""
    source: str
    """What that warp is said to have waited for."""


class PhaseWait(NamedTuple):
    """Stall until an mbarrier's phase has ended. Those before the block's first have."""

    turn: Turn
    event: Event


class NextJob(NamedTuple):
    """Move on to a persistent block's next job. Its rings of mbarriers carry on."""

    uses: tuple[int, ...]
    """How often a job uses each ring."""


Action = (
    (Work | Task | Load | Store)
    | (ColdMiss | Join | Arrival | PhaseWait | Barrier)
    | (Phase | NextJob | GridWait | GridRelease)
)
"""A Barrier spans the warpgroups of one role. A Phase marks where that part of a block's life begins."""
