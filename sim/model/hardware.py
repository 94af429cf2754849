"""The parts of a GPU that blocks contend for. Times are in nanoseconds, so a rate in GB/s is bytes per nanosecond."""

from collections import deque
from dataclasses import dataclass, field
from math import exp, sqrt

import simpy

from pipelens.sim.machine import Machine
from pipelens.sim.model.script import Load


@dataclass(slots=True)
class Unit:
    """Serves work in the order of arrival. A request learns at once when it will be done, which saves an event."""

    free_at: float = 0.0
    busy: float = 0.0

    def serve(self, earliest: float, duration: float) -> float:
        """Take `duration` of the unit's time, no sooner than `earliest`, and return when it ends."""
        self.busy += duration
        self.free_at = (self.free_at if self.free_at > earliest else earliest) + duration
        return self.free_at


@dataclass(slots=True)
class InFlight:
    """The bytes that have been asked for and have not landed. They land in the order in which they were asked for."""

    transfers: deque[tuple[float, float]] = field(default_factory=deque)
    size: float = 0.0

    def add(self, lands: float, size: float) -> None:
        """Count `size` bytes until `lands`."""
        self.transfers.append((lands, size))
        self.size += size

    def room_at(self, now: float, size: float, capacity: float) -> float:
        """When `size` more bytes fit in `capacity`."""
        while self.transfers and (self.transfers[0][0] <= now or self.size + size > capacity):
            lands, leaving = self.transfers.popleft()
            now, self.size = max(now, lands), self.size - leaving
        return now


class Sm:
    """One simulated SM. It stands for `weight` SMs that all do the same."""

    def __init__(self, env: simpy.Environment, weight: int, blocks: int, resident: int) -> None:
        self.weight, self.blocks = weight, blocks
        self.slots = simpy.Store(env)
        self.slots.items = list(range(resident))
        self.issue, self.lds, self.tensor, self.port, self.starter = Unit(), Unit(), Unit(), Unit(), Unit()
        self.in_flight = InFlight()


class Memory:
    """DRAM and L2, which all SMs share.

    Bandwidth and latency are separate. A load's bytes queue for DRAM, for L2 and for the SM's port, and it also takes
    at least its latency. That latency grows with DRAM's utilisation, because requests meet at random in its channels.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.dram, self.l2 = Unit(), Unit()
        self.dram_bytes = self.l2_bytes = 0.0
        self._queue = InFlight()
        self._mean_queue = self._mean_at = 0.0

    def fetch(self, load: Load, sm: Sm, now: float, since: float) -> tuple[float, float]:
        """Start a load for each SM that `sm` stands for, and return when its first and its last bytes land.

        Those SMs are not in step, and `sm` is the last of them: the others may have asked earlier, by up to the time
        that they take to be served, though not before `since`.
        """
        dram, l2, weight = self.machine.dram, self.machine.l2, sm.weight
        self.dram_bytes += weight * load.dram_bytes
        self.l2_bytes += weight * load.l2_bytes
        each = load.l2_bytes / l2.bandwidth_gb_s
        lands = self.l2.serve(max(since, now - (weight - 1) * each) + l2.latency_ns, weight * each)
        latency = (dram.latency_ns if load.misses else l2.latency_ns) + load.extra_ns
        transfer = load.l2_bytes / l2.sm_bandwidth_gb_s
        lands = max(lands, sm.port.serve(now + l2.latency_ns, transfer))
        each = load.dram_cost_bytes / dram.bandwidth_gb_s
        served = self.dram.serve(max(since, now - (weight - 1) * each) + dram.latency_ns, weight * each) if each else 0
        if not load.misses:
            return now + latency, max(lands, now + latency + transfer)
        lands = max(lands, served, now + self._under_load(latency + transfer, now, weight * each))
        self._queue.add(lands, weight * each)
        return max(now + dram.latency_ns, lands - weight * each), lands

    def _under_load(self, latency: float, now: float, service: float) -> float:
        """The time R that a load takes when the loads in flight need S of DRAM's time.

        By Little's law the utilisation u is S / R, and R = latency + queue_ns * u / (1 - u). S is its recent mean.
        """
        queue, memory = self._queue, 2 * self.machine.dram.latency_ns
        while True:
            until = min(now, queue.transfers[0][0]) if queue.transfers else now
            if until > self._mean_at:
                self._mean_queue = queue.size + (self._mean_queue - queue.size) * exp((self._mean_at - until) / memory)
                self._mean_at = until
            if not queue.transfers or queue.transfers[0][0] > now:
                break
            queue.size -= queue.transfers.popleft()[1]
        backlog = max(0.0, min(self._mean_queue, queue.size + service))
        return (latency + backlog + sqrt((latency - backlog) ** 2 + 4 * self.machine.dram.queue_ns * backlog)) / 2
