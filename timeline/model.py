"""Spans, counters and the timeline that holds them. Every time is a whole number of nanoseconds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import msgspec


# A Struct, not a dataclass: traces hold millions of spans, and it is built five times as fast.
class Span(msgspec.Struct, frozen=True, gc=False):
    """A named stretch of time on one track. `color` is 24-bit RGB, where 0 asks for the default."""

    name: str
    category: str
    track: str
    start_ns: int
    duration_ns: int
    color: int = 0
    args: Mapping[str, Any] = {}

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns

    def __hash__(self) -> int:
        return hash((self.name, self.track, self.start_ns, self.duration_ns))


@dataclass(frozen=True)
class Counter:
    """A step function: `values[i]` holds from `times_ns[i]` until the next time."""

    name: str
    unit: str
    times_ns: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "times_ns", tuple(map(int, self.times_ns)))
        object.__setattr__(self, "values", tuple(map(float, self.values)))
        if len(self.times_ns) != len(self.values):
            raise ValueError(
                f"counter {self.name!r} has {len(self.times_ns)} times and {len(self.values)} values; "
                "give one value for each time"
            )
        for earlier, later in pairwise(self.times_ns):
            if later < earlier:
                raise ValueError(f"counter {self.name!r} goes back from {earlier} ns to {later} ns; sort it by time")


class Timeline:
    """Spans and counters on one clock. `metadata["label"]` is a title for people."""

    def __init__(
        self, spans: Iterable[Span] = (), counters: Iterable[Counter] = (), metadata: Mapping[str, Any] | None = None
    ) -> None:
        self.spans = tuple(spans)
        self.counters = tuple(counters)
        self.metadata = dict(metadata or {})

    @cached_property
    def tracks(self) -> tuple[str, ...]:
        """The tracks of the spans, in the order first seen."""
        return tuple(dict.fromkeys(span.track for span in self.spans))

    @cached_property
    def start_ns(self) -> int:
        return min((span.start_ns for span in self.spans), default=0)

    @cached_property
    def end_ns(self) -> int:
        return max((span.end_ns for span in self.spans), default=0)
