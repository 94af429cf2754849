"""Seeded operands that make a wrong kernel show. docs/numerics.md says what each kind catches."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from pipelens.reference.dtypes import DTYPES, Array, dtype_name, round_to

KINDS = ("integers", "positive", "normal")

# The products of one sum add up to no more than this in magnitude, so every partial sum is an fp32 number.
_EXACT_TOTAL = 1 << 23
# Each output type holds every integer up to this one.
_LARGEST_RESULT = {"fp32": 1 << 24, "fp16": 2048, "bf16": 256, "fp8": 16}
_SIGN = np.uint8(128)
_CHUNK_ELEMENTS = 1 << 18
_PALETTE_SIZE = 4096


def make_operands(
    shape: tuple[int, int, int],
    a_dtype: DTypeLike,
    b_dtype: DTypeLike,
    *,
    transpose_b: bool,
    kind: str,
    seed: int = 0,
    out_dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Contiguous A (M, K) and B, stored (N, K) with `transpose_b` and (K, N) without, for `shape` = (M, N, K).

    - "integers": sums are exact in any order, and `out_dtype` (A's type by default) holds each result exactly.
    - "positive": nothing cancels, so the error bound is tight. Results lie near 32.
    - "normal": Gaussian, scaled so that results have a variance near 1.
    """
    if kind not in KINDS:
        raise ValueError(f"unknown kind of input {kind!r}: choose from {', '.join(KINDS)}")
    if len(shape) != 3 or not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
        raise ValueError(f"shape {shape!r} is not three positive integers: give (M, N, K)")
    m, n, k = shape
    out_name = dtype_name(a_dtype if out_dtype is None else out_dtype)
    a = np.empty((m, k), DTYPES[dtype_name(a_dtype)])
    b = np.empty((n, k) if transpose_b else (k, n), DTYPES[dtype_name(b_dtype)])
    b_rows = b if transpose_b else b.T
    rng = np.random.default_rng(seed)
    if kind == "integers":
        _fill_integers(a, b_rows, _LARGEST_RESULT[out_name], rng)
    else:
        _fill_reals(a, kind, rng)
        _fill_reals(b_rows, kind, rng)
    return a, b


def _fill_reals(rows: Array, kind: str, rng: np.random.Generator) -> None:
    k = rows.shape[1]
    if kind == "positive":
        values = rng.uniform(0.5, 1.5, _PALETTE_SIZE) * math.sqrt(32 / k)
    else:
        values = rng.standard_normal(_PALETTE_SIZE) / k**0.25
    _fill(rows, values, lambda count: rng.integers(0, _PALETTE_SIZE, (count, k), np.uint16))


def _fill_integers(a: Array, b: Array, largest_result: int, rng: np.random.Generator) -> None:
    """Large products that cancel in pairs scattered over K, and a few small ones that make the result.

    The result is small enough for any output type, while a lost or misplaced product leaves its large partner standing.
    """
    k = a.shape[1]
    order = rng.permutation(k)
    unpaired = min(k, 4 + k % 2)
    first, second = np.split(order[unpaired:], 2)
    limit = min(127, max(1, math.isqrt(_EXACT_TOTAL // k)))
    source = np.zeros(k, np.intp)
    source[first] = source[second] = np.arange(first.size)
    negate = np.zeros(k, np.uint8)
    negate[second] = _SIGN

    def paired(count: int) -> Array:
        return rng.integers(0, 256, (count, max(1, first.size)), np.uint8).take(source, axis=1)

    _fill(a, _integer_palette(limit, a.dtype), paired)
    _fill(b, _integer_palette(limit, b.dtype), lambda count: paired(count) ^ negate)
    # Past this many terms, even ones would add up to too much.
    kept_pairs = (_EXACT_TOTAL - unpaired) // 2
    a[:, first[kept_pairs:]] = a[:, second[kept_pairs:]] = 0

    largest_product = largest_result // unpaired
    a_limit = min(limit, math.isqrt(largest_product))
    for rows, bound in ((a, a_limit), (b, min(limit, largest_product // a_limit))):
        palette = round_to(_integer_palette(bound, rows.dtype), rows.dtype)
        rows[:, order[:unpaired]] = rng.choice(palette, (len(rows), unpaired))


def _integer_palette(limit: int, dtype: DTypeLike) -> Array:
    """256 non-zero integers that `dtype` holds, up to `limit` in size; an index's `_SIGN` bit negates its entry."""
    sizes = np.arange(1.0, limit + 1)
    sizes = np.resize(sizes[round_to(sizes, dtype).astype(np.float64) == sizes], int(_SIGN))
    return np.concatenate([sizes, -sizes])


def _fill(rows: Array, palette: Array, draw: Callable[[int], Array]) -> None:
    """Set the rows to palette entries, which is far quicker than drawing and rounding each element."""
    bits = rows.view(f"u{rows.itemsize}")
    entries = round_to(palette, rows.dtype).view(bits.dtype)
    step = max(1, _CHUNK_ELEMENTS // rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = bits[start : start + step]
        chunk[...] = entries.take(draw(len(chunk)))
