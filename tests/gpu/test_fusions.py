"""A norm, a bias, a gate and a residual in real kernels."""

import random
from dataclasses import replace

import numpy as np
import pytest

from pipelens import Fusion, Op, PDLLevel, Tiling, gemv_gpu, prepare_epilogue, profile, quantize
from pipelens.gpu.runtime.context import device_of
from pipelens.gpu.validation.cases import Spacing
from pipelens.gpu.validation.quantized_inputs import with_shuffled_groups
from pipelens.reference.dtypes import DTYPES
from pipelens.sim.gemv.builtin import (
    BUILTIN,
    direct,
    multistage,
    packed_direct,
    packed_folded,
    packed_ring,
    producer_consumer,
    ring,
)
from pipelens.sim.gemv.limits import HOPPER
from pipelens.sim.gemv.packing import Packing
from support.fused_cases import FusedCase, assert_fused_right, assert_matches
from support.on_gpu import filled, late_writer, on_own_stream, values
from support.packed_bodies import EVERY_PACKED, EVERY_PACKING, one_role
from support.random_bodies import random_schedule

pytestmark = pytest.mark.gpu

ALL, ADDENDS = "norm,bias,silu,residual", "bias,residual"
INT4, UNALIGNED = Packing.usual("int4"), Spacing(1, 3)
EARLY = {"pdl_level": PDLLevel.OVERLAP_AT_BEGINNING, "constant_weights": True}


@pytest.fixture
def hopper(ctx):
    if device_of(ctx).capability != HOPPER:
        pytest.skip("needs Hopper")
    return ctx


@pytest.mark.parametrize("weights", [None, INT4], ids=["plain", "int4"])
@pytest.mark.parametrize("a_dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("m", [1, 3, 16])
def test_all_steps_in_the_kernels_that_are_chosen(ctx, m, a_dtype, weights):
    assert_fused_right(ctx, FusedCase((m, 352, 1160), ALL, a_dtype, weights, out_dtype=a_dtype, **EARLY))


@pytest.mark.parametrize("weights", [None, INT4], ids=["plain", "int4"])
@pytest.mark.parametrize("steps", ["norm", "bias", "gelu_tanh", "residual"])
def test_each_step_alone(ctx, steps, weights):
    assert_fused_right(ctx, FusedCase((1, 96, 512), steps, weights=weights))


@pytest.mark.parametrize("weights", [None, INT4], ids=["plain", "int4"])
@pytest.mark.parametrize(("shape", "steps"), [((1, 6144, 4096), "norm,bias"), ((8, 28672, 4096), "norm,silu")], ids=str)
def test_a_real_models_layers(ctx, shape, steps, weights):
    assert_fused_right(ctx, FusedCase(shape, steps, weights=weights, out_dtype="bf16", **EARLY))


OTHER_FORMS = {
    "fp32": FusedCase((6, 70, 333), ALL, "fp32", addend_dtype="fp32"),
    "fp8 weights": FusedCase((9, 70, 520), ALL, "fp16", "fp8", addend_dtype="fp8"),
    "unaligned": FusedCase((1, 38, 1001), ALL, spacing=UNALIGNED),
    "unaligned, on tensor cores": FusedCase((11, 38, 1001), ALL, "fp16", spacing=UNALIGNED),
    "unaligned, quantised": FusedCase((5, 96, 700), ALL, weights=INT4, spacing=UNALIGNED),
    "one column of C": FusedCase((5, 2, 64), ALL),
    "one row of B": FusedCase((5, 1, 64), "norm,bias,residual"),
    "exchanged": FusedCase((70, 1, 64), ADDENDS, epilogue=lambda idx, value: value + idx[0]),
    "B stored (K, N)": FusedCase((3, 100, 777), ADDENDS, transpose_b=False, in_place=True),
    "no PDL": FusedCase((1, 64, 256), ALL, pdl_level=PDLLevel.OFF, in_place=True),
    "with an epilogue": FusedCase((4, 64, 256), ALL, epilogue=lambda idx, value: value * 2 - idx[0] + 3 * idx[1]),
    "GEMM": FusedCase((200, 328, 264), ADDENDS, out_dtype="bf16", in_place=True),
    "GEMM, whole tiles": FusedCase((100, 256, 64), ADDENDS, schedule=multistage(), in_place=True),
    "GEMM, unaligned": FusedCase((70, 131, 99), ADDENDS, spacing=UNALIGNED, schedule=multistage()),
    "GEMM, quantised": FusedCase((70, 200, 384), ADDENDS, weights=INT4, epilogue=lambda idx, value: abs(value)),
    "many rows in a GEMV": FusedCase((37, 24, 256), ALL, "fp16", schedule=direct(Tiling(8, 64, 128), compute=Op.MMA)),
}


@pytest.mark.parametrize("name", OTHER_FORMS)
def test_other_forms(ctx, name):
    assert_fused_right(ctx, OTHER_FORMS[name])


ON_HOPPER = {
    **{name: FusedCase((1, 46, 2504), ALL, schedule=make()) for name, make in BUILTIN.items()},
    "split": FusedCase((3, 46, 2504), ALL, schedule=direct(Tiling(4, 128, 512, tile_m=2, split_k=4)), in_place=True),
    "split MMAs": FusedCase((13, 46, 1000), ALL, schedule=ring(Tiling(32, 128, 128, split_k=3), 3, Op.MMA)),
    "split fp16": FusedCase((7, 46, 1000), ALL, "fp16", schedule=ring(Tiling(16, 64, 128, split_k=2), 2, Op.MMA)),
    "split GEMM": FusedCase(
        (100, 136, 512), ADDENDS, schedule=producer_consumer(Tiling(64, 256, 64, tile_m=64, split_k=2)), in_place=True
    ),
    "persistent GEMM": FusedCase(
        (300, 520, 256), ADDENDS, schedule=producer_consumer(), out_dtype="bf16", in_place=True
    ),
    "packed, split": FusedCase(
        (11, 224, 1664),
        ALL,
        weights=INT4,
        schedule=packed_ring(Tiling(96, 224, 256, tile_m=16, split_k=3), 2),
        in_place=True,
    ),
    "packed, split fp16": FusedCase(
        (20, 96, 1100), ALL, "fp16", INT4, packed_direct(Tiling(32, 256, 512, tile_m=8, split_k=2))
    ),
    "folded": FusedCase((1, 160, 2184), ALL, weights=INT4, schedule=packed_folded(Tiling(32, 256, 512))),
    "folded, split fp16": FusedCase(
        (3, 96, 1100), ALL, "fp16", INT4, packed_folded(Tiling(32, 128, 256, tile_m=2, split_k=2))
    ),
    "folded, unaligned": FusedCase(
        (6, 96, 701), ALL, "bf16", INT4, packed_folded(Tiling(64, 64, 256, tile_m=4), 3), spacing=UNALIGNED
    ),
    "folded, in slices": FusedCase(
        (2, 48, 1160), "norm,bias", weights=INT4, schedule=EVERY_PACKED["folded, weights through LDS"]()
    ),
    "packed, in slices": FusedCase(
        (9, 160, 640), ALL, weights=INT4, schedule=one_role(Op.LOAD_LDS, Tiling(64, 128, 256, tile_m=16), 3, slices=2)
    ),
}


@pytest.mark.parametrize("name", ON_HOPPER)
def test_own_schedules(hopper, name):
    assert_fused_right(hopper, ON_HOPPER[name])


@pytest.mark.parametrize("name", EVERY_PACKED)
def test_every_quantised_kernel_adds_a_bias_and_a_residual(hopper, name):
    assert_fused_right(hopper, FusedCase((19, 200, 1152), ADDENDS, weights=INT4, schedule=EVERY_PACKED[name]()))


@pytest.mark.parametrize("packing", EVERY_PACKING[1::3], ids=str)
def test_other_formats(ctx, packing):
    assert_fused_right(ctx, FusedCase((2, 160, 384), ALL, weights=packing))


@pytest.mark.parametrize("seed", range(12))
def test_random_bodies_on_ragged_shapes(hopper, seed):
    rng, schedule = random.Random(seed), random_schedule(seed)
    shape = rng.randint(1, 16), 2 * rng.randint(1, 40), 8 * rng.randint(1, schedule.tiling.tile_k)
    steps = "norm,bias,residual" + ",gelu_tanh" * (schedule.tiling.rows % 2 == 0)
    conditions = {"pdl_level": rng.choice(list(PDLLevel)), "constant_weights": True, "spacing": Spacing(8, 8)}
    try:
        assert_fused_right(hopper, FusedCase(shape, steps, rng.choice(["bf16", "fp16"]), None, schedule, **conditions))
    except ValueError as error:
        if "allows" not in str(error):
            raise
        pytest.skip("too large for the card")


@pytest.mark.parametrize("weights", [None, INT4], ids=["plain", "int4"])
def test_an_fp16_norm_neither_overflows_nor_loses_small_rows(ctx, weights):
    case = FusedCase((4, 32, 256), "norm", "fp16", weights)
    a, b, fusion = case.operands(exact=True)
    a = (np.sign(a.astype(np.float32)) * np.array([[2.0**15], [1], [2.0**-14], [2.0**-24]])).astype(np.float16)
    fusion = replace(fusion, norm_weight=fusion.norm_weight * np.float16(8), norm_eps=0)
    assert_matches(ctx, case, a, b, fusion, exact=True)


@pytest.mark.parametrize("weights", [None, INT4], ids=["plain", "int4"])
def test_a_row_that_is_not_finite_spoils_only_itself(ctx, weights):
    case = FusedCase((16, 32, 256), "norm", weights=weights)
    a, b, fusion = case.operands(exact=True)
    a[1, 5], a[10, 200], a[4] = np.nan, np.inf, 0
    assert_matches(ctx, case, a, b, fusion, exact=True)


def test_weights_sorted_by_group_take_all_but_a_norm(ctx):
    case = FusedCase((2, 64, 512), "bias,silu,residual", weights=INT4)
    a, b, fusion = case.operands(exact=True)
    assert_matches(ctx, case, a, with_shuffled_groups(b), fusion, exact=True)
    with pytest.raises(ValueError, match="desc_act"):
        assert_matches(ctx, case, a, with_shuffled_groups(b), replace(fusion, norm_weight=a[0]), exact=True)


@pytest.mark.parametrize("weights", [None, INT4], ids=["plain", "int4"])
def test_kernel_spans_change_nothing(ctx, weights):
    with profile(kernel_spans=True):
        assert_fused_right(ctx, FusedCase((2, 64, 512), ALL, weights=weights))


@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "int4"])
@pytest.mark.parametrize("m", [1, 8])
@pytest.mark.parametrize(("late", "expected"), [("bias", 515), ("residual", 515), ("norm_weight", 1026)])
def test_a_fusions_arrays_are_read_after_the_wait(ctx, late, expected, m, quantized):
    ctx, ones = on_own_stream(ctx), np.ones((64, 512), DTYPES["bf16"])
    a, b = ctx.to_device(ones[:m]), ctx.to_device(quantize(ones, "mxfp4") if quantized else ones)
    for _ in range(3):  # The first call compiles, by when the producer has long ended.
        shapes = {"bias": 64, "residual": (m, 64), "norm_weight": 512}
        c, arrays = filled(ctx, (m, 64), "fp32", -1), {at: filled(ctx, shapes[at], "bf16", 1) for at in shapes}
        produce = late_writer(ctx, arrays[late], 2)
        ctx.synchronize()
        produce()
        gemv_gpu(c, a, b, ctx, transpose_b=True, fusion=Fusion(**arrays, norm_eps=0), **EARLY)
        np.testing.assert_allclose(values(ctx, c), expected, rtol=1e-5)


@pytest.mark.parametrize("m", [1, 40])
def test_a_bias_and_a_residual_may_have_any_strides(ctx, m):
    c, a, b = (
        filled(ctx, shape, dtype, 1) for shape, dtype in (((m, 64), "fp32"), ((m, 32), "bf16"), ((64, 32), "bf16"))
    )
    table = np.arange(64 * m * 2, dtype=np.float32).reshape(64, 2 * m)
    on_gpu = ctx.to_device(table)
    bias = on_gpu.view._replace(shape=(64,), strides=(2 * m,))
    residual = on_gpu.view._replace(shape=(m, 64), strides=(2, 2 * m))
    gemv_gpu(c, a, b, ctx, transpose_b=True, fusion=Fusion(bias, residual), schedule=multistage() if m > 1 else None)
    assert (values(ctx, c) == 32 + table[:, 0] + table[:, ::2].T).all()


def test_a_call_follows_its_arrays_and_its_epsilon(ctx):
    c, a, b = (filled(ctx, shape, "fp32", 1) for shape in ((1, 8), (1, 32), (8, 32)))
    weight, biases = filled(ctx, 32, "fp32", 1), [filled(ctx, 8, "fp32", value) for value in (1, 2)]
    for bias, eps, expected in ((0, 0, 33), (1, 0, 34), (1, 3, 18), (0, 0, 33)):
        gemv_gpu(c, a, b, ctx, transpose_b=True, fusion=Fusion(biases[bias], None, weight, eps))
        np.testing.assert_allclose(values(ctx, c), expected, rtol=1e-5)


@pytest.mark.parametrize(("m", "n"), [(2, 64), (64, 1), (40, 64)], ids=["GEMV", "exchanged", "GEMM"])
def test_a_layout_that_was_seen_before_is_checked_and_bound_at_its_new_addresses(ctx, m, n):
    calls = []
    for value in (1, 2):
        shapes = (m, n), (m, 64), (n, 64), n, (m, n)
        calls.append([filled(ctx, shape, "bf16", value / 4) for shape in shapes])
        c, a, b, bias, residual = calls[-1]
        gemv_gpu(c, a, b, ctx, transpose_b=True, fusion=Fusion(bias, residual))
    assert [set(values(ctx, call[0]).flat) for call in calls] == [{4.5}, {17}]
    with pytest.raises(ValueError, match="C overlaps A"):
        gemv_gpu(c.view.at(a.view.pointer + 32), a, b, ctx, transpose_b=True, fusion=Fusion(bias, residual))
    with pytest.raises(ValueError, match="bias is not in the memory of GPU"):
        gemv_gpu(c, a, b, ctx, transpose_b=True, fusion=Fusion(bias.view.at(4096), residual))


def test_a_prepared_epilogue_freezes_all_but_the_contents_of_device_arrays(ctx):
    scale, on_host, on_gpu = 2.0, np.arange(8, dtype=np.float32), filled(ctx, 8, "fp32", 100)

    def epilogue(idx, value):
        return value * scale + on_host[idx[1]] + on_gpu[idx[1]]

    prepared = prepare_epilogue(epilogue, (4, 8), ctx)
    scale, on_host[:] = 0.0, 0
    device_of(ctx).upload(on_gpu.view.pointer, np.full(8, 200, np.float32), ctx.stream)
    for m, spans in ((4, False), (4, False), (2, False), (2, True)):
        c, a, b = (filled(ctx, shape, "fp32", 1) for shape in ((m, 8), (m, 32), (8, 32)))
        with profile(kernel_spans=spans):
            gemv_gpu(c, a, b, ctx, transpose_b=True, elementwise_lambda_fn=prepared, fusion=Fusion(residual=c))
        assert values(ctx, c).tolist() == [list(range(266, 274))] * m


def test_a_prepared_epilogue_refuses_a_larger_c_and_a_race(ctx):
    c, a, b = (filled(ctx, shape, "fp32", 1) for shape in ((4, 8), (4, 32), (8, 32)))
    refused = {
        "8 columns and up to 3 rows": prepare_epilogue(lambda idx, value: value, (3, 8), ctx),
        "9 columns": prepare_epilogue(lambda idx, value: value, (4, 9), ctx),
        "other threads write C": prepare_epilogue(lambda idx, value: value + c[0, idx[1]], (4, 8), ctx),
    }
    for message, prepared in refused.items():
        with pytest.raises(ValueError, match=message):
            gemv_gpu(c, a, b, ctx, transpose_b=True, elementwise_lambda_fn=prepared)


def test_refusals_leave_c_alone(ctx):
    c, a, b = (filled(ctx, shape, "bf16", 1) for shape in ((17, 8), (17, 32), (8, 32)))
    with pytest.raises(ValueError, match="M of at most 16"):
        gemv_gpu(c, a, b, ctx, transpose_b=True, fusion=Fusion(norm_weight=filled(ctx, 32, "bf16", 1)))
    with pytest.raises(TypeError, match=r"bias \(ndarray\) is not in GPU memory"):
        gemv_gpu(c, a, b, ctx, transpose_b=True, fusion=Fusion(bias=np.ones(8, np.float32)))
    with pytest.raises(TypeError, match="must be a Fusion"):
        gemv_gpu(c, a, b, ctx, transpose_b=True, fusion="silu")
    stack, ids = filled(ctx, (2, 8, 32), "bf16", 1), ctx.to_device(np.zeros(17, np.int32))
    with pytest.raises(ValueError, match="experts takes no fusion"):
        gemv_gpu(c, a, stack, ctx, transpose_b=True, experts=ids, fusion=Fusion(residual=c))
    assert (values(ctx, c) == 1).all()
