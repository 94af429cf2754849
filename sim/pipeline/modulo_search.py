"""The search for the least initiation interval (II).

A scheduler has two things to choose: the turns that ops take on the serial units, and the copies of each buffer. With
those fixed, the least II and the starts follow from longest paths. A loop that runs at some II also runs at any greater
one (put an idle cycle into every step), so the II can be bisected.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pipelens.sim.pipeline.buffers import Buffer
from pipelens.sim.pipeline.dependencies import copies_for, derive_edges
from pipelens.sim.pipeline.graph import LoopGraph
from pipelens.sim.pipeline.ordering import list_schedule
from pipelens.sim.pipeline.recurrence import Arc, arcs_of, least_ii, settle
from pipelens.sim.pipeline.solver import Budget, new_model
from pipelens.sim.pipeline.storage import Copies, Limit

if TYPE_CHECKING:
    from ortools.sat.python.cp_model import CpModel, IntVar

_MOST_TRIMMED_SINGLY = 64
"""Each buffer costs a few passes over the whole graph, so past this many they share one depth."""


class Choice(NamedTuple):
    """Turns and copies, and the least II that they allow."""

    ii: int
    turns: list[Arc]
    copies: Copies


class Search:
    """One graph's modulo scheduling problem."""

    def __init__(self, graph: LoopGraph, limits: Sequence[Limit]) -> None:
        self.graph, self.limits = graph, limits
        flow = graph.flow
        self.fixed = arcs_of(derive_edges(flow, None) if flow else graph.edges)
        self.reuses = [use for use in flow.overwrites if use.wraps and use.earlier != use.writer] if flow else []
        self.allowed: Copies = copies_for(flow, graph.depth_limit) if flow else {}
        """The most copies of each buffer that the depth allows."""
        self.most = dict(self.allowed)
        """The same within the limits, if no other buffer had more than one."""
        for _, sizes, most in limits:
            spare = most - sum(sizes.values())
            self.most.update({buffer: min(self.most[buffer], 1 + spare // size) for buffer, size in sizes.items()})
        self.bound = least_ii(graph.latencies, self.arcs(self.most), max([1, *graph.busy_cycles.values()])) or 1
        """No II is less. The search raises it as it proves more."""

    def arcs(self, copies: Copies) -> list[Arc]:
        """The dependencies, given those copies."""
        return self.fixed + [Arc(use.earlier, use.writer, use.distance(copies[use.buffer])) for use in self.reuses]

    def run(self, budget: Budget) -> Choice:
        """The best choice that the budget finds."""
        best = self._first_choice()
        floor = ii = self.bound
        while floor < best.ii and not budget.spent:
            found, finished = self._attempt(ii, budget, 1 if floor == best.ii - 1 else 1 / 3)
            if found:
                best = found
            else:
                floor = ii + 1
                self.bound = floor if finished else self.bound
            ii = (floor + best.ii - 1) // 2
        return best

    def fewest_copies(self, choice: Choice) -> Copies:
        """Take away every copy that the II does not need: from all buffers alike, and then from each."""
        copies = dict(choice.copies)
        groups = [[buffer] for buffer in copies] if len(copies) <= _MOST_TRIMMED_SINGLY else []
        for group in [list(copies), *groups]:

            def capped(cap: int, group: Iterable[Buffer] = group) -> Copies:
                return copies | {buffer: min(cap, copies[buffer]) for buffer in group}

            def keeps_ii(cap: int) -> bool:
                return not settle(self.graph.latencies, self.arcs(capped(cap)) + choice.turns, choice.ii).cycle

            caps = range(1, max((copies[buffer] for buffer in group), default=1))
            copies.update(capped(1 + bisect_left(caps, True, key=keeps_ii)))
        return copies

    def _first_choice(self) -> Choice:
        """Each unit runs one whole iteration after another, as written or as the list scheduler would."""
        copies = self._even_copies()
        choices = []
        for order in (self.graph.topological_order, list_schedule(self.graph).order):
            places = {op: place for place, op in enumerate(order)}
            choices.append(self._choice(self._turns([places[op] for op in range(len(order))], len(order)), copies))
        return min((choice for choice in choices if choice), key=lambda choice: choice.ii)

    def _even_copies(self) -> Copies:
        """Deal out copies in rounds while they fit."""
        copies = dict(self.most)
        for _, sizes, most in self.limits:
            copies.update(dict.fromkeys(sizes, 1))
            spare = most - sum(sizes.values())
            for count in range(2, max((self.most[buffer] for buffer in sizes), default=1) + 1):
                for buffer, size in sizes.items():
                    if count <= self.most[buffer] and size <= spare:
                        copies[buffer], spare = count, spare - size
        return copies

    def _turns(self, starts: Sequence[int], period: int) -> list[Arc]:
        """Chain each unit's ops into a ring, in the order in which they start within a step."""
        turns = []
        for ops in self.graph.units.values():
            ring = sorted(ops, key=lambda op: starts[op] % period)
            for place, op in enumerate(ring):
                before = ring[place - 1]
                turns.append(Arc(before, op, starts[before] // period - starts[op] // period + (place == 0)))
        return turns

    def _choice(self, turns: list[Arc], copies: Copies) -> Choice | None:
        ii = least_ii(self.graph.latencies, self.arcs(copies) + turns, self.bound)
        return Choice(ii, turns, copies) if ii else None

    def _attempt(self, ii: int, budget: Budget, share: float) -> tuple[Choice | None, bool]:
        """Ask CP-SAT for a schedule at this II. Also returns whether its answer is final."""
        latencies, model = self.graph.latencies, new_model()
        # Each op on a longest path adds its latency, and less than a step of waiting for its turn.
        steps = sum(latencies) // ii + sum(map(len, self.graph.units.values())) + 2
        starts = [model.new_int_var(-steps * ii, steps * ii, "") for _ in latencies]
        for producer, consumer, distance in self.fixed:
            model.add(starts[consumer] + ii * distance >= starts[producer] + latencies[producer])
        copies = self._add_copies(model)
        for use in self.reuses:
            reused_at = starts[use.writer] + ii * (copies[use.buffer] - use.age)
            model.add(reused_at >= starts[use.earlier] + latencies[use.earlier])
        self._add_units(model, starts, ii, steps)

        solver, found, finished = budget.solve(model, share)
        if not found:
            return None, finished
        turns = self._turns([solver.value(start) for start in starts], ii)
        return self._choice(turns, {buffer: solver.value(count) for buffer, count in copies.items()}), True

    def _add_copies(self, model: "CpModel") -> dict[Buffer, "IntVar"]:
        """More copies never hurt, so only a buffer under a limit has a choice."""
        tight = [limit for limit in self.limits if limit.used(self.most) > limit.most]
        free = {buffer for limit in tight for buffer in limit.sizes}
        copies = {
            buffer: model.new_int_var(1 if buffer in free else most, most, "") for buffer, most in self.most.items()
        }
        for _, sizes, most in tight:
            model.add(sum(size * copies[buffer] for buffer, size in sizes.items()) <= most)
        return copies

    def _add_units(self, model: "CpModel", starts: Sequence["IntVar"], ii: int, steps: int) -> None:
        """Keep each unit's ops apart, modulo the II.

        Shifting a schedule changes nothing, so the first unit's first op starts at 0, and none of that unit's ops
        spans two steps. Another unit's may, so they are laid out over two.
        """
        for number, ops in enumerate(self.graph.units.values()):
            if not number:
                model.add(starts[ops[0]] == 0)
            intervals = []
            for op in ops:
                latency = self.graph.latencies[op]
                offset = model.new_int_var(0, ii - 1 if number else ii - latency, "")
                model.add(starts[op] == ii * model.new_int_var(-steps, steps, "") + offset)
                shifts = (0, ii) if number else (0,)
                intervals += [model.new_fixed_size_interval_var(offset + shift, latency, "") for shift in shifts]
            model.add_no_overlap(intervals)
