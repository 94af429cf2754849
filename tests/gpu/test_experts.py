"""One launch for tokens and the experts that an array on the GPU names."""

import struct
import subprocess

import numpy as np
import pytest

from pipelens import PDLLevel, gemv_gpu, quantize
from pipelens.gpu.codegen import generate
from pipelens.gpu.runtime.arrays import DeviceView, dense_strides, device_view
from pipelens.gpu.runtime.context import device_of
from pipelens.gpu.runtime.operands import routed_operands
from pipelens.reference.bound import check_output
from pipelens.reference.dtypes import DTYPES
from pipelens.sim.gemm.plan import make_gemm_plan
from pipelens.sim.gemv.builtin import direct, packed_ring, packed_wgmma
from pipelens.sim.gemv.plan import make_plan
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.kernel.plan import Card
from pipelens.sim.machine import load_machine
from support.on_gpu import filled, helper_kernel, on_own_stream, values
from support.packed_bodies import EVERY_PACKED

BF16, H100 = DTYPES["bf16"], Card.of(load_machine("h100"))
IDS = np.array([[4, 0, 4], [5, 2, -1], [1, 2**31 - 1, 3]])
"""For a stack of five, so three are out of range."""


def assert_routed(ctx, kind, n, k, ids=IDS, *, transpose_b=True, **options):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((len(ids), k)).astype(BF16)
    stack = rng.standard_normal((5, n, k) if transpose_b else (5, k, n))
    stack = stack.astype(DTYPES[kind]) if kind in DTYPES else quantize(stack, kind)
    c, arrays = filled(ctx, (ids.size + 2, n), "fp32", 7), [ctx.to_device(each) for each in (a, stack, ids)]
    inside = device_view(c)._replace(pointer=device_view(c).pointer + 4 * n, shape=(ids.size, n))
    gemv_gpu(inside, *arrays[:2], ctx, transpose_b=transpose_b, experts=arrays[2], **options)
    before, *rows, after = ctx.to_host(c)
    assert (before == 7).all()
    assert (after == 7).all()
    for pair, (row, expert) in enumerate(zip(rows, ids.flat, strict=True)):
        if 0 <= expert < 5:
            token = a[[pair * len(ids) // ids.size]]
            verdict = check_output(row[None], token, stack[int(expert)], transpose_b=transpose_b)
            assert verdict.ok, f"pair {pair}: {verdict}"
        else:
            assert np.isnan(row).all()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp8", "int4", "int8", "fp8-block", "mxfp4"])
@pytest.mark.parametrize(("n", "k"), [(200, 1056), (1, 77)])
def test_each_row_is_its_token_times_its_expert_or_nan(ctx, kind, n, k):
    assert_routed(ctx, kind, n, k)


@pytest.mark.gpu
def test_stacks_stored_the_other_way_and_narrow_ids(ctx):
    assert_routed(ctx, "bf16", 200, 1056, IDS.ravel().astype(np.int32), transpose_b=False, pdl_level=PDLLevel.OFF)
    assert_routed(ctx, "bf16", 24, 64, np.array([2**32 + 1, 1]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["ring", "ring, three strips, split", "direct", "copies in slices", "folded, two rows, split"]
)
def test_each_way_of_loading_quantised_experts(ctx, name):
    assert_routed(ctx, "int4", 200, 1056, schedule=EVERY_PACKED[name]())


def numbered_stack(ctx, kind):
    """Each weight of expert e is 7 x 2^e, which int4 holds."""
    stack = np.broadcast_to(7 * 2.0 ** np.arange(4)[:, None, None], (4, 64, 128))
    return ctx.to_device(stack.astype(BF16) if kind == "bf16" else quantize(stack, kind))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "int4"])
def test_an_epilogue_gets_the_row_of_c(ctx, kind):
    c, a, ids = filled(ctx, (4, 64), "fp32", 0), filled(ctx, (2, 128), "bf16", 1), np.array([[3, 0], [1, 1]])
    gates = np.float32([1, 2, 3, 4])
    options = {"experts": ctx.to_device(ids), "elementwise_lambda_fn": lambda at, value: value * gates[at[0]] + at[1]}
    gemv_gpu(c, a, numbered_stack(ctx, kind), ctx, transpose_b=True, **options)
    np.testing.assert_array_equal(values(ctx, c), (7 * 128 * 2 ** ids.ravel() * gates)[:, None] + np.arange(64))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "int4"])
def test_a_graph_reads_the_ids_that_the_kernel_before_writes(ctx, kind):
    from pipelens.gpu.runtime.driver import graph_of

    ctx = on_own_stream(ctx)
    c, a, b = filled(ctx, (2, 64), "fp32", 0), filled(ctx, (1, 128), "bf16", 1), numbered_stack(ctx, kind)
    ids = ctx.to_device(np.int32([[9, 3]]))
    # After 2 ms it writes 2 into the low half of the first id.
    parameters = [struct.pack("Q", number) for number in (device_view(ids).pointer, 1, 2, 2 * 10**6)]
    write = helper_kernel(ctx, "late_writer").bind(1, 256, parameters)

    def multiply(_):
        gemv_gpu(c, a, b, ctx, transpose_b=True, experts=ids, constant_weights=True)

    multiply(None)
    assert np.isnan(values(ctx, c)[0]).all()
    with graph_of(device_of(ctx), [write, multiply], ctx.stream) as replay:
        replay()
        np.testing.assert_array_equal(values(ctx, c), np.repeat([[7 * 128 * 4], [7 * 128 * 8]], 64, axis=1))


def view(place, shape, dtype=BF16):
    return DeviceView(place << 32, shape, dense_strides(shape), np.dtype(dtype))


GOOD = {"c": view(1, (6, 8)), "a": view(2, (2, 16)), "b": view(3, (5, 8, 16)), "ids": view(4, (2, 3), np.int64)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": view(3, (8, 16))}, "give it rank 3"),
        ({"b": view(3, (5, 8, 32))}, r"B must be \(N, 16\)"),
        ({"c": view(1, (2, 8))}, "C must have 6 rows"),
        ({"ids": view(4, (3, 2), np.int32)}, "A has 2 rows"),
        ({"ids": view(4, (2, 3), np.float32)}, "int32 or int64"),
        ({"ids": GOOD["ids"]._replace(strides=(4, 1))}, "must be dense"),
        ({"ids": view(4, (2, 40000), np.int32)}, "a launch takes 65535"),
        ({"c": GOOD["c"]._replace(pointer=GOOD["b"].extent.stop - 2)}, "C overlaps B"),
        ({"c": view(4, (6, 8))}, "C overlaps experts"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        routed_operands(**GOOD | changes, transpose_b=True)


def test_loads_are_no_wider_than_every_expert_is_aligned():
    odd = GOOD["b"]._replace(strides=(130, 16, 1))
    problems = [routed_operands(**GOOD | {"b": b}, transpose_b=True).problem() for b in (GOOD["b"], odd)]
    assert [(problem.shape, problem.b_alignment) for problem in problems] == [((1, 8, 16), 16), ((1, 8, 16), 4)]


def test_a_schedule_for_many_rows_is_refused():
    with pytest.raises(ValueError, match="cannot serve experts"):
        generate(make_gemm_plan(packed_wgmma(), Problem.of((1, 256, 256), "int4"), H100), routed=True)


@pytest.mark.nvcc
def test_the_kernels_compile_and_keep_their_arguments_in_registers(tmp_path):
    plain, packed = (Problem.of((1, 1536, 2048), kind, pdl_level=PDLLevel.ON) for kind in ("bf16", "int4"))
    for plan in (make_plan(direct(), plain), make_gemm_plan(packed_ring(), packed, H100)):
        (tmp_path / "k.cu").write_text(str(generate(plan, routed=True)))
        command = ["nvcc", "-std=c++17", "--cubin", "-arch=sm_90a", "-Xptxas", "-v", "k.cu"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert " 0 bytes stack frame" in done.stderr, done.stderr
