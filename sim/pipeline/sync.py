"""Derives the waits and barriers of a steady step.

The steady state is treated as an endless sequence: position p + n * len(step) is instruction p, n steps later. A
hazard on LDS is a stretch of that sequence that must hold a wait, a barrier, or a wait and then a barrier. Each is
put as late as it can be, and dropped again if the others cover its hazards.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pipelens.sim.pipeline.buffers import Buffer, Route, Space
from pipelens.sim.pipeline.dataflow import Dataflow
from pipelens.sim.pipeline.program import Await, Barrier, Commit, Instruction, Run, Wait


class Purpose(NamedTuple):
    """A sync is needed in step s if `earlier` runs in step `s + earlier_step` and `later` in `s + later_step`."""

    earlier: Run
    earlier_step: int
    later: Run
    later_step: int


class Placed(NamedTuple):
    """An instruction of the steady step. A derived one has the purposes that it serves."""

    instruction: Instruction
    purposes: tuple[Purpose, ...] = ()


class _Hazard(NamedTuple):
    start: int
    end: int
    """Positions of the two ops; `end` lies in step 0."""
    route: Route | None
    """How the earlier op's write completes, if it is an asynchronous load."""


def add_sync(flow: Dataflow, copies: Mapping[Buffer, int], step: Sequence[Instruction]) -> list[Placed]:
    """Return `step` with the waits and barriers that it lacks."""
    planner = _Planner(step, flow.tiles_per_iteration)
    hazards = sorted(set(planner.hazards(flow, copies)), key=lambda hazard: (hazard.end, -hazard.start))
    planner.place_awaits([hazard for hazard in hazards if hazard.route is Route.BULK])
    landed = planner.place_waits([hazard for hazard in hazards if hazard.route is Route.COPY])
    planner.place_barriers(landed | {hazard: hazard.start + 1 for hazard in hazards if hazard.route is None})
    return planner.result()


class _Planner:
    """Derived instructions go in *gaps*: gap p lies just before instruction p, and holds waits and then a barrier."""

    def __init__(self, step: Sequence[Instruction], tiles_per_step: int) -> None:
        self.step, self.size, self.tiles_per_step = step, len(step), tiles_per_step
        self.commits = [place for place, item in enumerate(step) if isinstance(item, Commit)]
        self.written_barriers = [place for place, item in enumerate(step) if isinstance(item, Barrier)]
        self.gaps: dict[int, dict[Instruction, list[Purpose]]] = defaultdict(lambda: defaultdict(list))

    def hazards(self, flow: Dataflow, copies: Mapping[Buffer, int]) -> Iterator[_Hazard]:
        runs = {item.op: (place, item) for place, item in enumerate(self.step) if isinstance(item, Run)}

        def between(earlier: int, later: int, distance: int) -> _Hazard:
            (start, first), (end, second) = runs[earlier], runs[later]
            return _Hazard(start - (distance + first.lead - second.lead) * self.size, end, flow.effects[earlier].route)

        for reader, sources in enumerate(flow.sources):
            yield from (between(s.producer, reader, s.distance) for s in sources if s.access.buffer.space is Space.LDS)
        # A write that nothing reads must land before the next one; any other has landed before it was read.
        read = {source.producer for sources in flow.sources for source in sources}
        for hazard in flow.overwrites:
            if hazard.buffer.space is Space.LDS and (hazard.after_read or hazard.earlier not in read):
                yield between(hazard.earlier, hazard.writer, hazard.distance(copies[hazard.buffer]))

    def place_awaits(self, hazards: list[_Hazard]) -> None:
        first_use: dict[int, _Hazard] = {}
        for hazard in sorted(hazards, key=lambda hazard: hazard.end - hazard.start):
            first = first_use.setdefault(hazard.start % self.size, hazard)
            load, steps = self.run_at(first.start), first.start // self.size
            gap = hazard.start - first.start + first.end
            self.serve(gap, Await(load.op, load.lead + steps, load.tile + steps * self.tiles_per_step), hazard)

    def place_waits(self, hazards: list[_Hazard]) -> dict[_Hazard, int]:
        """Cover each copy with a wait, and return the first gap in which its data has landed."""
        waits = {place: item.pending for place, item in enumerate(self.step) if isinstance(item, Wait)}
        written = set(waits)
        for hazard in hazards:
            if self.covering_wait(hazard, waits) is None:
                # A barrier that the user wrote is reused, by waiting just before it.
                gap = self.latest(self.written_barriers, hazard.start + 2, hazard.end)
                gap = hazard.end if gap is None else gap
                pending = self.commits_before(gap) - self.commits_before(hazard.start) - 1
                waits[gap % self.size] = min(pending, waits.get(gap % self.size, pending))
        for gap in sorted(set(waits) - written):
            others = {place: pending for place, pending in waits.items() if place != gap}
            suspects = (
                hazard for hazard in hazards if (gap - hazard.start - 1) % self.size < hazard.end - hazard.start
            )
            if all(self.covering_wait(hazard, others) is not None for hazard in suspects):
                waits = others
        landed = {}
        for hazard in hazards:
            covered_at = self.covering_wait(hazard, waits)
            assert covered_at is not None
            wait = Wait(waits[covered_at % self.size])
            as_written = self.step[covered_at % self.size] == wait
            if not as_written:
                self.serve(covered_at, wait, hazard)
            landed[hazard] = covered_at + as_written
        return landed

    def covering_wait(self, hazard: _Hazard, waits: Mapping[int, int]) -> int | None:
        """The first position, not after the hazard's end, of a wait that leaves its copy no longer pending."""
        group = self.commits_before(hazard.start)
        found = None
        for place, pending in waits.items():
            steps = -((self.commits_before(place) - group - pending - 1) // len(self.commits))
            position = place + steps * self.size
            if position <= hazard.end and (found is None or position < found):
                found = position
        return found

    def place_barriers(self, earliest: Mapping[_Hazard, int]) -> None:
        """Put a barrier in each hazard's stretch, which runs from the gap in `earliest` to the one before its end."""
        open_hazards = [h for h in earliest if self.latest(self.written_barriers, earliest[h], h.end - 1) is None]
        open_hazards.sort(key=lambda hazard: (hazard.end, -earliest[hazard]))
        barriers: list[int] = []
        for hazard in open_hazards:
            if self.latest(barriers, earliest[hazard], hazard.end) is None:
                barriers.append(hazard.end)
        for gap in list(barriers):
            others = [other for other in barriers if other != gap]
            if all(self.latest(others, earliest[hazard], hazard.end) is not None for hazard in open_hazards):
                barriers = others
        for hazard in open_hazards:
            position = self.latest(barriers, earliest[hazard], hazard.end)
            assert position is not None
            self.serve(position, Barrier(), hazard)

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

    def run_at(self, position: int) -> Run:
        instruction = self.step[position % self.size]
        assert isinstance(instruction, Run)
        return instruction

    def serve(self, position: int, sync: Instruction, hazard: _Hazard) -> None:
        steps, gap = divmod(position, self.size)
        earlier, later = self.run_at(hazard.start), self.run_at(hazard.end)
        self.gaps[gap][sync].append(Purpose(earlier, hazard.start // self.size - steps, later, -steps))

    def result(self) -> list[Placed]:
        placed = []
        for place, instruction in enumerate(self.step):
            placed += [Placed(sync, tuple(purposes)) for sync, purposes in self.gaps[place].items()]
            placed.append(Placed(instruction))
        return placed
