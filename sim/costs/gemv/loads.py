"""What each load of a warpgroup asks of the memories."""

from functools import cache
from itertools import count
from math import gcd, log2

from pipelens.sim.costs.gemv.footprint import Footprint
from pipelens.sim.costs.gemv.instructions import Costs
from pipelens.sim.costs.gemv.lanes import in_global, row_bytes, touched
from pipelens.sim.costs.memories import crowding, evicted, slowest_ns
from pipelens.sim.engine.actions import Load, Pattern
from pipelens.sim.gemv.layout import Arrangement
from pipelens.sim.gemv.ops import B
from pipelens.sim.gemv.plan import LINE_BYTES, SECTOR_BYTES, Plan, ceil_div
from pipelens.sim.gemv.problem import VECTOR_BYTES
from pipelens.sim.pipeline.buffers import Access, Route, Space
from pipelens.sim.pipeline.program import Event, Prefetch

_PAGE_BYTES = 12_000
"""Addresses that are further apart than this answer independently. It stands for DRAM's pages, and is fitted."""
_OUT_OF_ORDER = 0.011
"""DRAM's bandwidth is measured in the order of addresses. Blocks that come back to their rows for further tiles read
out of that order. Each byte that they leave for later costs this share more, for each doubling of their rows."""
_SPLIT_BAND_REQUEST, _SPLIT_BAND_BYTES = 1.5, 1.7
"""With B stored (K, N), neighbouring blocks share lines. If K is split they are no longer neighbours. A narrow request
then costs L2 so many times as much, and each doubling of the split adds so many bytes to what DRAM pays for a row."""
_HALF_LINES = 0.014
"""An MMA's load into registers asks for half a line in each of eight rows. This is DRAM's loss for each such eight."""
_SHARED_WEIGHTS = 0.1
"""The share by which DRAM slows when blocks with other rows of A ask for the same weights."""
_FILL = 0.3
"""What writing a missed byte into L2 costs, as a share of reading it. It overlaps with the cost of narrow requests."""
_A_REQUEST = 2.4
"""A request for A costs L2 as much as so many times `l2.request_bytes` would, at the rate of shared lines."""
_QUEUEING = 0.68
"""Of the wait in DRAM's queues that `dram.queue_ns` gives, the share that is not already in `slowest_ns`."""
_A_MISSES = 0.37
"""The share of the first wave's loads of an evicted A that wait for DRAM. The others follow a block that is ahead."""
_STAYS_IN_L1 = 0.25
"""A load that takes less than this share of its bytes from L2 counts as a hit, once the first wave has filled L1."""


def k_per_line(plan: Plan) -> int:
    """After how many k some row of a block's B begins a new line. That is sooner where rows start within lines."""
    weights, split_k = plan.operands[B], plan.tiling.split_k
    if not weights.k_contiguous:
        return 1
    between_parts = plan.tiles * plan.tiling.tile_k if split_k > 1 else 0
    return gcd(LINE_BYTES // weights.element_bytes, plan.problem.k, between_parts)


class Loads:
    """Numbers and sizes the loads of one warpgroup, which is the average of all warpgroups."""

    def __init__(self, footprint: Footprint, costs: Costs) -> None:
        self.footprint, self.costs, self.plan, self.machine = footprint, costs, footprint.plan, footprint.machine
        self._warpgroups = self.plan.blocks * footprint.warpgroups
        self._numbers = count()
        self._prefetched: tuple[int, range] | None = None
        self._line_k = k_per_line(self.plan)
        self._last_miss: int | None = None
        self._pattern, self._l2_share = cache(self._find_pattern), cache(footprint.l2_share)

    def prefetch(self, prefetch: Prefetch, event: Event) -> Load | None:
        """The load that a prefetch amounts to, if it has anything to fetch."""
        plan, ahead, dram = self.plan, self.plan.prefetched_k(prefetch), self.machine.dram
        ahead = range(ahead.start, min(ahead.stop, plan.problem.k // plan.tiling.split_k))
        if not ahead:
            return None
        size = plan.problem.b_bytes * len(ahead) / plan.problem.k * plan.tiling.split_k / self._warpgroups
        size *= not self.footprint.weights_cached
        self._prefetched = next(self._numbers), ahead
        latency = (dram if size else self.machine.l2).latency_ns + self.machine.l2.bulk_ns
        pattern = Pattern(dram_ns_per_byte=1 / dram.bandwidth_gb_s, missing=1.0, latency_ns=latency)
        return Load(self._prefetched[0], event, pattern, 0.0, size, size > 0)

    def load(self, op: int, target: Access, tile: int, event: Event) -> Load:
        """The load of one slice of one tile."""
        channel, size = target.buffer.channel, self.footprint.bytes_of(target, tile) / self._warpgroups
        number = next(self._numbers)
        after, fresh = self._after_prefetch(target, tile)
        dram_bytes = size * fresh * self.footprint.dram_share(channel)
        if channel == B and dram_bytes and after is None:
            dram_bytes *= self._of_new_lines(target, tile)
            if dram_bytes:
                self._last_miss = number
            else:
                after = self._last_miss
        misses = channel == B and dram_bytes > 0
        pattern = self._pattern(op, target, misses)
        return Load(number, event, pattern, size * self._l2_share(op), dram_bytes, misses, after)

    def l2_ns_per_byte(self, op: int, target: Access) -> float:
        """L2's time for each useful byte of a load."""
        channel = target.buffer.channel
        unevenness = 1.0 if channel == B else crowding(self.plan.problem.a_bytes)
        return self.footprint.l2_ns_per_byte(channel) * unevenness * self._l2_overhead(op, target)

    def misalignment(self, op: int, target: Access) -> float:
        """How many times dearer a load is to L2 than it would be if every row began a line."""
        return self._l2_overhead(op, target) / self._l2_overhead(op, target, aligned=True)

    def _k_of(self, target: Access, tile: int) -> tuple[int, int]:
        """Where a slice of a tile begins and ends, within the block's part of K."""
        cells, first = self.plan.cells_of(target), tile * self.plan.tiling.tile_k
        return first + cells.start * self.plan.cell_k, first + cells.stop * self.plan.cell_k

    def _of_new_lines(self, target: Access, tile: int) -> float:
        """The length of the lines that begin in a slice of B, over its own.

        A miss brings its whole line into L2, where the next slices of a short row find it.
        """
        first, last = self._k_of(target, tile)
        last = min(last, self.plan.problem.k)
        return (ceil_div(last, self._line_k) - ceil_div(first, self._line_k)) * self._line_k / (last - first)

    def _after_prefetch(self, target: Access, tile: int) -> tuple[int | None, float]:
        """The prefetch that covers some of this slice, and the share that it leaves."""
        if self._prefetched is None or target.buffer.channel != B:
            return None, 1.0
        (number, ahead), (first, last) = self._prefetched, self._k_of(target, tile)
        shared = len(range(max(first, ahead.start), min(last, ahead.stop)))
        return number if shared else None, 1 - shared / (last - first)

    def _find_pattern(self, op: int, target: Access, misses: bool) -> Pattern:
        plan, footprint, dram, l2 = self.plan, self.footprint, self.machine.dram, self.machine.l2
        route, depth = plan.program.flow.effects[op].route, min(plan.tiles, plan.program.copies[target.buffer])
        filling = footprint.l2_ns_per_byte(B) + _FILL * footprint.dram_share(B) / l2.bandwidth_gb_s
        return Pattern(
            l2_ns_per_byte=max(self.l2_ns_per_byte(op, target), filling * misses),
            dram_ns_per_byte=(1 + self._dram_overhead(target)) / dram.bandwidth_gb_s,
            missing=float(misses),
            latency_ns=(dram if misses else l2).latency_ns + l2.bulk_ns * (route is Route.BULK),
            slowest_ns=misses * slowest_ns(self.machine, self._stretches(target), depth),
            from_l1=self._l2_share(op) < _STAYS_IN_L1,
            takes_l1=route is Route.REGISTERS,
            in_order=route is Route.COPY,
            first_wave_ns=self._evicted(target) * max(0.0, dram.latency_ns - l2.latency_ns),
            queueing=_QUEUEING,
        )

    def _dram_overhead(self, target: Access) -> float:
        """The share by which a byte costs DRAM more than it would in the order of addresses."""
        plan, line = self.plan, self._line_bytes(target)
        overhead = self.machine.dram.segment_overhead_bytes / max(line, LINE_BYTES)
        if plan.operands[target.buffer.channel].k_contiguous:
            overhead = max(overhead, _OUT_OF_ORDER * log2(plan.tiling.rows) * (1 - 1 / plan.tiles))
        else:
            overhead += _SPLIT_BAND_BYTES * log2(plan.tiling.split_k) / line
        if plan.layout.arrangement is Arrangement.TENSOR_CORES and target.buffer.space is Space.REGISTERS:
            overhead += _HALF_LINES * plan.layout.own_rows
        return overhead + _SHARED_WEIGHTS * (1 - 1 / plan.m_blocks)

    def _evicted(self, target: Access) -> float:
        """The share of the first wave's loads of A that wait for DRAM. Short slices share a miss with the next."""
        if target.buffer.channel == B or self.footprint.weights_cached:
            return 0.0
        new_sectors = min(1.0, self._line_bytes(target) / (2 * SECTOR_BYTES))
        return _A_MISSES * new_sectors * evicted(self.machine, self.plan.problem.b_bytes)

    def _line_bytes(self, target: Access) -> int:
        """A row of the slice."""
        plan, operand = self.plan, self.plan.operands[target.buffer.channel]
        slice_k = len(plan.cells_of(target)) * plan.cell_k
        return (slice_k if operand.k_contiguous else operand.outer) * operand.element_bytes

    def _l2_overhead(self, op: int, target: Access, *, aligned: bool = False) -> float:
        """What L2 pays for each useful byte, in whole sectors and in requests."""
        operand, request_bytes = self.plan.operands[target.buffer.channel], self.machine.l2.request_bytes
        if target.buffer.channel != B:
            request_bytes *= _A_REQUEST
        elif not operand.k_contiguous and self.plan.tiling.split_k > 1:
            request_bytes *= _SPLIT_BAND_REQUEST
        route = self.plan.program.flow.effects[op].route
        lanes = in_global(self.plan, target.buffer.channel, target.buffer.space, aligned=aligned)
        gathered_in_l1 = lanes.size < lanes.step or (
            target.buffer.space is Space.REGISTERS and not operand.whole_sectors
        )
        if route is Route.BULK or gathered_in_l1:
            return max(1.0, request_bytes / max(self._line_bytes(target), SECTOR_BYTES))
        # A copy that bypasses L1 fetches a sector for each lane, if its row starts in the middle of one.
        halved = route is Route.COPY and lanes.size == lanes.alignment == VECTOR_BYTES and lanes.run > 1
        lanes = lanes._replace(alignment=SECTOR_BYTES) if halved else lanes
        paid = max(touched(lanes, SECTOR_BYTES) * SECTOR_BYTES, touched(lanes, LINE_BYTES) * request_bytes)
        return (1 + halved) * paid / (len(set(lanes.addresses)) * lanes.size)

    def _drifting(self, target: Access) -> bool:
        return target.buffer.space is Space.REGISTERS and not self.footprint.in_step

    def _stretch_bytes(self, target: Access) -> int:
        """The contiguous bytes of one visit to DRAM."""
        layout, operand = self.plan.layout, self.plan.operands[target.buffer.channel]
        if self._drifting(target) and operand.k_contiguous and layout.parts > 1:
            return operand.run_bytes * (layout.passes if layout.arrangement is Arrangement.TENSOR_CORES else 1)
        return self._line_bytes(target)

    def _stretches(self, target: Access) -> float:
        """How many independent answers from DRAM a wait ends with the slowest of."""
        plan, stretch = self.plan, self._stretch_bytes(target)
        size = self.footprint.bytes_of(target, 0) / plan.blocks
        pages = size / stretch * min(max(stretch, _PAGE_BYTES), max(stretch, row_bytes(plan, B))) / _PAGE_BYTES
        # A warp that drifts, or that stores its share of a tile and then asks for the next, waits for its own loads.
        alone = self._drifting(target) or (target.buffer.space is Space.STAGING and plan.tiles > 1)
        return max(1.0, pages / self.costs.warps if alone else pages)
