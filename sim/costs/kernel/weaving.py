"""How ptxas and the schedulers mix the rest of a warp's instructions in among its dequantising.

The engine serves each piece of work whole, in the order of arrival, and a scheduler turns from warp to warp in every
cycle. That matters where some pieces take hundreds of cycles: a few instructions would queue behind them.
"""

from collections.abc import Sequence
from dataclasses import replace

from pipelens.sim.engine.actions import Action, Work
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.pipeline.dataflow import Dataflow
from pipelens.sim.pipeline.program import Arrive, Instruction, ProxyFence, Run, Step


def with_late_release(flow: Dataflow, step: Step) -> Step:
    """ptxas spreads the frags among the arithmetic that follows them, so their slot is freed only after that."""
    ordered: list[Instruction] = []
    release: list[Instruction] = []
    for instruction in step:
        if isinstance(instruction, ProxyFence) or (release and isinstance(instruction, Arrive)):
            release.append(instruction)
        elif isinstance(instruction, Run) and flow.ops[instruction.op].tag in (Op.DEQUANTIZE, Op.MMA):
            ordered.append(instruction)
        else:
            ordered += [*release, instruction]
            release = []
    return (*ordered, *release)


def pooled(flow: Dataflow, actions: Sequence[Action]) -> list[Action]:
    """Each short piece of work hands its use of the units to the dequantising before it, or else to the first.

    Between two of those it hands over its instructions' time too, and keeps only its waits.
    """
    result = [replace(action) if isinstance(action, Work) else action for action in actions]
    works = [action for action in result if isinstance(action, Work)]
    long = {place for place, work in enumerate(works) if _dequantizes(flow, work)}
    if not long:
        return result
    first, last = min(long), max(long)
    host = works[first]
    for place, work in enumerate(works):
        if place in long:
            host = work
            continue
        host.busy = [own + more for own, more in zip(host.busy, work.busy, strict=True)]
        work.busy = [0.0] * len(work.busy)
        if first < place < last and work.latency:
            kept = work.delay / (work.latency + work.delay)
            host.latency, host.parts = host.latency + work.latency, [*host.parts, (None, work.latency)]
            work.latency, work.parts = 0.0, [(event, time * kept) for event, time in work.parts]
    return result


def unqueued(actions: Sequence[Action]) -> list[Action]:
    """A lone thread that issues bulk loads takes too little of its scheduler to wait for it."""
    return [replace(each, busy=[0.0] * len(each.busy)) if isinstance(each, Work) else each for each in actions]


def _dequantizes(flow: Dataflow, work: Work) -> bool:
    runs = (event.instruction for event, _ in work.parts if event)
    return any(isinstance(run, Run) and flow.ops[run.op].tag == Op.DEQUANTIZE for run in runs)
