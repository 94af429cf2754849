"""What each load of a block asks of the memories."""

from dataclasses import dataclass
from itertools import count
from math import log2, sqrt

from pipelens.sim.gemv.layout import Arrangement
from pipelens.sim.gemv.ops import B
from pipelens.sim.gemv.plan import LINE_BYTES, SECTOR_BYTES
from pipelens.sim.gemv.schedule import WARP
from pipelens.sim.model.footprint import Footprint
from pipelens.sim.pipeline.buffers import Access, Route, Space
from pipelens.sim.pipeline.program import Barrier, Event, Prefetch

_PAGE_BYTES = 4096
"""A contiguous stretch longer than this lies in several DRAM pages, which answer independently."""


@dataclass(slots=True)
class Load:
    """Bytes that one block asks for."""

    number: int
    event: Event
    l2_bytes: float
    """What travels from L2 to the SM."""
    l2_cost_bytes: float
    """The same, with narrow requests at their full cost."""
    dram_bytes: float
    dram_cost_bytes: float
    """The same, with the overhead of each stretch."""
    extra_ns: float
    """Latency beyond that of a single load."""
    misses: bool
    """Whether it waits for DRAM."""
    after: int | None = None
    """The prefetch that brings some of its data."""
    always_from_l2: bool = True
    """False for data that later blocks find in L1."""
    takes_l1: bool = False
    """Whether each of its requests holds a line of L1, as those of loads into registers do."""


class Loads:
    """Numbers and sizes the loads of one block, which is the average of all blocks."""

    def __init__(self, footprint: Footprint) -> None:
        self.footprint, self.plan, self.machine = footprint, footprint.plan, footprint.machine
        self._numbers = count()
        self._prefetched: tuple[int, range] | None = None
        self._in_step = self.plan.tiles == 1 or Barrier() in self.plan.program.steady

    def prefetch(self, prefetch: Prefetch, event: Event) -> Load | None:
        """The load that a prefetch amounts to, if it has anything to fetch."""
        plan, ahead = self.plan, self.plan.prefetched_k(prefetch)
        ahead = range(ahead.start, min(ahead.stop, plan.problem.k // plan.tiling.split_k))
        if not ahead:
            return None
        size = plan.problem.b_bytes * len(ahead) / plan.problem.k * plan.tiling.split_k / plan.blocks
        size *= not self.footprint.weights_cached
        self._prefetched = next(self._numbers), ahead
        return Load(self._prefetched[0], event, 0.0, 0.0, size, size, self.machine.l2.bulk_ns, size > 0)

    def load(self, op: int, target: Access, tile: int, event: Event) -> Load:
        """The load of one slice of one tile."""
        footprint, channel, route = self.footprint, target.buffer.channel, self.plan.program.flow.effects[op].route
        size = footprint.bytes_of(target, tile) / self.plan.blocks
        after, fresh = self._after_prefetch(target, tile)
        dram_bytes, l2_bytes = size * fresh * footprint.dram_share(channel), size * footprint.l2_share(op)
        misses = channel == B and dram_bytes > 0
        request, stretch, stretches = self._pattern(target, size)
        return Load(
            number=next(self._numbers),
            event=event,
            l2_bytes=l2_bytes,
            l2_cost_bytes=l2_bytes * max(1.0, self.machine.l2.request_bytes / max(request, SECTOR_BYTES)),
            dram_bytes=dram_bytes,
            dram_cost_bytes=dram_bytes * (1 + self.machine.dram.segment_overhead_bytes / max(stretch, LINE_BYTES)),
            extra_ns=self.machine.l2.bulk_ns * (route is Route.BULK) + misses * self._miss_delay(stretches),
            misses=misses,
            after=after,
            always_from_l2=footprint.l2_share(op) == 1,
            takes_l1=route is Route.REGISTERS,
        )

    def _after_prefetch(self, target: Access, tile: int) -> tuple[int | None, float]:
        """The prefetch that covers some of this slice, and the share that it leaves."""
        if self._prefetched is None or target.buffer.channel != B:
            return None, 1.0
        (number, ahead), tile_k = self._prefetched, self.plan.tiling.tile_k
        first, last = int((tile + target.start) * tile_k), int((tile + target.end) * tile_k)
        shared = len(range(max(first, ahead.start), min(last, ahead.stop)))
        return number if shared else None, 1 - shared / (last - first)

    def _miss_delay(self, stretches: float) -> float:
        dram, weights = self.machine.dram, self.plan.operands[B]
        slower = dram.latency_ns - self.machine.l2.latency_ns
        # A miss brings its whole line into L2, where the next tiles of a short row find it.
        row_bytes = self.plan.tiling.tile_k * weights.element_bytes
        missing = min(1.0, row_bytes / LINE_BYTES) if weights.k_contiguous else 1.0
        return missing * (slower + dram.spread_ns * log2(max(1.0, stretches))) - slower

    def _pattern(self, target: Access, size: float) -> tuple[int, int, float]:
        """The contiguous bytes of one request and of one visit to DRAM, and how many such stretches a wait covers."""
        plan, layout, operand = self.plan, self.plan.layout, self.plan.operands[target.buffer.channel]
        slice_k = len(plan.cells_of(target)) * plan.tiling.tile_k // layout.cells
        line = (slice_k if operand.k_contiguous else operand.outer) * operand.element_bytes
        direct = target.buffer.space is Space.REGISTERS
        request = operand.run_bytes if direct and operand.whole_sectors else line
        warps = plan.tiling.threads // WARP
        if target.buffer.space is Space.STAGING and plan.tiles > 1:
            # A warp asks for its next share once it has stored this one, without waiting for the slowest warp.
            return request, line, size / warps / min(line, _PAGE_BYTES)
        if self._in_step or not direct:
            return request, line, size / min(line, _PAGE_BYTES)
        # With no barrier in the loop the warps drift apart, and each waits for its own loads alone.
        if operand.k_contiguous and layout.parts > 1:
            line = operand.run_bytes * (layout.passes if layout.arrangement is Arrangement.TENSOR_CORES else 1)
        # The block still ends with its slowest warp, whose lag grows as the root of the number of tiles.
        own = max(1.0, size / warps / min(line, _PAGE_BYTES))
        return request, line, own * warps ** (1 / sqrt(plan.tiles))
