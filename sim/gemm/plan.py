"""A GEMM schedule applied to a problem, with all that its CUDA needs beyond the plan of any kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm
from typing import NamedTuple

from pipelens.sim.gemm.packed import require_packable
from pipelens.sim.gemv.fused import FusedTile
from pipelens.sim.gemv.fusing import FusedLaunch
from pipelens.sim.gemv.limits import plan_gemm
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.gemv.problem import VECTOR_BYTES, Problem
from pipelens.sim.gemv.schedule import Schedule, Tiling
from pipelens.sim.kernel.dequantizing import Dequantizing, dequantizing
from pipelens.sim.kernel.layout import MMA_COLUMNS, MMA_ROWS, WGMMA_ROWS, Layout, Wgmma
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.kernel.plan import Card, KernelPlan
from pipelens.sim.pipeline.buffers import Access, Buffer, Route, Space
from pipelens.sim.pipeline.ops import OpRole

STEP_K = 16
"""The length in K of one tensor-core instruction."""
GEMM_TYPES = ("bf16", "fp16")
_PANELS = (64, 32, 16)
"""The widths, in elements, of the three swizzles."""
_SWIZZLE_ROWS, _MOST_BOX_ROWS = 8, 256
_MOST_ROLES = 14
"""Each takes one of the block's 16 barriers."""
_AXES = {A: "m", B: "n"}


class Region(NamedTuple):
    """A part of an operand's tile: a range of K, and a range of the cells into which a grid cuts its other axis."""

    k: range
    cells: range


@dataclass(frozen=True)
class Factor:
    """A or B. Its *own* axis is M or N. In LDS a tile is panels of `panel` contiguous elements, each swizzled."""

    own: int
    """The tile's size along its own axis."""
    k_major: bool
    piece_bytes: int
    """The widest load that alignment allows."""
    units: int
    """The warps, or warpgroups, that share its own axis."""
    cells: int
    staging_cells: int
    """The slices in which it passes through registers on its way to LDS."""
    panel: int
    box_rows: int
    """The lines of a panel that one TMA instruction brings, or 0 if none does."""
    sharers: int
    """The blocks that each fetch a part of it for all."""


@dataclass(frozen=True, eq=False)
class GemmPlan:
    """Everything about a launch but the addresses."""

    schedule: Schedule
    problem: Problem
    launch: KernelPlan
    layout: Layout
    """Of the warps that multiply."""
    wgmma: Wgmma | None
    row_channel: int
    """The factor on the side of 16 rows of an MMA, or of 64 of a wgmma."""
    factors: tuple[Factor, Factor]
    in_grid: bool
    """Whether the body's slices cut M and N, and not K."""

    @property
    def tiling(self) -> Tiling:
        """The schedule's tiling."""
        return self.schedule.tiling

    @property
    def lds_bytes(self) -> int:
        """The LDS that a block takes."""
        return self.launch.lds_bytes

    @property
    def fused_tile(self) -> FusedTile | None:
        """How the sums meet in LDS, if a fusion finishes them there."""
        return self.launch.fused_tile if isinstance(self.launch, FusedLaunch) else None

    @property
    def cluster(self) -> int:
        """The blocks of a cluster."""
        return self.launch.kernel.multicast * self.launch.kernel.split

    @property
    def k_units(self) -> int:
        """The warps, or warpgroups, that share each tile's K."""
        return self.layout.cuts.get("k", 1)

    @property
    def is_folded(self) -> bool:
        """Whether several stretches of A's few rows share the columns of an MMA."""
        return self.layout.folds > 1

    @cached_property
    def dequantizing(self) -> Dequantizing:
        """Of quantised weights."""
        kernel = self.launch.kernel
        first = next(index for index, op in enumerate(kernel.flow.ops) if op.tag == Op.DEQUANTIZE)
        return dequantizing(kernel, first, self.layout)

    def loads_in_bulk(self, side: int) -> bool:
        """Whether TMA brings any of a factor."""
        effects = self.launch.kernel.flow.effects
        return any(at.route is Route.BULK and at.write and _side_of(at.write.buffer) == side for at in effects)

    def gives_rows(self, buffer: Buffer) -> bool:
        """Whether a buffer is for the factor on the side of the rows."""
        return _side_of(buffer) == self.row_channel

    def region(self, access: Access, *, of_unit: bool = False) -> Region:
        """What an access to a factor covers: of the whole tile, or of a unit's share of its K."""
        length = self.tiling.tile_k // (self.k_units if of_unit else 1)
        return _region(access, length, self.factors[_side_of(access.buffer)].cells, self.in_grid)


def make_gemm_plan(schedule: Schedule, problem: Problem, card: Card) -> GemmPlan:
    """Plan the launch, or raise ValueError that says why no kernel can be made of it."""
    if not schedule.uses_tensor_cores:
        raise ValueError(f"{schedule} can be checked and simulated, but only MMA and WGMMA make GEMM kernels: use one")
    schedule.require_takes(problem.storage)
    if not suits_gemm(problem):
        raise ValueError(f"a GEMM kernel needs A and B both bf16 or both fp16, so {schedule} cannot serve {problem}")
    launch = plan_gemm(schedule, problem, card)
    flow = launch.kernel.flow
    product = next(index for index, op in enumerate(flow.ops) if op.role is OpRole.COMPUTE)
    layout, in_grid = launch.layout_of(product), flow.effects[product].cell is not None
    wgmma = layout.wgmmas.get(product)
    if len(launch.kernel.roles) > _MOST_ROLES:
        raise ValueError(f"{schedule} has {len(launch.kernel.roles)} roles, and a kernel may have {_MOST_ROLES}")
    if wgmma and in_grid:
        raise ValueError(f"{flow.describe(product)}, is one of a grid, but wgmmas can only slice K: use b.fan, or MMA")
    if len(set(layout.wgmmas.values())) > 1:
        raise ValueError(f"the roles of {schedule} differ in which factor they frag: make their wgmmas alike")
    if problem.packing:
        require_packable(launch, layout, *problem.packing.records(problem.n, problem.k))
        a = _factor(launch, problem, layout, wgmma, A, 1, in_grid=False, gives_rows=False)
        b = Factor(launch.tile["n"], True, VECTOR_BYTES, layout.cuts["n"], 1, 1, _PANELS[0], box_rows=0, sharers=1)
        return GemmPlan(schedule, problem, launch, layout, wgmma, B, (a, b), in_grid=False)
    if layout.cuts.get("k", 1) > 1:
        raise ValueError(f"the tile of {schedule} is too small for its warps: use fewer threads, or a larger tile")
    cells = [_cells(launch, channel) if in_grid else 1 for channel in (A, B)]
    row_channel = _row_channel(schedule, layout, wgmma, cells)
    a, b = (_factor(launch, problem, layout, wgmma, at, cells[at], in_grid, at == row_channel) for at in (A, B))
    return GemmPlan(schedule, problem, launch, layout, wgmma, row_channel, (a, b), in_grid)


def suits_gemm(problem: Problem) -> bool:
    """Whether the GEMM kernels take these types."""
    return problem.a_dtype in GEMM_TYPES and (problem.a_dtype == problem.b_dtype or bool(problem.packing))


def _side_of(buffer: Buffer) -> int:
    """Codes, scales and what is made of them are all for B."""
    return A if buffer.channel == A else B


def _accesses(launch: KernelPlan, channel: int) -> Iterator[tuple[int, Access]]:
    for op, effect in enumerate(launch.kernel.flow.effects):
        yield from ((op, at) for at in (*effect.reads, effect.write) if at and at.buffer.channel == channel)


def _cells(launch: KernelPlan, channel: int, space: Space | None = None) -> int:
    accesses = [access for _, access in _accesses(launch, channel) if space in (None, access.buffer.space)]
    return lcm(*((access.end - access.start).denominator for access in accesses))


def _region(access: Access, tile_k: int, cells: int, in_grid: bool) -> Region:
    if in_grid:
        return Region(range(tile_k), range(int(access.start * cells), int(access.end * cells)))
    return Region(range(int(access.start * tile_k), int(access.end * tile_k)), range(1))


def _row_channel(schedule: Schedule, layout: Layout, wgmma: Wgmma | None, cells: list[int]) -> int:
    if wgmma:
        return A if wgmma.row_axis == _AXES[A] else B
    part = layout.part
    for rows, columns in ((A, B), (B, A)):
        if part[_AXES[rows]] % (cells[rows] * MMA_ROWS) == part[_AXES[columns]] % (cells[columns] * MMA_COLUMNS) == 0:
            return rows
    raise ValueError(
        f"in {schedule}, a warp multiplies {part['m']} x {part['n']} of C in {cells[A]} x {cells[B]} pieces, which are "
        f"not made of MMAs of {MMA_ROWS} x {MMA_COLUMNS}: make tile_m and rows larger multiples of {MMA_ROWS}"
    )


def _factor(
    launch: KernelPlan,
    problem: Problem,
    layout: Layout,
    wgmma: Wgmma | None,
    channel: int,
    cells: int,
    in_grid: bool,
    gives_rows: bool,
) -> Factor:
    kernel, axis, name = launch.kernel, _AXES[channel], "AB"[channel]
    own, tile_k = launch.tile[axis], launch.tile["k"]
    k_major = channel == A or problem.transpose_b
    piece_bytes = problem.a_piece_bytes if channel == A else problem.b_piece_bytes
    if tile_k % (STEP_K * (slices := 1 if in_grid else _cells(launch, channel))):
        raise ValueError(
            f"tile_k={tile_k} in {slices} slices is not made of steps of {STEP_K}: make it a multiple of "
            f"{slices * STEP_K}"
        )
    bulk = [(op, at) for op, at in _accesses(launch, channel) if kernel.flow.effects[op].route is Route.BULK]
    if bulk and (piece_bytes < VECTOR_BYTES or not problem.rows_in_order):
        raise ValueError(
            f"{kernel.flow.describe(bulk[0][0])}, needs rows that lie in order on multiples of {VECTOR_BYTES} bytes, "
            f"and those of {name} in {problem} do not: use {Op.LOAD_LDS.name}, as "
            f"`{'packed-direct' if problem.packing else 'multistage'}` does"
        )
    regions = [_region(access, tile_k, cells, in_grid) for _, access in bulk]
    boxes = [(len(region.cells) * own // cells, len(region.k))[:: 1 if k_major else -1] for region in regions]
    widths = [tile_k if k_major else own, *(width for _, width in boxes)]
    if wgmma and not k_major:
        widths += [layout.part[axis], WGMMA_ROWS if gives_rows else wgmma.columns]
    panel = next((width for width in _PANELS if gcd(*widths) % width == 0), None)
    if panel is None:
        raise ValueError(f"with B stored (K, N), a warp's part of rows={own} must be a multiple of 16: change rows")
    sharers = kernel.multicast if any(op in kernel.multicast_ops for op, _ in bulk) else 1
    lines = gcd(*(lines for lines, _ in boxes))
    if lines % (sharers * _SWIZZLE_ROWS):
        raise ValueError(
            f"{sharers} blocks cannot share the {lines} lines of a load of {name} in multiples of {_SWIZZLE_ROWS}: "
            "lower multicast, or change the tile"
        )
    heights = range(_SWIZZLE_ROWS, min(_MOST_BOX_ROWS, lines // sharers) + 1, _SWIZZLE_ROWS)
    box_rows = max((height for height in heights if lines // sharers % height == 0), default=0)
    staging_cells = _cells(launch, channel, Space.STAGING)
    return Factor(own, k_major, piece_bytes, layout.cuts.get(axis, 1), cells, staging_cells, panel, box_rows, sharers)
