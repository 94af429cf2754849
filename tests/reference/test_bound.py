"""Kernels written in NumPy, right and wrong, against the validation that GPU kernels get."""

import numpy as np
import pytest

from pipelens.reference.bound import check_output
from pipelens.reference.dtypes import DTYPES, round_to
from pipelens.reference.inputs import KINDS, make_operands
from support.epilogues import EXAMPLES, gelu, make_epilogue

TILE = 16


def products(a, b):
    return a.astype(np.float32)[:, None, :] * b.astype(np.float32)


def in_order(terms):
    return np.add.accumulate(terms, axis=-1)[..., -1]


def tree(terms):
    while terms.shape[-1] > 1:
        terms = terms[..., ::2] + terms[..., 1::2]
    return terms[..., 0]


def truncate(values, to_scale_of):
    unit = np.ldexp(1.0, np.frexp(to_scale_of)[1] - 24)
    return np.trunc(values / unit) * unit


def tensor_core(terms):
    """Align four products and the accumulator to the largest, cut each to 24 bits, add, and cut again."""
    total = np.zeros((*terms.shape[:-1], 1))
    for group in np.split(terms, terms.shape[-1] // 4, axis=-1):
        addends = np.concatenate([total, group], axis=-1)
        total = truncate(addends, abs(addends).max(-1, keepdims=True)).sum(-1, keepdims=True)
        total = truncate(total, total)
    return total[..., 0].astype(np.float32)


ORDERS = {
    "forward": in_order,
    "backward": lambda terms: in_order(terms[..., ::-1]),
    "shuffled": lambda terms: in_order(np.random.default_rng(0).permuted(terms, axis=-1)),
    "by sign": lambda terms: in_order(np.sort(terms)),
    "tree": tree,
    "lanes": lambda terms: tree(in_order(terms.reshape(*terms.shape[:-1], -1, 32).swapaxes(-1, -2))),
    "tensor core": tensor_core,
}


def drops_a_tile(a, b):
    return tree(products(a, b) * (np.arange(a.shape[1]) // TILE != 3))


def swaps_two_tiles(a, b):
    return tree(products(np.concatenate([a[:, TILE : 2 * TILE], a[:, :TILE], a[:, 2 * TILE :]], axis=1), b))


def sums_in_fp16(a, b):
    return in_order(products(a, b).astype(np.float16))


def verdict_on(kernel, kind, in_type, out_type, k, epilogue=None):
    a, b = make_operands((2, 24, k), in_type, in_type, transpose_b=True, kind=kind, out_dtype=out_type)
    with np.errstate(all="ignore"):
        sums = kernel(a, b)
        c = round_to(epilogue(tuple(np.indices(sums.shape)), sums) if epilogue else sums, out_type)
    return check_output(c, a, b, transpose_b=True, elementwise_lambda_fn=epilogue, exact=kind == "integers")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_any_order_passes(order, kind):
    for in_type, out_type in [("fp32", "fp32"), ("fp16", "fp16"), ("bf16", "bf16"), ("bf16", "fp32"), ("fp8", "fp8")]:
        verdict = verdict_on(lambda a, b: ORDERS[order](products(a, b)), kind, in_type, out_type, 512)
        assert verdict.ok, verdict


@pytest.mark.parametrize("kernel", [drops_a_tile, swaps_two_tiles, sums_in_fp16])
@pytest.mark.parametrize("in_type", DTYPES)
@pytest.mark.parametrize("out_type", DTYPES)
def test_integers_expose_each_fault_in_every_type(kernel, in_type, out_type):
    verdict = verdict_on(kernel, "integers", in_type, out_type, 4096)
    assert not verdict.ok
    assert verdict.wrong > verdict.total / 2


@pytest.mark.parametrize("kernel", [drops_a_tile, swaps_two_tiles, sums_in_fp16])
@pytest.mark.parametrize("kind", ["positive", "normal"])
def test_the_bound_exposes_each_fault_in_fp32(kernel, kind):
    assert not verdict_on(kernel, kind, "bf16", "fp32", 512).ok


def test_the_bound_is_nearly_reached_by_a_truncating_sum():
    a = np.ones((1, 1024), np.float32)
    b = np.full((1, 1024), 0.999 * 2.0**-23, np.float32)
    b[0, 0] = 1
    verdict = check_output(tensor_core(products(a, b)), a, b, transpose_b=True)
    assert verdict.ok
    assert verdict.expected - verdict.got > 0.75 * verdict.allowed


@pytest.mark.parametrize("name", EXAMPLES)
def test_epilogues_pass_right_kernels_and_fail_wrong_ones(name):
    epilogue = make_epilogue(name, 2, 24)
    for kind in KINDS:
        assert verdict_on(lambda a, b: in_order(products(a, b)), kind, "fp32", "fp32", 256, epilogue).ok
        assert not verdict_on(drops_a_tile, kind, "fp32", "fp32", 256, epilogue).ok


def accepts(got, terms, epilogue=None, exact=False, dtype="fp32"):
    b = np.array([terms], np.float32)
    c = round_to([[got]], dtype)
    return check_output(c, np.ones_like(b), b, transpose_b=True, elementwise_lambda_fn=epilogue, exact=exact).ok


NEAR_ZERO = [2.0**20, -(2.0**20)]  # the bound is 3 * 2**-23 * 2**21 = 0.75
TABLE = np.array([10, 20, 30], np.float32)


@pytest.mark.parametrize(
    ("epilogue", "possible", "impossible"),
    [
        (None, [-0.74, 0.74], [-0.76, 0.76, np.nan]),
        (lambda idx, v: np.where(v > 0.5, 100, v), [100, -0.7], [101, -0.8]),
        (lambda idx, v: abs(v - 0.25), [0, 1], [-0.01, 1.01]),
        (lambda idx, v: np.cos(v - 0.25), [1, 0.55], [1.01]),
        (lambda idx, v: np.tan(v + 1.5), [-1e6, 1e6], [np.nan]),
        (lambda idx, v: 1 / (v - 0.25), [-1e30, np.inf], [np.nan]),
        (lambda idx, v: np.sqrt(v), [0, 0.8, np.nan], [-0.1, 0.9]),
        (lambda idx, v: (v + 4) % 4, [0, 3.99], [4.1]),
        (lambda idx, v: v == 0.25, [0, 1], [2]),
        (lambda idx, v: v == 1, [0], [1]),
        (lambda idx, v: (v + 2).astype(int) & 1, [0, 1], [np.nan]),
        (lambda idx, v: TABLE[(v + 1).astype(int)], [10, 20], [9]),
        (lambda idx, v: 5, [5], [0]),
    ],
)
def test_the_bound_follows_jumps_and_turns(epilogue, possible, impossible):
    assert [accepts(got, NEAR_ZERO, epilogue) for got in possible] == [True] * len(possible)
    assert [accepts(got, NEAR_ZERO, epilogue) for got in impossible] == [False] * len(impossible)


def test_cancellation_in_gelu_is_allowed_for_and_no_more():
    # At -5, 1 + tanh is two ulps, so a tanh that is two ulps off gives zero.
    gate = np.array([-5], np.float32)
    for epilogue, terms in [(lambda idx, v: gelu(v), [-5]), (lambda idx, v: v * gelu(gate[idx[1]]), [1])]:
        assert accepts(0, terms, epilogue, exact=True)
        assert not accepts(-1e-5, terms, epilogue, exact=True)


def test_exact_demands_equality():
    above = np.nextafter(np.float32(3), 4)
    assert accepts(above, [1, 2])
    assert not accepts(above, [1, 2], exact=True)
    assert not accepts(above, [1, 2], make_epilogue("position", 1, 1), exact=True)


@pytest.mark.parametrize(
    ("terms", "dtype", "possible"),
    [
        ([1, np.nan], "fp32", [np.nan]),
        ([np.inf, -np.inf], "fp32", [np.nan]),
        ([1, np.inf], "bf16", [np.inf]),
        ([1, -np.inf], "fp32", [-np.inf]),
        ([1, np.inf], "fp8", [448, np.inf]),
        ([6e4, 6e4], "fp16", [np.inf]),
        ([3e38, 3e38, -3e38, -3e38], "fp32", [1, 448, np.inf, -np.inf, np.nan]),
    ],
)
def test_nan_and_infinity(terms, dtype, possible):
    accepted = [got for got in (1, 448, np.inf, -np.inf, np.nan) if accepts(got, terms, dtype=dtype)]
    np.testing.assert_array_equal(accepted, possible)


def test_the_verdict_names_the_worst_element():
    a, b = np.ones((2, 4), np.float32), np.ones((4, 3), np.float32)
    c = np.array([[4, 5, 4], [4, 4, 9]], np.float32)
    assert str(check_output(c, a, b, exact=True)) == (
        "2 of 6 elements are wrong; the worst is C[1, 2] = 9, expected 4 within 0"
    )
    c[1, 0] = np.nan
    assert check_output(c, a, b).index == (1, 0)
    with pytest.raises(ValueError, match=r"C has shape \(3, 2\)"):
        check_output(c.T, a, b)
