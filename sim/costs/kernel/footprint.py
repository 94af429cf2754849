"""How a kernel's launch sits on a machine: its occupancy, and the bytes that it moves."""

from collections import Counter, defaultdict
from functools import cache, cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from pipelens.sim.costs.kernel.reuse import GPC_SMS, MOST_WAVES, Reuse, Strips, reuse_in_l2
from pipelens.sim.costs.occupancy import occupancy
from pipelens.sim.engine.workload import sms_for
from pipelens.sim.kernel.layout import MMA_ROWS
from pipelens.sim.kernel.plan import HOPPER, KernelPlan
from pipelens.sim.kernel.registers import GRANULE, SCHEDULERS, SLACK
from pipelens.sim.kernel.tensor import Tensor, ceil_div
from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.buffers import Route
from pipelens.sim.pipeline.ops import WARP, OpRole, Role, Section
from pipelens.sim.pipeline.pdl import PDLLevel

_UNUSED_REGISTERS, _UNUSED_BESIDE_RINGS = 2, 10
"""By how many a plan overestimates a kernel for quantised weights, as `ptxas -v` shows; and one that takes them from
LDS for its MMAs."""


class Moved(NamedTuple):
    """What a load or a store moves for one block, each time that it runs."""

    nbytes: float
    """Of a whole tile."""
    existing: float
    """The share of that which lies inside the tensor, on average."""
    stretch_bytes: float
    """How many are contiguous in global memory."""
    pitch_bytes: float
    """From one such stretch to the next."""
    multicast: int
    """The blocks that each fetch a part, and send it to all."""
    neighbours: float
    """The blocks of a GPC that load the same tile, on average."""
    from_dram: float
    """The share of the bytes that DRAM brings."""
    missing: float
    """The share of the loads that wait for DRAM, whichever block asked first."""


class KernelFootprint:
    """A plan on a machine. With `in_l2`, its inputs are in L2 when it starts, if all its tensors fit there."""

    miss_bytes = 128
    """What a thread's load brings into L2 when it misses."""

    def __init__(self, plan: KernelPlan, machine: Machine, pdl_level: PDLLevel, in_l2: bool = False) -> None:
        self.plan, self.machine, self.program = plan, machine, plan.program
        self.pdl_level = pdl_level if machine.capability >= HOPPER else PDLLevel.OFF
        kernel = plan.kernel
        if not machine.compute.wgmma_flop_per_cycle and any(layout.wgmmas for layout in plan.layouts.values()):
            raise ValueError(f"{machine.name} has no rate for wgmmas: set compute.wgmma_flop_per_cycle in its file")
        self.blocks, self.iterations = plan.grid.jobs * kernel.split, plan.grid.iterations
        self.cluster = kernel.split * kernel.multicast
        self.warps = kernel.threads // machine.sm.warp_threads
        self.resident, self.limit, self.l1_bytes = occupancy(
            machine, kernel.threads, plan.lds_bytes, self._blocks_in_registers(), kernel
        )
        self.sms = self._sms()
        self.imbalance = cache(self._imbalance)
        self.inputs, self.outputs = plan.tensors(OpRole.GLOBAL_LOAD), plan.tensors(OpRole.GLOBAL_STORE)
        self.input_bytes, self.output_bytes = (
            sum(tensor.nbytes(plan.shape) for tensor in tensors) for tensors in (self.inputs, self.outputs)
        )
        self.cached = in_l2 and self.input_bytes + self.output_bytes <= machine.l2.bytes

    def _sms(self) -> int:
        """A cluster stays within a GPC. If each block needs a whole SM, those that make no whole cluster are idle."""
        filled = self.machine.sync.sms_by_cluster
        if self.resident == 1 and self.cluster <= len(filled):
            return min(self.machine.sm.count, filled[self.cluster - 1])
        return sms_for(self.machine, self.cluster)

    def _registers(self) -> int:
        """Of a thread. ptxas gives a pipeline of quantised weights in registers all that the launch bound allows."""
        plan, (planned, by_role) = self.plan, self.plan.registers
        if not plan.kernel.packed or set(by_role) != {planned} or plan.is_folded:
            return planned
        is_direct = any(effect.route is Route.REGISTERS for effect in self.program.flow.effects)
        if is_direct and max(plan.kernel.copies.values()) > 1:
            return planned + SLACK
        has_wgmmas = any(layout.wgmmas for layout in plan.layouts.values())
        return planned - (_UNUSED_REGISTERS if is_direct or has_wgmmas else _UNUSED_BESIDE_RINGS)

    def _blocks_in_registers(self) -> int:
        sm = self.machine.sm
        per_warp = ceil_div(self._registers(), GRANULE) * GRANULE * sm.warp_threads
        return max(1, SCHEDULERS * (sm.registers // SCHEDULERS // per_warp) // self.warps)

    @property
    def blocks_per_sm(self) -> int:
        """The blocks, or the jobs of persistent ones, that the busiest SM runs in all."""
        return ceil_div(self.blocks, self.sms)

    @property
    def waves(self) -> float:
        """How many times the blocks would fill the chip."""
        return self.blocks / (self.resident * self.sms)

    def role_of(self, op: int) -> Role:
        """The warps that run an op."""
        return self.program.flow.ops[op].warps or self.program.roles[0]

    def warps_of(self, role: Role) -> int:
        """A role counts warps of 32 threads, and this machine's may be wider."""
        return ceil_div(role.warps * WARP, self.machine.sm.warp_threads)

    def warpgroups_of(self, role: Role) -> int:
        """Its sets of warps that run side by side, one on each of the SM's schedulers."""
        return ceil_div(self.warps_of(role), SCHEDULERS)

    def _imbalance(self, role: Role) -> float:
        """How many of a role's warps the busiest scheduler has, over the mean, if the role multiplies.

        The warps of an SM's blocks go round its schedulers in turn, and stay there.
        """
        warps, roles = self.warps_of(role), self.program.roles
        if warps % SCHEDULERS == 0 or not self.plan.layouts[role].cuts:
            return 1.0
        first, blocks = sum(map(self.warps_of, roles[: roles.index(role)])), min(self.resident, self.blocks_per_sm)
        places = (block * self.warps + first + warp for block in range(blocks) for warp in range(warps))
        return max(Counter(place % SCHEDULERS for place in places).values()) * SCHEDULERS / (blocks * warps)

    @property
    def tensor_products(self) -> list[int]:
        """The ops that run on tensor cores."""
        return [op for op, demand in enumerate(self.plan.demands) if demand.mmas or demand.wgmmas]

    def runs(self, op: int) -> int:
        """How often a block runs an op in one job."""
        return self.iterations if self.program.flow.ops[op].section is Section.LOOP else 1

    @cached_property
    def moved(self) -> dict[int, Moved]:
        """For each load and each store to global memory."""
        kernel, demands = self.plan.kernel, self.plan.demands
        sizes = {op: demand.global_read_bytes + demand.global_write_bytes for op, demand in enumerate(demands)}
        tensors = {op: kernel.operands[op].reads[0] for op, size in sizes.items() if size}
        loaded: dict[Tensor, float] = defaultdict(float)
        for op, tensor in tensors.items():
            loaded[tensor] += demands[op].global_read_bytes * self._existing(tensor) * self.runs(op) * kernel.split
        moved = {}
        for op, tensor in tensors.items():
            reuse, cold = self._reuse[tensor], bool(loaded[tensor]) and not self.cached
            moved[op] = Moved(
                sizes[op],
                self._existing(tensor),
                *self._stretch_and_pitch(tensor),
                multicast=kernel.multicast if op in self.program.multicast_ops else 1,
                neighbours=self._neighbours(reuse),
                from_dram=min(1.0, reuse.fetched * self._strip_bytes(tensor) / loaded[tensor]) if cold else 0.0,
                missing=reuse.missing * cold,
            )
        return moved

    def _neighbours(self, reuse: Reuse) -> float:
        """Single blocks fill a GPC in their order. Clusters go round the GPCs, so each gets a sample of the wave."""
        if self.cluster == 1:
            return reuse.neighbours
        strips = max(1.0, min(self.blocks, self.sms * self.resident) / reuse.sharers)
        return min(reuse.sharers, GPC_SMS / (strips * (1 - (1 - 1 / strips) ** GPC_SMS)))

    def total_bytes(self, op: int) -> float:
        """What a load brings to all blocks, or a store takes from them."""
        return self.moved[op].nbytes * self.moved[op].existing * self.runs(op) * self.blocks

    @property
    def loads(self) -> list[int]:
        """The ops that read global memory."""
        return [op for op in self.moved if self.plan.demands[op].global_read_bytes]

    @property
    def l2_read_bytes(self) -> float:
        """What all loads together fetch from L2, hits and misses alike."""
        return sum(self.total_bytes(op) / self.moved[op].multicast for op in self.loads)

    @property
    def dram_read_bytes(self) -> float:
        """What they bring from DRAM."""
        return sum(self.total_bytes(op) * self.moved[op].from_dram for op in self.loads)

    @property
    def dram_write_bytes(self) -> int:
        """L2 keeps what is written, and DRAM gets it when a miss needs the room."""
        return 0 if self.cached else self.output_bytes

    @cached_property
    def stores_reaching_dram(self) -> float:
        """The share of the stored bytes that DRAM gets. Blocks that store the same tile overwrite it in L2."""
        return self.dram_write_bytes / sum(self.total_bytes(op) for op in self.moved if op not in self.loads)

    @cached_property
    def _reuse(self) -> dict[Tensor, Reuse]:
        grid, tensors = self.plan.grid, list(dict.fromkeys([*self.inputs, *self.outputs]))
        wave = max(1, self.sms * self.resident // grid.split)
        jobs = np.arange(min(grid.jobs, MOST_WAVES * wave))
        tiles, strips = grid.tiles_of(jobs), []
        for tensor in tensors:
            numbers = np.zeros_like(jobs)
            for axis, count in self._counts(tensor).items():
                numbers = numbers * count + tiles[axis]
            strips.append(Strips(numbers, self._strip_bytes(tensor)))
        return dict(zip(tensors, reuse_in_l2(strips, wave, self.machine.tiles.shared_l2_bytes), strict=True))

    def _counts(self, tensor: Tensor) -> dict[str, int]:
        """The grid's tiles along each axis that a tensor has."""
        grid = self.plan.grid
        return {axis: count for axis, count in zip(grid.axes, grid.counts, strict=True) if axis in tensor.axes}

    def _strip_bytes(self, tensor: Tensor) -> float:
        return tensor.nbytes(self.plan.shape) / prod(self._counts(tensor).values())

    def _existing(self, tensor: Tensor) -> float:
        kernel = self.plan.kernel
        tiles = self.iterations * kernel.flow.tiles_per_iteration * kernel.split if kernel.loop in tensor.axes else 1
        return self._strip_bytes(tensor) / (tiles * tensor.nbytes(self.plan.tile))

    def _stretch_and_pitch(self, tensor: Tensor) -> tuple[float, float]:
        """A tile is contiguous along the last axis, and along each before it for as long as it takes them whole."""
        stretch = pitch = tensor.bits / 8
        if tensor in self.plan.kernel.packed:
            last, group = tensor.axes[-1], tensor.groups[-1]
            lengths = ceil_div(self.plan.tile[last], group), ceil_div(self.plan.shape[last], group)
            return MMA_ROWS * stretch * min(lengths), MMA_ROWS * pitch * lengths[1]
        for axis, group in zip(reversed(tensor.axes), reversed(tensor.groups), strict=True):
            whole = ceil_div(self.plan.shape[axis], group)
            stretch, pitch = pitch * min(whole, ceil_div(self.plan.tile[axis], group)), pitch * whole
            if stretch < pitch:
                break
        return stretch, pitch
