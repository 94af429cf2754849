"""Finds the waits and barriers of a correct program's steady state that are stronger than it needs.

Each is judged with the earlier notes already acted on, so that following all of the notes at once is safe.
"""

from collections.abc import Iterator

import numpy as np

from pipelens.sim.pipeline.buffers import Route
from pipelens.sim.pipeline.program import Phase
from pipelens.sim.pipeline.verifier_findings import Finding, FindingKind, beside
from pipelens.sim.pipeline.verifier_trace import NEVER, Ints, Trace, preceding


def slack(trace: Trace, first: Ints, second: Ints) -> Iterator[Finding]:
    """`first` and `second` are the positions of the conflicts on LDS, in a trace with a long steady state."""
    steady = np.flatnonzero(trace.steady)
    size = len(trace.program.steady)
    last_step = steady[-size:]
    # One step's conflicts stand for all. They reach back into steps that repeat it exactly, `size` positions apart.
    chosen = (second >= last_step[0]) & (second <= last_step[-1]) & ~trace.tables.routed[Route.BULK][trace.op[first]]
    first, second = first[chosen], second[chosen]
    barriers, done = np.intersect1d(trace.barriers, steady), trace.done(first)
    for position in np.intersect1d(barriers, last_step):
        others = barriers[(barriers - position) % size != 0]
        if (preceding(others, second) > done).all():
            barriers = others
            yield _note(trace, position, FindingKind.NEEDLESS_BARRIER, "the barrier", "is not needed", "remove it")
    copied = trace.tables.routed[Route.COPY][trace.op[first]]
    waits = np.intersect1d(trace.waits, steady)
    yield from _wait_slack(trace, waits, last_step, trace.groups[first[copied]], preceding(barriers, second[copied]))


def _wait_slack(trace: Trace, waits: Ints, last_step: Ints, groups: Ints, deadlines: Ints) -> Iterator[Finding]:
    """Each of `groups` must land before its deadline, which is the barrier that shows it to the other warps."""
    landed = trace.groups[waits] - trace.pending[waits]
    waits_passed = np.searchsorted(waits, deadlines)
    for position in np.intersect1d(waits, last_step):
        same = (waits - position) % len(last_step) == 0
        landed[same] = 0
        rely = np.maximum.accumulate(np.append(0, landed))[waits_passed] <= groups
        in_time = preceding(waits[same], deadlines[rely])
        allowed = int((trace.groups[in_time] - groups[rely] - 1).min(initial=NEVER))
        name = f"the wait({trace.pending[position]})"
        if allowed == NEVER:
            yield _note(trace, position, FindingKind.NEEDLESS_WAIT, name, "is not needed", "remove it")
            continue
        landed[same] = trace.groups[waits[same]] - allowed
        if allowed > trace.pending[position]:
            problem = "stalls for loads that are not needed yet"
            yield _note(trace, position, FindingKind.STRONG_WAIT, name, problem, f"change it to wait({allowed})")


def _note(trace: Trace, position: int, kind: FindingKind, name: str, problem: str, fix: str) -> Finding:
    ops = beside(trace, position)
    before, after = (f"op {op} {trace.program.flow.ops[op]}" for op in ops)
    return Finding(kind, f"{name} between {before} and {after} {problem}", fix, ops, phase=Phase.STEADY)
