"""Opens a span in the profilers of others: PyTorch's, and Nsight through NVTX."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

TORCH_PROFILER_MODULE = "torch.autograd.profiler"
ALWAYS_ON = SimpleNamespace(_is_profiler_enabled=True)  # stands in for that module

Close = Callable[[], object]

_UNPRINTABLE = re.compile("[^ -~]")


class TorchBridge:
    """Annotations in the profiler of a PyTorch that the user has imported.

    It uses three private parts of PyTorch, and is right without any of them: the flag that says whether the profiler
    is running, the direct calls behind record_function, and the function that runs as the profiler stops.
    """

    def __init__(self, profiler: Any, autograd: Any) -> None:
        self.state: Any = profiler
        if not hasattr(profiler, "_is_profiler_enabled"):
            self.state = ALWAYS_ON
        self.open: Callable[[str], object] = lambda name: profiler.record_function(name).__enter__()
        self.close: Callable[[Any], object] = lambda annotation: annotation.__exit__(None, None, None)
        if hasattr(autograd, "_record_function_with_args_enter"):
            self.open = autograd._record_function_with_args_enter
            self.close = autograd._record_function_with_args_exit


def connect_torch(on_stop: Callable[[], None]) -> TorchBridge | None:
    """The bridge, or None while PyTorch is not fully imported. `on_stop` runs whenever its profiler stops."""
    profiler: Any = sys.modules.get(TORCH_PROFILER_MODULE)
    autograd = sys.modules.get("torch.autograd")
    if not hasattr(autograd, "profiler"):
        return None
    if stop := getattr(profiler, "_run_on_profiler_stop", None):

        def stop_and_tell() -> None:
            stop()
            on_stop()

        profiler._run_on_profiler_stop = stop_and_tell
    return TorchBridge(profiler, autograd)


@lru_cache(maxsize=4096)
def kineto_name(name: str) -> str:
    """Kineto exports a double quote unescaped, which ruins its file, and drops names that are not printable ASCII."""
    return _UNPRINTABLE.sub("?", name.replace('"', "'"))


def _load_nvtx() -> Any:
    """The nvtx module if a tool is listening, or None. Nsight sets NVTX_INJECTION64_PATH in what it launches."""
    setting = os.environ.get("PIPELENS_NVTX")
    if setting == "0" or not (setting or os.environ.get("NVTX_INJECTION64_PATH")):
        return None
    try:
        import nvtx
    except ImportError:
        warnings.warn("Ranges cannot reach Nsight without the nvtx package; run `pip install nvtx`", stacklevel=2)
        return None
    return nvtx


NVTX = _load_nvtx()


def open_in_nvtx(name: str, color: int, category: str, *, nested: bool) -> Close:
    """Open an NVTX range, and return what closes it. Only `nested` ranges may use the thread's push and pop."""
    name = name.encode(errors="replace").decode()
    argb = 0xFF000000 | int(color) if color else None
    if nested:
        NVTX.push_range(name, color=argb, category=category or None)
        close: Close = NVTX.pop_range
        return close
    return partial(NVTX.end_range, NVTX.start_range(name, color=argb, category=category or None))
