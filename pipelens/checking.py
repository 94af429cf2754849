"""Checks a schedule for races, with no GPU."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipelens.reference.inputs import make_operands
from pipelens.reference.interpreter import interpret
from pipelens.reference.interpreter_warps import TIMINGS, DeadlockError, Timing
from pipelens.reference.product import gemv
from pipelens.sim.gemv.ops import GemvOp, gemv_dataflow
from pipelens.sim.gemv.schedule import WARP, PDLLevel, Schedule, Tiling
from pipelens.sim.pipeline.dependencies import Depth
from pipelens.sim.pipeline.lowering import Scheduled, arrange, lower, lower_body
from pipelens.sim.pipeline.ops import OpDesc, as_ops
from pipelens.sim.pipeline.program import Program
from pipelens.sim.pipeline.verifier import Finding, FindingKind, longest_distinct_loop, verify

_WARPS, _M, _N = 3, 2, 4
# The instructions of all the loops that are interpreted, which is about half a second's work.
_INSTRUCTION_BUDGET = 3000
_FINDINGS_SHOWN = 20


@dataclass(frozen=True)
class CheckResult:
    """What `check` found."""

    title: str
    """What was checked."""
    findings: list[Finding]
    """Errors or, if there are none, notes on waits and barriers that are stronger than needed."""
    interpreted_tiles: list[int]
    """The lengths of the loops that the interpreter ran. It runs only GEMV bodies, and stops at a wrong result."""

    @property
    def valid(self) -> bool:
        """Whether no finding is an error."""
        return not any(finding.is_error for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON types."""
        return {
            "title": self.title,
            "valid": self.valid,
            "findings": [finding.to_dict() for finding in self.findings],
            "interpreted_tiles": list(self.interpreted_tiles),
        }

    def __str__(self) -> str:
        lines = [f"{self.title}: {'valid' if self.valid else 'NOT valid'}", "Verifier: loops of every length."]
        if self.interpreted_tiles:
            lengths = ", ".join(map(str, self.interpreted_tiles))
            lines.append(f"Interpreter: loops of {lengths} tiles, with loads landing early, late and at random.")
        else:
            lines.append("Interpreter: not run, since this is not a GEMV body.")
        lines += map(str, self.findings[:_FINDINGS_SHOWN])
        if len(self.findings) > _FINDINGS_SHOWN:
            lines.append(f"... and {len(self.findings) - _FINDINGS_SHOWN} more findings.")
        return "\n".join(lines)


def check(
    schedule: Schedule | Iterable[OpDesc],
    *,
    depth: Depth | None = None,
    order: Sequence[int] | Scheduled | None = None,
    derive_sync: bool = True,
    pdl_level: PDLLevel = PDLLevel.OFF,
    constant_weights: bool = False,
) -> CheckResult:
    """Verify a schedule or a bare body for every trip count and, if it is a GEMV, run it against the reference.

    For a bare body, `depth`, `order` and `derive_sync` mean what they do in a `Schedule`: with `derive_sync=False` the
    body's own waits and barriers are all there is. A schedule has its own order and waits, but takes another `depth`.
    """
    if isinstance(schedule, Schedule):
        if order is not None or not derive_sync:
            raise ValueError("a Schedule has its own order and derive_sync: pass them to Schedule(...), not to check")
        schedule = schedule if depth is None else schedule.replace(depth=depth)
        return _check_gemv(str(schedule), schedule.program(pdl_level, constant_weights))
    if pdl_level != PDLLevel.OFF or constant_weights:
        raise ValueError("a bare body is not launched, so it takes no pdl_level or constant_weights: pass a Schedule")
    ops, depth = as_ops(schedule), 1 if depth is None else depth
    title = f"a body of {len(ops)} ops, depth={depth}"
    if any(isinstance(op.tag, GemvOp) for op in ops):
        flow = gemv_dataflow(ops)
        return _check_gemv(title, lower(flow, *arrange(flow, depth, order), derive_sync=derive_sync))
    return CheckResult(title, verify(lower_body(ops, depth, order=order, derive_sync=derive_sync)), [])


def _check_gemv(title: str, program: Program) -> CheckResult:
    findings, lengths = verify(program), []
    for tiles in _trip_counts(program):
        lengths.append(tiles)
        if problem := next(filter(None, (misbehaviour(program, tiles, timing) for timing in TIMINGS)), None):
            findings = [finding for finding in findings if finding.is_error]
            fix = "mend the errors above" if findings else "report this as a bug, since the verifier finds no cause"
            findings.append(Finding(FindingKind.WRONG_RESULT, problem, fix, tiles=tiles))
            break
    return CheckResult(title, findings, sorted(lengths))


def _trip_counts(program: Program) -> Iterator[int]:
    """A loop that goes round every ring, then those at which the phases change, for as long as the budget lasts."""
    span = program.flow.tiles_per_iteration
    budget = max(2 * span, _INSTRUCTION_BUDGET * span // len(program.steady))
    longest = min(longest_distinct_loop(program), budget)
    for tiles in dict.fromkeys((longest, 1, 2, program.reach, program.reach + 1, longest - 1, 3)):
        if 0 < tiles <= budget:
            budget -= tiles
            yield tiles


def misbehaviour(program: Program, tiles: int, timing: Timing, seed: int = 0) -> str | None:
    """What goes wrong when the interpreter runs a GEMV program over `tiles` tiles, if anything does.

    A program is the same for every tiling, so a small one serves, in which each warp reads from all the others. The
    operands are integers, whose sums are exact in any order.
    """
    slices = max(read.start.denominator for effect in program.flow.effects for read in effect.reads)
    tiling = Tiling(rows=_N, threads=_WARPS * WARP, tile_k=2 * _WARPS**2 * slices)
    shape = (_M, _N, tiles * tiling.tile_k - 1)
    a, b = make_operands(shape, "fp32", "fp32", transpose_b=True, kind="integers", seed=seed)
    try:
        c = interpret(program, tiling, a, b, transpose_b=True, timing=timing, seed=seed)
    except DeadlockError:
        return f"with {timing} timing, the interpreter's warps all wait for a bulk load that has not been issued"
    expected = gemv(a, b, transpose_b=True)
    if np.array_equal(c, expected):
        return None
    row, column = np.argwhere(c != expected)[0]
    got, wanted = c[row, column], expected[row, column]
    return f"with {timing} timing, the interpreter gives C[{row}, {column}] = {got:g} where {wanted:g} is right"
