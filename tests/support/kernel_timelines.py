"""Made-up timelines with the tracks, names and proportions of a GEMV kernel's."""

import random
from itertools import accumulate

from pipelens.timeline.model import Counter, Span, Timeline

GAP_NS = 1100
TILE_BYTES = 8192


def between(name, category, track, start_ns, end_ns, **args):
    return Span(name, category, track, start_ns, end_ns - start_ns, args=args)


def block(start_ns, iterations, depth, period_ns, rng):
    """The phases of one block of a ring, and the stalls, ops and slots that only a simulation shows."""
    spans, freed = [], []
    now = start_ns + 120
    issues = [start_ns + 30 * slot for slot in range(min(depth, iterations))]
    landed = start_ns + 600
    for tile in range(iterations):
        issue = issues[tile] if tile < len(issues) else freed[tile - depth]
        landed = max(landed + int(period_ns * rng.uniform(0.8, 1.2)), issue + 600)
        ready = max(now, landed)
        slot = f"B lds[{tile % depth}]"
        spans += [
            between("load B", "load", "DRAM", issue, landed),
            between("load A", "load", "L2", now, now + 200),
            between("waiting for DRAM", "stall", "stalls", now, ready, cause="DRAM"),
            between("waiting for LDS", "stall", "stalls", ready + 10, ready + 45, cause="LDS"),
            between("frag B", "frag", "LDS", ready, ready + 45),
            between("fma", "compute", "compute", ready + 45, ready + 85),
            between("barrier", "sync", "compute", ready + 85, ready + 100),
            between("filling", "slot", slot, issue, landed),
            between("full", "slot", slot, landed, ready + 100),
        ]
        now = ready + 100
        freed.append(now)
    drain = freed[iterations - depth - 1] if iterations > depth else start_ns + 120
    edges = [start_ns, start_ns + 120, drain, now, now + 180]
    return edges, spans


def counters(spans):
    loads = [span for span in spans if span.track == "DRAM"]
    changes = sorted([(span.start_ns, TILE_BYTES) for span in loads] + [(span.end_ns, -TILE_BYTES) for span in loads])
    found = [Counter("bytes in flight", "B", [time for time, _ in changes], list(accumulate(c for _, c in changes)))]
    landings = [0, *sorted(span.end_ns for span in loads)]
    for memory, copies in (("DRAM", 1), ("LDS", 2), ("register", 2.25)):
        moved = [copies * TILE_BYTES * count for count in range(len(landings))]
        found.append(Counter(f"{memory} traffic", "B", landings, moved))
    return found


def kernel_timeline(*, simulated=True, slots=2, waves=1, iterations=32, depth=8, period_ns=320):
    rng = random.Random(simulated)
    spans, details = [], []
    for slot in range(slots):
        now = GAP_NS + 25 * slot
        for wave in range(waves):
            edges, detail = block(now, iterations, depth, period_ns, rng)
            for index, phase in enumerate(("prologue", "steady state", "epilogue", "reduction")):
                if edges[index] < edges[index + 1]:
                    spans.append(between(phase, "phase", f"blocks {slot}", *edges[index : index + 2], block=wave))
            details += detail if slot == 0 else []
            now = edges[-1]
    end_ns = max(span.end_ns for span in spans)
    spans += [
        between("launch gap", "launch", "launch", 0, GAP_NS),
        between("kernel", "launch", "launch", GAP_NS, end_ns),
    ]
    if simulated:
        return Timeline(spans + details, counters(details), {"label": "made-up simulation"})
    return Timeline(spans, (), {"label": "made-up measurement"})


def short_blocks(**options):
    return kernel_timeline(slots=8, waves=60, iterations=4, depth=2, **options)
