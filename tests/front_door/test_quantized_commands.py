"""The commands on quantised weights, with no GPU."""

import pytest

from pipelens import simulate, tune, validate
from pipelens.sim.gemv.builtin import PACKED_BUILTIN, packed_folded
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.machine import load_machine
from pipelens.sim.recordings.suites import trials_of
from pipelens.sim.tuning.candidates import variations
from support.commands import refusal, run

N, K = 8192, 8192


@pytest.mark.parametrize(("format", "bits"), [("int4", 4.125), ("int8", 8.125), ("fp8-block", 8.25), ("mxfp4", 4.25)])
def test_one_row_takes_a_little_longer_than_reading_the_codes_and_scales(format, bits):
    reading_us = N * K * bits / 8 / load_machine("h100").dram.bandwidth_gb_s / 1e3
    assert reading_us < simulate("packed-ring", (1, N, K), dtype=format).time_us < 1.5 * reading_us


@pytest.mark.parametrize(
    ("m", "machine", "name"),
    [
        (1, "h100", "packed-folded"),
        (8, "h100", "packed-ring"),
        (64, "h100", "packed-wgmma"),
        (8, "a100", "packed-direct"),
    ],
)
def test_tune_picks_the_body_that_suits(m, machine, name):
    assert tune((m, 1024, 1024), machine=machine, dtype="int4", jobs=1).best.schedule.name == name


@pytest.mark.parametrize(("m", "tile_m", "name"), [(1, 8, "packed-ring"), (4, 4, "packed-folded")])
def test_tune_ranks_the_body_that_can_run_with_a_given_tile_m(m, tile_m, name):
    result = tune((m, 1024, 1024), dtype="int4", tiling={"tile_m": tile_m}, jobs=1)
    assert {candidate.schedule.name for candidate in result.candidates} == {name}


def test_the_variations_of_a_folded_body_include_what_gemv_gpu_would_pick():
    tried = variations(packed_folded(), Problem.of((2, 4096, 4096), "int4"), load_machine("h100"))
    assert "packed-folded depth=1 rows=16 threads=256 tile_k=2048 tile_m=2" in map(str, tried)


def test_a_tuned_schedule_file_dequantises_too(tmp_path):
    file = tmp_path / "best.py"
    run("tune", "packed-ring", "--shape", "8,256,1024", "--dtype", "mxfp4", "--depth", "2", "--out", file)
    assert "DEQUANTIZE(B, S -> W)" in run("simulate", file, "--dtype", "mxfp4").stdout


@pytest.mark.parametrize("name", PACKED_BUILTIN)
def test_validate_gives_such_a_body_quantised_cases(name):
    result = validate(name, (3, 40, 64), dtypes="int8")
    assert result.cases
    assert not result.failed


def test_a_body_and_a_type_that_do_not_fit_are_refused():
    assert "use packed-folded, packed-ring" in refusal("simulate", "ring", "--dtype", "int4")
    assert "give the type int4" in refusal("simulate", "packed-ring")
    assert "stored (N, K)" in refusal("simulate", "packed-ring", "--dtype", "int4", "--layout", "kn")


def test_the_suite_has_every_format_on_a_given_shape():
    assert [trial.problem.b_dtype for trial in trials_of("quantized", [(2, 64, 64)])] == [
        *("int4", "int8", "fp8-block", "mxfp4")
    ]
