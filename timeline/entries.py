"""Opens and closes what each entry into a Range starts.

A `with` block ends in the frame in which it began, whichever thread or task runs that frame by then. So entries are
kept by Range and frame, and one Range can be nested in itself and shared between threads, tasks and generators.
Every enabled Range runs `open_entry` and `close_entry`, which therefore make few calls.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import TYPE_CHECKING, Any

from pipelens.timeline.bridges import (
    ALWAYS_ON,
    NVTX,
    TORCH_PROFILER_MODULE,
    Close,
    TorchBridge,
    connect_torch,
    kineto_name,
    open_in_nvtx,
)
from pipelens.timeline.model import Span
from pipelens.timeline.recording import Deferred, HostSpan, StreamClock, active

if TYPE_CHECKING:
    from pipelens.timeline.ranges import Range

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Entry(HostSpan):
    """What one entry opened, which may be nothing. Profiles keep it as their span, so closing frees its handles."""

    outer: "_Entry | None" = None  # an earlier entry into the same Range in the same frame
    annotation: object = None
    close_nvtx: Close | None = None
    close_stream: Close | None = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = threading.current_thread()


_local = _Local()
open_entries: dict[tuple["Range", FrameType], _Entry] = {}
_torch: TorchBridge | None = None
bridge_state: Any = None if NVTX is None else ALWAYS_ON
"""Its `_is_profiler_enabled` tells whether Nsight or PyTorch wants Ranges. None until either is in the process."""


def open_entry(marker: "Range", frame: FrameType) -> None:
    """Open the Range in every profiler that is on."""
    torch = _torch or (_connect_torch() if TORCH_PROFILER_MODULE in sys.modules else None)
    if torch is not None and not torch.state._is_profiler_enabled:
        torch = None
    # With all of them off, an empty entry is still needed if its exit could be taken for that of an open one.
    if not active and torch is None and NVTX is None and all(key[0] is not marker for key in open_entries.copy()):
        return
    entry = _Entry(marker.name, marker.category, marker.color, _local.thread, 0)
    if open_entries:
        entry.outer = open_entries.get((marker, frame))
    open_entries[marker, frame] = entry
    try:
        if torch is not None:
            entry.annotation = torch.open(kineto_name(marker.name))
        if NVTX is not None:
            nested = not frame.f_code.co_flags & _SUSPENDABLE
            entry.close_nvtx = open_in_nvtx(marker.name, marker.color, marker.category, nested=nested)
        if active:
            entry.start_ns = perf_counter_ns()
            for profile in active.copy():
                profile.records.append(entry)
            if marker.stream is not None:
                entry.close_stream = _open_on_stream(entry, marker.stream)
    except BaseException:
        close_entry(marker, frame)
        raise


def close_entry(marker: "Range", frame: FrameType) -> None:
    """Close what the matching entry opened, whatever is on now."""
    entry = open_entries.pop((marker, frame), None)
    if entry is None:
        if (entered_in := _entered_elsewhere(marker, frame)) is not None:
            close_entry(marker, entered_in)
        return
    if entry.outer is not None:
        open_entries[marker, frame] = entry.outer
    try:
        if entry.close_stream is not None:
            close, entry.close_stream = entry.close_stream, None
            close()
    finally:
        entry.end_ns = perf_counter_ns()
        if entry.close_nvtx is not None:
            entry.close_nvtx()
        if entry.annotation is not None and _torch is not None:
            _torch.close(entry.annotation)
            entry.annotation = None


def _entered_elsewhere(marker: "Range", frame: FrameType) -> FrameType | None:
    """Where this thread last entered the Range by a plain call of `__enter__`, as an ExitStack does.

    Another generator or coroutine that runs the same code as the exit will close its own entry.
    """
    for (other, entered_in), entry in reversed(open_entries.copy().items()):
        sibling = entered_in.f_code is frame.f_code and frame.f_code.co_flags & _SUSPENDABLE
        if other is marker and entry.thread is _local.thread and not sibling:
            return entered_in
    return None


def _open_on_stream(host: HostSpan, stream: StreamClock) -> Close:
    profiles, track = active.copy(), stream.track
    start = stream.mark()

    def close() -> None:
        end = None if start is None else stream.mark()
        if start is None or end is None:
            host.untimed_track = track
            return
        deferred = Deferred(lambda: [_stream_span(host, track, start, end)])
        for profile in profiles:
            profile.records.append(deferred)

    return close


def _stream_span(host: HostSpan, track: str, start: Callable[[], int], end: Callable[[], int]) -> Span:
    start_ns = start()
    return Span(host.name, host.category, track, start_ns, max(end() - start_ns, 0), int(host.color))


def _connect_torch() -> TorchBridge | None:
    global _torch, bridge_state
    if bridge := connect_torch(on_stop=_close_annotations):
        _torch = bridge
        bridge_state = bridge_state or bridge.state
    return bridge


def _close_annotations() -> None:
    """PyTorch writes to freed memory if an annotation from one run of its profiler closes during the next."""
    for innermost in reversed(open_entries.copy().values()):
        entry: _Entry | None = innermost
        while entry is not None:
            annotation, entry.annotation = entry.annotation, None
            if annotation is not None and _torch is not None:
                _torch.close(annotation)
            entry = entry.outer
