"""`linear`: decides whether a call goes straight to a kernel, through the custom op, or to PyTorch."""

import ctypes
from math import prod
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pipelens.reference.quantized import QuantizedWeights
from pipelens.sim.gemv.fused import GATES
from pipelens.sim.gemv.schedule import GEMV_ROWS
from pipelens.torch.extras import NO_EXTRAS, Extras
from pipelens.torch.kernels import Shortcut, multiply, served_rows, shortcut_for
from pipelens.torch.op import linear_op
from pipelens.torch.weights import Weights, concatenated, packed

ORDINARY_TENSORS = (Tensor, torch.nn.Parameter, FakeTensor)
_KEPT_FORMS = 4096
_shortcuts: dict[tuple[object, ...], Shortcut | None] = {}
"""By the form of each call that has passed all the checks of `apply`. It holds no tensor and no address."""
_copies: WeakKeyDictionary[QuantizedWeights, dict[torch.device, Weights]] = WeakKeyDictionary()


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeights,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: str | None = None,
    constant_weights: bool = False,
) -> Tensor:
    """`F.linear(x, weight, bias)`, by pipelens's kernels where they serve, and otherwise by PyTorch's.

    With `norm_weight`, x first goes through RMSNorm. With a `gate`, "silu" or "gelu_tanh", the upper half of the
    weight's rows is a gate for the lower: the result is `activation(gate) * up`. `residual` is added last.
    `constant_weights` promises that no kernel in flight writes the weight.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}")
    if gate is not None and gate not in GATES:
        raise ValueError(f"unknown gate {gate!r}: use one of {', '.join(GATES)}")
    plain = residual is None and norm_weight is None and gate is None
    extras = NO_EXTRAS if plain else Extras(residual, norm_weight, norm_eps, gate)
    if isinstance(weight, QuantizedWeights):
        weights = _copy_on(x.device, id(weight))
    elif not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a torch.Tensor or a QuantizedWeights, not {type(weight).__name__}")
    elif weight.dim() == 2:
        n, k = weight.shape
        weights = Weights((weight,), n, k)
    else:
        return extras.after(F.linear(extras.before(x), weight, bias))
    if gate and weights.n % 2:
        raise ValueError(f"a gated weight is the gate's rows and then as many again, but this has {weights.n} rows")
    return apply(x, weights, () if bias is None else (bias,), extras, constant_weights)


def apply(x: Tensor, weights: Weights, biases: tuple[Tensor, ...], extras: Extras, constant: bool) -> Tensor:
    """The same for one layer or for several stacked ones, each of which has a bias or none has."""
    form = None if _is_traced() else _form_of(x, weights, biases, extras, constant)
    if form and (shortcut := _shortcuts.get(form)) and (out := shortcut(x, weights, biases, extras)) is not None:
        return out
    if not extras.is_empty() and not _may_fuse(x, weights, biases, extras):
        return extras.after(apply(extras.before(x), weights, biases, NO_EXTRAS, constant))
    if _is_autocasting(x):
        x, weights, biases, constant = _autocast(x, weights, biases, constant)
    tensors = (x, *weights.parts, *biases)
    if not _are_ordinary(tensors) or not _fit_together(x, weights, biases):
        if weights.packing and not x.is_floating_point():
            raise TypeError(f"beside quantised weights x must have a floating type, not {x.dtype}: convert it")
        return F.linear(x, weights.matrix(x.dtype), concatenated(biases) if biases else None)
    if _is_traced() or _need_gradients(tensors):
        return linear_op(x, weights.parts, weights.n, weights.packing, weights.order, biases, *extras, constant)
    if form and form not in _shortcuts:
        if len(_shortcuts) >= _KEPT_FORMS:
            _shortcuts.clear()
        _shortcuts[form] = shortcut_for(x, weights, biases, extras, constant)
    return multiply(x, weights, biases, extras, constant)


def _form_of(
    x: Tensor, weights: Weights, biases: tuple[Tensor, ...], extras: Extras, constant: bool
) -> tuple[object, ...] | None:
    """All that `apply` and `multiply` ask of an eager call, but for addresses. None if it needs more than a launch."""
    parts, n, k, packing, order = weights
    residual, norm_weight, eps, gate = extras
    tensors: tuple[Tensor, ...] = (x, *parts, *biases)
    if residual is not None:
        tensors += (residual,)
    if norm_weight is not None:
        tensors += (norm_weight,)
    if type(x) is not Tensor or not served_rows(x, weights) or order is not None:
        return None
    if torch._C._is_any_autocast_enabled() or not _are_ordinary(tensors) or _need_gradients(tensors):
        return None
    form: list[object] = [n, k, packing, len(parts), len(biases), residual is None, eps, gate, constant]
    for tensor in tensors:
        if not tensor.is_contiguous():
            return None
        form += tensor.shape, tensor.dtype, tensor.device
    return tuple(form)


@torch.compiler.assume_constant_result
def _copy_on(device: torch.device, identity: int) -> Weights:
    """Packed at its first use on a device, and kept as long as the weights live.

    It takes the `id` of QuantizedWeights that the caller holds, since PyTorch 2.11's compiler cannot pass the object.
    """
    weights: QuantizedWeights = ctypes.cast(identity, ctypes.py_object).value
    copies = _copies.setdefault(weights, {})
    if device not in copies:
        copies[device] = packed(weights, device)
    return copies[device]


def _may_fuse(x: Tensor, weights: Weights, biases: tuple[Tensor, ...], extras: Extras) -> bool:
    """With many rows the extras stay outside the op, where torch.compile can fuse them with their neighbours."""
    given = tuple(tensor for tensor in (extras.residual, extras.norm_weight) if tensor is not None)
    tensors = (x, *weights.parts, *biases, *given)
    return (
        _are_ordinary(tensors)
        and _fit_together(x, weights, biases)
        and all(tensor.dtype == x.dtype and tensor.device == x.device for tensor in given)
        and (extras.residual is None or extras.residual.shape == extras.output_shape(x, weights.n))
        and (extras.norm_weight is None or extras.norm_weight.shape == (weights.k,))
        and not _need_gradients(tensors)
        and not _is_autocasting(x)
        and (_is_exporting() or not guard_or_false(prod(x.shape[:-1]) > GEMV_ROWS))
    )


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside the trace, inside which PyTorch 2.11 says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def _are_ordinary(tensors: tuple[Tensor, ...]) -> bool:
    """Subclasses, sparse and nested tensors, torch.func and forward gradients have rules only for PyTorch's ops."""
    for tensor in tensors:
        if type(tensor) not in ORDINARY_TENSORS or tensor.layout != torch.strided or tensor.is_nested:
            return False
    return not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0


def _fit_together(x: Tensor, weights: Weights, biases: tuple[Tensor, ...]) -> bool:
    """If not, PyTorch broadcasts, or raises its own error."""
    if x.dim() == 0 or x.shape[-1] != weights.k or not x.is_floating_point():
        return False
    dtype, device, length = x.dtype, x.device, 0
    for part in weights.parts:
        if part.device != device or not (weights.packing or part.dtype == dtype):
            return False
    for bias in biases:
        if bias.device != device or bias.dtype != dtype or bias.dim() != 1:
            return False
        length += bias.shape[0]
    return len(biases) == 0 or length == weights.n


def _is_traced() -> bool:
    """Whether something records or intercepts ops, and so would miss a launch that went round the dispatcher."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def _need_gradients(tensors: tuple[Tensor, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _is_autocasting(x: Tensor) -> bool:
    return bool(torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type))


def _autocast(
    x: Tensor, weights: Weights, biases: tuple[Tensor, ...], constant: bool
) -> tuple[Tensor, Weights, tuple[Tensor, ...], bool]:
    """Cast as autocast does for `F.linear`. Weights that a kernel has just cast are not constant."""
    dtype = torch.get_autocast_dtype(x.device.type)

    def is_cast(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype not in (dtype, torch.float64)

    def cast(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(tensor.to(dtype) if is_cast(tensor) else tensor for tensor in tensors)

    constant = constant and not any(is_cast(tensor) for tensor in weights.parts)
    return cast((x,))[0], weights._replace(parts=cast(weights.parts)), cast(biases), constant
