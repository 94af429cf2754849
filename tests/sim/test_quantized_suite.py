import runpy
from itertools import islice
from pathlib import Path

import pytest

from pipelens.sim.gemv.builtin import PACKED_BUILTIN
from pipelens.sim.gemv.packing import CODE_TYPES
from pipelens.sim.recordings import quantized_suite
from pipelens.sim.recordings.accuracy import judge
from pipelens.sim.recordings.recording import load_recording
from pipelens.sim.recordings.speeds import SpeedReport
from support.machines import H100
from support.recordings import case


@pytest.fixture(scope="module")
def first_turn():
    return list(islice(quantized_suite.held_out_trials(), 24))


def test_every_body_meets_every_format_on_layers_that_nothing_was_developed_on(first_turn):
    seen = {(trial.schedule.name, trial.problem.b_dtype) for trial in first_turn}
    assert seen == {(body, format) for body in PACKED_BUILTIN for format in CODE_TYPES}
    assert not set(quantized_suite.held_out_layers()) & {
        *quantized_suite.SEVEN_LAYERS,
        *quantized_suite.development_layers(),
    }


def test_a_case_repeats_is_stored_whole_and_is_simulated(first_turn):
    assert next(quantized_suite.held_out_trials()).problem == first_turn[0].problem
    for trial in first_turn[::7]:
        stored = case(1, trial.problem, trial.schedule)
        assert stored.problem.build() == trial.problem
        assert (judged := judge(H100, stored)).predicted_us > judged.roofline_us


def test_the_published_shares_of_a_bare_read_are_those_of_the_recording():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "speed_targets.py"))
    speeds = {name: speed for name, _, speed, _ in script["figures"](SpeedReport(load_recording("h100-quantized")))}
    published = {"int4": 0.937, "int8": 0.969, "fp8-block": 0.987, "mxfp4": 0.911}
    assert {format: round(speeds[f"{format}, M = 1, over bare read"], 3) for format in CODE_TYPES} == published
