"""The parameters of a GEMM kernel, as gpu/cuda/gemm/job.cuh declares them."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from pipelens.gpu.codegen.gemm.block import stores_through_lds, takes_maps
from pipelens.gpu.runtime.arrays import DeviceView
from pipelens.gpu.runtime.operands import Operands
from pipelens.gpu.runtime.routing import Routing
from pipelens.sim.gemm.plan import Factor, GemmPlan
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.kernel.layout import MMA_ROWS

if TYPE_CHECKING:
    from pipelens.gpu.runtime.driver import Device

_ARGUMENTS = struct.Struct("3Q4qQi4I4x")
_NO_MAP = bytes(128)
_KEPT_MAPS, _KEPT_ADDRESSES = 4096, 256
_STAGED_COLUMNS = 64
"""A warp sends off so many columns of its sums at a time, and then the rest."""


def gemm_arguments(device: "Device", plan: GemmPlan, operands: Operands, span_buffer: int) -> list[bytes]:
    """`TensorMaps`, if the kernel takes them, and `GemmArguments`."""
    if not takes_maps(plan):
        return [gemm_fields(plan, operands, span_buffer)]
    c, a, b = operands.c, operands.a, operands.b
    maps = _maps_of_a(device, plan, a), _maps_of_b(device, plan, b, operands.routing), _maps_of_c(device, plan, c)
    return [b"".join(maps), gemm_fields(plan, operands, span_buffer)]


def gemm_fields(plan: GemmPlan, operands: Operands, span_buffer: int = 0) -> bytes:
    """`GemmArguments` alone."""
    c, a, b, grid = operands.c, operands.a, operands.b, plan.launch.grid
    read_once = grid.counts[grid.axes.index("m")] <= plan.factors[B].sharers and not plan.problem.weights_in_l2
    pointers, strides = (c.pointer, a.pointer, b.pointer), (*c.strides, a.strides[0], b.strides[0])
    order = grid.jobs, grid.counts[0], grid.band
    return _ARGUMENTS.pack(*pointers, *strides, span_buffer, plan.problem.m, *order, read_once)


def maps_by_address(device: "Device", plan: GemmPlan, operands: Operands) -> list[Callable[[int], bytes]]:
    """The three pieces of `TensorMaps`, each for any address of its array: A, B and C."""
    kept = lru_cache(maxsize=_KEPT_ADDRESSES)  # An address is much quicker to look up than a plan and a view.
    return [
        kept(lambda address: _maps_of_a(device, plan, operands.a.at(address))),
        kept(lambda address: _maps_of_b(device, plan, operands.b.at(address), operands.routing)),
        kept(lambda address: _maps_of_c(device, plan, operands.c.at(address))),
    ]


# A map depends on nothing but these arguments, and an allocator hands out the same few addresses in many combinations.
@lru_cache(maxsize=_KEPT_MAPS)
def _maps_of_a(device: "Device", plan: GemmPlan, a: DeviceView) -> bytes:
    return b"".join(_factor_maps(device, plan.factors[A], a, plan.problem.m))


@lru_cache(maxsize=_KEPT_MAPS)
def _maps_of_b(device: "Device", plan: GemmPlan, b: DeviceView, routing: Routing | None) -> bytes:
    return b"".join(_weight_maps(device, plan, b, routing))


@lru_cache(maxsize=_KEPT_MAPS)
def _maps_of_c(device: "Device", plan: GemmPlan, c: DeviceView) -> bytes:
    return b"".join(_result_maps(device, plan, c) if stores_through_lds(plan) else [_NO_MAP] * 2)


def _weight_maps(device: "Device", plan: GemmPlan, b: DeviceView, routing: Routing | None) -> list[bytes]:
    """Quantised weights have one map for their codes and one for their scales, whose boxes are whole tiles."""
    if not b.packing or not plan.loads_in_bulk(B):
        return _factor_maps(device, plan.factors[B], b, b.shape[0])
    from pipelens.gpu.runtime.tensor_map import map_of_records

    tiling, parts = plan.tiling, list(b.packing.records(*b.shape))
    if routing:  # A map spans the stack.
        before_last = routing.expert_bytes * (routing.stack.shape[0] - 1)
        parts = [part._replace(strips=part.strips + before_last // part.strip_bytes) for part in parts]
    strips, gated = tiling.rows // MMA_ROWS, bool(plan.problem.fused.gate)
    return [map_of_records(device, b.pointer, at, tiling.tile_k // at.k, strips, halves=gated) for at in parts]


def _factor_maps(device: "Device", factor: Factor, view: DeviceView, rows: int) -> list[bytes]:
    """The box of most loads, and the one that ends with the last of the kernel's `rows`."""
    if not factor.box_rows:
        return [_NO_MAP] * 2
    whole, last_rows = _map(device, view, factor.box_rows, factor.panel), rows % factor.box_rows
    return [whole, _map(device, view, last_rows, factor.panel) if last_rows and factor.k_major else whole]


def _result_maps(device: "Device", plan: GemmPlan, c: DeviceView) -> list[bytes]:
    """The boxes of a whole piece and of the last. `Result::staged` says which are swizzled."""
    columns = plan.factors[1 - plan.row_channel]
    tail = columns.own // columns.units // columns.cells % _STAGED_COLUMNS
    if plan.row_channel == A:
        whole = _map(device, c, MMA_ROWS, _STAGED_COLUMNS)
        return [whole, _map(device, c, MMA_ROWS, tail, swizzled=False) if tail else whole]
    return [_map(device, c, rows or _STAGED_COLUMNS, MMA_ROWS) for rows in (_STAGED_COLUMNS, tail)]


def _map(device: "Device", view: DeviceView, box_rows: int, box_columns: int, *, swizzled: bool = True) -> bytes:
    from pipelens.gpu.runtime.tensor_map import tensor_map_of

    shape, stride = (view.shape[0], view.shape[1]), view.strides[0]
    return tensor_map_of(device, view.pointer, shape, box_rows, box_columns, stride=stride, swizzled=swizzled)
