import numpy as np
import pytest

from pipelens import reference
from pipelens.reference import inputs
from pipelens.reference.dtypes import DTYPES
from pipelens.reference.inputs import KINDS, make_operands


@pytest.mark.parametrize("kind", KINDS)
def test_operands_are_contiguous_and_depend_on_the_seed_alone(kind):
    a, b = make_operands((3, 5, 33), "bf16", "fp8", transpose_b=False, kind=kind)
    same_a, same_b = make_operands((3, 5, 33), "bf16", "fp8", transpose_b=True, kind=kind)
    other_a, _ = make_operands((3, 5, 33), "bf16", "fp8", transpose_b=True, kind=kind, seed=1)
    assert (a.shape, a.dtype, b.shape, b.dtype) == ((3, 33), DTYPES["bf16"], (33, 5), DTYPES["fp8"])
    assert all(each.flags.c_contiguous for each in (a, b, same_b))
    assert (a == same_a).all() and (b == same_b.T).all() and (a != other_a).any()


@pytest.mark.parametrize("k", [1, 2, 5, 6, 7, 255, 4096, 100_001])
@pytest.mark.parametrize("in_type", ["fp32", "fp8"])
@pytest.mark.parametrize("out_type", DTYPES)
def test_integer_sums_fit_fp32_and_results_fit_the_output(k, in_type, out_type):
    a, b = make_operands((2, 3, k), in_type, in_type, transpose_b=False, kind="integers", out_dtype=out_type)
    whole_a, whole_b = a.astype(np.int64), b.astype(np.int64)
    assert (whole_a == a).all() and (whole_b == b).all() and whole_a.all() and whole_b.all()
    assert (abs(whole_a) @ abs(whole_b)).max() <= 2**23
    np.testing.assert_array_equal(reference.gemv(a, b, out_dtype=out_type).astype(float), whole_a @ whole_b)


def test_a_k_past_the_exact_total_is_thinned_out(monkeypatch):
    monkeypatch.setattr(inputs, "_EXACT_TOTAL", 100)
    a, b = make_operands((2, 3, 1001), "fp32", "fp32", transpose_b=False, kind="integers")
    assert 90 < (abs(a) @ abs(b)).max() <= 100
    assert abs(a @ b).max() <= 5


@pytest.mark.parametrize("k", [1, 100, 50_000])
def test_real_results_stay_well_inside_fp8(k):
    a, b = make_operands((4, 8, k), "fp8", "fp8", transpose_b=False, kind="positive")
    sums = reference.gemv(a, b, out_dtype="fp32")
    assert sums.min() > 7 and sums.max() < 80 and (a > 0).all()
    a, b = make_operands((4, 8, k), "fp8", "fp8", transpose_b=False, kind="normal")
    assert 0.2 < reference.gemv(a, b, out_dtype="fp32").std() < 2


@pytest.mark.parametrize(("shape", "kind"), [((1, 2), "normal"), ((1, 0, 2), "normal"), ((1, 1, 1), "uniform")])
def test_bad_input(shape, kind):
    with pytest.raises(ValueError, match=r"three positive integers|choose from"):
        make_operands(shape, "fp32", "fp32", transpose_b=True, kind=kind)
