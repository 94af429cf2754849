"""Put spans inside your own CUDA kernel. Needs a GPU.

python examples/own_kernel_spans.py spans.json
"""

import argparse
from pathlib import Path
from statistics import median

import numpy as np
from pycuda import gpuarray
from pycuda.compiler import SourceModule

from pipelens import DeviceContext, KernelSpans, Range, profile

ROWS, COLUMNS = 256, 16384
NAMES = ["sum", "reduce"]  # in the order of the kernel's enum


def main(path: Path) -> None:
    ctx = DeviceContext()
    with ctx:
        source = Path(__file__).with_suffix(".cu").read_text()
        module = SourceModule(source, no_extern_c=True, include_dirs=[KernelSpans.include_dir], cache_dir=False)
        row_sums = module.get_function("row_sums")
        matrix, sums = gpuarray.to_gpu(np.ones((ROWS, COLUMNS), np.float32)), gpuarray.empty(ROWS, np.float32)
        spans = KernelSpans(ctx, NAMES, blocks=ROWS, marks=4)
        with profile() as p, Range("row_sums", stream=ctx):
            row_sums(sums, matrix, np.int32(COLUMNS), np.uint64(spans.pointer), grid=(ROWS, 1), block=(256, 1, 1))
            spans.record()
        np.testing.assert_array_equal(sums.get(), COLUMNS)
    p.timeline.save(path)
    for name in NAMES:
        durations = [span.duration_ns for span in p.timeline.spans if span.name == name]
        print(f"{name}: median {median(durations):.0f} ns over {len(durations)} blocks")
    print(f"Saved {path}: open it in Perfetto, or draw it with `pipelens plot`.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trace the phases of a kernel of your own.")
    parser.add_argument("trace", type=Path, help="where to save the trace")
    main(parser.parse_args().trace)
