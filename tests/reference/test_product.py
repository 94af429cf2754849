import itertools
import tracemalloc

import numpy as np
import pytest

from pipelens import reference
from pipelens.reference.dtypes import DTYPES


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(DTYPES.values(), repeat=2)))
def test_any_mix_of_types_in_both_layouts(a_type, b_type):
    a, b = np.array([[1, 2, 3]], a_type), np.array([[1, 0], [2, -1], [0.5, 4]], b_type)
    for c in (reference.gemv(a, b), reference.gemv(a, b.T.copy(), transpose_b=True)):
        assert c.dtype == a_type
        assert c.astype(float).tolist() == [[6.5, 10]]


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 5000), (70, 1, 5000), (2, 5000, 70), (2, 3, 0), (0, 3, 2)])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_blocks_cover_the_product(shape, transpose_b):
    m, n, k = shape
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 10, (m, k)), rng.integers(-9, 10, (k, n))
    stored = np.ascontiguousarray(b.T if transpose_b else b, np.float16)
    np.testing.assert_array_equal(reference.gemv(a.astype(np.float32), stored, transpose_b), a @ b)


def test_the_epilogue_gets_the_unrounded_sum_and_the_position():
    a, b = np.full((2, 1), 32, DTYPES["fp8"]), np.full((1, 3), 64, DTYPES["fp8"])
    c = reference.gemv(a, b, elementwise_lambda_fn=lambda idx, value: value / 1024 + 10 * idx[0] + idx[1])
    assert c.astype(float).tolist() == [[2, 3, 4], [12, 13, 14]]
    assert reference.gemv(a, b).astype(float).tolist() == [[448] * 3] * 2
    assert reference.gemv(a, b, False, lambda idx, value: 7, "fp32").tolist() == [[7] * 3] * 2


def test_memory_does_not_grow_with_b():
    b = np.broadcast_to(np.ones(1, DTYPES["bf16"]), (2048, 4096))
    tracemalloc.start()
    c = reference.gemv(b[:1], b, transpose_b=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (c == 4096).all()
    assert peak < 8e6


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((ONES, ONES), ValueError, "pass transpose_b=True"),
        ((ONES, ONES[:, :2], True), ValueError, "the same K"),
        ((ONES[0], ONES.T), ValueError, r"A has shape \(3,\)"),
        ((ONES, np.ones((3, 2))), ValueError, "B has element type float64"),
        ((ONES.tolist(), ONES), TypeError, "A has type list"),
        ((ONES, ONES.T, False, lambda idx, value: None), TypeError, "returned None"),
        ((ONES, ONES.T, False, lambda idx, value: ONES), ValueError, "one value per element"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        reference.gemv(*arguments)
