"""Checking a call's arrays, and which variants serve them."""

import numpy as np
import pytest

from pipelens import GEMVAlgorithm, PDLLevel
from pipelens.gpu.arrays import DeviceView
from pipelens.gpu.operands import checked_operands
from pipelens.gpu.variants import objection, require_served
from pipelens.sim.gemv.problem import Problem

FP32 = np.dtype(np.float32)
C = DeviceView(0x10000, (2, 8), (8, 1), FP32)
A = DeviceView(0x20000, (2, 32), (32, 1), FP32)
B = DeviceView(0x30000, (8, 32), (32, 1), FP32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": A._replace(shape=(1, 2, 32), strides=(64, 32, 1))}, "A has shape .* rank 2"),
        ({"b": B._replace(shape=(0, 32))}, "must be positive"),
        ({"a": A._replace(pointer=0x20002)}, "A starts in the middle"),
        ({"b": B._replace(shape=(8, 31))}, r"B must be \(N, 32\)"),
        ({"b": B.transposed()}, "did you mean transpose_b=False"),
        ({"c": C._replace(shape=(2, 7))}, r"C must be \(2, 8\)"),
        ({"a": A._replace(strides=(64, 2))}, "rows must be contiguous"),
        ({"b": B._replace(strides=(64, 2))}, "one of them must be 1"),
        ({"c": C._replace(read_only=True)}, "read-only"),
        ({"c": C._replace(strides=(0, 1))}, "elements overlap"),
        ({"c": C._replace(strides=(7, 1))}, "elements overlap"),
        ({"c": C._replace(pointer=A.pointer + 252)}, "C overlaps A"),
        ({"c": C._replace(pointer=B.pointer - 60)}, "C overlaps B"),
        ({"a": A._replace(strides=(40, 1)), "c": DeviceView(A.pointer + 132, (2, 8), (40, 1), FP32)}, "C overlaps A"),
    ],
)
def test_bad_operands(change, message):
    with pytest.raises(ValueError, match=message):
        checked_operands(**{"c": C, "a": A, "b": B} | change, transpose_b=True)


def test_an_unsupported_type():
    with pytest.raises(TypeError, match="B has type float64"):
        checked_operands(C, A, B._replace(dtype=np.dtype(np.float64)), True)


@pytest.mark.parametrize(
    ("c", "a"),
    [
        (C._replace(pointer=A.pointer + 256), A),
        (DeviceView(A.pointer + 128, (2, 8), (40, 1), FP32), A._replace(strides=(40, 1))),
    ],
    ids=["adjacent", "other columns of one matrix"],
)
def test_c_may_touch_an_input(c, a):
    assert checked_operands(c, a, B, True).c == c


def test_the_layout_follows_the_strides_and_not_the_flag():
    assert checked_operands(C, A, B.transposed(), False) == checked_operands(C, A, B, True)
    assert not checked_operands(C, A, B._replace(strides=(1, 8)), True).transpose_b


def test_one_column_is_exchanged_and_loses_the_promise_about_b():
    operands = checked_operands(C._replace(shape=(2, 1)), A, B._replace(shape=(1, 32)), True)
    problem = operands.problem(PDLLevel.ON, constant_weights=True)
    assert (problem.shape, problem.constant_weights) == ((1, 2, 32), False)
    assert (operands.b, operands.c.strides) == (A, (1, 8))


@pytest.mark.parametrize(
    ("offset", "pitch", "alignment"), [(0, 32, 16), (4, 32, 4), (8, 32, 8), (0, 33, 4), (0, 34, 8)]
)
def test_alignment_counts_the_address_and_the_stride(offset, pitch, alignment):
    b = B._replace(pointer=B.pointer + offset, strides=(pitch, 1))
    assert checked_operands(C, A, b, True).problem().b_alignment == alignment


@pytest.mark.parametrize(
    ("problem", "served"),
    [
        (Problem(1, 64, 64), {0, 1, 2, 5, 6}),
        (Problem(16, 64, 64), {2, 5, 6}),
        (Problem(17, 64, 64), {2, 5}),
        (Problem(4, 64, 64, "bf16", "fp16"), {2, 5}),
        (Problem.of((4, 64, 64), "fp32"), {2, 5}),
        (Problem(1, 64, 64, transpose_b=False), {3, 4, 5}),
        (Problem(2, 64, 64, transpose_b=False), {3, 5}),
    ],
    ids=str,
)
def test_variants_serve_their_problems_and_name_another_for_the_rest(problem, served):
    assert {variant for variant in GEMVAlgorithm if not objection(variant, problem)} == served
    for variant in set(GEMVAlgorithm) - served:
        with pytest.raises(ValueError, match=f"^{variant.name} needs") as refusal:
            require_served(variant, problem)
        assert GEMVAlgorithm[str(refusal.value).split("use ")[-1].split(",")[0]] in served
