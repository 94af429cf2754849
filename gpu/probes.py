"""Launches the kernels of microbenchmarks.cu."""

import struct
from collections.abc import Callable
from enum import IntFlag

from pipelens.gpu.codegen import KernelSource
from pipelens.gpu.context import DeviceContext, load_kernel

_PROBE = struct.Struct("3Q4I")


class Mode(IntFlag):
    """What the `launch` kernels do."""

    NOTHING = 0
    WAIT = 1
    RELEASE_FIRST = 2
    RELEASE_LAST = 4
    STORE = 8
    LOAD = 16


def probe(
    ctx: DeviceContext,
    entry: str,
    blocks: int,
    threads: int,
    *,
    out: int,
    data: int = 0,
    vectors: int = 2**40,
    rounds: int = 0,
    segment: int = 1,
    mode: Mode = Mode.NOTHING,
) -> Callable[[int], None]:
    """A launch of one microbenchmark; the keywords are the fields of `Probe`."""
    kernel = load_kernel(ctx, KernelSource(entry, "", ("types.cuh", "memory.cuh", "microbenchmarks.cu")))
    pdl = bool(mode & (Mode.WAIT | Mode.RELEASE_FIRST | Mode.RELEASE_LAST))
    return kernel.bind(blocks, threads, [_PROBE.pack(data, out, vectors, rounds, segment, 0, mode)], pdl=pdl)
