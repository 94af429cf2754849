"""Interval arithmetic over NumPy's operations, which carries an error bound through an epilogue.

The ends keep the type that NumPy would compute in. Correct rounding is monotone, so an operation's ends come from its
operands' ends. Only what a GPU may compute differently is widened.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from pipelens.reference.dtypes import Array

_FP32 = np.finfo(np.float32)

# Operations that are monotone in each operand, on either side of zero, with the ulps by which a GPU and NumPy may
# differ. A product's one ulp lets a kernel fuse it into the next addition.
_EXACT = """add subtract negative positive absolute fabs sign floor ceil trunc rint maximum minimum fmax fmin copysign
    heaviside signbit isnan isinf isfinite less less_equal greater greater_equal logical_and logical_or logical_xor
    logical_not invert floor_divide"""
_TRANSCENDENTAL = """exp exp2 expm1 log log2 log10 log1p tanh sinh cosh arcsin arccos arctan arcsinh arccosh arctanh
    cbrt power hypot logaddexp erf erfc expit"""
_TRANSCENDENTAL_ULPS = 8
_PIECEWISE_MONOTONE = {
    **dict.fromkeys(_EXACT.split(), 0),
    **dict.fromkeys(["multiply", "square", "divide", "reciprocal", "sqrt"], 1),
    **dict.fromkeys(_TRANSCENDENTAL.split(), _TRANSCENDENTAL_ULPS),
}


class Interval(NDArrayOperatorsMixin):
    """For each element, the values from `low` to `high`, and NaN too where `nan` is set.

    Both ends are NaN where nothing else is possible.
    """

    def __init__(self, low: Any, high: Any, nan: Any = False) -> None:
        self.low, self.high, self.nan = np.broadcast_arrays(low, high, nan | (low != low))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.low.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    def astype(self, dtype: DTypeLike) -> "Interval":
        return _hull([point.astype(dtype) for point in _landmarks(self)])

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return clip(self, min, max)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Interval":
        options.pop("out", None)  # `x += y` rebinds x to the result
        if method != "__call__" or options:
            _refuse(f"{ufunc.__name__}.{method}")
        result = _apply(ufunc, operands)
        ulps = _PIECEWISE_MONOTONE.get(ufunc.__name__, 0)
        # A kernel may work in fp32 where NumPy promotes to float64.
        return _widen(result, max(ulps, int(result.dtype == np.float64)))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _FUNCTIONS:
            _refuse(f"np.{function.__name__}")
        return _FUNCTIONS[function](*args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("a conversion to a plain array")

    def __bool__(self) -> NoReturn:
        _refuse("a Python condition")


def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """`np.clip` in terms of ufuncs, for stand-ins of arrays."""
    for bound, limit in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        x = x if bound is None else limit(x, bound)
    return x


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"cannot carry the error bound through {what}: write the epilogue with elementwise NumPy ufuncs")


def _is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "biu"


def _ends(x: Any) -> tuple[Any, Any]:
    return (x.low, x.high) if isinstance(x, Interval) else (x, x)


def _landmarks(x: Any) -> list[Any]:
    """The points of an operand at which a piecewise monotone function has its extremes."""
    if not isinstance(x, Interval):
        return [x]
    points = [x.low, x.high]
    if np.any(crosses := (x.low < 0) & (x.high >= 0)):
        points += [np.where(crosses, np.asarray(zero).astype(x.dtype), x.low) for zero in (-0.0, 0.0)]
    if x.nan.any():
        points.append(np.where(x.nan, np.asarray(np.nan).astype(x.dtype), x.low))
    return points


def _hull(points: Sequence[Any]) -> Interval:
    stack = np.stack(np.broadcast_arrays(*points))
    return Interval(np.fmin.reduce(stack), np.fmax.reduce(stack), (stack != stack).any(axis=0))


def _apply(ufunc: np.ufunc, operands: Sequence[Any]) -> Interval:
    name = ufunc.__name__
    corners = _hull([ufunc(*point) for point in itertools.product(*map(_landmarks, operands))])
    if name in _PIECEWISE_MONOTONE or (name.startswith("bitwise") and corners.dtype == np.bool_):
        return corners
    ends = [_ends(operand) for operand in operands]
    if name in ("equal", "not_equal"):
        overlap = (ends[0][0] <= ends[1][1]) & (ends[1][0] <= ends[0][1])
        return _hull([corners.low, corners.high, np.where(overlap, name == "equal", corners.low)])
    if name in ("sin", "cos"):  # their slope is at most 1
        width = np.nan_to_num(ends[0][1] - ends[0][0], nan=0)
        wave = Interval(np.maximum(corners.low - width, -1), np.minimum(corners.high + width, 1), corners.nan)
        return _widen(wave, _TRANSCENDENTAL_ULPS)
    if name in ("remainder", "fmod"):
        quotient = _apply(np.floor_divide, operands if name == "remainder" else [abs(x) for x in operands])
        wraps = quotient.low < quotient.high
        period = np.maximum(abs(ends[1][0]), abs(ends[1][1])).astype(corners.dtype)
        return Interval(np.where(wraps, -period, corners.low), np.where(wraps, period, corners.high), corners.nan)
    if _is_real(corners.dtype):
        _refuse(name)
    # Bit operations on integers: exact on exact operands, and otherwise anything.
    unsure = np.any(np.broadcast_arrays(*(low != high for low, high in ends)), axis=0)
    limits = np.iinfo(corners.dtype)
    return Interval(np.where(unsure, limits.min, corners.low), np.where(unsure, limits.max, corners.high))


def _widen(x: Interval, ulps: int) -> Interval:
    if not ulps or not _is_real(x.dtype):
        return x
    relative, absolute = ulps * float(_FP32.eps), 0.0
    if ulps == _TRANSCENDENTAL_ULPS:  # these may flush to zero, or tip the rounding to a narrow type
        limits = ml_dtypes.finfo(x.dtype)
        relative = max(relative, float(limits.eps))
        absolute = max(float(_FP32.tiny), float(limits.smallest_subnormal))
    low, high = x.low.astype(np.float64), x.high.astype(np.float64)
    low = low * (1 - relative * np.sign(low)) - absolute
    high = high * (1 + relative * np.sign(high)) + absolute
    return Interval(low.astype(x.dtype), high.astype(x.dtype), x.nan)


def _where(condition: Any, chosen: Any, other: Any) -> Interval:
    tests = _landmarks(condition)
    pairs = list(itertools.product(_landmarks(chosen), _landmarks(other)))
    return _hull([np.where(test, *pair) for test in tests for pair in pairs])


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.where: _where,
    np.clip: clip,
    np.round: np.rint,
    np.zeros_like: lambda x: np.zeros_like(x.low),
    np.ones_like: lambda x: np.ones_like(x.low),
}
