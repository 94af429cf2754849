"""Runs one product on tensors: by a kernel of `gemv_gpu` where one serves, and otherwise by PyTorch."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor

from pipelens.gpu.runtime.arrays import DeviceView
from pipelens.gpu.runtime.context import DeviceContext, NoGPUError
from pipelens.gpu.runtime.relaunching import RepeatedCall
from pipelens.reference.dtypes import DTYPES, dtype_name
from pipelens.reference.fusion import Fusion
from pipelens.sim.gemv.fused import Fused
from pipelens.sim.gemv.fusing import fuses
from pipelens.sim.gemv.problem import VECTOR_BYTES, Problem
from pipelens.sim.gemv.schedule import GEMV_ROWS, PDLLevel
from pipelens.torch.extras import NO_EXTRAS, Extras
from pipelens.torch.joining import joined, lie_end_to_end
from pipelens.torch.weights import Weights, packing_from

_SERVED_TYPES = {torch.bfloat16: DTYPES["bf16"], torch.float16: DTYPES["fp16"]}
_Product = tuple[int, int, int, torch.dtype, str, tuple[int, ...]]
"""M, N and K, the type, the packing, and the weights' strides. It is made on every call, so it is a bare tuple."""
Shortcut = Callable[[Tensor, Weights, Sequence[Tensor], Extras], Tensor | None]
"""Gives the product; or launches nothing and gives None, if the tensors' addresses do not suit its kernel."""
_rehearsal: ContextVar[set[tuple[DeviceContext, Problem]] | None] = ContextVar("rehearsal", default=None)


def multiply(x: Tensor, weights: Weights, biases: Sequence[Tensor], extras: Extras, constant: bool) -> Tensor:
    """The tensors' shapes, types and devices must fit together. Autograd sees nothing of a launch."""
    if rows := served_rows(x, weights):
        if isinstance(ctx := context_for(x.device), DeviceContext):
            return _launch(ctx, x, rows, weights, biases, extras, constant)
        if x.is_cuda:
            _warn_once(f"pipelens.torch uses PyTorch's kernels, since {ctx}")
    matrix = weights.matrix(x.dtype) if weights.packing else joined(weights.parts)
    return extras.after(F.linear(extras.before(x), matrix, joined(biases) if biases else None))


def served_rows(x: Tensor, weights: Weights) -> int:
    """The rows of x if the product is one for our kernels, and otherwise 0."""
    rows = x.numel() // (weights.k or 1)
    # With plain weights and more rows, cuBLAS is about as fast, and has nothing to compile for each new length.
    return rows if weights.n and x.dtype in _SERVED_TYPES and (weights.packing or rows <= GEMV_ROWS) else 0


def shortcut_for(
    x: Tensor, weights: Weights, biases: Sequence[Tensor], extras: Extras, constant: bool
) -> Shortcut | None:
    """`multiply` for contiguous tensors of these shapes and types on this device, if that is one launch and no more."""
    rows, ctx = served_rows(x, weights), context_for(x.device)
    residual, norm_weight, eps, gate = extras
    product = rows, weights.n, weights.k, x.dtype, weights.packing, (weights.k, 1)
    if not rows or isinstance(ctx, str) or weights.order is not None or not _fuses(product, extras):
        return None
    others = (VECTOR_BYTES * given for given in (bool(biases), residual is not None, norm_weight is not None))
    call = _call(product, eps, gate, constant, VECTOR_BYTES, VECTOR_BYTES, VECTOR_BYTES, *others)
    shape = extras.output_shape(x, weights.n)

    def launch(x: Tensor, weights: Weights, biases: Sequence[Tensor], extras: Extras) -> Tensor | None:
        parts, residual, norm_weight = weights.parts, extras.residual, extras.norm_weight
        if (len(parts) > 1 and not lie_end_to_end(parts)) or (len(biases) > 1 and not lie_end_to_end(biases)):
            return None
        out = x.new_empty(*shape)
        addresses = (
            out.data_ptr(),
            x.data_ptr(),
            parts[0].data_ptr(),
            biases[0].data_ptr() if biases else 0,
            0 if residual is None else residual.data_ptr(),
            0 if norm_weight is None else norm_weight.data_ptr(),
        )
        if gcd(*addresses) % VECTOR_BYTES or _rehearsal.get() is not None:
            return None
        call(ctx, addresses)
        return out

    return launch


def objection_to_serving(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no kernel of ours takes such inputs, if none does."""
    if isinstance(ctx := context_for(device), str):
        return ctx
    return None if dtype in _SERVED_TYPES else f"the type is {dtype}, and not bfloat16 or float16"


@cache
def context_for(device: torch.device) -> DeviceContext | str:
    """A context that follows PyTorch's current stream, or the reason that there is none."""
    if device.type != "cuda":
        return f"the device is {device}, and not an NVIDIA GPU"
    try:
        return DeviceContext(device.index)
    except NoGPUError as error:
        return " ".join(str(error).split())


@contextmanager
def rehearsing() -> Iterator[set[tuple[DeviceContext, Problem]]]:
    """Collect what calls would launch, and launch nothing. Their results are then meaningless."""
    found: set[tuple[DeviceContext, Problem]] = set()
    token = _rehearsal.set(found)
    try:
        yield found
    finally:
        _rehearsal.reset(token)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _launch(
    ctx: DeviceContext, x: Tensor, rows: int, weights: Weights, biases: Sequence[Tensor], extras: Extras, constant: bool
) -> Tensor:
    residual, norm_weight, eps, gate = extras
    data, strides = _readable(weights)
    constant = constant and data is weights.parts[0]  # A copy is written by the kernel just before.
    product = rows, weights.n, weights.k, x.dtype, weights.packing, strides
    if not _fuses(product, extras):
        return extras.after(_launch(ctx, extras.before(x), rows, weights, biases, NO_EXTRAS, constant))
    if weights.order is not None:
        x = x.index_select(-1, weights.order)
        norm_weight = None if norm_weight is None else norm_weight.index_select(0, weights.order)
    out = x.new_empty(*extras.output_shape(x, weights.n))
    # This holds any copies until the launch, so that no later tensor takes their memory first.
    tensors = (
        out,
        x.contiguous(),
        data,
        _dense(biases) if biases else None,
        None if residual is None else residual.contiguous(),
        None if norm_weight is None else norm_weight.contiguous(),
    )
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    alignments = [address and VECTOR_BYTES + address % VECTOR_BYTES for address in addresses]
    call = _call(product, eps, gate, constant, *alignments)
    if (found := _rehearsal.get()) is None:
        call(ctx, addresses)
    else:
        found.add((ctx, call.problem))
    return out


@lru_cache(maxsize=2048)
def _call(
    product: _Product, eps: float, gate: str | None, constant: bool, out: int, x: int, weights: int, *others: int
) -> RepeatedCall:
    """The addresses are only as aligned as the real ones. `others` are the bias's, residual's and norm's, or 0."""
    rows, n, k, torch_type, packing, strides = product
    dtype, columns = _SERVED_TYPES[torch_type], n // 2 if gate else n

    def dense(address: int, *shape: int) -> DeviceView:
        return DeviceView(address, shape, (*shape[1:], 1), dtype)

    b = DeviceView(weights, (n, k), strides, dtype)
    if packing:
        b = DeviceView.of_packed(weights, (n, k), packing_from(packing))
    shapes = (n,), (rows, columns), (k,)
    bias, residual, norm_weight = (dense(at, *shape) if at else None for at, shape in zip(others, shapes, strict=True))
    fusion = Fusion(bias, residual, norm_weight, eps, gate) if gate or any(others) else None
    # Only fused products follow each other directly. Quantised ones have so few blocks that those which started early
    # would crowd the first SMs to come free.
    level = PDLLevel.OVERLAP_AT_BEGINNING if constant and fusion and not packing else PDLLevel.ON
    return RepeatedCall((dense(out, rows, columns), dense(x, rows, k), b), fusion, level, constant)


def _readable(weights: Weights) -> tuple[Tensor, tuple[int, ...]]:
    """A tensor at whose address a kernel can read all the weights, and their strides there."""
    first = weights.parts[0]
    if len(weights.parts) == 1 and 1 in (strides := first.stride()):
        return first, strides
    return _dense(weights.parts), (weights.k, 1)


def _dense(parts: Sequence[Tensor]) -> Tensor:
    """The first of the parts, if the others follow it in memory; or else a copy of all."""
    if len(parts) == 1:
        return parts[0].contiguous()
    if lie_end_to_end(parts):
        return parts[0]
    _warn_once("weights that pipelens had merged now lie apart, and are copied for each call: call accelerate again")
    return torch.cat(tuple(parts)).contiguous()


def _fuses(product: _Product, extras: Extras) -> bool:
    """Every kernel can add a residual."""
    has_norm = extras.norm_weight is not None
    return not (has_norm or extras.gate) or _fuses_norm_and_gate(product, has_norm, extras.gate)


@lru_cache(maxsize=1024)
def _fuses_norm_and_gate(product: _Product, has_norm: bool, gate: str | None) -> bool:
    rows, n, k, torch_type, packing, strides = product
    name, packed_as = dtype_name(_SERVED_TYPES[torch_type]), packing_from(packing) if packing else None
    types = name, packed_as.format if packed_as else name, name
    fused = Fused(norm=name if has_norm else None, gate=gate)
    return fuses(Problem(rows, n, k, *types, strides[1] == 1, packing=packed_as, fused=fused))
