"""Compares two timelines: simulated with measured, or before with after. Every difference is b minus a."""

from collections import defaultdict
from dataclasses import dataclass

from pipelens.timeline.display import format_duration, html_table
from pipelens.timeline.model import Span, Timeline


@dataclass(frozen=True, slots=True)
class SpanPair:
    """The spans of both timelines that have the same name and are the same `occurrence` of it, counted from 0."""

    a: Span
    b: Span
    occurrence: int
    start_difference_ns: int  # how much later b starts, once the starts of the timelines are aligned

    @property
    def name(self) -> str:
        return self.a.name

    @property
    def duration_difference_ns(self) -> int:
        return self.b.duration_ns - self.a.duration_ns


@dataclass(frozen=True, slots=True)
class NameTotal:
    """How many spans of one name each timeline has, matched or not, and their summed duration."""

    name: str
    count_a: int
    count_b: int
    total_a_ns: int
    total_b_ns: int

    @property
    def difference_ns(self) -> int:
        return self.total_b_ns - self.total_a_ns

    @property
    def difference_percent(self) -> float | None:
        """The difference as a share of a's total, or None where that is 0."""
        return 100 * self.difference_ns / self.total_a_ns if self.total_a_ns else None


@dataclass(frozen=True, repr=False)
class TimelineDiff:
    """What `compare_timelines` found. Spans are listed in order of start, and totals by largest difference."""

    a: Timeline
    b: Timeline
    pairs: tuple[SpanPair, ...]
    totals: tuple[NameTotal, ...]
    unmatched_a: tuple[Span, ...]
    unmatched_b: tuple[Span, ...]

    @property
    def offset_ns(self) -> int:
        """What to subtract from b's times to align its start with a's."""
        return self.b.start_ns - self.a.start_ns

    @property
    def duration_difference_ns(self) -> int:
        """How much longer b is than a, from first start to last end."""
        return self.b.end_ns - self.offset_ns - self.a.end_ns

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _repr_html_(self) -> str:
        rows = [
            (t.name, t.count_a, t.count_b, *map(format_duration, (t.total_a_ns, t.total_b_ns, t.difference_ns)))
            for t in self.totals
        ]
        headings = ("Span", "Count in a", "Count in b", "Total in a", "Total in b", "b - a")
        return html_table(self._summary(), headings, rows)

    def _summary(self) -> str:
        return (
            f"TimelineDiff: {_describe('a', self.a)}, {_describe('b', self.b)}, matched: {len(self.pairs)}, "
            f"only in a: {len(self.unmatched_a)}, only in b: {len(self.unmatched_b)}"
        )


def compare_timelines(a: Timeline, b: Timeline) -> TimelineDiff:
    """Match the n-th span of each name in `a` with the n-th in `b`, in order of start and whatever their tracks."""
    for timeline in (a, b):
        if not isinstance(timeline, Timeline):
            raise TypeError(f"cannot compare this {type(timeline).__name__}; give a Timeline, as Timeline.load returns")
    named_a, named_b = _by_name(a), _by_name(b)
    offset_ns = b.start_ns - a.start_ns
    pairs: list[SpanPair] = []
    totals: list[NameTotal] = []
    unmatched_a: list[Span] = []
    unmatched_b: list[Span] = []
    for name in named_a | named_b:
        in_a, in_b = named_a.get(name, []), named_b.get(name, [])
        for occurrence, (span_a, span_b) in enumerate(zip(in_a, in_b, strict=False)):
            pairs.append(SpanPair(span_a, span_b, occurrence, span_b.start_ns - offset_ns - span_a.start_ns))
        totals.append(NameTotal(name, len(in_a), len(in_b), _total_ns(in_a), _total_ns(in_b)))
        unmatched_a += in_a[len(in_b) :]
        unmatched_b += in_b[len(in_a) :]
    return TimelineDiff(
        a,
        b,
        pairs=tuple(sorted(pairs, key=lambda pair: _order(pair.a))),
        totals=tuple(sorted(totals, key=lambda total: -abs(total.difference_ns))),
        unmatched_a=tuple(sorted(unmatched_a, key=_order)),
        unmatched_b=tuple(sorted(unmatched_b, key=_order)),
    )


def _order(span: Span) -> tuple[int, str, int]:
    """Ties go by track and then outermost first, so the order of events in a file does not matter."""
    return span.start_ns, span.track, -span.duration_ns


def _by_name(timeline: Timeline) -> dict[str, list[Span]]:
    named = defaultdict(list)
    for span in sorted(timeline.spans, key=_order):
        named[span.name].append(span)
    return named


def _total_ns(spans: list[Span]) -> int:
    return sum(span.duration_ns for span in spans)


def _describe(side: str, timeline: Timeline) -> str:
    label = f" ({timeline.metadata['label']})" if "label" in timeline.metadata else ""
    return f"{side}{label} takes {format_duration(timeline.end_ns - timeline.start_ns)}"
