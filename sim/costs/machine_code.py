"""The size of the code that ptxas makes for each piece of a kernel. A GEMV's loop has its own, in `gemv/loop_code.py`.

The figures were read from the disassembly of the development suites' kernels, and then fitted to their recorded times.
So they also stand for half-rate pipes, and for a warp's waits for its own instructions.
"""

from typing import NamedTuple


class Code(NamedTuple):
    """A piece of machine code."""

    issues: float
    """The cycles in which a scheduler issues it."""
    cycles: float
    """The stall counts that ptxas writes into it: how long a lone warp takes."""


SET_UP = Code(15, 110)
M_BLOCKS = Code(25, 110)
"""Dividing the block's number, to find its rows of A."""
BEFORE_WAIT = Code(25, 74)
"""The addresses that are worked out before the PDL wait."""
KERNEL_SET_UP = Code(29, 290)
"""All that a Kernel's warp runs before its loop."""
LOOP = Code(11, 50)

LOAD = Code(1.8, 5.5)
COPY = Code(5.3, 3.0)
COPY_GROUP = Code(12, 17)
"""For each op of copies: finding its slot, and committing it."""
STORE = Code(1.4, 1.9)
FRAG = Code(2.1, 4.6)

WGMMA_SLOTS = Code(0, 93)
"""For each group of wgmmas: finding its slots and phase in rings of any length."""

FMA = Code(1.4, 1.2)
WIDEN = {"fp32": Code(0, 0), "bf16": Code(0.7, 1.6), "fp16": Code(0.61, 2.2), "fp8": Code(1.6, 2.7)}
"""Turning an element into fp32."""

FINISH = Code(7.3, 20)
SHUFFLE = Code(2.3, 4.4)
PARTIAL_SUM = Code(2.4, 5.0)
"""Putting a warp's sum into LDS."""
PART = Code(2.0, 5.4)
"""Reading it back, and adding it."""
OUTPUT = Code(14, 27)
OUTPUT_OF_PARTS = Code(20, 46)
CLUSTER = Code(36, 0)
"""Sending a sum to the cluster's first block. The machine file has the time that this takes."""
