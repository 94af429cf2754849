"""The size of the code that ptxas makes for each piece of a GEMV's loop.

But for the pieces of a bulk copy, the figures follow least-squares fits to the development suites' compiled kernels, as
`costs/compiled/` reads them. So they count half-rate pipes, and a warp's waits for its own instructions.
benchmarks/fit_machine_code.py makes such a fit.
"""

from pipelens.sim.costs.machine_code import Code

LOOP = Code(18.4, 37)

LOAD = Code(2.5, 6.5)
COPY = Code(3.5, 7.4)
COPY_GROUP = Code(5.7, 4)
"""For each op of copies: finding its slot, and committing it."""
STRIDED = Code(1.5, 0)
"""More, for each vector of B stored (K, N)."""
STRIDED_GUARD_K = Code(0.9, 2.9)
"""More again if K is ragged, since ptxas then works out each row's address afresh."""
PIECE = Code(3.9, 14)
"""Each further piece of a vector that alignment splits."""
NARROW_PIECE = Code(1.7, 1.3)
"""Merging a piece that is less than a register."""
BYTE = Code(1.6, 2.9)
"""A vector that is one byte, which is widened alone."""
GUARD_K = Code(2.7, 1.7)
GUARDED_WORD = Code(0.67, 1.4)
"""Zeroing a register that a guarded read may leave alone."""
STORE = Code(1.5, 5.5)
FRAG = Code(1.2, 4)

MMA = Code(11, 7.8)
MMA_STEP = Code(1.8, 16.6)
MMA_FP8 = Code(2.2, 2)

BULK = Code(8, 32)
BULK_GUARD_K = Code(10, 22)
BULK_LINE = Code(27, 35)
"""Finding a line. Its uniform instructions issue at half rate."""
SKIPPED_LINE = Code(3, 0)
AWAIT = Code(4, 32)
"""Finding an mbarrier and its phase, testing it, and branching on the answer."""
