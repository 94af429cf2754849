"""Prints the distinct outputs of a product of ones."""

import numpy as np

from pipelens import DeviceContext, gemv_gpu

ctx = DeviceContext()
c, a, b = (ctx.to_device(np.ones(shape, np.float32)) for shape in ((1, 24), (1, 200), (24, 200)))
gemv_gpu(c, a, b, ctx, transpose_b=True)
print(np.unique(ctx.to_host(c)).tolist())
