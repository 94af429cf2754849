"""Interval arithmetic over NumPy's operations, which carries an error bound through an epilogue.

The ends keep the type that NumPy would compute in. Correct rounding is monotone, so an operation's ends come from its
operands' ends. Only what a GPU may compute differently is widened.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from pipelens.reference.dtypes import Array
from pipelens.reference.stand_in import StandIn, refuse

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


class Interval(StandIn):
    """For each element, the values from `low` to `high`, and NaN too where `nan` is set.

    Both ends are NaN where nothing else is possible.
    """

    def __init__(self, low: Any, high: Any, nan: Any = False) -> None:
        self.low, self.high, self.nan = np.broadcast_arrays(low, high, nan | (low != low))
        self.dtype, self.shape = self.low.dtype, self.low.shape

    def apply(self, ufunc: np.ufunc, operands: Sequence[Any]) -> "Interval":
        result = _widen(_apply(ufunc, operands), _PIECEWISE_MONOTONE.get(ufunc.__name__, 0))
        return _out_to_fp32(result) if result.dtype == np.float64 else result

    def select(self, condition: Any, chosen: Any, other: Any) -> "Interval":
        return _hull([np.where(*point) for point in _corners([condition, chosen, other])])

    def gather(self, array: Array, key: tuple[Any, ...]) -> "Interval":
        array = np.asarray(array)
        element = array[tuple(_ends(part)[0] for part in key)]
        unsure = _unsure([part for part in key if isinstance(part, Interval)])
        if not unsure.any():
            return Interval(element, element)
        low, high = (np.where(unsure, extreme.reduce(array, axis=None), element) for extreme in (np.fmin, np.fmax))
        return Interval(low, high, unsure & (array != array).any())

    def astype(self, dtype: DTypeLike) -> "Interval":
        return _hull([point.astype(dtype) for point in _landmarks(self)])


def _is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "biu"


def _ends(x: Any) -> tuple[Any, Any]:
    return (x.low, x.high) if isinstance(x, Interval) else (x, x)


def _landmarks(x: Any) -> list[Any]:
    """The points of an operand at which a piecewise monotone function has its extremes."""
    if not isinstance(x, Interval):
        return [x]
    points = [x.low] if np.array_equal(x.low, x.high) else [x.low, x.high]
    if np.any(crosses := (x.low < 0) & (x.high >= 0)):
        points += [np.where(crosses, np.asarray(zero).astype(x.dtype), x.low) for zero in (-0.0, 0.0)]
    if x.nan.any():
        points.append(np.where(x.nan, np.asarray(np.nan).astype(x.dtype), x.low))
    return points


def _corners(operands: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    return itertools.product(*map(_landmarks, operands))


def _unsure(operands: Sequence[Any]) -> Any:
    """Where any of these integer operands has more than one possible value."""
    return np.any(np.broadcast_arrays(*(low != high for low, high in map(_ends, operands))), axis=0)


def _hull(points: Sequence[Any]) -> Interval:
    stack = np.stack(np.broadcast_arrays(*points))
    return Interval(np.fmin.reduce(stack), np.fmax.reduce(stack), (stack != stack).any(axis=0))


def _apply(ufunc: np.ufunc, operands: Sequence[Any]) -> Interval:
    name = ufunc.__name__
    corners = _hull([ufunc(*point) for point in _corners(operands)])
    if name in _PIECEWISE_MONOTONE or (name.startswith("bitwise") and corners.dtype == np.bool_):
        return corners
    ends = [_ends(operand) for operand in operands]
    if name in ("equal", "not_equal"):
        overlap = (ends[0][0] <= ends[1][1]) & (ends[1][0] <= ends[0][1])
        return _hull([corners.low, corners.high, np.where(overlap, name == "equal", corners.low)])
    if name == "tan":  # it rises, but for a jump at each pole
        pole = (ends[0][1] - ends[0][0] >= np.pi) | (ufunc(ends[0][0]) > ufunc(ends[0][1]))
        branch = Interval(np.where(pole, -np.inf, corners.low), np.where(pole, np.inf, corners.high), corners.nan)
        return _widen(branch, _TRANSCENDENTAL_ULPS)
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
        refuse(f"the ufunc {name}", "compose it from common ones, such as exp, log and tanh")
    # Bit operations on integers: exact on exact operands, and otherwise anything.
    unsure = _unsure(operands)
    limits = np.iinfo(corners.dtype)
    return Interval(np.where(unsure, limits.min, corners.low), np.where(unsure, limits.max, corners.high))


def _widen(x: Interval, ulps: int) -> Interval:
    if not ulps or not _is_real(x.dtype):
        return x
    relative, absolute = ulps * float(_FP32.eps), 0.0
    if ulps == _TRANSCENDENTAL_ULPS:  # these may flush to zero, or tip the rounding to a narrow type
        limits = ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
        relative = max(relative, float(limits.eps))
        absolute = max(float(_FP32.tiny), float(limits.smallest_subnormal))
    low, high = x.low.astype(np.float64), x.high.astype(np.float64)
    low = low * (1 - relative * np.sign(low)) - absolute
    high = high * (1 + relative * np.sign(high)) + absolute
    return Interval(low.astype(x.dtype), high.astype(x.dtype), x.nan)


def _out_to_fp32(x: Interval) -> Interval:
    """Move float64 ends out to fp32 numbers, as a kernel may stay in fp32 where NumPy promotes."""
    low, high = x.low.astype(np.float32), x.high.astype(np.float32)
    low = np.where(low > x.low, np.nextafter(low, -np.inf), low)
    high = np.where(high < x.high, np.nextafter(high, np.inf), high)
    return Interval(low.astype(np.float64), high.astype(np.float64), x.nan)
