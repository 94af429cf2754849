from dataclasses import replace

import numpy as np
import pytest

from pipelens.gpu.codegen import PHASES
from pipelens.gpu.measuring.measure import measure, summarise
from pipelens.gpu.measuring.timing import Workbench
from pipelens.gpu.runtime.spans import decode, record_type
from pipelens.sim.gemv.builtin import ring
from support.recordings import SMALL

OPENS, CLOSES = 1 << 30, 1 << 31


def launch(*blocks):
    """Each block is (SM, start, prologue, reduction), in nanoseconds, on a clock of 1 GHz."""
    records = np.zeros(len(blocks), record_type(4))
    for index, (sm, start, prologue, reduction) in enumerate(blocks):
        end = start + prologue + reduction
        marks = [(OPENS, start), (OPENS | CLOSES | 3, start + prologue), (CLOSES, end), (0, 0)]
        records[index] = (start, end, start, end, sm, 3, 0, 4, marks)
    return decode(records, PHASES)


def test_runs_are_summarised_on_the_busiest_sm():
    runs = [launch((0, 0, 100, 100), (5, 0, 200, 100), (5, 400, last, 100)) for last in (1000, 400, 600)]
    spans = summarise(runs, 2.0)
    assert spans.phases_us == {"prologue": 0.4, "reduction": 0.1}
    assert spans.run_spread_us == {"prologue": 0.3, "reduction": 0}
    assert (spans.kernel_us, spans.launch_gap_us, spans.sm_spread_us) == pytest.approx((1.1, 0.9, 0.9))
    assert spans.blocks == ((0, 0, 200, 100), (0, 400, 600, 100))


@pytest.mark.gpu
def test_a_kernel_is_measured_with_its_phases(ctx):
    measurement = measure(Workbench(ctx), ring(), SMALL, spans=True)
    assert len(measurement.times_us) == 9
    assert list(measurement.spans.phases_us) == ["prologue", "steady state", "epilogue", "reduction"]
    assert 0 < sum(measurement.spans.phases_us.values()) < measurement.spans.time_us


@pytest.mark.gpu
def test_emptying_l2_for_weights_that_stay_there_leaves_the_operands_whole(ctx):
    """`measure` checks the product, and would refuse one whose operands had been discarded."""
    bench = Workbench(ctx)
    for problem in (replace(SMALL, weights_in_l2=True), SMALL):
        assert len(measure(bench, ring(), problem).times_us) == 9
