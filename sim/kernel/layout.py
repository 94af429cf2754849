"""How the warps that compute share a block's tile. The simulator and the CUDA generator both go by this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from pipelens.sim.kernel.kernel import Kernel
from pipelens.sim.kernel.op_table import OP_TABLE, Form, Op
from pipelens.sim.kernel.tensor import Sizes, Tensor, ceil_div
from pipelens.sim.pipeline.buffers import Space
from pipelens.sim.pipeline.ops import WARP, WARPGROUP_WARPS, Role

WGMMA_ROWS, WGMMA_MOST_COLUMNS = 64, 256
MMA_ROWS, MMA_COLUMNS = 16, 8
MMA_DEPTH_BITS = 256
"""An instruction sums over this much of a row of each factor: 16 values of 16 bits."""
PACKED_K = 128
"""A unit takes quantised weights in multiples of so many columns, which hold whole groups."""
FOLDS = {1: 4, 2: 4, 4: 2}
"""Beside quantised weights, so few rows of the other factor would waste most of an MMA's columns, and of the registers
that fill them. So this many stretches of each PACKED_K are *folded* into those columns, side by side."""
_FMA_LANES_OF_A_ROW = 4
"""With FMAs, a warp's lanes form a grid, so several hold each value of a factor."""
_LANES_OF_A_ROW = 4
"""On tensor cores, these lanes share a row of a result, and so each holds what is reduced from it."""


class Wgmma(NamedTuple):
    """How a warpgroup covers its part of a product with instructions of 64 rows."""

    row_factor: Tensor
    row_axis: str
    columns: int
    """The n of each instruction."""
    instructions: int
    """For a whole tile."""
    rows_in_lds: bool


@dataclass(frozen=True)
class Layout:
    """Roles that compute the same values share them, as a *team*. Its *units* each own a part of the results.

    A unit is a warp or, with wgmmas, a warpgroup. It holds all of a factor that lacks an axis along which they are cut.
    """

    threads: int
    unit_threads: int
    cuts: Mapping[str, int]
    """The units along each axis. The first varies fastest."""
    tile: Sizes
    wgmmas: Mapping[int, Wgmma]
    """By op."""
    on_tensor_cores: bool
    folds: int = 1
    """See FOLDS."""
    doubled: frozenset[Tensor] = frozenset()
    """A lane's two columns are of one stretch, so a single folded row is held twice, and so are its results."""

    @property
    def part(self) -> dict[str, int]:
        """A unit's size along each axis."""
        return {axis: ceil_div(size, self.cuts.get(axis, 1)) for axis, size in self.tile.items()}

    def held(self, tensor: Tensor) -> int:
        """The elements of a tile in each thread's registers."""
        if not self.cuts:
            return ceil_div(tensor.elements(self.tile), self.threads)
        if self.folds > 1:
            return ceil_div(tensor.elements(self.part) * (1 + (tensor in self.doubled)), self.unit_threads)
        is_a_column = sum(self.tile[axis] > 1 for axis in tensor.axes) < 2
        sharing = _LANES_OF_A_ROW if self.on_tensor_cores and is_a_column else 1
        return ceil_div(tensor.elements(self.part) * sharing, self.unit_threads)

    def held_as_factor(self, tensor: Tensor) -> int:
        """The same for what frags and loads bring to a product."""
        if self.on_tensor_cores or not self.cuts:
            return self.held(tensor)
        return ceil_div(tensor.elements(self.part) * _FMA_LANES_OF_A_ROW, self.unit_threads)


def folded_rows(m: int) -> int:
    """The least folded tile that covers so many rows, or else the largest."""
    return min((rows for rows in FOLDS if rows >= m), default=max(FOLDS))


def lay_out(kernel: Kernel, tile: Sizes, warp_threads: int = WARP) -> dict[Role, Layout]:
    """Each role's layout, or an error that names a product which its warps cannot share."""
    return {
        role: layout for team in _teams(kernel) for layout in [_best(kernel, team, tile, warp_threads)] for role in team
    }


def _teams(kernel: Kernel) -> list[set[Role]]:
    teams = [{role} for role in kernel.roles]
    for tensor in kernel.tensors.values():
        if computing := {
            kernel.role_of(at) for at, operands in enumerate(kernel.operands) if operands.result == tensor
        }:
            joined = computing.union(*(team for team in teams if team & computing))
            teams = [joined, *(team for team in teams if not team & computing)]
    return teams


def _best(kernel: Kernel, team: set[Role], tile: Sizes, warp_threads: int) -> Layout:
    """Cut the axes that all results have, so that a chain of products stays in each unit's own registers.

    Of such cuts, the best reads the least. Cutting the loop's axis is the last resort, since it leaves partial sums.
    """
    ops, threads = kernel.flow.ops, WARP * sum(role.warps for role in team)
    own = [index for index, op in enumerate(ops) if op.is_work and kernel.role_of(index) in team]
    products = [index for index in own if OP_TABLE[ops[index].tag].form is Form.PRODUCT]
    if not products:
        return Layout(threads, warp_threads, {}, tile, {}, on_tensor_cores=False)
    by_warpgroups = any(ops[index].asynchronous for index in products)
    unit_threads = WARP * WARPGROUP_WARPS if by_warpgroups else min(threads, warp_threads)
    results = [result for index in products if (result := kernel.operands[index].result)]
    axes = [axis for axis in results[0].axes if axis != kernel.loop and all(axis in other.axes for other in results)]
    tensor_cores = any(ops[index].tag != Op.FMA for index in products)
    if weights := next((kernel.operands[index].result for index in own if ops[index].tag == Op.DEQUANTIZE), None):
        return _best_for_packed(kernel, weights, products, Layout(threads, unit_threads, {}, tile, {}, tensor_cores))
    layouts = []
    for cuts in _cuts([*axes, *[kernel.loop] * (not by_warpgroups)], ceil_div(threads, unit_threads)):
        granule = MMA_COLUMNS if tensor_cores else 1
        if all(count == 1 or tile[axis] % (count * granule) == 0 for axis, count in cuts.items()):
            part = {axis: size // cuts.get(axis, 1) for axis, size in tile.items()}
            found = {index: _wgmma(kernel, index, part) for index in products if ops[index].asynchronous}
            if all(found.values()):
                wgmmas = {index: wgmma for index, wgmma in found.items() if wgmma}
                layouts.append(Layout(threads, unit_threads, cuts, tile, wgmmas, tensor_cores))
    if not layouts:
        raise ValueError(_cannot_share(kernel, products[0], tile, threads // unit_threads, by_warpgroups))
    return min(layouts, key=lambda layout: (layout.cuts.get(kernel.loop, 1), _cost(kernel, layout, products)))


def _best_for_packed(kernel: Kernel, weights: Tensor, products: Sequence[int], uncut: Layout) -> Layout:
    """Only the axes of the weights are cut, so that each is dequantised once. They give the instructions' rows.

    Units share the loop's axis as little as they can. But a warp that reads more than eight columns of the other factor
    from LDS uses them for two strips of rows, if it can.
    """
    ops, tile, units = kernel.flow.ops, uncut.tile, ceil_div(uncut.threads, uncut.unit_threads)
    by_warpgroups = any(ops[index].asynchronous for index in products)
    granules = dict(zip(weights.axes[-2:], (WGMMA_ROWS if by_warpgroups else MMA_ROWS, PACKED_K), strict=False))
    columns = prod(tile[axis] for axis in kernel.operands[products[0]].axes if axis not in weights.axes)
    layouts, folds = [], 1 if by_warpgroups else FOLDS.get(columns, 1)
    doubled = frozenset(kernel.operands[products[0]].tensors) - {weights} if columns == 1 else frozenset()
    for cuts in _cuts(list(granules), units):
        if all(tile[axis] % (count * granules[axis]) == 0 for axis, count in cuts.items()):
            layout = replace(uncut, cuts=cuts, folds=folds, doubled=doubled)
            found = {index: _wgmma(kernel, index, layout.part) for index in products if ops[index].asynchronous}
            if all(found.values()) and (columns % MMA_COLUMNS == 0 or folds > 1):
                layouts.append(replace(layout, wgmmas={index: wgmma for index, wgmma in found.items() if wgmma}))
    if not layouts:
        sizes = ", ".join(f"{axis}={tile[axis]}" for axis in kernel.operands[products[0]].axes)
        needs = " and ".join(f"{granule} along {axis}" for axis, granule in granules.items())
        raise ValueError(
            f"{kernel.flow.describe(products[0])}, cannot share a tile of {sizes} among {units} "
            f"{'warpgroups' if by_warpgroups else 'warps'}: with quantised weights each needs a multiple of {needs}, "
            f"and of {MMA_COLUMNS} along the other axis{', or else 1, 2 or 4' * (not by_warpgroups)}"
        )
    rows, wanted = next(iter(granules)), MMA_ROWS * (2 if columns > MMA_COLUMNS else 1)
    return min(layouts, key=lambda layout: (layout.part[rows] < wanted, layout.cuts.get(kernel.loop, 1)))


def _cuts(axes: Sequence[str], units: int) -> Iterator[dict[str, int]]:
    if not axes:
        yield from [{}] * (units == 1)
        return
    for count in range(units, 0, -1):
        if units % count == 0:
            yield from ({axes[0]: count, **rest} for rest in _cuts(axes[1:], units // count))


def _cost(kernel: Kernel, layout: Layout, products: Sequence[int]) -> tuple[int, int]:
    """The instructions that a unit's part takes, filled up to their size, and then the elements that they read."""
    part, instructions, read = layout.part, 0, 0
    for index in products:
        if wgmma := layout.wgmmas.get(index):
            read += wgmma.instructions * (wgmma.columns + WGMMA_ROWS * wgmma.rows_in_lds)
        else:
            instructions += mma_count(kernel, index, part) if layout.on_tensor_cores else 0
            read += sum(factor.elements(part) for factor in kernel.operands[index].reads)
    return instructions, read


def _own_axes(kernel: Kernel, product: int) -> list[list[str]]:
    """For each factor, the axes of the result that the other lacks."""
    first, second = kernel.operands[product].reads
    return [[axis for axis in one.axes if axis not in other.axes] for one, other in ((first, second), (second, first))]


def _steps(kernel: Kernel, product: int, part: Sizes) -> int:
    """The instructions that one piece of the result takes, for each position along the axes that both factors have."""
    operands = kernel.operands[product]
    first, second = operands.reads
    batch = prod(part[axis] for axis in first.axes if axis in second.axes and axis not in operands.summed)
    return batch * ceil_div(prod(part[axis] for axis in operands.summed) * first.bits, MMA_DEPTH_BITS)


def mma_count(kernel: Kernel, product: int, part: Sizes) -> int:
    """The m16n8 instructions of a warp for a whole tile, with the factors whichever way round takes fewer."""
    one, other = (prod(part[axis] for axis in axes) for axes in _own_axes(kernel, product))
    pieces = min(ceil_div(m, MMA_ROWS) * ceil_div(n, MMA_COLUMNS) for m, n in ((one, other), (other, one)))
    return pieces * _steps(kernel, product, part)


def _wgmma(kernel: Kernel, product: int, part: Sizes) -> Wgmma | None:
    """A factor in registers must take the side of 64 rows. Otherwise it is the one that makes the widest wgmmas."""
    operands, own_axes = kernel.operands[product], _own_axes(kernel, product)
    in_lds = [read.buffer.space is Space.LDS for read in kernel.flow.effects[product].reads[:2]]
    if prod(part[axis] for axis in operands.summed) * operands.reads[0].bits % MMA_DEPTH_BITS or not all(own_axes):
        return None
    choices = []
    for side in (0, 1):
        rows, columns = (prod(part[axis] for axis in own_axes[which]) for which in (side, 1 - side))
        pieces = ceil_div(columns, WGMMA_MOST_COLUMNS)
        if in_lds[1 - side] and rows % WGMMA_ROWS == 0 and columns % (pieces * MMA_COLUMNS) == 0:
            count = rows // WGMMA_ROWS * pieces * _steps(kernel, product, part)
            choices.append(Wgmma(operands.reads[side], own_axes[side][-1], columns // pieces, count, in_lds[side]))
    return max(choices, key=lambda choice: choice.columns, default=None)


def _cannot_share(kernel: Kernel, product: int, tile: Sizes, units: int, by_warpgroups: bool) -> str:
    sizes = ", ".join(f"{axis}={tile[axis]}" for axis in kernel.operands[product].axes)
    if by_warpgroups:
        rule = (
            f"{units} warpgroups: each needs a multiple of {WGMMA_ROWS} along one axis of the result (that of a factor "
            f"in registers, if there is one), of {MMA_COLUMNS} along the other, and of 16 along the sum"
        )
    else:
        rule = f"{units} warps: make the tile's sizes multiples of {MMA_COLUMNS * units}, or use fewer threads"
    return f"{kernel.flow.describe(product)}, cannot share a tile of {sizes} among {rule}"
