"""Run traced epilogues with no GPU, by compiling their source as host C++."""

import ctypes
import shutil
import subprocess
from importlib.resources import files

import numpy as np
import pytest

CUDA_FOLDER = files("pipelens.gpu") / "cuda"

SHIMS = """
#include <math.h>
#define __device__
#define __forceinline__ inline
inline float __fmul_rn(float x, float y) { return x * y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline float __int_as_float(int bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
struct fp16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct fp8 { unsigned char bits; };
inline float to_float(bf16 x) { return __int_as_float(x.bits << 16); }
inline float to_float(fp16 x) { return ldexpf(__int_as_float(x.bits >> 15 << 31 | (x.bits & 0x7fff) << 13), 112); }
inline float to_float(fp8 x) { return ldexpf(__int_as_float(x.bits >> 7 << 31 | (x.bits & 0x7f) << 20), 120); }
"""

RUNNER = """
extern "C" int run_NUMBER(const EpilogueArgs* args, int m, int n, float* c) {
    for (int i = 0; i < m * n; ++i) c[i] = epilogue(*args, i / n, i % n, c[i]);
    return sizeof(EpilogueArgs);
}
"""


class FakeDeviceArray:
    """Host memory behind the CUDA array interface."""

    def __init__(self, host):
        self.host = host
        self.__cuda_array_interface__ = {**host.__array_interface__, "version": 3}


def joined(sources, entry):
    """One translation unit: each source in a namespace with a copy of `entry`."""
    cases = (f"namespace case{i} {{\n{source}{entry.replace('NUMBER', str(i))}}}\n" for i, source in enumerate(sources))
    return (CUDA_FOLDER / "epilogue.cuh").read_text() + "".join(cases)


def compile_for_host(sources, folder):
    """A function from a traced epilogue with one of these sources, and the fp32 sums, to its results."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler on PATH")
    sources = list(dict.fromkeys(sources))
    path = folder / "epilogues.so"
    command = ["c++", "-std=c++17", "-ffp-contract=off", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=SHIMS + joined(sources, RUNNER), text=True, check=True)
    library = ctypes.CDLL(str(path))

    def run(traced, sums):
        c = np.array(sums, np.float32, order="C")
        packed = traced.pack([getattr(array, "host", array).ctypes.data for array in traced.arrays])
        size = library[f"run_{sources.index(traced.source)}"](packed, *c.shape, ctypes.c_void_p(c.ctypes.data))
        assert size == len(packed)
        return c

    return run
