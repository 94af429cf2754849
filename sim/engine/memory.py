"""DRAM and L2. Times are in nanoseconds, so a rate in GB/s is bytes per nanosecond."""

from pipelens.sim.engine.actions import Load
from pipelens.sim.engine.queueing import Queueing
from pipelens.sim.engine.units import Landing, SimulatedSm, Unit
from pipelens.sim.machine import Machine

_L2_QUEUE = 0.33
"""The wait in L2's queues, as a share of that in DRAM's at the same utilisation."""


class Memory:
    """DRAM and L2, which all SMs share.

    Bandwidth and latency are separate. A load's bytes queue for DRAM, for L2 and for the SM's port, and it also takes
    at least its latency. That latency grows with each memory's utilisation, because requests meet at random in its
    channels or slices.
    """

    def __init__(self, machine: Machine, capacity: int) -> None:
        self.machine, self.capacity = machine, capacity
        self.dram, self.l2 = Unit(), Unit()
        self.dram_bytes = self.l2_bytes = self.last_miss = 0.0
        self._in_dram, self._in_l2 = Queueing(machine.dram.latency_ns), Queueing(machine.dram.latency_ns)

    def fetch(
        self, load: Load, sm: SimulatedSm, first: float, last: float, earliest: float, first_wave: bool
    ) -> Landing:
        """Serve a load that a warpgroup issues from `first` to `last`, for each SM that `sm` stands for.

        Those SMs are not in step, and `sm` is the last of them: the others may have asked from `earliest` on.
        """
        dram, l2, weight, pattern = self.machine.dram, self.machine.l2, sm.weight, load.pattern
        self.dram_bytes += weight * load.dram_bytes
        self.l2_bytes += weight * load.l2_bytes
        latency, spread = pattern.latency_ns, load.l2_bytes / l2.sm_bandwidth_gb_s
        lands = sm.port.serve(first, spread) + latency
        if pattern.takes_l1:  # Each request holds its line for the whole round trip.
            lands = max(lands, sm.lines.serve(first, latency * load.l2_bytes / self.capacity))
        latency += pattern.first_wave_ns * first_wave
        in_l2 = weight * load.l2_bytes * pattern.l2_ns_per_byte
        lands = max(lands, self.l2.serve(earliest, in_l2) + l2.latency_ns)
        if in_dram := weight * load.dram_bytes * pattern.dram_ns_per_byte:
            served = self.dram.serve(earliest, in_dram) + min(latency, dram.latency_ns)
        latency = self._in_l2.latency(latency, _L2_QUEUE * dram.queue_ns, last, in_l2)
        if load.misses:
            latency += pattern.slowest_ns
            under_load = self._in_dram.latency(latency, pattern.queueing * dram.queue_ns, last, in_dram)
            latency += pattern.missing * (under_load - latency)
            lands, spread = max(lands, served, last + latency), max(spread, in_dram)
            self._in_dram.add(lands, in_dram)
            self.last_miss = max(self.last_miss, lands)
        else:
            lands = max(lands, last + latency)
        self._in_l2.add(lands, in_l2)
        begins = max(first + latency, lands - max(spread, last - first))
        return Landing(lands, min(lands, begins), "DRAM" if load.misses else "L2")
