"""How each NumPy type is stored, held and converted in a traced epilogue."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipelens.reference.dtypes import DTYPES
from pipelens.reference.stand_in import refuse

Range = tuple[int, int]


@dataclass(frozen=True, eq=False)
class ScalarType:
    dtype: np.dtype[Any]
    held: str
    """The C++ type of a variable."""
    stored: str
    """The C++ type of an array's element."""
    packed: str
    """The `struct` module's code for `held`."""
    limits: Range | None = None
    """The least and greatest value, unless the type is floating-point."""

    def convert(self, code: str) -> str:
        """C++ that gives the value of `code` in this type."""
        return f"({self.held})({code})" if self.held == self.stored else f"numpy::as_{self.stored}({code})"


def _integer_types(signed: str, code: str) -> list[ScalarType]:
    names = {code: signed, code.upper(): "unsigned " + signed.removeprefix("signed ")}
    return [ScalarType(np.dtype(c), name, name, c, (np.iinfo(c).min, np.iinfo(c).max)) for c, name in names.items()]


_TYPES = {
    scalar.dtype: scalar
    for scalar in (
        ScalarType(np.dtype(bool), "bool", "bool", "?", (0, 1)),
        *_integer_types("signed char", "b"),
        *_integer_types("short", "h"),
        *_integer_types("int", "i"),
        *_integer_types("long long", "q"),
        ScalarType(np.dtype(np.float64), "double", "double", "d"),
        ScalarType(np.dtype(np.float32), "float", "float", "f"),
        *(ScalarType(DTYPES[name], "float", name, "f") for name in ("fp16", "bf16", "fp8")),
    )
}


def scalar_type(dtype: np.dtype[Any]) -> ScalarType:
    """The entry for a NumPy type, in either byte order."""
    found = _TYPES.get(dtype) or _TYPES.get(dtype.newbyteorder("="))
    return found or refuse(f"a value of type {dtype}", "use booleans, integers, float64, fp32, fp16, bf16 or fp8")


BOOL, INT64, FP32 = (scalar_type(np.dtype(name)) for name in ("bool", "int64", "float32"))
