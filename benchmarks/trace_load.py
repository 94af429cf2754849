"""Time and peak memory of Timeline.load, beside json.load. Exits with 1 if it misses a target.

    python benchmarks/trace_load.py [EVENTS]

Each load runs in a fresh process that has made the same imports. Needs Linux or macOS.
"""

import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pipelens.timeline import Timeline

ROUNDS = 3
TARGETS = {"time against json.load": 3, "memory against json.load": 1, "time for ten times the events": 12}


def bare_event(index):
    """The least that a span can be, which is the best case for json.load."""
    return {"ph": "X", "name": f"op{index % 50}", "pid": 1, "tid": index % 4, "ts": index * 3 + 0.125, "dur": 2.5}


def kineto_event(index):
    """Operators, kernels and flow arrows, with the fields and in about the proportions that PyTorch writes."""
    common = {"pid": 2910249, "tid": 2910249, "ts": 4458676423000.125 + index * 3}
    if index % 3 == 0:
        return {"ph": "f", "id": index, "cat": "ac2g", "name": "ac2g", "bp": "e", **common}
    args = {"External id": index, "Record function id": 0, "Ev Idx": index}
    if index % 15 == 1:
        args = {"External id": index, "device": 0, "stream": 7, "correlation": index, "registers per thread": 32}
        args |= {"shared memory": 0, "blocks per SM": 1.185, "grid": [128, 1, 1], "block": [256, 1, 1]}
        return {"ph": "X", "cat": "kernel", "name": f"gemv<{index % 50}>", **common, "pid": 0, "dur": 2.5, "args": args}
    return {"ph": "X", "cat": "cpu_op", "name": f"aten::op{index % 50}", **common, "dur": 2.5, "args": args}


def write(path, make_event, count):
    with path.open("w") as file:
        file.write('{"traceEvents": [\n')
        file.writelines(("," if index else "") + json.dumps(make_event(index)) + "\n" for index in range(count))
        file.write("]}")


def load_json(path):
    with path.open() as file:
        return json.load(file)


def measure(load, path):
    start = time.process_time()
    loaded = load(path)
    seconds = time.process_time() - start
    del loaded  # only now, so that freeing it is not timed
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def medians(*cases):
    """The median CPU seconds and peak MiB of each case, over rounds that take the cases in turn."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rounds = [[pool.submit(measure, *case).result() for case in cases] for _ in range(ROUNDS)]
    return [tuple(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]


def report(make_event, count, folder):
    large, small = folder / "large.json", folder / "small.json"
    write(large, make_event, count)
    write(small, make_event, count // 10)
    ours, theirs, tenth = medians((Timeline.load, large), (load_json, large), (Timeline.load, small))
    print(f"{count:,} of {make_event.__name__}, {large.stat().st_size / 2**20:.0f} MiB")
    print(f"  Timeline.load {ours[0]:.2f} s, {ours[1]:.0f} MiB; json.load {theirs[0]:.2f} s, {theirs[1]:.0f} MiB")
    met = []
    ratios = (ours[0] / theirs[0], ours[1] / theirs[1], ours[0] / tenth[0])
    for (title, target), ratio in zip(TARGETS.items(), ratios, strict=True):
        met.append(ratio <= target)
        print(f"  {title}: {ratio:.2f}x (target {target}x: {'met' if met[-1] else 'MISSED'})")
    return all(met)


def main():
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        met = [report(make_event, count, Path(folder)) for make_event in (kineto_event, bare_event)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
