"""What a kernel's loads and stores ask of the memories. Times are in nanoseconds."""

from math import expm1, log, log2

from pipelens.sim.costs.kernel.flight import iterations_in_flight
from pipelens.sim.costs.kernel.footprint import Moved
from pipelens.sim.costs.kernel.instructions import KernelCosts
from pipelens.sim.costs.kernel.stretch import LOADS, STORES
from pipelens.sim.costs.memories import slowest_ns
from pipelens.sim.engine.actions import COPY_ENGINE, LDS, Load, Pattern, Store
from pipelens.sim.kernel.plan import HOPPER
from pipelens.sim.pipeline.buffers import Route
from pipelens.sim.pipeline.program import Event

LOADING = "loads"
"""The cause of a stall for any load: one block waits for DRAM, L2 and its own SM at once."""
_LINE_BYTES, _PAGE_BYTES = 128, 4096
_HALF_LINE_BYTES = 64
_TMA_LINE_BYTES = 256
"""What a miss of a TMA load brings into L2, as tensor maps usually ask."""
_OF_EACH_REQUEST, _OF_MERGED_REQUESTS = 0.13, 0.73
"""Of L2's time for a byte that one SM asks for: what every request costs, and what those that merge share."""
_TPC_SMS = 2
_FAR_HALF = 1.0
"""L2 has two halves. The microbenchmark reads its tiles again and again, so they lie in the near one. A kernel's tile
ends with a line from the far one, which adds so many times L2's latency."""
_AHEAD = 0.53
"""Of `dram.spread_ns`, what a load gains for each doubling of the neighbours, one of which may have asked first."""
_TILE_QUEUEING = 1.9
"""How many times `dram.queue_ns` a tile waits, since it ends with the longest of the queues that it meets."""

_Units = tuple[tuple[int, float], ...]


class Transfers:
    """Each warpgroup of a role moves an equal share of a tile, and every tile is the average one."""

    def __init__(self, costs: KernelCosts) -> None:
        self.footprint, self.machine, self.clock_ghz = costs.footprint, costs.machine, costs.clock_ghz
        self._in_flight = iterations_in_flight(self.footprint.program)
        self._loads = {op: self._load(op) for op in self.footprint.loads}

    def load(self, op: int, number: int, event: Event) -> Load:
        """One warpgroup's part of a load."""
        pattern, l2_bytes, dram_bytes, through = self._loads[op]
        return Load(number, event, pattern, l2_bytes, dram_bytes, dram_bytes > 0, through=through)

    def store(self, op: int, event: Event) -> Store:
        """One warpgroup's part of a store. It pays for DRAM itself only if no load does."""
        dram_ns = 0.0 if self.footprint.dram_read_bytes else self.demands(op)[0]["DRAM"]
        return Store(event, STORES, *self._store_ns(op), dram_ns)

    def demands(self, op: int) -> tuple[dict[str, float], _Units]:
        """For how long one warpgroup's part of a load or a store takes each memory, and the units that carry it."""
        if op not in self._loads:
            sending, writing = self._store_ns(op)
            written = self._share(op) * self.footprint.moved[op].existing * self.footprint.stores_reaching_dram
            return {"DRAM": written / self.machine.tiles.dram_write_gb_s, "L2": writing}, ((STORES, sending),)
        pattern, l2_bytes, dram_bytes, through = self._loads[op]
        return {"DRAM": dram_bytes / self.machine.dram.bandwidth_gb_s, "L2": l2_bytes * pattern.l2_ns_per_byte}, through

    def _share(self, op: int) -> float:
        return self.footprint.moved[op].nbytes / self.footprint.warpgroups_of(self.footprint.role_of(op))

    def _store_ns(self, op: int) -> tuple[float, float]:
        """On the SM's way to L2, and in L2."""
        moved, tiles = self.footprint.moved[op], self.machine.tiles
        size = self._share(op) * moved.existing
        return size / tiles.store_bytes_per_cycle / self.clock_ghz, size * self._narrowness(moved) / tiles.l2_write_gb_s

    def _load(self, op: int) -> tuple[Pattern, float, float, _Units]:
        """Its pattern, its bytes from L2 and from DRAM, and the units that carry it."""
        moved, route = self.footprint.moved[op], self.footprint.program.flow.effects[op].route
        tiles, received = self.machine.tiles, self._share(op)
        bulk = route is Route.BULK
        inlet, width = (COPY_ENGINE, tiles.tma_bytes_per_cycle) if bulk else (LOADS, tiles.copy_bytes_per_cycle)
        # However much their requests merge, all SMs together receive no more than the chip's network carries.
        rate = min(width * self.clock_ghz, tiles.shared_gb_s / min(self.footprint.blocks, self.footprint.sms))
        existing = received * moved.existing
        through = [(inlet, (existing if route is Route.REGISTERS else received) / rate)]  # Zeros take as long.
        if route is Route.COPY:  # TMA writes LDS without taking time from those that read it.
            through.append((LDS, received / self.machine.lds.bytes_per_cycle / self.clock_ghz))
        pattern = self._pattern(op, moved.nbytes * moved.existing / rate)
        return pattern, existing / moved.multicast, existing * moved.from_dram, tuple(through)

    def _pattern(self, op: int, sending_ns: float) -> Pattern:
        moved, route = self.footprint.moved[op], self.footprint.program.flow.effects[op].route
        dram, l2, tiles = self.machine.dram, self.machine.l2, self.machine.tiles
        line = _TMA_LINE_BYTES if route is Route.BULK else self.footprint.miss_bytes
        missing = moved.missing * self._first_on_its_lines(op, line)
        hit_ns, far_ns = l2.latency_ns, 0.0
        if route is not Route.REGISTERS:
            hit_ns = tiles.tma_latency_ns if route is Route.BULK else tiles.copy_latency_ns
            far_ns = _FAR_HALF * l2.latency_ns
        in_flight = min(self._in_flight.get(op, 1), self.footprint.iterations)
        slowest = slowest_ns(self.machine, self._contenders(moved, sending_ns), in_flight)
        reading = (1 + dram.segment_overhead_bytes / max(moved.stretch_bytes, line)) / dram.bandwidth_gb_s
        # Misses are what push written lines out of L2, so each byte that is read pays for its share of those.
        writing = self.footprint.dram_write_bytes / (self.footprint.dram_read_bytes or 1) / tiles.dram_write_gb_s
        return Pattern(
            l2_ns_per_byte=self._l2_ns_per_byte(moved, route),
            dram_ns_per_byte=reading + writing,
            missing=missing,
            latency_ns=hit_ns + far_ns + missing * max(0.0, dram.latency_ns - l2.latency_ns - far_ns),
            slowest_ns=missing * max(0.0, slowest - _AHEAD * dram.spread_ns * log2(moved.neighbours)),
            takes_l1=route is Route.REGISTERS,
            cause=LOADING,
            queueing=_TILE_QUEUEING,
        )

    def _first_on_its_lines(self, op: int, line: int) -> float:
        """A miss brings its whole line into L2, where the next tiles of a short row find it."""
        kernel = self.footprint.plan.kernel
        if op not in self._in_flight or kernel.operands[op].reads[0].axes[-1] != kernel.loop:
            return 1.0
        row_bytes = self.footprint.moved[op].stretch_bytes * kernel.flow.tiles_per_iteration
        return min(1.0, self._in_flight[op] * row_bytes / line)

    def _l2_ns_per_byte(self, moved: Moved, route: Route | None) -> float:
        """Requests for one line from the SMs of a GPC merge on their way to L2, unless they are multicast.

        Half of the neighbours keep time well enough for that. After the first wave blocks have drifted apart, and only
        the two SMs of a TPC still do. Threads' copies of half a line or less were seen not to merge, on Hopper.
        """
        tiles, narrowness = self.machine.tiles, self._narrowness(moved)
        merging, first_wave = max(1.0, moved.neighbours / 2), 1 / max(1.0, self.footprint.waves)
        if route is Route.COPY and moved.stretch_bytes <= _HALF_LINE_BYTES and self.machine.capability >= HOPPER:
            merging, narrowness = 1.0, _HALF_LINE_BYTES / moved.stretch_bytes
        if moved.multicast > 1:
            return narrowness * 2 / tiles.multicast_gb_s  # The rate is what a pair of blocks receives.
        share = first_wave / merging + (1 - first_wave) / min(merging, _TPC_SMS)
        return (
            narrowness * max(1 / moved.neighbours, _OF_EACH_REQUEST + _OF_MERGED_REQUESTS * share) / tiles.distinct_gb_s
        )

    def _narrowness(self, moved: Moved) -> float:
        """What L2 pays for each useful byte, if the rows are shorter than a request."""
        return max(1.0, self.machine.l2.request_bytes / moved.stretch_bytes)

    def _contenders(self, moved: Moved, sending_ns: float) -> float:
        """How many answers from DRAM may be a tile's last: one from each page, unless it was asked for much earlier.

        A wait that grows by `spread_ns` with each doubling of the answers has an exponential tail, of that scale.
        """
        apart = max(moved.stretch_bytes, min(_PAGE_BYTES, moved.pitch_bytes))
        pages = moved.nbytes * moved.existing / moved.stretch_bytes * apart / _PAGE_BYTES
        tail = self.machine.dram.spread_ns / log(2)
        return max(1.0, pages * tail / sending_ns * -expm1(-sending_ns / tail)) if tail else 1.0
