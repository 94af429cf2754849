"""Runs cases, and judges each result."""

from collections.abc import Callable
from functools import lru_cache

from pipelens.gpu.validation.cases import Case
from pipelens.gpu.validation.result import Failure, Validation
from pipelens.gpu.validation.runners import DeclinedError, Runner, StrayWriteError
from pipelens.reference.bound import check_output
from pipelens.reference.dtypes import Array

_BATCH = 1000
"""Cases whose kernels are compiled together."""


def run_cases(runner: Runner, groups: list[list[Case]], progress: Callable[[int, int], object]) -> Validation:
    """Run them all. The cases of a group have the same operands."""
    cases = [(case, group[0]) for group in groups for case in group]
    operands_of = lru_cache(maxsize=1)(Case.operands)
    failures, refusals = [], []
    progress(0, len(cases))
    for done, (case, first) in enumerate(cases):
        if done % _BATCH == 0:
            runner.prepare([case for case, _ in cases[done : done + _BATCH]])
        try:
            if failure := _judge(runner, case, *operands_of(first)):
                failures.append(failure)
        except DeclinedError as refusal:
            refusals.append(str(refusal))
        progress(done + 1, len(cases))
    if len(refusals) == len(cases):
        reason = refusals[0] if refusals else "`shapes` is empty, so give it an (M, N, K)"
        raise ValueError(f"nothing was validated, as no case could run: {reason}")
    return Validation(runner.name, runner.where, len(cases) - len(refusals), len(refusals), failures)


def _judge(runner: Runner, case: Case, a: Array, b: Array) -> Failure | None:
    try:
        c, *repeats = runner.run(case, a, b)
        verdict = check_output(c, a, b, transpose_b=case.transpose_b, exact=case.kind == "integers")
    except DeclinedError:
        raise
    except StrayWriteError as error:
        return Failure(str(case), str(error))
    except Exception as error:
        return Failure(str(case), f"{type(error).__name__}: {error}")
    if not verdict.ok:
        return Failure(str(case), str(verdict), verdict)
    if any(again.tobytes() != c.tobytes() for again in repeats):
        return Failure(str(case), "a second run on the same operands gave other bits")
    return None
