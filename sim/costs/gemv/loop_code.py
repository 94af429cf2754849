"""The size of the code that ptxas makes for each piece of a GEMV's loop.

The figures count half-rate pipes, and a warp's waits for its own instructions. They start from a fit to the development
suites' compiled kernels, which benchmarks/fit_machine_code.py makes, and were then fitted to those kernels' times.
"""

from pipelens.sim.costs.machine_code import Code

LOOP = Code(21, 39)

LOAD = Code(3.7, 7.7)
COPY = Code(4.6, 10)
COPY_GROUP = Code(6.5, 5.4)
"""For each op of copies: finding its slot, and committing it."""
STRIDED = Code(1.7, 1)
"""More, for each vector of B stored (K, N)."""
STRIDED_GUARD_K = Code(1, 4.0)
"""More again if K is ragged, since ptxas then works out each row's address afresh."""
PIECE = Code(4.2, 21)
"""Each further piece of a vector that alignment splits."""
NARROW_PIECE = Code(1.8, 1.2)
"""Merging a piece that is less than a register."""
BYTE = Code(1.8, 3.1)
"""A vector that is one byte, which is widened alone."""
GUARD_K = Code(4.0, 2.1)
GUARDED_WORD = Code(0.91, 2.0)
"""Zeroing a register that a guarded read may leave alone."""
STORE = Code(1.4, 5.3)
FRAG = Code(1.2, 4.6)

MMA = Code(8.2, 4.0)
MMA_STEP = Code(1.3, 14)
MMA_FP8 = Code(2.6, 2.9)

BULK = Code(8.4, 30)
BULK_GUARD_K = Code(10, 14)
BULK_LINE = Code(25, 37)
"""Finding a line. Its uniform instructions issue at half rate."""
SKIPPED_LINE = Code(3.3, 0)
AWAIT = Code(4.4, 22)
"""Finding an mbarrier and its phase, testing it, and branching on the answer."""
