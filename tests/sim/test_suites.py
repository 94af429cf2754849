from collections import Counter
from pathlib import Path

import pytest

from pipelens import GEMVAlgorithm, Op
from pipelens.sim.gemv.builtin import BUILTIN
from pipelens.sim.gemv.loading import load_gemv_schedule
from pipelens.sim.gemv.problem import ELEMENT_BYTES
from pipelens.sim.launches import first_race
from pipelens.sim.recordings import suites
from pipelens.sim.recordings.body_draws import RANDOM_BODIES
from pipelens.sim.recordings.draws import FAMILIES, design_ring, draw_case
from pipelens.sim.recordings.programs import fingerprint
from pipelens.sim.recordings.recording import load_recording
from pipelens.sim.recordings.suites import TEN_SHAPES, trials_of
from support.recordings import SMALL


def test_the_suites_share_no_shape():
    pools = suites._development_weights(), suites._held_out_weights(), suites._tuning_problems()
    shapes = [*TEN_SHAPES, *((each.n, each.k) for pool in pools for each in pool)]
    assert len(set(shapes)) == len(shapes)
    sizes = [weights.n * weights.k * ELEMENT_BYTES[weights.dtype] for weights in pools[1]]
    assert 1e6 <= min(sizes) < 1.5e6
    assert 7e8 < max(sizes) <= 1e9


def test_every_variant_and_built_in_is_drawn_and_a_seed_repeats():
    assert {family.name for family in FAMILIES} >= {*BUILTIN, *GEMVAlgorithm.__members__}
    pool = suites._held_out_weights()
    for family in FAMILIES:
        (first, problem), (second, again) = (draw_case("seed", family, pool) for _ in range(2))
        assert (fingerprint(first, problem), problem) == (fingerprint(second, again), again)


def test_the_mixed_suite_has_no_shape_that_a_shipped_recording_has():
    pool, layers = suites._mixed_held_out_shapes()
    names = ("development", "held-out", "tuning", "speed", "gemm", "gemm-held-out", "gemm-tuning", "quantized")
    names += ("bodies-development", "quantized-development", "quantized-held-out")
    names += ("gemm-development", "mixed-development", "tuning-development")
    recorded = {tuple(case.problem.shape[1:]) for name in names for case in load_recording(f"h100-{name}").cases}
    assert recorded.isdisjoint([*layers, *((weights.n, weights.k) for weights in pool)])


def test_random_bodies_mix_routes_and_depths_and_have_no_race():
    pool = suites._development_weights()
    cases = [draw_case(f"seed {number}", RANDOM_BODIES, pool) for number in range(24)]
    assert not any(first_race(*case) for case in cases)
    tags = [[{op.tag for op in schedule.ops if op.channel == channel} for channel in (0, 1)] for schedule, _ in cases]
    for operand in zip(*tags, strict=True):
        assert set().union(*operand) == {Op.LOAD_REG, Op.STORE_LDS, Op.LOAD_LDS, Op.LOAD_BULK, Op.FRAG}
    assert sum(a != b for a, b in tags) > len(cases) / 2
    assert sum(len(set(schedule.depth.values())) > 1 for schedule, _ in cases) > len(cases) / 2


def test_each_tuning_shape_has_fifty_candidates():
    assert min(Counter(trial.problem for trial in trials_of("tuning")).values()) >= 50


def test_the_compared_example_is_the_example_file():
    example = load_gemv_schedule(Path(__file__).parents[2] / "examples" / "design_ring.py")
    assert fingerprint(design_ring(), SMALL) == fingerprint(example, SMALL)


def test_fp8_speed_is_judged_only_on_large_weights():
    trials = trials_of("speed", [(1, 4096, 4096), (1, 8192, 8192)])
    assert {trial.problem.n for trial in trials if trial.problem.b_dtype == "fp8"} == {8192}


@pytest.mark.parametrize("arguments", [("tenn",), ("held-out", [(1, 8, 8)]), ("speed", [], [design_ring()])])
def test_options_that_a_suite_would_ignore_are_refused(arguments):
    with pytest.raises(ValueError, match="suite"):
        trials_of(*arguments)
