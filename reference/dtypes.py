"""The four element types, and rounding into them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
}
FP8_MAX = 448.0

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: DTypeLike) -> str:
    """The key in `DTYPES` of an element type, given as that key or as anything that `np.dtype` accepts."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return dtype
    try:
        return _NAMES[np.dtype(dtype)]
    except (KeyError, TypeError, ValueError, SyntaxError):
        shown = getattr(dtype, "__name__", dtype)
        raise ValueError(f"element type '{shown}' is not supported: use fp32, fp16, bf16 or fp8 (e4m3fn)") from None


def round_to(values: ArrayLike, dtype: DTypeLike) -> Array:
    """Round once, to nearest even. fp8 saturates at +-448, infinities included, and keeps NaN."""
    name = dtype_name(dtype)
    wide = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        if name == "fp32":
            return wide.astype(np.float32)
        if name == "fp8":
            wide = np.asarray(np.clip(wide, -FP8_MAX, FP8_MAX))
        return _round_to_odd(wide).astype(DTYPES[name])


def _round_to_odd(wide: Array) -> Array:
    """fp32 values whose last bit records lost digits, so that rounding them further is as good as rounding once."""
    narrow = wide.astype(np.float32)
    bits = narrow.view(np.uint32)
    inexact = narrow != wide
    bits -= np.abs(narrow) > np.abs(wide)
    bits |= inexact
    return narrow
