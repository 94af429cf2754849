"""Spreads simulations over processes, or over any `concurrent.futures` executor."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import TypeVar

from pipelens.sim.pipeline.ops import whole_number

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[int, int], None]
"""Is told how many things are done, and how many there are."""


def no_progress(done: int, total: int) -> None:
    """Show nothing."""


class _Worker(SpawnProcess):
    """A fresh interpreter, so it inherits no CUDA state, that does not run the user's script again."""

    def start(self) -> None:
        # A spawned process imports whatever `__main__` is now, and our tasks need nothing from it.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


class _Context(SpawnContext):
    Process = _Worker


def map_on(
    function: Callable[[T], R],
    items: Sequence[T],
    executor: Executor | None = None,
    jobs: int | None = None,
    progress: Progress = no_progress,
    items_per_worker: int = 16,
) -> list[R]:
    """`function` of each item, in order: on `executor`, which stays open, or else in `jobs` local processes.

    By default there is a process for each core, as far as each has `items_per_worker` to repay its start.
    """
    if executor is not None:
        if jobs is not None:
            raise ValueError("jobs counts local processes, which another executor replaces: give one or the other")
        return _gather(executor, function, items, progress)
    usual = min(os.cpu_count() or 1, len(items) // items_per_worker)
    count = usual if jobs is None else min(whole_number("jobs", jobs, 1), len(items))
    if count > 1:
        with ProcessPoolExecutor(count, _Context()) as pool:
            return _gather(pool, function, items, progress)
    results = []
    for item in items:
        results.append(function(item))
        progress(len(results), len(items))
    return results


def _gather(executor: Executor, function: Callable[[T], R], items: Sequence[T], progress: Progress) -> list[R]:
    futures = [executor.submit(function, item) for item in items]
    try:
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            progress(done, len(futures))
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """An executor on the Dask cluster whose scheduler is at `address`. Its workers need pipelens."""
    try:
        from distributed import Client
    except ImportError:
        raise RuntimeError(
            "a Dask cluster needs pipelens's `dask` extra: "
            "run `uv sync --extra dask` or `pip install '.[dask]'` in the checkout"
        ) from None
    with Client(address, timeout=10, set_as_default=False) as client:
        yield client.get_executor(pure=False)
