"""Multiplies JAX arrays: fp32 ones have the CUDA array interface, and bf16 ones only DLPack."""

import jax
import ml_dtypes
import numpy as np

from pipelens import DeviceContext, gemv_gpu

if jax.default_backend() == "gpu":
    ctx = DeviceContext()
    a, b = np.arange(96).reshape(1, 96), np.arange(40 * 96).reshape(40, 96) % 7
    inputs = jax.block_until_ready(jax.device_put([a.astype(np.float32), b.astype(ml_dtypes.bfloat16)]))
    c = ctx.empty((1, 40), np.float32)
    gemv_gpu(c, *inputs, ctx, transpose_b=True)
    np.testing.assert_array_equal(ctx.to_host(c), a @ b.T)
    print("done")
