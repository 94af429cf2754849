"""Opens a span in the profilers of others: PyTorch's, and Nsight through NVTX."""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

TORCH_PROFILER_MODULE = "torch.autograd.profiler"

Close = Callable[[], object]


def torch_is_profiling() -> bool:
    """Whether the user has imported torch and is running its profiler."""
    profiler = sys.modules.get(TORCH_PROFILER_MODULE)
    # The flag is private. A PyTorch without it is told of every Range, which is slower and still right.
    return (
        profiler is not None
        and getattr(profiler, "_is_profiler_enabled", True)
        and hasattr(profiler, "record_function")
    )


def open_in_torch(name: str) -> Close:
    """Open an annotation in PyTorch's profiler, and return what closes it."""
    autograd = sys.modules["torch.autograd"]
    # These private calls make the same annotation as record_function, without two trips through the dispatcher.
    if hasattr(autograd, "_record_function_with_args_enter"):
        return partial(autograd._record_function_with_args_exit, autograd._record_function_with_args_enter(name))
    annotation = sys.modules[TORCH_PROFILER_MODULE].record_function(name)
    annotation.__enter__()
    return partial(annotation.__exit__, None, None, None)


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


nvtx = _load_nvtx()


def open_in_nvtx(name: str, color: int, category: str, *, nested: bool) -> Close:
    """Open an NVTX range, and return what closes it. Only `nested` ranges may use the thread's push and pop."""
    argb = 0xFF000000 | color if color else None
    if nested:
        nvtx.push_range(name, color=argb, category=category or None)
        close: Close = nvtx.pop_range
        return close
    return partial(nvtx.end_range, nvtx.start_range(name, color=argb, category=category or None))
