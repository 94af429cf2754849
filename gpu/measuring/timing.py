"""Times kernels as an inference server runs them: back to back, from a CUDA graph, on weights that are not in L2."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipelens.gpu.measuring.packed_weights import PackedCopies, fill_by_doubling
from pipelens.gpu.measuring.probes import probe
from pipelens.gpu.runtime.arrays import DeviceView, device_view
from pipelens.gpu.runtime.context import DeviceContext, device_of
from pipelens.gpu.runtime.operands import Operands
from pipelens.reference.bound import check_output
from pipelens.reference.dtypes import DTYPES, round_to
from pipelens.reference.quantized import QuantizedWeights
from pipelens.sim.gemv.plan import LINE_BYTES, ceil_div
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.recordings.gemm_suites import is_heavy

REPLAYS = 9
_MIN_LAUNCHES = 24
_MAX_COPIES = 200
_ROTATION_BYTES = 600_000_000
_MIN_BURST_LAUNCHES, _BURST_BYTES = 4, 300_000_000
"""A burst is short, but touches enough memory that no weights are still in L2 when their turn comes again."""
_PERIOD = 1_000_003
"""The operands repeat after this many elements, a prime, so the host knows them all and no two rows agree."""
_SAMPLED = 24
"""Rows and columns of C."""
_NAN_BYTE = 0xFF
_SCRATCH_L2S = 3
"""How many times L2's size it takes to push everything else out."""


def time_replays(ctx: DeviceContext, replay: Callable[[], None], launches: int, replays: int = REPLAYS) -> list[float]:
    """Microseconds a launch in each of several replays of a graph, after one to warm up."""
    from pipelens.gpu.runtime.driver import StreamEvent

    events = []
    for _ in range(replays + 1):
        replay()
        events.append(StreamEvent(device_of(ctx), ctx.stream))
    return [end.us_since(start) / launches for start, end in pairwise(events)]


def time_launches(ctx: DeviceContext, launches: Sequence[Callable[[int], None]], replays: int = REPLAYS) -> list[float]:
    """Capture `launches` into a graph and time it. `ctx` must have a stream of its own."""
    from pipelens.gpu.runtime.driver import graph_of

    with graph_of(device_of(ctx), launches, ctx.stream) as replay:
        return time_replays(ctx, replay, len(launches), replays)


def median(times: Sequence[float]) -> float:
    """The figure that we report, to the nanosecond."""
    return round(statistics.median(times), 3)


def copies_and_launches(problem: Problem) -> tuple[int, int]:
    """How many copies of the weights a graph rotates over, and how many launches it holds."""
    copies = 1 if problem.weights_in_l2 else min(_MAX_COPIES, max(2, _ROTATION_BYTES // problem.b_bytes))
    if is_heavy(problem):
        enough = ceil_div(_BURST_BYTES - problem.a_bytes - problem.c_bytes, problem.b_bytes)
        least = min(_MAX_COPIES, max(_MIN_BURST_LAUNCHES, enough))
        copies = min(copies, least)
    else:
        least = _MAX_COPIES if problem.weights_in_l2 else _MIN_LAUNCHES
    return copies, copies * ceil_div(least, copies)


class Workbench:
    """Random operands for timing, and a stream to do it on. The same memory serves every shape."""

    def __init__(self, ctx: DeviceContext) -> None:
        device = device_of(ctx)
        self.ctx = DeviceContext(device.index, stream=device.side_stream)
        values = np.random.default_rng(0).standard_normal(_PERIOD, dtype=np.float32)
        self._values = {"A": values[::-1], "B": values}
        self._pools: dict[tuple[str, str], tuple[NDArray[Any], Any]] = {}
        self._outputs = self.ctx.empty((1,), np.uint8)
        self._packed: dict[object, PackedCopies] = {}

    def rotation(self, problem: Problem) -> list[Operands]:
        """The operands of each launch of a graph. They differ only in their copy of the weights."""
        (m, n, k), (copies, launches) = problem.shape, copies_and_launches(problem)
        pitch = ceil_div(problem.b_bytes, 512) * 512
        a = self._pool("A", problem.a_dtype, problem.a_bytes)._replace(shape=(m, k), strides=(k, 1))
        if len(device_view(self._outputs).extent) < problem.c_bytes:
            self._outputs = self.ctx.empty((problem.c_bytes,), np.uint8)
        c = DeviceView(device_view(self._outputs).pointer, (m, n), (n, 1), DTYPES[problem.out_dtype])
        weights = self._weights(problem, copies, pitch)
        if problem.weights_in_l2:
            self._bring_to_l2(weights[0].pointer, problem.b_bytes, c.pointer)
        return [Operands(c, a, b, problem.transpose_b) for b in weights] * (launches // copies)

    def _weights(self, problem: Problem, copies: int, pitch: int) -> list[DeviceView]:
        """Quantised weights lie differently for each shape, so only the latest are kept."""
        if problem.packing:
            if (key := (problem.n, problem.k, problem.packing, copies, pitch)) not in self._packed:
                self._packed = {key: PackedCopies(self.ctx, *key)}
            return self._packed[key].views
        pool = self._pool("B", problem.b_dtype, max(copies * pitch, _ROTATION_BYTES + 2**20))
        shape = (problem.n, problem.k) if problem.transpose_b else (problem.k, problem.n)
        return [DeviceView(pool.pointer + copy * pitch, shape, (shape[1], 1), pool.dtype) for copy in range(copies)]

    def _bring_to_l2(self, data: int, size: int, out: int) -> None:
        """Streaming loads hit what is in L2, but do not always leave there what they miss.

        Each half of L2 keeps a copy for its own SMs, so the passes differ in which SM reads a line.
        """
        self._empty_l2(out)
        vectors = ceil_div(size, 16)
        for threads in range(96, 512, 32):
            blocks = ceil_div(vectors, 4 * threads)
            read = probe(self.ctx, "kept_rounds_4", blocks, threads, out=out, data=data, vectors=vectors, rounds=1)
            read(self.ctx.stream)

    def _empty_l2(self, out: int) -> None:
        """L2 drops what streaming loads have touched before anything else, even lines that no one will read again.

        So earlier kernels' lines are pushed out by a scratch array, which is then discarded.
        """
        device = device_of(self.ctx)
        size = _SCRATCH_L2S * device.attribute("L2_CACHE_SIZE")
        scratch = self.ctx.empty((size,), np.uint8)
        data, blocks = device_view(scratch).pointer, ceil_div(size, LINE_BYTES * 256)
        device.fill(data, 0, size, self.ctx.stream)
        probe(self.ctx, "discard", blocks, 256, out=out, data=data, vectors=size // 16)(self.ctx.stream)
        self.ctx.synchronize()

    def poison_output(self, problem: Problem) -> None:
        """Fill the C of the problem's rotation with NaN."""
        device_of(self.ctx).fill(device_view(self._outputs).pointer, _NAN_BYTE, problem.c_bytes, self.ctx.stream)

    def require_right_output(self, problem: Problem, operands: Operands, what: str) -> None:
        """Check a sample of the rows and columns of C, so that no wrong kernel gets a time."""
        (m, n, k), c = problem.shape, operands.c
        rows, columns = (np.unique(np.linspace(0, size - 1, _SAMPLED).astype(np.int64)) for size in (m, n))
        a = self._pools["A", problem.a_dtype][0][(rows[:, None] * k + np.arange(k)) % _PERIOD]
        b = self._weights_of(problem, operands.b, columns)
        whole_rows = (DeviceView(c.pointer + row * n * c.dtype.itemsize, (n,), (1,), c.dtype) for row in rows.tolist())
        got = np.stack([self.ctx.to_host(row)[columns] for row in whole_rows])
        if not (verdict := check_output(got, a, b, transpose_b=True)).ok:
            worst = replace(verdict, index=(int(rows[verdict.index[0]]), int(columns[verdict.index[1]])))
            raise RuntimeError(f"{what} is wrong on {problem}, so it was not timed: in a sample, {worst}")

    def _weights_of(self, problem: Problem, b: DeviceView, columns: NDArray[Any]) -> NDArray[Any] | QuantizedWeights:
        """Those of some columns of C, as rows."""
        if problem.packing:
            (packed,) = self._packed.values()
            return packed.rows(columns)
        values, pool = self._pools["B", problem.b_dtype]
        first = (b.pointer - device_view(pool).pointer) // values.itemsize
        column_step, k_step = (problem.k, 1) if problem.transpose_b else (1, problem.n)
        return np.asarray(values[(first + columns[:, None] * column_step + np.arange(problem.k) * k_step) % _PERIOD])

    def _pool(self, operand: str, dtype: str, size: int) -> DeviceView:
        """At least `size` bytes of the operand's values. One period goes to the GPU, and is then doubled there."""
        key = operand, dtype
        if key in self._pools and len(device_view(self._pools[key][1]).extent) >= size:
            return device_view(self._pools[key][1])
        self._pools.pop(key, None)
        values = np.ascontiguousarray(round_to(self._values[operand], DTYPES[dtype]))
        pool = self.ctx.empty((max(_PERIOD, size // values.itemsize),), values.dtype)
        device, extent = device_of(self.ctx), device_view(pool).extent
        device.upload(extent.start, values, self.ctx.stream)
        fill_by_doubling(device, extent.start, values.nbytes, len(extent), self.ctx.stream)
        self._pools[key] = values, pool
        return device_view(pool)
