"""Recording spans: what users call, and what the code that runs kernels needs to add its own."""

from pipelens.timeline.ranges import Range
from pipelens.timeline.recording import (
    Profile,
    StreamClock,
    defer,
    disable,
    enable,
    is_enabled,
    now_ns,
    profile,
    wants_kernel_spans,
)

__all__ = [
    "Profile",
    "Range",
    "StreamClock",
    "defer",
    "disable",
    "enable",
    "is_enabled",
    "now_ns",
    "profile",
    "wants_kernel_spans",
]
