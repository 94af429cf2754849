"""A quick guard on the error that docs/results.md publishes: every fifth case of the held-out recordings."""

import pytest

from pipelens.sim.costs import machine_code
from pipelens.sim.costs.gemv import loop_code
from pipelens.sim.recordings.accuracy import assess
from pipelens.sim.recordings.recording import Recording, load_recording

GEMVS, GEMMS = "h100-held-out", "h100-gemm-held-out"
SAMPLE_ERROR_PERCENT = {GEMVS: 6.13, GEMMS: 4.43}
"""Each sample's mean error. Change it only together with the figures of docs/results.md."""
ALLOWED_POINTS = 0.5


def mean_error_percent(name):
    recording = load_recording(name)
    result = assess(Recording(recording.header, recording.cases[::5], ()), jobs=1)
    assert not result.left_out, "a case that is left out flatters the error: if it is stale, record the suite again"
    return result.to_dict()["mape_percent"]


@pytest.mark.parametrize("name", [GEMVS, GEMMS])
def test_the_error_is_as_published(name):
    error, published = mean_error_percent(name), SAMPLE_ERROR_PERCENT[name]
    assert error < published + ALLOWED_POINTS, "the simulator has become less accurate"
    assert error > published - ALLOWED_POINTS, "it has become more accurate: guard the new figure"


def test_the_guard_notices_code_sizes_that_are_half_as_large_again(monkeypatch):
    for table in (machine_code, loop_code):
        for name, size in list(vars(table).items()):
            if isinstance(size, machine_code.Code):
                monkeypatch.setattr(table, name, machine_code.Code(*(1.5 * figure for figure in size)))
    assert mean_error_percent(GEMVS) > SAMPLE_ERROR_PERCENT[GEMVS] + ALLOWED_POINTS
