"""How an Op.DEQUANTIZE is done, and the instructions that it takes. gpu/cuda/gemm/packed.cuh has them."""

from math import prod
from typing import NamedTuple

from pipelens.sim.kernel.kernel import Kernel
from pipelens.sim.kernel.layout import MMA_COLUMNS, MMA_ROWS, PACKED_K, Layout
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.kernel.tensor import ceil_div

_WIDENING = {"int4": (2.75, None), "int8": (2.0, "fp16"), "fp8": (1.5, "fp16"), "fp4": (4.25, "bf16")}
"""The instructions that make a pair of codes exact, and the type that they give if it is not the result's."""
_CONVERSION = 3
"""From one 16-bit type to the other, by way of fp32."""


class Dequantizing(NamedTuple):
    """Each pair of codes becomes a pair of exact 16-bit values. Then either those are scaled, or a group's sums."""

    exact_dtype: str
    scales_sums: bool
    instructions: float
    """For each pair, with its share of scaling the sums."""


def dequantizing(kernel: Kernel, op: int, layout: Layout) -> Dequantizing:
    """Whichever takes fewer instructions. Only MMAs can scale their sums, since a wgmma's are not at hand.

    With folds they must, since that is also how a stretch's sums are picked out.
    """
    codes, scales, weights = kernel.operands[op].tensors
    widening, exact = _WIDENING.get(codes.dtype, _WIDENING["int8"])
    exact, scale = exact or weights.dtype, scales.dtype.removesuffix("+zero").replace("e8m0", "bf16")
    in_two_parts = (codes.dtype, scale, weights.dtype) == ("int4", "fp16", "bf16")
    on_weights = 1 if scale == exact == weights.dtype else 2 if in_two_parts else _CONVERSION + 2
    moves = int(codes.dtype == "int8" and not scales.dtype.endswith("+zero"))  # ptxas adds one to each conversion.
    readers = kernel.flow.readers[op]
    if readers and all(kernel.flow.ops[reader].tag == Op.MMA for reader in readers):
        columns = prod(layout.part[axis] for axis in kernel.operands[readers[0]].axes if axis not in weights.axes)
        # For each pair that a lane makes, it has this many of a group's sums to scale. One column leaves it half.
        quads = 1 / 2 if columns == 1 else ceil_div(columns, MMA_COLUMNS)
        scaling = quads * MMA_ROWS / min(scales.groups[-1], PACKED_K // layout.folds)
        on_sums = _CONVERSION * (exact != weights.dtype) + scaling
        if on_sums < on_weights or layout.folds > 1:
            return Dequantizing(exact, True, widening + on_sums + moves * (exact != weights.dtype))
    return Dequantizing(exact, False, widening + on_weights + moves * (on_weights > _CONVERSION))
