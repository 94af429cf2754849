"""Spans, timelines and trace files."""

from pipelens.timeline.diff import TimelineDiff, compare_timelines
from pipelens.timeline.model import Counter, Span, Timeline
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
    "Counter",
    "Profile",
    "Range",
    "Span",
    "StreamClock",
    "Timeline",
    "TimelineDiff",
    "compare_timelines",
    "defer",
    "disable",
    "enable",
    "is_enabled",
    "now_ns",
    "profile",
    "wants_kernel_spans",
]
