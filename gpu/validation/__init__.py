"""Runs a kernel, ours or the user's, over many cases and judges each result against the reference."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from numbers import Number
from typing import Any

from pipelens.gpu.context import DeviceContext, NoGPUError
from pipelens.gpu.validation.cases import COMMON_TYPES, EDGE_SHAPES, Case, Types, on_weights, random_families, sweep
from pipelens.gpu.validation.result import Failure, Validation
from pipelens.gpu.validation.runners import (
    DeclinedError,
    Generated,
    GpuFunction,
    HostFunction,
    Interpreter,
    Runner,
    StrayWriteError,
    UserFunction,
)
from pipelens.gpu.variants import GEMVAlgorithm
from pipelens.gpu.weights import load_matrices
from pipelens.reference.bound import check_output
from pipelens.reference.dtypes import Array
from pipelens.sim.gemv.problem import Shape, as_shape
from pipelens.sim.gemv.schedule import Schedule
from pipelens.sim.pipeline.ops import whole_number

__all__ = ["Failure", "Validation", "validate"]

Kernel = Schedule | GEMVAlgorithm | str | os.PathLike[str] | Callable[..., Any] | None

_MAX_ELEMENTS = 2**31
_MAX_RANDOM_CASES = 10**6
_BATCH = 1000
"""Cases whose kernels are compiled together."""


def validate(
    kernel: Kernel = None,
    shapes: Iterable[Sequence[int] | str] | Sequence[int] | str | None = None,
    *,
    dtypes: Iterable[Any] | str | None = None,
    weights: str | os.PathLike[str] | None = None,
    random_cases: int = 0,
    seed: int = 0,
    ctx: DeviceContext | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Validation:
    """Check a kernel against the reference, over types, layouts, row strides and unaligned views.

    `kernel` is one of:
    - None, for every variant and the choice of `gemv_gpu`; or one `GEMVAlgorithm`;
    - a `Schedule`, a built-in schedule's name or a schedule file. With no GPU, the interpreter runs it;
    - `fn(c, a, b, ctx, transpose_b=...)`, which puts a kernel on the context's stream;
    - `fn(a, b, transpose_b=...)`, which returns C from NumPy arrays and needs no GPU.
    A function with no `transpose_b` gets only B stored (K, N). It may return `NotImplemented` to skip a case.

    The cases are `shapes`, each (M, N, K); the matrices of the safetensors file `weights`; and `random_cases` more.
    With none of these, they are a list of edge shapes. Each of `dtypes` is the weights' type, or a tuple of the types
    of A, B and C. `progress(done, total)` is called as the cases run.
    """
    count, seed = whole_number("random_cases", random_cases, 0, _MAX_RANDOM_CASES), whole_number("seed", seed, 0)
    types, planned = _types(dtypes), list[Case]()
    if shapes is not None:
        planned += sweep(_shapes(shapes), types or COMMON_TYPES, seed, every_type=True)
    if weights is not None:
        planned += on_weights(load_matrices(weights), types, seed)
    if shapes is None and weights is None and not count:
        planned += sweep(EDGE_SHAPES, types or COMMON_TYPES, seed, every_type=False)
    runner = _runner(kernel, ctx)
    groups = [runner.versions(case) for case in planned]
    groups += [[case] for family in random_families(count, types, seed) for case in runner.adopt(family)]
    return _run(runner, groups, progress or (lambda done, total: None))


def _shapes(given: Any) -> list[Shape]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if listed and all(isinstance(size, Number) for size in listed):
        listed = [given]
    shapes = [as_shape(shape) for shape in listed]
    for m, n, k in shapes:
        if max(m * k, n * k, 8 * m * n) > _MAX_ELEMENTS:
            raise ValueError(
                f"{m},{n},{k} is too large to validate: A and B may have {_MAX_ELEMENTS} elements, and C an eighth of it"
            )
    return shapes


def _types(given: Any) -> list[Types] | None:
    if given is None:
        return None
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        raise ValueError("dtypes is empty: name a type such as 'bf16', or leave it out to try them all")
    return list(dict.fromkeys(map(Types.of, listed)))


def _runner(kernel: Kernel, ctx: DeviceContext | None) -> Runner:
    if isinstance(kernel, str) and kernel in GEMVAlgorithm.__members__:
        kernel = GEMVAlgorithm[kernel]
    if isinstance(kernel, str | os.PathLike):
        from pipelens.sim.gemv.loading import load_schedule

        kernel = load_schedule(kernel)
    if callable(kernel):
        function = UserFunction(kernel)
        return GpuFunction(function, ctx or DeviceContext()) if function.on_gpu else HostFunction(function)
    if not isinstance(kernel, Schedule | GEMVAlgorithm | None):
        raise TypeError(f"cannot validate {kernel!r:.60}: pass a Schedule, a GEMVAlgorithm or a function")
    try:
        return Generated(kernel, ctx or DeviceContext())
    except NoGPUError:
        if isinstance(kernel, Schedule):
            return Interpreter(kernel)
        raise


def _run(runner: Runner, groups: list[list[Case]], progress: Callable[[int, int], object]) -> Validation:
    """The cases of a group have the same operands."""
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
