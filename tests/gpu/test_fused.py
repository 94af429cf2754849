"""Epilogues, fused into real kernels."""

import numpy as np
import pytest

from pipelens import GEMVAlgorithm, gemv_gpu
from pipelens.reference.bound import check_output
from support.epilogues import EXAMPLES, make_epilogue
from support.on_gpu import case, filled, multiply, values

pytestmark = pytest.mark.gpu

FORMS = [
    case((1, 70, 520), ("bf16", "bf16", "fp32"), kind="normal"),
    case((9, 41, 256), kind="normal"),
    case((3, 50, 100), "fp16", transpose_b=False, kind="normal"),
]


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_with_host_and_device_captures(ctx, name):
    form = FORMS[EXAMPLES.index(name) % len(FORMS)]
    (m, n, _), (a, b), layout = form.shape, form.operands(), {"transpose_b": form.transpose_b}
    on_host, inputs = make_epilogue(name, m, n), (ctx.to_device(a), ctx.to_device(b))
    for epilogue in (on_host, make_epilogue(name, m, n, ctx.to_device)):
        c = filled(ctx, (m, n), form.types.out, np.nan)
        gemv_gpu(c, *inputs, ctx, elementwise_lambda_fn=epilogue, **layout)
        verdict = check_output(ctx.to_host(c), a, b, elementwise_lambda_fn=on_host, **layout)
        assert verdict.ok, str(verdict)


def on_ones(ctx, shape, epilogue, *, out="fp32", variant=None, transpose_b=True):
    m, n, k = shape
    c, a = filled(ctx, (m, n), out, -1), filled(ctx, (m, k), "fp32", 1)
    b = filled(ctx, (n, k) if transpose_b else (k, n), "fp32", 1)
    multiply(variant, c, a, b, ctx, transpose_b=transpose_b, elementwise_lambda_fn=epilogue)
    return values(ctx, c)


def test_changed_captures_change_the_result(ctx):
    scale, bias, extra = 2.0, np.zeros(8, np.float32), filled(ctx, (8,), "bf16", 0)

    def epilogue(idx, value):
        return value * scale + bias[idx[1]] + extra[idx[1]]

    assert on_ones(ctx, (1, 8, 32), epilogue).tolist() == [[64] * 8]
    scale = 0.5
    assert on_ones(ctx, (1, 8, 32), epilogue).tolist() == [[16] * 8]
    bias[:] = np.arange(8)
    assert on_ones(ctx, (1, 8, 32), epilogue).tolist() == [list(range(16, 24))]
    extra = filled(ctx, (8,), "bf16", 100)
    assert on_ones(ctx, (1, 8, 32), epilogue).tolist() == [list(range(116, 124))]


@pytest.mark.parametrize("variant", [None, GEMVAlgorithm.GEMV_KERNEL], ids=["chosen", "forced"])
@pytest.mark.parametrize(
    ("shape", "transpose_b"), [((65, 1, 33), True), ((17, 1, 1024), False), ((1, 65, 33), True)], ids=str
)
def test_indices_are_those_of_c_even_when_the_operands_are_exchanged(ctx, shape, transpose_b, variant):
    m, n, k = shape
    got = on_ones(ctx, shape, make_epilogue("position", m, n), variant=variant, transpose_b=transpose_b)
    assert got.tolist() == [[k + 2 * row + 3 * column for column in range(n)] for row in range(m)]


@pytest.mark.parametrize("shape", [(4096, 1, 4096), (1, 4096, 4096)], ids=str)
def test_upstream_shapes_with_an_epilogue(ctx, shape):
    assert (on_ones(ctx, shape, lambda idx, value: value + 4, transpose_b=False) == 4100).all()


def test_the_sum_is_scaled_before_it_is_rounded_and_fp8_saturates(ctx):
    scales = np.array([1 / 64, 1, -1], np.float32)
    got = on_ones(ctx, (1, 3, 1024), lambda idx, value: value * scales[idx[1]], out="fp8")
    assert got.tolist() == [[16, 448, -448]]


@pytest.mark.parametrize(("m", "n"), [(2, 8), (8, 1)])
def test_an_epilogue_may_add_to_c_itself(ctx, m, n):
    c, a, b = (filled(ctx, shape, "fp32", 1) for shape in ((m, n), (m, 32), (n, 32)))
    for _ in range(2):
        gemv_gpu(c, a, b, ctx, transpose_b=True, elementwise_lambda_fn=lambda idx, value: value + c[idx])
    assert values(ctx, c).tolist() == [[65] * n] * m
