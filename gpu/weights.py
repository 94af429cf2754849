"""Real weights, from a safetensors file."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize

from pipelens.reference.dtypes import DTYPES, Array

_TYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16", "F8_E4M3": "fp8"}
MAX_FILE_BYTES = 8 * 2**30
"""The file is read whole, as that is the only way in which the library gives NumPy an fp8 tensor."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """One tensor of a file."""

    name: str
    values: Array


def load_matrices(path: str | os.PathLike[str]) -> list[Matrix]:
    """The file's 2-D tensors of fp32, fp16, bf16 and fp8 e4m3, in the order of their names."""
    file = Path(path)
    if (size := file.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{file} has {size} bytes, and the limit is {MAX_FILE_BYTES}: save a few of its layers")
    try:
        tensors = dict(deserialize(file.read_bytes()))  # type: ignore[no-untyped-call, unused-ignore]
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file ({error}): download or save it again") from None
    matrices = [
        Matrix(name, np.frombuffer(tensor["data"], DTYPES[_TYPES[tensor["dtype"]]]).reshape(tensor["shape"]))
        for name, tensor in sorted(tensors.items())
        if tensor["dtype"] in _TYPES and len(tensor["shape"]) == 2 and 0 not in tensor["shape"]
    ]
    if not matrices:
        raise ValueError(
            f"none of the {len(tensors)} tensors in {file} is a matrix of fp32, fp16, bf16 or fp8 e4m3: "
            "give a file that holds the weights of linear layers"
        )
    return matrices
