import json
import os
import subprocess
import sys

import pytest

from pipelens.timeline import Range, Timeline, profile

NVTX_CALLS = """
import json, sys, types
calls = []
def logged(kind):
    return lambda *args, **kwargs: calls.append([kind, *args, *kwargs.values()]) or 42
kinds = ("push_range", "pop_range", "start_range", "end_range")
sys.modules["nvtx"] = types.SimpleNamespace(**{kind: logged(kind) for kind in kinds})

from pipelens.timeline import Range
def rows():
    with Range("rows"):
        yield
with Range("step", 0x0072B2, "io"):
    list(rows())
assert "torch" not in sys.modules
print(json.dumps(calls))
"""


def run(script, **variables):
    clean = {name: value for name, value in os.environ.items() if "NVTX" not in name}
    return subprocess.run(
        [sys.executable, "-c", script], env=clean | variables, capture_output=True, text=True, check=True
    )


def test_ranges_go_to_nvtx_only_when_a_tool_listens():
    assert json.loads(run(NVTX_CALLS).stdout) == []
    assert json.loads(run(NVTX_CALLS, NVTX_INJECTION64_PATH="tool.so").stdout) == [
        ["push_range", "step", 0xFF0072B2, "io"],
        ["start_range", "rows", None, None],
        ["end_range", 42],
        ["pop_range"],
    ]


def test_a_missing_nvtx_is_a_warning():
    script = "import sys; sys.modules['nvtx'] = None; import pipelens.timeline"
    assert "pip install nvtx" in run(script, PIPELENS_NVTX="1").stderr


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def exported(profiler, tmp_path):
    profiler.export_chrome_trace(str(tmp_path / "kineto.json"))
    return Timeline.load(tmp_path / "kineto.json")


def test_a_range_reaches_kineto_with_our_recording_off(torch, tmp_path):
    with torch.profiler.profile() as profiler, Range('say "é"'):
        torch.ones(4)
    timeline = exported(profiler, tmp_path)
    (ours,), (op,) = timeline.select(name="say*").spans, timeline.select(name="aten::ones").spans
    assert (ours.name, ours.category) == ("say '?'", "user_annotation")
    assert ours.start_ns <= op.start_ns <= op.end_ns <= ours.end_ns


def test_our_clock_and_base_time_are_kinetos(torch, tmp_path):
    with profile() as p, torch.profiler.profile() as profiler:
        for _ in range(20):
            with Range("step"):
                pass
    theirs = exported(profiler, tmp_path).select(name="step").spans
    assert min(abs(a.start_ns - b.start_ns) for a, b in zip(p.timeline.spans, theirs, strict=True)) < 1e6
    p.timeline.save(tmp_path / "ours.json")
    assert len({json.loads(path.read_bytes())["baseTimeNanoseconds"] for path in tmp_path.iterdir()}) == 1


def test_a_range_may_close_during_a_later_run_of_the_profiler(torch, tmp_path):
    markers = [Range("long") for _ in range(100)]
    for _ in range(30):
        with torch.profiler.profile():
            for marker in markers:
                marker.__enter__()
        with torch.profiler.profile() as profiler, Range("short"):
            for marker in reversed(markers):
                marker.__exit__(None, None, None)
    assert [span.name for span in exported(profiler, tmp_path).spans if span.category == "user_annotation"] == ["short"]
