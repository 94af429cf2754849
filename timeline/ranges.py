"""Range, which marks a stretch of the user's program.

A Range is an immutable value. What an entry opened is kept in `_open`, under the Range and the thread or asyncio task
that entered it, so one Range can be nested in itself, shared and copied.
"""

import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable
from sys import modules as _modules
from types import FrameType
from typing import Any, Protocol, Self, TypeVar, cast

import msgspec

from pipelens.timeline import bridges
from pipelens.timeline.bridges import TORCH_PROFILER_MODULE, Close
from pipelens.timeline.model import Span
from pipelens.timeline.recording import Deferred, HostSpan, active, now_ns

_Function = TypeVar("_Function", bound=Callable[..., Any])

_open: dict[tuple["Range", object], list["_Entry"]] = {}
_NVTX_ON = bridges.nvtx is not None
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class StreamClock(Protocol):
    """A GPU stream that can tell when its work reaches a point. A `DeviceContext` is one."""

    @property
    def track(self) -> str:
        """The name of the stream's track in a timeline."""

    def mark(self) -> Callable[[], int] | None:
        """Mark this point in the stream, and return a function that later gives its time on the `now_ns` clock.

        None means that the point cannot be timed, as during the capture of a graph.
        """


class _KeywordFields(msgspec.Struct, frozen=True, eq=False, kw_only=True):
    stream: StreamClock | None = None


# A Struct is built in C, which leaves a disabled Range time to check its arguments.
class Range(_KeywordFields, frozen=True, eq=False):
    """A named span around a `with` block, or around every call of a function that it decorates.

    It goes to whichever of `profile`, `torch.profiler` and Nsight are on as it is entered. `color` is 24-bit RGB,
    where 0 asks for the default. With `stream`, a profile also gets the time of the GPU work queued inside it.
    """

    name: str
    color: int = 0
    category: str = ""

    def __post_init__(self) -> None:
        if (
            type(self.name) is not str
            or type(self.color) is not int
            or not 0 <= self.color <= 0xFFFFFF
            or type(self.category) is not str
            or self.stream is not None
        ):
            _check(self)

    def __enter__(self) -> None:
        if active or _open or _NVTX_ON:
            _enter(self, sys._getframe(1))
        elif TORCH_PROFILER_MODULE in _modules:
            try:
                if not _modules[TORCH_PROFILER_MODULE]._is_profiler_enabled:
                    return
            except AttributeError:
                pass
            _enter(self, sys._getframe(1))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if _open:
            _exit(self, sys._getframe(1))

    def __call__(self, function: _Function) -> _Function:
        """Decorate a function, a coroutine function or a generator function, which is timed until it is exhausted."""
        if inspect.isasyncgenfunction(function) or isinstance(function, type) or not callable(function):
            raise TypeError(f"Range({self.name!r}) cannot decorate {function!r}; use a `with` block inside it")

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            # Two generators may be open in one thread and end in either order, so each has a Range of its own.
            with msgspec.structs.replace(self):
                return (yield from function(*args, **kwargs))

        wrapper: Callable[..., Any] = call
        if inspect.iscoroutinefunction(function):
            wrapper = wait
        elif inspect.isgeneratorfunction(function):
            wrapper = generate
        return cast(_Function, functools.wraps(function)(wrapper))

    def __deepcopy__(self, memo: object) -> Self:
        """A copy that times the same stream."""
        return msgspec.structs.replace(self)


def _check(marker: Range) -> None:
    name, color, stream = marker.name, marker.color, marker.stream
    if not isinstance(name, str):
        raise TypeError(f'the name of a Range is {name!r}; give a string, as in Range("load") or @Range("load")')
    if not isinstance(marker.category, str):
        raise TypeError(f"the category of Range {name!r} is {marker.category!r}; give a string")
    if isinstance(color, bool) or not hasattr(color, "__index__"):
        raise TypeError(f"the color of Range {name!r} is {color!r}; give an RGB integer such as 0x0072B2")
    if not 0 <= color <= 0xFFFFFF:
        raise ValueError(f"the color of Range {name!r} is {color:#x}; give 24-bit RGB, from 0 to 0xFFFFFF")
    if stream is not None and not (hasattr(stream, "mark") and hasattr(stream, "track")):
        raise TypeError(f"the stream of Range {name!r} is {stream!r}; give a DeviceContext")


class _Entry:
    """What one entry into a Range opened, which may be nothing."""

    __slots__ = ("closers", "frame", "host", "profiles", "start_mark", "stream")

    def __init__(self, marker: Range, frame: FrameType, *, nested: bool) -> None:
        self.frame = frame
        self.stream = marker.stream
        self.profiles = active[:]
        self.closers: list[Close] = []
        self.host: HostSpan | None = None
        self.start_mark: Callable[[], int] | None = None
        try:
            self._open(marker, nested)
        except BaseException:
            self._close_bridges()
            raise

    def _open(self, marker: Range, nested: bool) -> None:
        color = operator.index(marker.color)
        if bridges.torch_is_profiling():
            self.closers.append(bridges.open_in_torch(marker.name))
        if _NVTX_ON:
            self.closers.append(bridges.open_in_nvtx(marker.name, color, marker.category, nested=nested))
        if self.profiles:
            self.host = HostSpan(marker.name, marker.category, color, threading.current_thread(), now_ns())
            if self.stream is not None:
                self.start_mark = self.stream.mark()
            for profile in self.profiles:
                profile.records.append(self.host)

    def close(self) -> None:
        try:
            if self.host is not None and self.stream is not None:
                self._time_stream(self.host, self.stream)
        finally:
            if self.host is not None:
                self.host.end_ns = now_ns()
            self._close_bridges()

    def _time_stream(self, host: HostSpan, stream: StreamClock) -> None:
        start, track = self.start_mark, stream.track
        end = None if start is None else stream.mark()
        if start is None or end is None:
            host.untimed_track = track
            return

        def produce() -> list[Span]:
            start_ns = start()
            return [Span(host.name, host.category, track, start_ns, max(end() - start_ns, 0), host.color)]

        deferred = Deferred(produce)
        for profile in self.profiles:
            profile.records.append(deferred)

    def _close_bridges(self) -> None:
        while self.closers:
            self.closers.pop()()


def _owner() -> object:
    """The running asyncio task, or else the thread: the thing within which `with` blocks nest."""
    asyncio = _modules.get("asyncio.tasks")
    if asyncio is not None and (loop := _modules["asyncio.events"]._get_running_loop()) is not None:
        return asyncio.current_task(loop) or threading.get_ident()
    return threading.get_ident()


def _enter(marker: Range, frame: FrameType) -> None:
    """Push an entry even if it opens nothing, so that its exit does not close an outer entry of the same Range."""
    key = (marker, _owner())
    if active or _NVTX_ON or key in _open or bridges.torch_is_profiling():
        entry = _Entry(marker, frame, nested=not frame.f_code.co_flags & _SUSPENDABLE)
        _open.setdefault(key, []).append(entry)


def _exit(marker: Range, frame: FrameType) -> None:
    key: tuple[Range, object] | None = (marker, _owner())
    if key not in _open:
        key = _handed_over(marker, frame)
    if key is not None:
        entries = _open[key]
        entry = entries.pop()
        if not entries:
            del _open[key]
        entry.close()


def _handed_over(marker: Range, frame: FrameType) -> tuple[Range, object] | None:
    """The key of a `with` block in a generator that one thread or task started and another is finishing."""
    if not frame.f_code.co_flags & _SUSPENDABLE:
        return None
    for key, entries in _open.copy().items():
        if key[0] is marker and any(entry.frame is frame for entry in entries[-1:]):
            return key
    return None
