"""Takes turns with another library on the GPU. Arguments: the library, and who starts (ours, theirs or thread)."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cuda.bindings import driver

from pipelens import DeviceContext, PDLLevel, gemv_gpu

A = np.arange(96, dtype=np.float32).reshape(1, 96)
B = np.arange(40 * 96, dtype=np.float32).reshape(40, 96) % 7


def with_torch():
    import torch

    assert (torch.from_numpy(A).cuda() * 2).sum().item() == 2 * A.sum()


def with_cupy():
    import cupy

    assert (cupy.asarray(A) * 2).get().sum() == 2 * A.sum()


def with_pycuda():
    from pycuda import gpuarray

    with DeviceContext():
        assert gpuarray.to_gpu(A).get().sum() == A.sum()


def current_context():
    status, context = driver.cuCtxGetCurrent()
    return 0 if status else int(context)


def ours():
    before, ctx = current_context(), DeviceContext()
    for level in (PDLLevel.OFF, PDLLevel.ON):
        c = ctx.to_device(np.zeros((1, 40), np.float32))
        gemv_gpu(c, ctx.to_device(A), ctx.to_device(B), ctx, transpose_b=True, pdl_level=level)
        np.testing.assert_array_equal(ctx.to_host(c), A @ B.T)
    assert current_context() == before


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


library, first = sys.argv[1:]
theirs = {"torch": with_torch, "cupy": with_cupy, "pycuda": with_pycuda}[library]
{"ours": ours, "theirs": theirs, "thread": lambda: in_a_thread(ours)}[first]()
for step in (theirs, ours, theirs, lambda: in_a_thread(ours), ours, theirs):
    step()
print("done")
