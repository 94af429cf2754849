"""Turn a Python epilogue into CUDA, by calling it once on stand-ins. Needs no GPU."""

from pipelens.gpu.epilogue.tape import TracedEpilogue
from pipelens.gpu.epilogue.tracing import on_host, trace_epilogue

__all__ = ["TracedEpilogue", "on_host", "trace_epilogue"]
