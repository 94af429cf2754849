"""Kernels for quantised weights against the reference."""

from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file

from pipelens import (
    GEMVAlgorithm,
    PDLLevel,
    QuantizedWeights,
    gemv_gpu,
    gemv_gpu_dispatch,
    load_weights,
    quantize,
    validate,
)
from pipelens.gpu.validation.cases import QUANTIZED_TYPES, UNALIGNED, Case, Types
from pipelens.gpu.validation.quantized_inputs import quantized_operands
from pipelens.reference.bound import check_output
from pipelens.reference.dtypes import DTYPES, round_to
from pipelens.reference.quantized import E8M0, exact_values
from pipelens.sim.gemv.packing import Packing
from support.on_gpu import assert_right, filled, late_writer, on_own_stream, values
from support.packed_bodies import EVERY_PACKED, EVERY_PACKING

pytestmark = pytest.mark.gpu
INT4 = Packing.usual("int4")


def case(shape, packing=INT4, a="bf16", out=None, **more):
    return Case(shape, Types(a, packing.format, out or a), True, packing=packing, **more)


def weights_as_the_kernel_sees_them(ctx, weights, dtype, schedule):
    n, k = weights.shape
    c, identity = filled(ctx, (k, n), dtype, np.nan), ctx.to_device(np.eye(k, dtype=DTYPES[dtype]))
    gemv_gpu(c, identity, ctx.to_device(weights), ctx, transpose_b=True, schedule=schedule)
    return ctx.to_host(c).T.astype(np.float32)


def assert_rounded_once(got, weights, dtype):
    """Directly, or by way of fp32."""
    exact = exact_values(weights, slice(None), slice(None))
    direct, through_fp32 = (round_to(each, dtype).astype(np.float32) for each in (exact, round_to(exact, "fp32")))
    np.testing.assert_array_equal(got, np.where(got == direct, direct, through_fp32))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("packing", EVERY_PACKING, ids=str)
@pytest.mark.parametrize("name", ["ring", "wgmma, sharing K", "folded", "folded, four rows, two strips"])
def test_every_weight_is_its_exact_value_rounded_once(ctx, name, packing, dtype):
    _, weights = quantized_operands((1, 72, 296), dtype, packing, kind="normal")
    assert_rounded_once(weights_as_the_kernel_sees_them(ctx, weights, dtype, EVERY_PACKED[name]()), weights, dtype)


def test_every_fp8_code_and_the_extremes_of_mxfp4s_scales(ctx):
    codes = np.arange(256, dtype=np.uint8).reshape(16, 16)
    fp8 = QuantizedWeights("fp8-block", (16, 16), (16, 16), np.where(codes % 128 == 127, 0, codes), np.float32([[0.3]]))
    scales = np.uint8([[0], [1], [2], [126], [127], [128], [200], [252]] * 2).view(E8M0)
    mxfp4 = QuantizedWeights("mxfp4", (16, 32), (1, 32), codes, scales)
    for weights, name in product((fp8, mxfp4), ("direct", "direct, many rows of A", "folded")):
        got = weights_as_the_kernel_sees_them(ctx, weights, "bf16", EVERY_PACKED[name]())
        assert_rounded_once(got, weights, "bf16")


@pytest.mark.parametrize("folder", ["gptq-int4", "gptq-int8", "awq-int4", "fp8-block", "fp8-tensor"])
def test_real_checkpoints_give_their_libraries_values(ctx, test_data, folder):
    path = test_data / "quantised" / folder
    if not path.is_dir():
        pytest.skip(f"the outside test files have no {folder}")
    (weights,), (wanted,) = load_weights(path).values(), load_file(f"{path}.expected.safetensors").values()
    np.testing.assert_array_equal(weights_as_the_kernel_sees_them(ctx, weights, "bf16", None), np.float32(wanted))


@pytest.mark.parametrize("name", EVERY_PACKED)
def test_ragged_edges_and_loops_shorter_than_the_ring(ctx, name):
    cases = [
        case((1, 584, 5000), kind="integers", out="fp32", pdl_level=PDLLevel.OFF),
        case((141, 4104, 1024), Packing.usual("mxfp4"), kind="integers", constant_weights=True),
        case((13, 35, 40), Packing("int8", 32, "fp16", True), "fp16", kind="normal"),
    ]
    assert_right(ctx, [(EVERY_PACKED[name](), one) for one in cases])


@pytest.mark.parametrize("m", [1, 2, 3, 7, 16, 40, 300])
def test_the_choice_of_gemv_gpu_with_any_a(ctx, m):
    aligned, odd = case((m, 1000, 2048)), case((m, 1, 333), Packing.usual("fp8-block"), spacings=UNALIGNED)
    assert_right(ctx, [(None, aligned), (None, odd)])


@pytest.mark.parametrize(
    "name",
    ["ring", "ring, three strips, split", "wgmma", "wgmma, sharing K", "direct", "folded", "folded, two rows, split"],
)
def test_an_epilogue_sees_each_element_where_it_is(ctx, name):
    m, n, k = 21, 264, 1152
    a, b = quantized_operands((m, n, k), "bf16", INT4, kind="integers")
    bias, scale = np.arange(n, dtype=np.float32), np.arange(m, dtype=np.float32) % 3

    def epilogue(idx, value):
        return value * scale[idx[0]] + bias[idx[1]]

    c, operands = filled(ctx, (m, n), "bf16", np.nan), (ctx.to_device(a), ctx.to_device(b))
    gemv_gpu(c, *operands, ctx, transpose_b=True, elementwise_lambda_fn=epilogue, schedule=EVERY_PACKED[name]())
    verdict = check_output(ctx.to_host(c), a, b, transpose_b=True, elementwise_lambda_fn=epilogue, exact=True)
    assert verdict.ok, verdict


@pytest.mark.parametrize("constant_weights", [False, True])
@pytest.mark.parametrize("level", [PDLLevel.ON, PDLLevel.OVERLAP_AT_BEGINNING])
@pytest.mark.parametrize("name", ["ring", "direct", "folded"])
def test_it_waits_for_the_kernel_that_writes_a(ctx, name, level, constant_weights):
    ctx, schedule = on_own_stream(ctx), EVERY_PACKED[name]()
    c, a = (filled(ctx, shape, "bf16", 1) for shape in ((4, 128), (4, 256)))
    b = ctx.to_device(quantize(np.full((128, 256), 7.0), "int4"))
    options = {"transpose_b": True, "pdl_level": level, "constant_weights": constant_weights, "schedule": schedule}
    gemv_gpu(c, a, b, ctx, **options)  # Compiling would outlast the writer.
    write = late_writer(ctx, a, 2)
    ctx.synchronize()
    write()
    gemv_gpu(c, a, b, ctx, **options)
    assert (values(ctx, c) == 2 * 7 * 256).all()


@pytest.mark.parametrize("seed", range(4))
def test_random_cases(ctx, seed):
    result = validate(dtypes=[*QUANTIZED_TYPES, ("bf16", "int4", "fp32")], random_cases=250, seed=seed, ctx=ctx)
    assert result.cases == 250
    assert not result.failed, result


def test_what_no_kernel_serves_is_refused(ctx):
    c, a, b = filled(ctx, (1, 32), "bf16", 1), filled(ctx, (1, 32), "bf16", 1), quantize(np.ones((32, 32)), "int4")
    with pytest.raises(TypeError, match="not in GPU memory"):
        gemv_gpu(c, a, b, ctx, transpose_b=True)
    b = ctx.to_device(b)
    with pytest.raises(ValueError, match="with transpose_b=True"):
        gemv_gpu(c, a, b, ctx)
    with pytest.raises(ValueError, match="A must be bf16 or fp16"):
        gemv_gpu(c, filled(ctx, (1, 32), "fp32", 1), b, ctx, transpose_b=True)
    with pytest.raises(ValueError, match="needs plain weights"):
        gemv_gpu_dispatch(GEMVAlgorithm.GEMV_SPLIT_K, c, a, b, ctx, transpose_b=True)
    with pytest.raises(TypeError, match="cannot be read back"):
        ctx.to_host(b)
    assert (values(ctx, c) == 1).all()
