"""A kernel applied to a shape on a card: its grid, layouts, LDS and registers.

The simulator and the CUDA generator both start from a KernelPlan, so they agree on all of this.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from pipelens.sim.kernel.demand import Demand, demand_of
from pipelens.sim.kernel.grid import Grid
from pipelens.sim.kernel.kernel import Kernel, NamedShape
from pipelens.sim.kernel.layout import Layout, lay_out
from pipelens.sim.kernel.op_table import OP_TABLE, Form, Op
from pipelens.sim.kernel.registers import GRANULE, SLACK, RegisterFile, Registers, assign_registers
from pipelens.sim.kernel.tensor import Sizes, Tensor, ceil_div
from pipelens.sim.machine import Machine
from pipelens.sim.pipeline.block_program import BlockProgram
from pipelens.sim.pipeline.buffers import Buffer, Route, Space
from pipelens.sim.pipeline.ops import WARP, OpRole, Role, Section
from pipelens.sim.pipeline.pdl import PDLLevel

HOPPER = 90
"""The compute capability, times 10, that brought PDL, bulk copies, wgmma and clusters."""
_ADA = 89
"""The one that brought fp8 to tensor cores."""
MAX_BLOCKS = 2**31 - 1
STAGING_BYTES = 4096
"""The LDS through which each warp turns its results into whole rows."""
_SWIZZLE_BYTES = 1024
"""A tile starts where its swizzle does."""
_RESERVED_BYTES = 1024
"""The LDS that the driver adds to each block."""
MBARRIER_BYTES = 8
ROW_ALIGNMENT = 16
"""The bytes to which TMA, and the widest copies, need a tensor's rows aligned."""


class Card(NamedTuple):
    """What a GPU allows a kernel."""

    name: str
    capability: int
    lds_per_block: int
    registers: RegisterFile = RegisterFile()
    warp_threads: int = WARP

    @classmethod
    def of(cls, machine: Machine) -> "Card":
        """The limits of a machine file. A lane of AMD's waves of 64 can have twice as many registers."""
        sm = machine.sm
        file = RegisterFile(sm.registers, 255 if sm.warp_threads == WARP else 512, machine.capability >= HOPPER)
        return cls(machine.name, machine.capability, machine.lds.bytes_per_block, file, sm.warp_threads)


class LdsMap(NamedTuple):
    """Where things start in a block's LDS."""

    buffers: Mapping[Buffer, int]
    slot_bytes: Mapping[Buffer, int]
    staging: int
    """For the results. Unless the block is persistent, they reuse the loop's buffers."""
    exchange: int
    """For the partial sums that a block receives from those that split the loop with it."""
    partials: int
    """For those that warps which share the loop's axis hand to the first of them."""
    mbarriers: int
    end: int


@dataclass(frozen=True, eq=False)
class KernelPlan:
    """Everything about a launch but the addresses."""

    kernel: Kernel
    shape: Sizes
    tile: Sizes
    """Along every axis."""
    program: BlockProgram
    grid: Grid
    layouts: Mapping[Role, Layout]
    registers: Registers
    card: Card

    @property
    def tiles(self) -> int:
        """In the loop of one job."""
        return self.grid.iterations * self.kernel.flow.tiles_per_iteration

    @property
    def is_folded(self) -> bool:
        """Whether any role folds several stretches of a factor's few rows into the columns of an MMA."""
        return any(layout.folds > 1 for layout in self.layouts.values())

    def layout_of(self, op: int) -> Layout:
        """That of the role which runs an op."""
        return self.layouts[self.kernel.role_of(op)]

    @cached_property
    def demands(self) -> tuple[Demand, ...]:
        """By op."""
        return tuple(demand_of(self.kernel, op, self.layout_of(op)) for op in range(len(self.kernel.flow.ops)))

    def tensors(self, role: OpRole) -> list[Tensor]:
        """Those that are loaded from DRAM, or those that are stored to it."""
        pairs = zip(self.kernel.flow.ops, self.kernel.operands, strict=True)
        return list(dict.fromkeys(operands.reads[0] for op, operands in pairs if op.role is role))

    @cached_property
    def flop(self) -> int:
        """What the products do for the whole shape, not counting tiles' overhang."""
        pairs = zip(self.kernel.flow.ops, self.kernel.operands, strict=True)
        products = {operands for op, operands in pairs if op.is_work and OP_TABLE[op.tag].form is Form.PRODUCT}
        return sum(2 * prod(self.shape[axis] for axis in operands.axes) for operands in products)

    @cached_property
    def lds(self) -> LdsMap:
        """The block's LDS."""
        kernel, starts, slot_bytes, end = self.kernel, {}, {}, 0
        for buffer, copies in kernel.copies.items():
            if buffer.space is Space.LDS:
                slot_bytes[buffer] = _rounded(kernel.tensors[buffer.name].nbytes(self.tile), _SWIZZLE_BYTES)
                starts[buffer], end = end, end + copies * slot_bytes[buffer]
        stores = [at for at, op in enumerate(kernel.flow.ops) if op.role is OpRole.GLOBAL_STORE]
        staging = end if kernel.persistent or any(kernel.flow.ops[at].section is Section.LOOP for at in stores) else 0
        exchange, end = end, end + self.exchanged_bytes
        partials, end = end, end + self.partial_bytes
        if kernel.split == 1:
            storing = set(map(kernel.role_of, stores))
            turning = (role for role in storing if self.layouts[role].on_tensor_cores and self.layouts[role].folds == 1)
            warps = sum(role.warps for role in turning)
            end = max(end, staging + STAGING_BYTES * warps)
        mbarriers = sum(ring.slots for ring in self.program.mbarriers) + (kernel.split > 1)
        return LdsMap(starts, slot_bytes, staging, exchange, partials, end, end + MBARRIER_BYTES * mbarriers)

    def _received_bytes(self, store: int) -> int:
        """A block finishes a share of each thread's sums, four at a time, and gets the other blocks' part of those."""
        kernel = self.kernel
        layout = self.layout_of(store)
        held = layout.held(kernel.operands[store].reads[0]) * layout.folds
        fours = ceil_div(held, 4 * kernel.split)
        threads = WARP * kernel.role_of(store).warps
        return (kernel.split - 1) * fours * 16 * threads // self._sharing_loop(store)

    def _sharing_loop(self, store: int) -> int:
        """The units whose sums are added up in LDS before a store. Only kernels that dequantise do that."""
        return self.layout_of(store).cuts.get(self.kernel.loop, 1) if self.kernel.packed else 1

    @property
    def partial_bytes(self) -> int:
        """The sums that units which share the loop's axis hand to the first of them."""
        stores = (index for index, op in enumerate(self.kernel.flow.ops) if op.role is OpRole.GLOBAL_STORE)
        results = {self.kernel.operands[store].reads[0]: store for store in stores}
        return sum(4 * self._sums(store) * (self._sharing_loop(store) - 1) for store in results.values())

    def _sums(self, store: int) -> int:
        """Of a tile of results. Folded ones still fill all the columns of their MMAs."""
        result, layout = self.kernel.operands[store].reads[0], self.layout_of(store)
        return result.elements(self.tile) * layout.folds * (1 + (result in layout.doubled))

    @property
    def exchanged_bytes(self) -> int:
        """The partial sums that a block receives from those that split the loop with it, and sends to them."""
        closing = ((index, op) for index, op in enumerate(self.kernel.flow.ops) if op.section is Section.AFTER)
        return sum(self._received_bytes(index) for index, op in closing if op.role is OpRole.GLOBAL_STORE)

    @property
    def unaligned_loads(self) -> list[int]:
        """The asynchronous loads of tensors whose rows do not all start on a multiple of `ROW_ALIGNMENT` bytes."""

        def is_unaligned(tensor: Tensor) -> bool:
            rows = tensor.elements({**self.shape, **dict.fromkeys(tensor.axes[-1:], 1)})
            return rows > 1 and tensor.elements(self.shape) // rows * tensor.bits % (8 * ROW_ALIGNMENT) != 0

        effects = enumerate(self.kernel.flow.effects)
        copies = (op for op, effect in effects if effect.route in (Route.COPY, Route.BULK))
        return [op for op in copies if is_unaligned(self.kernel.operands[op].reads[0])]

    @property
    def blocks_wanted(self) -> int:
        """The blocks that an SM's LDS and registers should hold, which is the kernel's launch bound."""
        at_launch = self.registers.at_launch
        registers = _rounded(at_launch, GRANULE) if self.is_folded else at_launch + SLACK
        by_registers = self.card.registers.total // (registers * self.kernel.threads)
        by_lds = (self.card.lds_per_block + _RESERVED_BYTES) // (self.lds_bytes + _RESERVED_BYTES)
        return max(1, min(by_registers, by_lds))

    @property
    def lds_bytes(self) -> int:
        """The LDS that a block takes."""
        return self.lds.end


def plan_kernel(
    kernel: Kernel,
    shape: NamedShape | None,
    card: Card,
    pdl_level: PDLLevel = PDLLevel.OFF,
    constant: Sequence[str] = (),
) -> KernelPlan:
    """Plan a launch, unless it overflows LDS or registers or needs another card. Before Hopper it is a plain one."""
    sizes = kernel.shape_for(shape)
    tile = kernel.tile_for(sizes)
    _require_capability(kernel, card)
    program = kernel.program(pdl_level if card.capability >= HOPPER else PDLLevel.OFF, constant, sizes)
    layouts = lay_out(kernel, tile, card.warp_threads)
    registers = assign_registers(kernel, layouts, card.registers, card.warp_threads)
    plan = KernelPlan(kernel, sizes, tile, program, Grid.of(kernel, sizes), layouts, registers, card)
    if plan.lds_bytes > card.lds_per_block:
        parts = ", ".join(f"{at.name} {kernel.copies[at]} x {size}" for at, size in plan.lds.slot_bytes.items())
        raise ValueError(
            f"{kernel} needs {plan.lds_bytes} bytes of LDS (shared memory) a block ({parts}), and {card.name} allows "
            f"{card.lds_per_block}: lower the depth, or make the tile smaller"
        )
    if (blocks := plan.grid.jobs * kernel.split) > MAX_BLOCKS:
        raise ValueError(f"{kernel} would take {blocks} blocks, more than a grid holds: make the tile larger")
    return plan


def _require_capability(kernel: Kernel, card: Card) -> None:
    for index, op in enumerate(kernel.flow.ops):
        if op.asynchronous and card.capability != HOPPER:
            raise ValueError(f"{kernel.flow.describe(index)}, needs Hopper, which {card.name} is not: use Op.MMA")
        if op.is_work and OP_TABLE[op.tag].needs_hopper and card.capability < HOPPER:
            raise ValueError(f"{kernel.flow.describe(index)}, needs TMA, which {card.name} lacks: use Op.LOAD_LDS")
        if op.tag == Op.MMA and kernel.operands[index].reads[0].dtype == "fp8" and 0 < card.capability < _ADA:
            raise ValueError(
                f"{kernel.flow.describe(index)}, multiplies fp8, which the tensor cores of {card.name} do not: convert "
                "its factors with Op.ELEMENTWISE"
            )
    if kernel.split > 1 and card.capability < HOPPER:
        raise ValueError(f"{card.name} has no clusters, so its blocks cannot split the loop: do not split it")
    if kernel.threads % card.warp_threads:
        raise ValueError(
            f"{card.name} runs waves of {card.warp_threads}: make threads a multiple, not {kernel.threads}"
        )


def _rounded(nbytes: int, multiple: int) -> int:
    return ceil_div(nbytes, multiple) * multiple
