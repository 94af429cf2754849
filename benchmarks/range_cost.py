"""What a Range costs, off and on. Exits with 1 if it misses a target.

    python benchmarks/range_cost.py

The cases that need PyTorch are left out if it is not installed.
"""

import contextlib
import importlib.util
import statistics
import sys
import time
import timeit

from pipelens.timeline import Range, profile

ROUNDS = 41
OFF_TARGET = 1.5
ON_TARGET = 0.5


class Empty:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        pass


class EmptyWithName(Empty):
    def __init__(self, name):
        self.name = name


NAMES = {"Range": Range, "Empty": Empty, "EmptyWithName": EmptyWithName, "marker": Range("step"), "empty": Empty()}


def nanoseconds(expression, count, *contexts):
    """The CPU time of one `with expression: pass` inside the given contexts, with garbage collection on."""
    timer = timeit.Timer(f"with {expression}: pass", "import gc; gc.enable()", time.thread_time_ns, NAMES)
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        return timer.timeit(count) / count


def report(title, ours, theirs, target):
    """Alternate the two cases, so that a change in the machine's load falls on both."""
    times = [(nanoseconds(*ours), nanoseconds(*theirs)) for _ in range(ROUNDS)]
    ratio = statistics.median(a / b for a, b in times)
    a, b = map(statistics.median, zip(*times, strict=True))
    verdict = f"target {target}x: {'met' if ratio <= target else 'MISSED'}"
    print(f"{title:44} {a:6.0f} ns, {theirs[0]:24} {b:6.0f} ns, {ratio:.2f}x ({verdict})")
    return ratio <= target


def disabled(note):
    made, count = "Range('step')", 20_000
    return [
        report(f"off, made each time{note}", (made, count), ("EmptyWithName('step')", count), OFF_TARGET),
        report(f"off, reused{note}", ("marker", count), ("empty", count), OFF_TARGET),
        report(f"off, made each time{note}", (made, count), ("Empty()", count), OFF_TARGET),
    ]


def enabled():
    from torch.profiler import profile as torch_profile
    from torch.profiler import record_function

    NAMES["record_function"] = record_function
    ours, theirs = ("Range('step')", 2000), ("record_function('step')", 2000, torch_profile)
    return [
        report("on, in profile()", (*ours, profile), theirs, ON_TARGET),
        report("on, in torch.profiler", (*ours, torch_profile), theirs, ON_TARGET),
        report("on, in both", (*ours, profile, torch_profile), theirs, ON_TARGET),
    ]


def main():
    met = disabled("")
    if importlib.util.find_spec("torch"):
        met += enabled() + disabled(", torch imported")
    else:
        print("PyTorch is not installed, so an enabled Range was not compared with record_function")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
