"""Range spans around our kernels, in PyTorch's own profile. Needs a GPU and PyTorch.

python examples/torch_profile.py trace.json
pipelens plot trace.json --out trace.png
"""

import argparse

import torch

from pipelens import DeviceContext, Range, gemv_gpu

HIDDEN, WIDE, TOKENS = 4096, 14336, 3


def main(path: str) -> None:
    ctx = DeviceContext()
    x, wide, y = (torch.randn(1, size, device="cuda", dtype=torch.bfloat16) for size in (HIDDEN, WIDE, HIDDEN))
    up, down = (
        torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) / columns**0.5
        for rows, columns in ((WIDE, HIDDEN), (HIDDEN, WIDE))
    )

    def feed_forward() -> None:
        with Range("up projection"):
            gemv_gpu(wide, x, up, ctx, transpose_b=True)
        with Range("activation"):
            torch.relu_(wide)
        with Range("down projection"):
            gemv_gpu(y, wide, down, ctx, transpose_b=True)

    feed_forward()  # The first call compiles.
    torch.cuda.synchronize()
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profiler:
        for token in range(TOKENS):
            with Range(f"token {token}"):
                feed_forward()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(path)
    print(f"Saved {path}: open it in Perfetto, or draw it with `pipelens plot`.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Profile pipelens's kernels with torch.profiler.")
    parser.add_argument("trace", help="where to save the trace")
    main(parser.parse_args().trace)
