import ml_dtypes
import numpy as np
import pytest

from pipelens.reference.dtypes import DTYPES, dtype_name, round_to


def test_types_are_named_by_key_dtype_or_class():
    given = ("bf16", np.float32, np.dtype("float16"), "bfloat16", ml_dtypes.float8_e4m3fn)
    assert [dtype_name(each) for each in given] == ["bf16", "fp32", "fp16", "bf16", "fp8"]


@pytest.mark.parametrize("bad", ["fp64", np.float64, np.int8, None, ml_dtypes.float8_e5m2, ">f4", 3, "a,,"])
def test_other_types_are_refused(bad):
    with pytest.raises(ValueError, match="use fp32, fp16, bf16 or fp8"):
        dtype_name(bad)


@pytest.mark.parametrize(("name", "finite_codes"), [("fp16", 0x7C00), ("bf16", 0x7F80), ("fp8", 0x7F)])
@pytest.mark.parametrize("sign", [1, -1])
def test_every_midpoint_goes_to_even_and_its_neighbours_to_the_nearest(name, finite_codes, sign):
    codes = np.arange(finite_codes, dtype=f"u{DTYPES[name].itemsize}")
    grid = sign * codes.view(DTYPES[name]).astype(np.float64)
    inner, outer = grid[:-1], grid[1:]
    middle = (inner + outer) / 2
    # These neighbours are the midpoint itself in fp32, so rounding twice would fail.
    np.testing.assert_array_equal(round_to(np.nextafter(middle, inner), name).astype(float), inner)
    np.testing.assert_array_equal(round_to(np.nextafter(middle, outer), name).astype(float), outer)
    np.testing.assert_array_equal(round_to(middle, name).astype(float), np.where(codes[:-1] % 2, outer, inner))


def test_fp8_saturates_and_the_others_overflow():
    values = [465, -1e300, np.inf, np.nan]
    np.testing.assert_array_equal(round_to(values, "fp8").astype(float), [448, -448, 448, np.nan])
    np.testing.assert_array_equal(round_to(values, "bf16").astype(float), [464, -np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(round_to([65519.99, 65520], "fp16"), [65504, np.inf])
