"""A ranking of schedules, and its explanation."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from pipelens.sim.launches import (
    AnyProblem,
    Tunable,
    predict_on,
    race_to_fear,
    saved_problem,
)
from pipelens.sim.machine import Machine
from pipelens.sim.recordings.programs import stored
from pipelens.sim.tuning.saved import RESULT_VERSION, saved_candidate
from pipelens.sim.tuning.schedule_file import schedule_text
from pipelens.sim.tuning.search import TIE
from pipelens.sim.views.bottleneck import Bottleneck
from pipelens.sim.views.report import Part, Table, as_html, as_text
from pipelens.sim.views.result import Simulation, speed_text
from pipelens.sim.views.trust import Trust
from pipelens.timeline.files import atomic_write

_SHOWN = 10
_FIGURES = ("lds_bytes", "occupancy", "registers", "tflops")
_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Prediction:
    """The part of a simulation that a ranking needs."""

    time_us: float
    bound_us: float
    bound_by: str
    tflops: float | None
    occupancy: int
    registers: int | None
    lds_bytes: int
    pressure: Mapping[str, float]
    facts: Mapping[str, str]
    shares_us: Mapping[str, float]
    """The time, split as a block's life is: into its waits and its own instructions."""
    warnings: tuple[str, ...]
    trust: Trust
    diagnose: Callable[[], Bottleneck] | None = field(default=None, repr=False, compare=False)
    """Set once the prediction is back from its worker."""

    @classmethod
    def of(cls, run: Simulation) -> Self:
        """Keep that part of `run`."""
        life = sum(run.phases_us.values())
        parts = {f"waiting for {cause}": time for cause, time in run.stalls_us.items()}
        parts["instructions"] = life - sum(run.stalls_us.values())
        shares = {cause: run.time_us * time / life for cause, time in parts.items()}
        kept = {
            each.name: getattr(run, each.name) for each in fields(cls) if each.name not in ("shares_us", "diagnose")
        }
        return cls(shares_us=shares, **kept)

    @cached_property
    def diagnosis(self) -> Bottleneck:
        """It takes a few more predictions, so it is found only for the candidates that are shown."""
        assert self.diagnose
        return self.diagnose()

    @property
    def bottleneck(self) -> str:
        """As a Simulation's."""
        return str(self.diagnosis)


@dataclass(frozen=True)
class Candidate:
    """A schedule, which can go straight to `gemv_gpu`, or a kernel; and its time."""

    schedule: Tunable
    prediction: Prediction
    measured_us: float | None = None
    """Its time on this process's GPU, if it was confirmed."""

    @property
    def simulated_us(self) -> float:
        """The predicted interval between launches."""
        return self.prediction.time_us

    @property
    def stages(self) -> int:
        """The depth of its deepest ring."""
        return max(self.schedule.depth.values(), default=1)

    @property
    def label(self) -> str:
        """Its name and settings, but for a depth that `stages` tells."""
        return " ".join(_words(self))


@dataclass(frozen=True, repr=False)
class Tuning:
    """Schedules ranked for one problem."""

    problem: AnyProblem
    machine: Machine
    candidates: Sequence[Candidate]
    """Best first, by simulated time."""
    refused: int
    """How many more cannot serve the problem on the machine, or have a race."""
    measured_on: str | None = None
    """The card that confirmed the first few."""
    notes: Sequence[str] = ()
    """What was ranked in place of what was asked, and why."""
    favourite: int = 0
    """The candidate that wins unless some are measured: a tie goes to the one that `gemv_gpu` prefers."""

    @property
    def best(self) -> Candidate:
        """The fastest of the candidates that were measured or, if none was, the favourite."""
        measured = [candidate for candidate in self.candidates if candidate.measured_us]
        return min(measured, key=lambda candidate: candidate.measured_us or 0, default=self.candidates[self.favourite])

    def time_by_depth(self) -> dict[int, float]:
        """The simulated time of the winner's body and tiling, at each depth that fits."""
        schedule, times = self.best.schedule, {}
        for depth in sorted({*_DEPTHS, *schedule.depth.values()}):
            with suppress(ValueError):
                deeper = schedule if depth == self.best.stages else schedule.replace(depth=depth)
                if not race_to_fear(deeper, self.problem):
                    times[max(deeper.depth.values(), default=1)] = predict_on(deeper, self.problem, self.machine)
        return times

    def save_schedule(self, path: str | os.PathLike[str]) -> None:
        """Write the winner as a Python file that defines `schedule`, which every command takes."""
        best = self.best
        comment = f"The fastest for {self.problem}: {best.simulated_us:.2f} us, simulated on {self.machine.label}."
        with atomic_write(path) as temporary:
            temporary.write_text(schedule_text(best.schedule, comment), encoding="utf-8")

    def verdict(self, candidate: Candidate) -> str:
        """What limits a candidate and, unless it simulates fastest, why it loses."""
        first, own = self.candidates[0].prediction, candidate.prediction
        if candidate is self.candidates[0]:
            return f"limited by {own.bottleneck}"
        if own.time_us <= (1 + TIE) * first.time_us:
            preferred = candidate is self.candidates[self.favourite]
            return f"a tie, within {TIE:.0%}" + ", and gemv_gpu prefers it" * preferred
        if set(own.diagnosis.causes).isdisjoint(first.diagnosis.causes):
            return f"limited instead by {own.bottleneck}"
        cause = max(own.shares_us, key=lambda cause: own.shares_us[cause] - first.shares_us.get(cause, 0))
        return f"spends more on {cause}" + (f", in {own.facts['waves']} waves" if "waves" in own.facts else "")

    def to_dict(self, top: int | None = None) -> dict[str, Any]:
        """The result as JSON types, with the `top` candidates. `rebuild_schedule` reads it."""
        return {
            "version": RESULT_VERSION,
            "problem": saved_problem(self.problem),
            "machine": self.machine.name,
            "calibrated": self.machine.calibrated,
            "bound_us": self.candidates[0].prediction.bound_us,
            "ranked": len(self.candidates),
            "refused": self.refused,
            "notes": list(self.notes),
            "measured_source": "live" if self.measured_on else None,
            "measured_on": self.measured_on,
            "best": self._top(top).index(self.best),
            "candidates": [
                {
                    "description": str(candidate.schedule),
                    "simulated_us": candidate.simulated_us,
                    "measured_us": candidate.measured_us,
                    "stages": candidate.stages,
                    **{name: getattr(candidate.prediction, name) for name in _FIGURES},
                    "bottleneck": candidate.prediction.bottleneck,
                    "trust": candidate.prediction.trust.to_dict(),
                    "verdict": self.verdict(candidate),
                    **saved_candidate(stored(candidate.schedule)),
                }
                for candidate in self._top(top)
            ],
        }

    def text(self, top: int = _SHOWN) -> str:
        """The report, with the `top` candidates."""
        return as_text(self._parts(top))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return as_html(self._parts(_SHOWN))

    def _top(self, top: int | None) -> list[Candidate]:
        shown = {*range(len(self.candidates) if top is None else top), self.favourite}
        return [candidate for place, candidate in enumerate(self.candidates) if place in shown or candidate.measured_us]

    def _parts(self, top: int) -> Iterator[Part]:
        machine = self.machine.label
        times = "simulated us", *["measured us"] * bool(self.measured_on)
        headings = ["", "schedule", "stages", "LDS KiB", "occupancy", *times, "slower by", "why"]
        title = f"{len(self.candidates)} schedules for {self.problem}, simulated on {machine}"
        title += f"; {self.refused} more do not fit or have a race" if self.refused else ""
        yield from self.notes
        shown = self._top(top)
        shared = _shared_words(shown)
        title += f"\nThose below all have: {' '.join(shared)}" if shared else ""
        yield Table(title, headings, [self._row(candidate, shared) for candidate in shown])
        if self.measured_on:
            yield f"The measured times are live, on {self.measured_on}. The winner is the fastest of them."
        best, won = self.best, self.best.prediction
        busy = sorted(won.pressure.items(), key=lambda item: -item[1])[:3]
        rows = [
            ("simulated time", f"{won.time_us:.2f} us, beside a bound of {won.bound_us:.2f} us, set by {won.bound_by}"),
            *won.trust.rows(),
            *([("speed", speed_text(won.tflops))] if won.tflops else []),
            ("bottleneck", won.bottleneck),
            ("busy", ", ".join(f"{resource} {share:.0%}" for resource, share in busy)),
            *won.facts.items(),
        ]
        yield Table(f"The winner: {best.schedule}", (), rows)
        firsts = {candidate.schedule.name: candidate for candidate in reversed(self.candidates)}
        others = sorted((c for name, c in firsts.items() if name != best.schedule.name), key=self.candidates.index)
        if others:
            yield Table("The best of each other body", headings, list(map(self._row, others)))

    def _row(self, candidate: Candidate, left_out: Collection[str] = ()) -> list[object]:
        place = self.candidates.index(candidate) + 1
        measured = [f"{candidate.measured_us:.2f}" if candidate.measured_us else ""] * bool(self.measured_on)
        slower = f"{candidate.simulated_us / self.candidates[0].simulated_us - 1:.1%}"
        label = " ".join(word for word in _words(candidate) if word not in left_out) or candidate.schedule.name
        block = candidate.stages, f"{candidate.prediction.lds_bytes / 1024:.0f}", candidate.prediction.occupancy
        return [place, label, *block, f"{candidate.simulated_us:.2f}", *measured, slower, self.verdict(candidate)]


def _words(candidate: Candidate) -> list[str]:
    """Its name and its settings, but for a depth that the column of stages tells."""
    name = candidate.schedule.name
    settings = str(candidate.schedule).removeprefix(name).split()
    return [name, *(word for word in settings if word != f"depth={candidate.stages}")]


def _shared_words(candidates: Sequence[Candidate]) -> list[str]:
    """What several candidates have in common, which their rows leave out."""
    first, *others = map(_words, candidates)
    return [word for word in first if others and all(word in words for words in others)]
