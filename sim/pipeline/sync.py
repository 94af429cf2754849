"""Derives the waits and barriers of a steady step.

The steady state is treated as an endless sequence: position p + n * len(step) is instruction p, n steps later. A
hazard on LDS is a stretch of that sequence that must hold a wait, a barrier, or a wait and then a barrier. Each wait
stands as late and leaves as much in flight as it can; the barriers are the fewest that those waits allow.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from pipelens.sim.pipeline.buffers import Buffer, Route, Space
from pipelens.sim.pipeline.dataflow import Dataflow
from pipelens.sim.pipeline.program import Await, Barrier, Commit, Instruction, Run, Wait


class Need(NamedTuple):
    """An instruction matters only in a step whose tile `low` is not before the loop, nor its tile `high` after it."""

    low: int
    high: int


class Placed(NamedTuple):
    """An instruction of the steady step. One with no `need` belongs in every step."""

    instruction: Instruction
    need: Need | None


class _Hazard(NamedTuple):
    start: int
    end: int
    """Positions of the two ops; `end` lies in step 0."""
    route: Route | None
    """How the earlier op's write completes, if it is an asynchronous load."""
    need: Need


def add_sync(
    flow: Dataflow, copies: Mapping[Buffer, int], step: Sequence[Instruction], *, only_awaits: bool = False
) -> list[Placed]:
    """Return `step` with the waits and barriers that it lacks."""
    planner = _Planner(step, flow.tiles_per_iteration)
    hazards = list(_hazards(flow, copies, step))
    planner.place_awaits([hazard for hazard in hazards if hazard.route is Route.BULK])
    if not only_awaits:
        landed = planner.choose_waits([hazard for hazard in hazards if hazard.route is Route.COPY])
        barriers = planner.place_barriers(landed | {h: h.start + 1 for h in hazards if h.route is None})
        planner.place_waits({hazard: barriers[hazard] for hazard in landed})
    return list(planner.result())


def _hazards(flow: Dataflow, copies: Mapping[Buffer, int], step: Sequence[Instruction]) -> Iterator[_Hazard]:
    runs = {item.op: (place, item) for place, item in enumerate(step) if isinstance(item, Run)}

    def between(earlier: int, later: int, distance: int, lag: int = 0) -> _Hazard:
        (start, first), (end, second) = runs[earlier], runs[later]
        steps = distance + first.lead - second.lead
        tile = first.tile - steps * flow.tiles_per_iteration
        need = Need(tile, max(tile, second.tile - lag))
        return _Hazard(start - steps * len(step), end, flow.effects[earlier].route, need)

    for reader, sources in enumerate(flow.sources):
        yield from (between(s.producer, reader, s.distance) for s in sources if s.access.buffer.space is Space.LDS)
    lowest = _lowest_tiles(flow, copies)
    for hazard in flow.overwrites:
        if hazard.buffer.space is Space.LDS:
            lag = flow.tiles[hazard.writer] - lowest[hazard.writer]
            yield between(hazard.earlier, hazard.writer, hazard.distance(copies[hazard.buffer]), lag)


def _lowest_tiles(flow: Dataflow, copies: Mapping[Buffer, int]) -> list[int]:
    """For each op, the lowest tile that it or a later writer of its slot carries.

    At the end of the loop a writer may be skipped while such a later one runs, which then needs its synchronisation.
    """
    lowest, settled = list(flow.tiles), False
    rewrites = [hazard for hazard in reversed(flow.overwrites) if not hazard.after_read]
    while not settled:
        settled = True
        for hazard in rewrites:
            tile = lowest[hazard.writer] + hazard.distance(copies[hazard.buffer]) * flow.tiles_per_iteration
            if tile < lowest[hazard.earlier]:
                lowest[hazard.earlier], settled = tile, False
    return lowest


class _Earliest:
    """Of (key, position) pairs that recur every `period` keys and `size` positions, finds the first from a key on."""

    def __init__(self, pairs: Iterable[tuple[int, int]], period: int, size: int) -> None:
        self.period, self.size = period, size
        folded = [(key % period, position - key // period * size) for key, position in pairs]
        next_step = min(position for _, position in folded) + size
        best = [next_step] * period
        for key, position in folded:
            best[key] = min(best[key], position)
        self.positions = list(accumulate(reversed(best), min))[::-1]

    def __call__(self, key: int) -> int:
        steps, offset = divmod(key, self.period)
        return self.positions[offset] + steps * self.size

    def decisive(self) -> list[tuple[int, int]]:
        """The pairs of one period that no greater key's position precedes or equals."""
        return [(key, self(key)) for key in range(self.period) if self(key) < self(key + 1)]


class _Planner:
    """Derived instructions go in *gaps*: gap p lies just before instruction p, and holds waits and then a barrier."""

    def __init__(self, step: Sequence[Instruction], tiles_per_step: int) -> None:
        self.step, self.size, self.tiles_per_step = step, len(step), tiles_per_step
        self.commits = [place for place, item in enumerate(step) if isinstance(item, Commit)]
        self.written_barriers = [place for place, item in enumerate(step) if isinstance(item, Barrier)]
        self.gaps: dict[int, dict[Instruction, Need]] = defaultdict(dict)
        self.waits: dict[int, Wait] = {}

    def place_awaits(self, hazards: list[_Hazard]) -> None:
        first_use: dict[int, _Hazard] = {}
        for hazard in sorted(hazards, key=lambda hazard: hazard.end - hazard.start):
            steps, place = divmod(hazard.start, self.size)
            if first_use.setdefault(place, hazard) is hazard:
                load = self.step[place]
                assert isinstance(load, Run)
                # The wait goes with the load, not with its first user, which may be skipped while others run.
                tile = load.tile + steps * self.tiles_per_step
                self.gaps[hazard.end][Await(load.op, load.lead + steps, tile)] = Need(tile, tile)

    def choose_waits(self, hazards: list[_Hazard]) -> dict[_Hazard, int]:
        """Cover each copy with a wait, and return the first gap in which its data has landed.

        A wait is a pair: the last group that it lands, and its gap. Groups land in order, so it covers earlier ones.
        """
        if not hazards:
            return {}
        written = [
            (self.commits_before(place) - item.pending - 1, place + 1)
            for place, item in enumerate(self.step)
            if isinstance(item, Wait)
        ]
        wanted = [(self.commits_before(hazard.start), hazard.end) for hazard in hazards]
        if written:
            landing = self.by_group(written)
            wanted = [(group, gap) for group, gap in wanted if landing(group) > gap]
        derived = self.fewest_waits(
            (group, self.reusing_barrier(group, gap)) for group, gap in self.fewest_waits(wanted)
        )
        self.waits = {gap % self.size: Wait(self.commits_before(gap) - group - 1) for group, gap in derived}
        landing = self.by_group(written + derived)
        return {hazard: landing(self.commits_before(hazard.start)) for hazard in hazards}

    def place_waits(self, barriers: Mapping[_Hazard, int]) -> None:
        """Each copy relies on the last wait before its barrier. An earlier one would stall a prologue for nothing."""
        gaps = sorted(self.waits)
        for hazard, barrier in barriers.items():
            if (gap := self.latest(gaps, hazard.start + 1, barrier)) is not None:
                self.serve(gap, self.waits[gap % self.size], hazard)

    def by_group(self, waits: Iterable[tuple[int, int]]) -> _Earliest:
        return _Earliest(waits, len(self.commits), self.size)

    def fewest_waits(self, waits: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        return self.by_group(listed).decisive() if (listed := list(waits)) else []

    def reusing_barrier(self, group: int, gap: int) -> int:
        """A barrier that the user wrote after the group's commit is put to use, by waiting just before it."""
        steps, index = divmod(group, len(self.commits))
        barrier = self.latest(self.written_barriers, steps * self.size + self.commits[index], gap - 1)
        return gap if barrier is None else barrier

    def place_barriers(self, earliest: Mapping[_Hazard, int]) -> dict[_Hazard, int]:
        """Put a barrier in each hazard's stretch, from the gap in `earliest` to its end, and return where it stands."""
        found = {hazard: self.latest(self.written_barriers, gap, hazard.end - 1) for hazard, gap in earliest.items()}
        stretches = [(earliest[hazard], hazard.end) for hazard, position in found.items() if position is None]
        barriers = self.fewest_barriers(stretches) if stretches else []
        positions = {}
        for hazard, position in found.items():
            if position is None:
                position = self.latest(barriers, earliest[hazard], hazard.end)
                assert position is not None
                self.serve(position, Barrier(), hazard)
            positions[hazard] = position
        return positions

    def fewest_barriers(self, stretches: list[tuple[int, int]]) -> list[int]:
        """One must lie in the shortest stretch. Given that one, each of the rest is best put as late as it can be."""
        first_end = _Earliest(stretches, self.size, self.size)

        def starting_at(gap: int) -> list[int]:
            gaps = [gap]
            while (following := first_end(gaps[-1] + 1)) < gap + self.size:
                gaps.append(following)
            return gaps

        start, end = min(stretches, key=lambda stretch: stretch[1] - stretch[0])
        best = min(map(starting_at, range(end, max(start - 1, end - self.size), -1)), key=len)
        return sorted(gap % self.size for gap in best)

    def latest(self, places: Sequence[int], start: int, end: int) -> int | None:
        """The last position from `start` to `end` at which one of the sorted `places` of the step recurs."""
        if not places:
            return None
        steps, offset = divmod(end, self.size)
        index = bisect_right(places, offset) - 1
        position = places[index] + (steps - (index < 0)) * self.size
        return position if position >= start else None

    def commits_before(self, position: int) -> int:
        steps, offset = divmod(position, self.size)
        return steps * len(self.commits) + bisect_left(self.commits, offset)

    def serve(self, position: int, sync: Instruction, hazard: _Hazard) -> None:
        steps, gap = divmod(position, self.size)
        need = Need(*(tile - steps * self.tiles_per_step for tile in hazard.need))
        known = self.gaps[gap].get(sync, need)
        self.gaps[gap][sync] = Need(max(known.low, need.low), min(known.high, need.high))

    def result(self) -> Iterator[Placed]:
        for place, item in enumerate(self.step):
            syncs = sorted(self.gaps[place], key=lambda sync: isinstance(sync, Barrier))
            yield from (Placed(sync, self.gaps[place][sync]) for sync in syncs)
            yield Placed(item, Need(item.tile, item.tile) if isinstance(item, Run) else None)
