"""What each load of a warpgroup asks of the memories."""

from functools import cache
from itertools import count
from math import gcd, log2

from pipelens.sim.costs.gemv.footprint import Footprint
from pipelens.sim.costs.gemv.instructions import Costs
from pipelens.sim.costs.gemv.lanes import in_global, row_bytes, touched
from pipelens.sim.engine.actions import Load, Pattern
from pipelens.sim.gemv.layout import Arrangement
from pipelens.sim.gemv.ops import B
from pipelens.sim.gemv.plan import LINE_BYTES, SECTOR_BYTES, Plan, ceil_div
from pipelens.sim.gemv.problem import VECTOR_BYTES
from pipelens.sim.pipeline.buffers import Access, Route, Space
from pipelens.sim.pipeline.program import Event, Prefetch

_PAGE_BYTES = 8192
"""Addresses that are further apart than this lie in different DRAM pages, which answer independently."""
_OUT_OF_ORDER = 0.03
"""DRAM's bandwidth is measured in the order of addresses. Blocks that come back to their rows for further tiles read
out of that order, and each byte that they leave for later costs this share more."""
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
        return self.footprint.l2_ns_per_byte(target.buffer.channel) * self._l2_overhead(op, target)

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
        plan, dram, l2 = self.plan, self.machine.dram, self.machine.l2
        route, stretch = plan.program.flow.effects[op].route, self._stretch_bytes(target)
        overhead = max(dram.segment_overhead_bytes / max(stretch, LINE_BYTES), _OUT_OF_ORDER * (1 - 1 / plan.tiles))
        return Pattern(
            l2_ns_per_byte=self.l2_ns_per_byte(op, target),
            dram_ns_per_byte=(1 + overhead) / dram.bandwidth_gb_s,
            missing=float(misses),
            latency_ns=(dram if misses else l2).latency_ns + l2.bulk_ns * (route is Route.BULK),
            slowest_ns=misses * dram.spread_ns * log2(self._stretches(target, stretch)),
            from_l1=self._l2_share(op) < _STAYS_IN_L1,
            takes_l1=route is Route.REGISTERS,
            in_order=route is Route.COPY,
        )

    def _line_bytes(self, target: Access) -> int:
        """A row of the slice."""
        plan, operand = self.plan, self.plan.operands[target.buffer.channel]
        slice_k = len(plan.cells_of(target)) * plan.cell_k
        return (slice_k if operand.k_contiguous else operand.outer) * operand.element_bytes

    def _l2_overhead(self, op: int, target: Access, *, aligned: bool = False) -> float:
        """What L2 pays for each useful byte, in whole sectors and in requests."""
        operand, request_bytes = self.plan.operands[target.buffer.channel], self.machine.l2.request_bytes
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

    def _stretches(self, target: Access, stretch: int) -> float:
        """How many independent answers from DRAM a wait ends with the slowest of."""
        plan = self.plan
        size = self.footprint.bytes_of(target, 0) / plan.blocks
        pages = size / stretch * min(max(stretch, _PAGE_BYTES), max(stretch, row_bytes(plan, B))) / _PAGE_BYTES
        # A warp that drifts, or that stores its share of a tile and then asks for the next, waits for its own loads.
        alone = self._drifting(target) or (target.buffer.space is Space.STAGING and plan.tiles > 1)
        return max(1.0, pages / self.costs.warps if alone else pages)
