"""Times lowering and the verifier on large bodies, in CPU time. Exits with 1 if 1,000 ops take over 1 s to verify.

python benchmarks/verifier.py
"""

import sys
import time
from dataclasses import replace

from rich.console import Console
from rich.table import Table

from pipelens.sim.gemv.ops import A, B, GemvOp, gemv_dataflow
from pipelens.sim.pipeline.body import PipelineBody
from pipelens.sim.pipeline.lowering import arrange, lower
from pipelens.sim.pipeline.program import Barrier
from pipelens.sim.pipeline.verifier import verify

TARGET_OPS, TARGET_S = 1000, 1.0
CASES = ((1000, 1), (1000, 4), (1000, 16), (4095, 4))


def sliced_ring(ops):
    """Each slice is loaded, read and multiplied in turn, so that each needs its own wait and barrier."""
    with PipelineBody() as b:
        for sub in range(ops // 5):
            for tag in (GemvOp.LOAD_LDS, GemvOp.FRAG):
                b.op(tag, ch=A, sub=sub)
                b.op(tag, ch=B, sub=sub)
            b.compute(GemvOp.FMA, sub=sub)
        return b.done()


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def main():
    table, slowest = Table("ops", "depth", "dataflow (s)", "lower (s)", "verify (s)", "verify, racy (s)", "errors"), 0
    for ops, depth in CASES:
        flow, analysing = timed(gemv_dataflow, sliced_ring(ops))
        program, lowering = timed(lambda flow, depth: lower(flow, *arrange(flow, depth, None)), flow, depth)
        findings, verifying = timed(verify, program)
        errors, racy = timed(verify, replace(program, steady=tuple(i for i in program.steady if i != Barrier())))
        if findings or not errors:
            raise RuntimeError(f"the verifier misjudged the body of {ops} ops at depth {depth}")
        times = (f"{seconds:.2f}" for seconds in (analysing, lowering, verifying, racy))
        table.add_row(str(ops), str(depth), *times, str(len(errors)))
        if ops == TARGET_OPS:
            slowest = max(slowest, verifying, racy)
    Console().print(table)
    return int(slowest > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
