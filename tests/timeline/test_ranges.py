import asyncio
import contextlib
import copy
import inspect
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipelens.timeline import (
    Range,
    Span,
    defer,
    disable,
    enable,
    entries,
    is_enabled,
    now_ns,
    profile,
    wants_kernel_spans,
)


@pytest.fixture(autouse=True)
def nothing_is_left_open():
    yield
    assert not is_enabled()
    assert not entries.open_entries


def names(timeline):
    assert not any("unfinished" in span.args for span in timeline.spans)
    return [span.name for span in timeline.spans]


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_ranges_nest_on_the_unix_clock():
    with profile() as p:
        before = now_ns()
        with Range("outer", 0x0072B2, "io") as value, Range(""):
            inside = now_ns()
        after = now_ns()
    outer, inner = p.timeline.spans
    assert (value, outer.name, outer.color, outer.category, outer.track) == (
        None,
        "outer",
        0x0072B2,
        "io",
        "host MainThread",
    )
    assert before <= outer.start_ns <= inner.start_ns <= inside <= inner.end_ns <= outer.end_ns <= after
    assert abs(after - time.time_ns()) < 60e9


def test_the_clock_follows_a_change_of_date_only_between_recordings(monkeypatch):
    real = time.time_ns
    with profile():
        monkeypatch.setattr(time, "time_ns", lambda: real() + 3600 * 10**9)
        with profile():
            assert now_ns() - real() < 60e9
    with profile():
        assert now_ns() - real() > 3000e9
    monkeypatch.undo()
    with profile():
        assert now_ns() - real() < 60e9


def test_nothing_opens_until_entry_and_an_exception_closes():
    early = Range("early")
    with profile() as p:
        Range("never")
        with pytest.raises(KeyError), early:
            raise KeyError
    assert names(p.timeline) == ["early"]


@pytest.mark.parametrize("switch", [lambda function: function(), in_thread], ids=["here", "other thread"])
def test_entry_decides(switch):
    marker = Range("shared")
    with profile() as p:
        switch(disable)
        with marker:
            switch(enable)
            with marker:
                switch(disable)
                with marker:
                    pass
                inside = now_ns()
            after = now_ns()
    assert names(p.timeline) == ["shared"]
    assert inside <= p.timeline.end_ns <= after


def test_a_range_that_outlives_the_profile_is_unfinished_until_it_closes():
    marker = Range("slow")
    with profile() as p:
        marker.__enter__()
    assert p.timeline.spans[0].args == {"unfinished": True}
    late = now_ns()
    marker.__exit__(None, None, None)
    assert names(p.timeline) == ["slow"]
    assert p.timeline.end_ns >= late


def test_copies_are_independent_even_of_an_open_range():
    marker = Range("a", 5, "c")
    with profile() as p, marker:
        for duplicate in (copy.copy(marker), copy.deepcopy(marker), pickle.loads(pickle.dumps(marker)), marker):
            with duplicate:
                pass
    assert [(span.name, span.color, span.category) for span in p.timeline.spans] == [("a", 5, "c")] * 5
    assert p.timeline.spans[0].end_ns == p.timeline.end_ns


def test_entry_and_exit_may_be_in_different_calls():
    def step(previous, name):
        if previous:
            previous.__exit__(None, None, None)
        if name:
            current = Range(name)
            current.__enter__()
            return current
        return None

    with profile() as p, contextlib.ExitStack() as stack:
        stack.enter_context(Range("stack"))
        step(step(step(None, "one"), "two"), None)
    assert names(p.timeline) == ["stack", "one", "two"]


def test_threads_that_share_a_range_and_a_name_have_their_own_tracks():
    marker, barrier = Range("work"), threading.Barrier(4)

    def work():
        for _ in range(50):
            with marker:
                barrier.wait(10)

    with profile() as p:
        threads = [threading.Thread(target=work, name="worker") for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(p.timeline.tracks) == ["host worker", "host worker #2", "host worker #3", "host worker #4"]
    assert all(names(p.timeline.select(track=track)) == ["work"] * 50 for track in p.timeline.tracks)


def test_decorated_functions_keep_their_signature_and_may_recurse():
    @Range("factorial")
    def factorial(n: int) -> int:
        return n * factorial(n - 1) if n else 1

    with profile() as p:
        assert factorial(n=3) == 6
    assert names(p.timeline) == ["factorial"] * 4
    assert (factorial.__name__, str(inspect.signature(factorial))) == ("factorial", "(n: int) -> int")


def test_interleaved_tasks_close_their_own_spans():
    @Range("task")
    async def task(turns):
        enable()  # so the first task enters while recording is off
        for _ in range(turns):
            await asyncio.sleep(0)
        return now_ns()

    async def main():
        return await asyncio.gather(task(1), task(3), task(5))

    _, second, third = asyncio.run(main())
    a, b = disable().spans
    assert second <= a.end_ns <= third <= b.end_ns


def test_a_generator_is_timed_until_another_thread_exhausts_it():
    @Range("rows")
    def rows():
        yield 1
        yield now_ns()

    with profile() as p:
        generator = rows()
        next(generator)
        (last,) = in_thread(list, generator)
    assert names(p.timeline) == ["rows"]
    assert p.timeline.end_ns >= last


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Range(len), TypeError, '@Range\\("load"\\)'),
        (lambda: Range("a", 0x1000000), ValueError, "0x1000000"),
        (lambda: Range("a", color=-1), ValueError, "-0x1"),
        (lambda: Range("a", "red"), TypeError, "'red'"),
        (lambda: Range("a", category=3), TypeError, "category"),
        (lambda: Range("a", stream=7), TypeError, "DeviceContext"),
        (lambda: Range("a")(dict), TypeError, "cannot decorate"),
        (lambda: profile().timeline, RuntimeError, "has not ended"),
    ],
)
def test_mistakes_are_caught_while_recording_is_off(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_each_recording_gets_what_is_entered_while_it_is_on():
    enable()
    with Range("a"), profile() as outer:
        with profile(kernel_spans=True) as inner, Range("b"):
            assert wants_kernel_spans()
        with Range("c"):
            assert not wants_kernel_spans()
    assert is_enabled()
    assert [names(t) for t in (disable(), outer.timeline, inner.timeline)] == [["a", "b", "c"], ["b", "c"], ["b"]]
    assert disable().spans == ()
    with pytest.raises(RuntimeError, match="records once"), inner:
        pass


class FakeStream:
    track = "GPU 0 stream"

    def __init__(self, *marks):
        self.marks, self.reads = list(marks), 0

    def mark(self):
        mark = self.marks.pop(0)
        if isinstance(mark, Exception):
            raise mark
        return None if mark is None else lambda: self.read(mark)

    def read(self, mark):
        self.reads += 1
        return mark


def test_a_stream_is_marked_only_while_recording_and_read_once_at_the_end():
    stream = FakeStream(100, 350)
    marker = Range("gemv", 7, "gpu", stream=stream)
    with marker:
        assert len(stream.marks) == 2
    with profile() as outer, profile() as inner:
        with copy.deepcopy(marker):
            pass
        assert stream.reads == 0
    assert stream.reads == 2
    assert outer.timeline == inner.timeline
    assert outer.timeline.tracks == ("GPU 0 stream", "host MainThread")
    assert outer.timeline.spans[0] == Span("gemv", "gpu", "GPU 0 stream", 100, 250, 7)


@pytest.mark.parametrize("marks", [(None,), (5, None)])
def test_a_stream_that_cannot_be_timed_is_noted_on_the_host_span(marks):
    with profile() as p, Range("capture", stream=FakeStream(*marks)):
        pass
    assert [span.args for span in p.timeline.spans] == [{"not timed on": "GPU 0 stream"}]


@pytest.mark.parametrize("marks", [(RuntimeError("lost"),), (5, RuntimeError("lost"))])
def test_a_failing_stream_leaves_the_range_closed(marks):
    with profile() as p, pytest.raises(RuntimeError, match="lost"), Range("a", stream=FakeStream(*marks)):
        pass
    assert names(p.timeline) == ["a"]


def overflow():
    raise RuntimeError("the span buffer is full")


def test_a_deferred_error_is_raised_and_the_other_spans_stay():
    defer(overflow)  # nothing is recording, so it never runs
    with pytest.raises(RuntimeError, match="buffer is full"), profile() as p:
        defer(overflow)
        defer(lambda: [Span("load", "", "SM 0", 1, 2)])
    assert names(p.timeline) == ["load"]
    assert p.timeline.metadata == {"errors": ["the span buffer is full"]}


def test_a_deferred_error_is_a_warning_where_raising_would_lose_something():
    with pytest.warns(UserWarning, match="buffer is full"), pytest.raises(KeyError), profile():
        defer(overflow)
        raise KeyError
    enable()
    with Range("kept"):
        defer(overflow)
    with pytest.warns(UserWarning, match="buffer is full"):
        assert names(disable()) == ["kept"]
