"""DRAM and L2. Times are in nanoseconds, so a rate in GB/s is bytes per nanosecond."""

from collections import deque
from math import exp, sqrt

from pipelens.sim.engine.actions import Load
from pipelens.sim.engine.units import Landing, SimulatedSm, Unit
from pipelens.sim.machine import Machine


class Memory:
    """DRAM and L2, which all SMs share.

    Bandwidth and latency are separate. A load's bytes queue for DRAM, for L2 and for the SM's port, and it also takes
    at least its latency. That latency grows with DRAM's utilisation, because requests meet at random in its channels.
    """

    def __init__(self, machine: Machine, capacity: int) -> None:
        self.machine, self.capacity = machine, capacity
        self.dram, self.l2 = Unit(), Unit()
        self.dram_bytes = self.l2_bytes = self.last_miss = 0.0
        self._queue: deque[tuple[float, float]] = deque()
        self._backlog = self._mean_backlog = self._mean_at = 0.0
        self.unevenness = max(0.0, 1 - machine.dram.bandwidth_gb_s / machine.sm.count / machine.l2.sm_bandwidth_gb_s)
        """The share of a burst that can pass before an SM gets anything, since its port then makes up for it."""

    def fetch(self, load: Load, sm: SimulatedSm, first: float, last: float, since: float, drift: float) -> Landing:
        """Serve a load that a warpgroup issues from `first` to `last`, for each SM that `sm` stands for.

        Those SMs are not in step, and `sm` is the last of them: the others may have asked DRAM earlier by up to
        `drift`, though not before `since`.
        """
        dram, l2, weight, pattern = self.machine.dram, self.machine.l2, sm.weight, load.pattern
        self.dram_bytes += weight * load.dram_bytes
        self.l2_bytes += weight * load.l2_bytes
        latency, spread = pattern.latency_ns, load.l2_bytes / l2.sm_bandwidth_gb_s
        lands = sm.port.serve(first, spread) + latency
        if pattern.takes_l1:  # Each request holds its line for the whole round trip.
            lands = max(lands, sm.lines.serve(first, latency * load.l2_bytes / self.capacity))
        # What comes from DRAM is also written into L2.
        each = load.l2_bytes * pattern.l2_ns_per_byte + load.dram_bytes / l2.bandwidth_gb_s
        lands = max(lands, self.l2.serve(first, weight * each) + l2.latency_ns)
        if service := weight * load.dram_bytes * pattern.dram_ns_per_byte:
            served = self.dram.serve(max(since, first - drift), service) + min(latency, dram.latency_ns)
        if load.misses:
            latency += pattern.slowest_ns
            latency += pattern.missing * (self._under_load(latency, last, service) - latency)
            lands, spread = max(lands, served, last + latency), max(spread, service)
            self._queue.append((lands, service))
            self._backlog += service
            self.last_miss = max(self.last_miss, lands)
        else:
            lands = max(lands, last + latency)
        begins = max(first + latency, lands - max(spread, last - first))
        return Landing(lands, min(lands, begins), "DRAM" if load.misses else "L2")

    def _under_load(self, latency: float, now: float, service: float) -> float:
        """The time R that a load takes when the loads in flight need S of DRAM's time.

        By Little's law the utilisation u is S / R, and R = latency + queue_ns * u / (1 - u). S is its recent mean.
        """
        queue, memory = self._queue, 2 * self.machine.dram.latency_ns
        while True:
            until = min(now, queue[0][0]) if queue else now
            if until > self._mean_at:
                fading = exp((self._mean_at - until) / memory)
                self._mean_backlog, self._mean_at = self._backlog + (self._mean_backlog - self._backlog) * fading, until
            if not queue or queue[0][0] > now:
                break
            self._backlog -= queue.popleft()[1]
        backlog = max(0.0, min(self._mean_backlog, self._backlog + service))
        return (latency + backlog + sqrt((latency - backlog) ** 2 + 4 * self.machine.dram.queue_ns * backlog)) / 2
