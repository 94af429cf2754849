"""A small set to run under compute-sanitizer. Run it once without, to fill the kernel cache.

compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 python -m pytest tests/gpu/test_sanitized.py
compute-sanitizer --tool racecheck --error-exitcode 1 python -m pytest tests/gpu/test_sanitized.py

API errors are left out because cuda-bindings asks the driver for entry points that it may lack.
"""

from dataclasses import replace
from math import gcd

import numpy as np
import pytest

from pipelens import GEMVAlgorithm, Op, PDLLevel, Tiling, gemv_gpu, quantize
from pipelens.gpu.codegen import generate
from pipelens.gpu.runtime.arrays import DeviceView, device_view
from pipelens.gpu.runtime.compiler import compile_all
from pipelens.gpu.runtime.context import device_of
from pipelens.gpu.runtime.launch import plan_on, plan_on_card
from pipelens.gpu.validation.cases import UNALIGNED
from pipelens.gpu.validation.quantized_inputs import with_shuffled_groups
from pipelens.gpu.validation.runners import Generated, problem_of
from pipelens.reference.bound import check_output
from pipelens.reference.dtypes import DTYPES
from pipelens.reference.fusion import arrays_of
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
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.machine import load_machine
from support.fused_cases import FusedCase
from support.gemm_bodies import EVERY_GEMM
from support.on_gpu import case, filled, precompile
from support.packed_bodies import EVERY_PACKED, EVERY_PACKING

EARLY = {"pdl_level": PDLLevel.OVERLAP_AT_BEGINNING, "constant_weights": True}
ROWS_OF_A = {GEMVAlgorithm.GEMV_SPLIT_K: 3, GEMVAlgorithm.GEVM_KERNEL_VECTOR: 3, GEMVAlgorithm.GEMM_MMA_CPASYNC: 11}
INT4, GPTQ = Packing.usual("int4"), Packing("int4", 32, "fp16", True)
ALL, ADDENDS = "norm,bias,silu,residual", "bias,residual"


def runs():
    for name, make in BUILTIN.items():
        k = 6 * make().tiling.tile_k + 8
        yield f"{name} ragged", make(), case((1, 19, k))
        if name != "bulk-ring":
            yield f"{name} unaligned", make(), case((1, 19, k + 1), spacings=UNALIGNED)
    for variant in GEMVAlgorithm:
        form = {"variant": variant, "transpose_b": not variant.name.startswith("GEVM"), "tile_m": 2}
        m = ROWS_OF_A.get(variant, 1)
        yield f"{variant.name} ragged", None, case((m, 40, 1064), **form)
        yield f"{variant.name} unaligned", None, case((m, 37, 301), spacings=UNALIGNED, **form)
    yield "ring shorter than its depth", ring(), case((1, 19, 136))
    yield "ring of narrow copies", ring(), case((1, 19, 778))
    yield "ring on tensor cores", ring(compute=Op.MMA), case((11, 19, 776))
    yield "ring with B stored (K, N)", ring(), case((1, 24, 777), transpose_b=False)
    yield "one column", None, case((37, 1, 301), "fp32")
    yield "fp8", None, case((1, 19, 301), "fp8", spacings=UNALIGNED)
    yield "hopper cluster", direct(Tiling(2, 64, 512, split_k=4)), case((1, 5, 2568))
    yield "hopper prefetch", direct(Tiling(2, 64, 512, prefetch_k=4096)), case((1, 5, 2568), **EARLY)
    for name, make in EVERY_GEMM.items():
        yield f"hopper GEMM {name}", make(), case((150, 136, 328), transpose_b=len(name) % 2 == 0, **EARLY)
    yield "GEMM unaligned", multistage(), case((37, 41, 301), spacings=UNALIGNED)
    yield "GEMM unaligned, stored (K, N)", multistage(), case((37, 41, 301), transpose_b=False, spacings=UNALIGNED)
    yield "odd rows stored (K, N)", None, case((1, 301, 77), transpose_b=False)
    for number, (name, make) in enumerate(EVERY_PACKED.items()):
        packing = EVERY_PACKING[3 * number % len(EVERY_PACKING)]
        yield f"hopper quantised {name}", make(), case((19, 200, 1160), packing.format, packing=packing, **EARLY)
    yield "quantised unaligned", packed_direct(), case((5, 37, 301), "mxfp4", spacings=UNALIGNED)
    yield "folded unaligned", packed_folded(), case((2, 37, 301), "mxfp4", spacings=UNALIGNED)
    sorted_by_group = {"packing": GPTQ, "desc_act": True}
    yield "hopper gather", packed_ring(), case((1, 40, 1312), "int4", **sorted_by_group, **EARLY)
    yield "gather unaligned", packed_direct(), case((5, 19, 77), "int4", spacings=UNALIGNED, **sorted_by_group)


def fused_runs():
    """Each has the name, shape, steps, A's type, packing and schedule."""
    yield "FMAs", (1, 46, 2504), ALL, "bf16", None, direct()
    yield "FMAs unaligned", (3, 38, 301), ALL, "fp16", None, direct(Tiling(4, 64, 512, tile_m=2))
    yield "MMAs", (11, 46, 776), ALL, "bf16", None, ring(compute=Op.MMA)
    yield "MMAs in fp16", (7, 46, 777), ALL, "fp16", None, ring(compute=Op.MMA)
    yield "hopper cluster", (3, 46, 2504), ALL, "bf16", None, direct(Tiling(4, 128, 512, tile_m=2, split_k=4))
    yield "quantised", (5, 96, 700), ALL, "bf16", INT4, packed_direct()
    yield "quantised in fp16", (3, 40, 1160), "norm,bias", "fp16", GPTQ, packed_direct()
    yield "folded", (3, 96, 1160), ALL, "bf16", INT4, packed_folded(Tiling(32, 256, 512, tile_m=4))
    yield "folded in fp16", (1, 40, 1160), "norm,bias", "fp16", GPTQ, packed_folded()
    yield "hopper quantised ring", (1, 96, 2184), ALL, "bf16", INT4, packed_ring()
    split = packed_ring(Tiling(96, 224, 256, tile_m=16, split_k=3), 2)
    yield "hopper quantised cluster", (11, 224, 1664), ALL, "fp16", INT4, split
    yield "GEMM unaligned", (37, 41, 301), ADDENDS, "bf16", None, multistage()
    yield "hopper GEMM", (150, 136, 328), ADDENDS, "bf16", None, producer_consumer()
    split = producer_consumer(Tiling(64, 256, 64, tile_m=64, split_k=2))
    yield "hopper GEMM cluster", (100, 136, 520), ADDENDS, "bf16", None, split
    yield "hopper quantised GEMM", (70, 200, 392), ADDENDS, "bf16", INT4, EVERY_PACKED["wgmma"]()


RUNS = {name: (schedule, one) for name, schedule, one in runs()}
FUSED = {
    name: FusedCase(shape, steps, dtype, packing, schedule, out_dtype=dtype, addend_dtype=dtype, **EARLY)
    for name, shape, steps, dtype, packing, schedule in fused_runs()
}


def fused_problem(one):
    plain = Problem.of(one.shape, one.a_dtype, fusion=one.steps, **EARLY)
    (m, _, k), weights = one.shape, one.weights.format if one.weights else one.a_dtype
    a_alignment, c_alignment = (gcd(16, 2 * width) if m > 1 else 16 for width in (k, plain.c_columns))
    b_alignment = 16 if one.weights else gcd(16, 2 * k)
    alignments = {"a_alignment": a_alignment, "b_alignment": b_alignment, "c_alignment": c_alignment}
    return replace(plain, b_dtype=weights, packing=one.weights, **alignments)


def able_on(ctx, named):
    hopper = device_of(ctx).capability >= HOPPER
    return {name: run for name, run in named.items() if hopper or not name.startswith(("hopper", "bulk"))}


@pytest.fixture(scope="module")
def compiled(ctx):
    able = able_on(ctx, RUNS)
    precompile(ctx, able.values())
    return able


@pytest.fixture(scope="module")
def compiled_fusions(ctx):
    able = able_on(ctx, FUSED)
    plans = (plan_on(ctx, one.schedule, fused_problem(one)) for one in able.values())
    compile_all(map(generate, plans), device_of(ctx).capability)
    return able


def exactly_allocated(ctx, matrix, spacing):
    """An allocation that ends with the matrix's last element, and the matrix in it."""
    if not isinstance(matrix, np.ndarray):
        weights = ctx.to_device(matrix)
        return weights, weights
    (rows, columns), pitch = matrix.shape, matrix.shape[1] + spacing.padding
    padded = np.zeros(spacing.offset + rows * pitch, matrix.dtype)
    padded[spacing.offset :].reshape(rows, pitch)[:, :columns] = matrix
    memory = ctx.to_device(padded[: padded.size - spacing.padding])
    pointer = device_view(memory).pointer + spacing.offset * matrix.itemsize
    return memory, DeviceView(pointer, matrix.shape, (pitch, 1), matrix.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNS)
def test_kernel(ctx, compiled, name):
    schedule, one = compiled.get(name) or pytest.skip("needs Hopper")
    matrices = (*one.operands(), np.full(one.shape[:2], np.nan, DTYPES[one.types.out]))
    placed = [exactly_allocated(ctx, *pair) for pair in zip(matrices, one.spacings, strict=True)]
    a, b, c = (view for _, view in placed)
    Generated(schedule, ctx).launch(one, c, a, b)
    verdict = check_output(ctx.to_host(c), *matrices[:2], transpose_b=one.transpose_b, exact=True)
    assert verdict.ok, str(verdict)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSED)
def test_fused_kernel(ctx, compiled_fusions, name):
    one = compiled_fusions.get(name) or pytest.skip("needs Hopper")
    a, b, fusion = one.operands(exact=True)
    on_gpu = replace(fusion, **{field: ctx.to_device(array) for field, array in arrays_of(fusion).items()})
    c = filled(ctx, (len(a), fused_problem(one).c_columns), one.out_dtype, np.nan)
    inputs = ctx.to_device(a), ctx.to_device(b)
    gemv_gpu(c, *inputs, ctx, transpose_b=True, fusion=on_gpu, schedule=one.schedule, **EARLY)
    verdict = check_output(ctx.to_host(c), a, b, transpose_b=True, fusion=fusion, exact=True)
    assert verdict.ok, str(verdict)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "quantised", "gathered"])
def test_experts(ctx, kind):
    rng, ids = np.random.default_rng(0), np.array([[2, 3], [-1, 0]])
    a, stack = (rng.standard_normal(shape).astype(DTYPES["bf16"]) for shape in ((2, 288), (3, 40, 288)))
    stack = stack if kind == "plain" else quantize(stack, "int4", 32)
    stack = with_shuffled_groups(stack) if kind == "gathered" else stack
    c, (tokens, weights, experts) = filled(ctx, (4, 40), "fp32", 0), map(ctx.to_device, (a, stack, ids))
    gemv_gpu(c, tokens, weights, ctx, transpose_b=True, experts=experts)
    rows = ctx.to_host(c)
    assert np.isnan(rows[1:3]).all()
    assert check_output(rows[:1], a[:1], stack[2], transpose_b=True).ok
    assert check_output(rows[3:], a[1:], stack[0], transpose_b=True).ok


def test_an_h100_can_run_the_quantised_and_the_fused():
    quantised = [(schedule, problem_of(one)) for schedule, one in RUNS.values() if one.packing]
    lds_bytes = load_machine("h100").lds.bytes_per_block
    for schedule, problem in [*quantised, *((one.schedule, fused_problem(one)) for one in FUSED.values())]:
        entry = generate(plan_on_card(schedule, problem, "H100", HOPPER, lds_bytes)).entry
        assert all(word in entry for word in (problem.b_dtype.replace("-", "_"), *problem.fused.steps))
