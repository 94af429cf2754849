"""What a simulation tells."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from pipelens.timeline.model import Timeline


@dataclass(frozen=True)
class Traffic:
    """Bytes moved by one launch, over the whole chip."""

    dram_read_bytes: int = 0
    dram_write_bytes: int = 0
    l2_read_bytes: int = 0
    """What the SMs read from L2, hits and misses alike."""
    lds_read_bytes: int = 0
    lds_write_bytes: int = 0
    register_bytes: int = 0
    """What loads and frags write into registers, and what stores and computes read."""


@dataclass(frozen=True)
class Simulation:
    """A prediction and its explanation."""

    title: str
    """What was simulated."""
    machine: str
    calibrated: bool
    """Whether the machine's parameters were measured, and not taken from published figures."""
    time_us: float
    """The steady interval between back-to-back launches, launch gap included."""
    bound_us: float
    """The time that the busiest resource alone would take. For a GEMV, the bandwidth bound."""
    traffic: Traffic
    facts: Mapping[str, str]
    """The summary's other lines: blocks, occupancy, waves, iterations."""
    phases_us: Mapping[str, float]
    """How long a block spends in each phase, on average."""
    stalls_us: Mapping[str, float]
    """How long a block waits for each cause, on average."""
    pressure: Mapping[str, float]
    """The share of the time for which each resource is busy."""
    pressure_by_op: Mapping[str, Mapping[str, float]]
    """For each op, its part of those shares."""
    bottleneck: str
    """The resource or the latency that sets the time, in a word or two."""
    chain: tuple[str, ...]
    """The instructions that wait for each other on the way to the longest stall, each with its cause."""
    draw: Callable[[], Timeline] = field(repr=False, compare=False)

    @cached_property
    def timeline(self) -> Timeline:
        """One launch on the busiest SM. It is simulated without shortcuts when first asked for."""
        return self.draw()

    def to_dict(self) -> dict[str, Any]:
        """Everything but the timeline, as JSON types."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "draw"}
        return values | {"traffic": asdict(self.traffic), "chain": list(self.chain)}
