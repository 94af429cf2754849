"""How a memory's latency grows with its load. Times are in nanoseconds."""

from collections import deque
from math import exp, sqrt


class Queueing:
    """Follows the loads that are in flight, and how much of the memory's time they need: their *backlog*."""

    def __init__(self, fading_ns: float) -> None:
        self._fading_ns = fading_ns
        self._loads: deque[tuple[float, float]] = deque()
        self._backlog = self._mean_backlog = self._mean_at = 0.0

    def add(self, lands: float, service: float) -> None:
        """Count a load until it lands."""
        self._loads.append((lands, service))
        self._backlog += service

    def latency(self, idle_latency: float, queue_ns: float, now: float, service: float) -> float:
        """The time R that a further load takes, when the backlog is S.

        By Little's law the utilisation u is S / R, and R = idle_latency + queue_ns * u / (1 - u). S is its recent mean.
        """
        loads = self._loads
        while True:
            until = min(now, loads[0][0]) if loads else now
            if until > self._mean_at:
                fading = exp((self._mean_at - until) / self._fading_ns)
                self._mean_backlog, self._mean_at = self._backlog + (self._mean_backlog - self._backlog) * fading, until
            if not loads or loads[0][0] > now:
                break
            self._backlog -= loads.popleft()[1]
        backlog = max(0.0, min(self._mean_backlog, self._backlog + service))
        return (idle_latency + backlog + sqrt((idle_latency - backlog) ** 2 + 4 * queue_ns * backlog)) / 2
