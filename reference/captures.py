"""Call an epilogue so that the arrays that it captures accept stand-ins as indices.

`ndarray.__getitem__` defers to nobody, so the array itself has to change. The function is rebuilt over wrapped cells,
globals and defaults, and whatever it reaches through them is wrapped in turn, as it is reached. The user's own
functions and objects are left as they were.
"""

import enum
import functools
import numbers
import sys
from collections.abc import Callable
from types import CellType, EllipsisType, FunctionType, MethodType, ModuleType, NoneType, NotImplementedType
from typing import Any, NoReturn

import numpy as np

from pipelens.reference.stand_in import StandIn, refuse

# Code of these packages captures no user's array, so it runs as it is.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "ml_dtypes", "torch", "cupy", "pycuda", "pipelens"}
_PLAIN = (
    *(float, int, np.ufunc, str, bytes, NoneType, EllipsisType, NotImplementedType, slice, range),
    *(np.generic, np.dtype, enum.Enum, BaseException),
)


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


class CapturedArray(np.ndarray):
    """A view of a host array that hands an index with a stand-in in it to that stand-in."""

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        for part in parts:
            if isinstance(part, StandIn):
                return part.gather(self, parts)
        return super().__getitem__(key)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        if not isinstance(indices, StandIn):
            return super().take(indices, axis, out, mode)
        if axis is not None or out is not None or mode != "raise":
            refuse("take() with options", "write array[index]")
        return self.ravel()[indices]


class Rebinder:
    """Wraps what one call of an epilogue reaches.

    `convert` is offered each object of an unknown kind, such as a device array, and returns a replacement or None.
    """

    def __init__(self, convert: Callable[[Any], Any] = lambda unknown: None) -> None:
        self._convert = convert
        # Holding each original keeps its id from being reused.
        self._wrapped: dict[int, tuple[Any, Any]] = {}

    def wrap(self, original: Any) -> Any:
        """Something that behaves as `original` does, but through which every array is a `CapturedArray`."""
        if issubclass(type(original), _PLAIN):
            return original
        known = self._wrapped.get(id(original))
        if known is None:
            known = self._wrapped[id(original)] = (original, self._wrap_new(original))
        return known[1]

    def _wrap_new(self, original: Any) -> Any:
        kind = type(original)
        if kind is FunctionType and _is_users(original.__globals__.get("__name__")):
            return self._rebuild(original)
        if kind is ModuleType:
            return _Proxy(original, self)
        if issubclass(kind, np.ndarray):
            return original.view(CapturedArray)
        if kind is _Proxy or isinstance(original, StandIn | numbers.Number):
            return original
        if kind is tuple:
            return tuple(map(self.wrap, original))
        if kind is MethodType and _is_users(getattr(original.__self__, "__module__", None)):
            return MethodType(self.wrap(original.__func__), self.wrap(original.__self__))
        if kind is functools.partial:
            return kind(self.wrap(original.func), *self.wrap(original.args), **self._wrap_values(original.keywords))
        if isinstance(original, type):
            if issubclass(original, BaseException):
                return original
            return _ScalarType(original) if issubclass(original, np.generic) else _Proxy(original, self)
        replacement = self._convert(original)
        return _Proxy(original, self) if replacement is None else self.wrap(replacement)

    def _wrap_values(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: self.wrap(value) for name, value in named.items()}

    def _rebuild(self, function: FunctionType) -> FunctionType:
        old_cells = function.__closure__ or ()
        cells = tuple([CellType() for _ in old_cells])
        copy = FunctionType(function.__code__, _Globals(function.__globals__, self), function.__name__, None, cells)
        self._wrapped[id(function)] = (function, copy)  # before its cells, which may lead back to it
        for name, cell, old in zip(function.__code__.co_freevars, cells, old_cells, strict=True):
            try:
                contents = old.cell_contents
            except ValueError:  # a variable that is not yet assigned
                continue
            cell.cell_contents = contents if name == "__class__" else self.wrap(contents)  # super() reads that cell
        copy.__defaults__ = self.wrap(function.__defaults__)
        if function.__kwdefaults__:
            copy.__kwdefaults__ = self._wrap_values(function.__kwdefaults__)
        if function.__dict__:
            copy.__dict__ = self._wrap_values(function.__dict__)
        return copy


class _Globals(dict[str, Any]):
    """A module's globals, each wrapped when it is first read."""

    def __init__(self, original: dict[str, Any], rebinder: Rebinder) -> None:
        for name in ("__builtins__", "__name__", "__package__"):  # the interpreter reads these directly
            if name in original:
                self[name] = original[name]
        self._original, self._rebinder = original, rebinder

    def __missing__(self, name: str) -> Any:
        return self._rebinder.wrap(self._original[name])


class _ScalarType:
    """A type such as `np.float32`, which can then be called on a stand-in. NumPy accepts it for its `dtype`."""

    def __init__(self, original: type) -> None:
        self._original = original

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._original)

    def __call__(self, value: Any = 0) -> Any:
        return value.astype(self.dtype) if isinstance(value, StandIn) else self._original(value)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._original)


class _Proxy:
    """Any other object. Its attributes, its items and what it returns come out wrapped."""

    __slots__ = ("state",)

    def __init__(self, original: Any, rebinder: Rebinder) -> None:
        object.__setattr__(self, "state", (original, rebinder))

    def __getattribute__(self, name: str) -> Any:
        original, rebinder = _state(self)
        value = getattr(original, name)
        # isinstance() and super() go by __class__, and need the real one.
        return value if name == "__class__" else rebinder.wrap(value)

    def __setattr__(self, name: Any, value: Any) -> NoReturn:
        refuse(f"an assignment to {name!r} of a captured object", "set it before the call")

    __setitem__ = __setattr__

    def __bool__(self) -> bool:
        return bool(_state(self)[0])

    def __eq__(self, other: object) -> Any:
        return _state(self)[0] == (_state(other)[0] if type(other) is _Proxy else other)

    def __hash__(self) -> int:
        return hash(_state(self)[0])

    def __iter__(self) -> Any:
        original, rebinder = _state(self)
        return map(rebinder.wrap, original)


def _state(proxy: Any) -> Any:
    return object.__getattribute__(proxy, "state")


def _forward(name: str) -> Callable[..., Any]:
    def special_method(proxy: _Proxy, /, *args: Any, **kwargs: Any) -> Any:
        original, rebinder = _state(proxy)
        method = getattr(type(original), name, None)
        if method is None:
            refuse(f"{name} on a captured {type(original).__name__}", "capture a number or an array instead")
        if type(method) is FunctionType and _is_users(type(original).__module__):
            return rebinder.wrap(method)(proxy, *args, **kwargs)
        return rebinder.wrap(method(original, *args, **kwargs))

    return special_method


for _name in ("call", "getitem", "len", "contains", "next", "enter", "exit", "instancecheck", "repr"):
    setattr(_Proxy, f"__{_name}__", _forward(f"__{_name}__"))
