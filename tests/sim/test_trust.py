"""A report quotes the held-out error of its own kind of kernel, and warns where the recordings are silent."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec import structs

from pipelens import KOffsetKind, Op, PDLLevel, PipelineBody, Schedule, Tiling, compare, simulate, tune
from pipelens.sim.gemv.builtin import direct, multistage, ring
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.launches import simulate_on
from pipelens.sim.recordings.recording import load_recording
from pipelens.sim.simulator import predict_us
from pipelens.sim.trust.evidence import Errors, load_evidence
from support.commands import EXAMPLES, run_json
from support.machines import H100

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "trust_table.py")))
A, B = 0, 1
LAYER, SMALL_GEMM = (1, 4096, 4096), (128, 1024, 1024)
OUT_OF_DATE = "sim/trust/evidence.json is out of date: run python benchmarks/trust_table.py, and update docs/trust.md"


def body(*steps):
    with PipelineBody() as b:
        for method, op, *channel in steps:
            getattr(b, method)(op, **({"ch": channel[0]} if channel else {}))
    return b.done()


@pytest.mark.parametrize("name", script.HELD_OUT)
def test_the_table_is_what_the_recordings_and_the_model_give_today(name):
    recording, evidence = load_recording(name), load_evidence()
    assert sorted(evidence.recordings) == script.HELD_OUT, OUT_OF_DATE
    now, then = script.source_of(recording), evidence.recordings[name]
    assert now.digest == then.digest, OUT_OF_DATE
    assert now.probes == [(kind, pytest.approx(time_us, rel=0.002)) for kind, time_us in then.probes], OUT_OF_DATE


def test_the_manual_quotes_the_table():
    page = (EXAMPLES.parent / "docs" / "trust.md").read_text(encoding="utf-8")
    for card in load_evidence().cards.values():
        for kind, errors in card.kinds.items():
            cases, *percents = structs.astuple(errors)
            assert f"| `{card.machine}` | {kind} | {cases} | {' | '.join(f'{each}%' for each in percents)} |" in page


def test_a_kinds_figures_are_its_own_cases_mean_ninth_decile_and_worst():
    errors = 1, 2, 3, 4, 5, 6, 7, 8, 9, 55
    cases = [script.Found("tens", 1, error, "f", {"M": error}, {"depth": 4}, "y", {"a"}) for error in errors]
    card = script.summarise("h100", [*cases, script.Found("one", 1, 30, "f", {"M": 99}, {"depth": 2}, "x", {"b"})])
    assert card.kinds == {"tens": Errors(10, 10.0, 9.0, 55.0), "one": Errors(1, 30.0, 30.0, 30.0)}
    assert structs.astuple(card.families["f"]) == ({"M": (1, 99)}, {"depth": (2, 4)}, ["x", "y"], ["a", "b"])


@pytest.mark.parametrize(
    ("schedule", "shape", "options", "kind"),
    [
        ("direct", (1, 8192, 8192), {}, "GEMVs that DRAM limits"),
        ("ring", LAYER, {"depth": 1}, "GEMVs that latency limits"),
        ("direct", (16, 4096, 4096), {"dtype": "fp8", "tiling": {"tile_m": 8}}, "GEMVs that an SM or L2 limits"),
        ("multistage", SMALL_GEMM, {}, "multistage GEMMs"),
        (EXAMPLES / "producer_consumer.py", SMALL_GEMM, {}, "producer-consumer GEMMs"),
        (EXAMPLES / "tutorial.py", LAYER, {}, "GEMVs that latency limits"),
    ],
)
def test_a_recorded_kind_gets_its_own_error_and_no_warning(schedule, shape, options, kind):
    trust, errors = simulate(schedule, shape, **options).trust, load_evidence().cards[H100.card].kinds[kind]
    assert (trust.kind, trust.cases, trust.warnings) == (kind, errors.cases, ())
    assert trust.mean_error_percent == errors.mean_error_percent


def test_each_card_has_its_own_errors():
    on_h100, on_h200 = (simulate("direct", LAYER, machine).trust for machine in ("h100", "h200"))
    assert on_h100.cases != on_h200.cases > 0
    assert on_h200.warnings == ()


WGMMA_BY_ALL = body(("load", Op.LOAD_LDS, A), ("load", Op.LOAD_LDS, B), ("compute", Op.WGMMA))
FEWER_SMS = structs.replace(H100, sm=structs.replace(H100.sm, count=114))
MISNAMED = Schedule(WGMMA_BY_ALL, Tiling(128, 128, 64, tile_m=64), 3, name="producer-consumer")


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (("ring", LAYER, "a100"), {}, "no prediction has been checked against .*A100.*uncalibrated"),
        (("ring", LAYER, FEWER_SMS), {}, "no prediction has been checked against .*H100.* with 114 SMs"),
        ((MISNAMED, SMALL_GEMM, "h200"), {}, "no held-out times of GEMMs that .* were recorded on .*H200"),
        ((MISNAMED, SMALL_GEMM), {}, "no held-out times of GEMMs that are neither"),
        ((EXAMPLES / "attention.py", "head=1,q=128,kv=256,d=64"), {}, "the error for a Kernel is unknown"),
        ((EXAMPLES / "upstream_ping_pong.py",), {}, "a bare body's time"),
    ],
)
def test_with_no_evidence_there_is_no_figure(arguments, options, said):
    run = simulate(*arguments, **options)
    assert (run.trust.cases, run.trust.mean_error_percent, str(run.trust)) == (0, None, "unknown")
    assert len(run.trust.warnings) == 1
    assert re.search(said, run.trust.warnings[0])


FASTER = structs.replace(H100, dram=structs.replace(H100.dram, bandwidth_gb_s=4000.0))
with PipelineBody() as b:
    for stage, route, k in ((0, Op.LOAD_LDS, KOffsetKind.K0), (1, Op.LOAD_BULK, KOffsetKind.K1)):
        b.load(route, ch=A, stage=stage, k=k)
        b.load(Op.LOAD_REG, ch=B, stage=stage, k=k)
        b.frag(Op.FRAG, ch=A, stage=stage)
        b.compute(Op.FMA, stage=stage)
    TWO_ROUTES = Schedule(b.done(), Tiling(8, 256, 512))
FIRST, SECOND, *REST = multistage().ops
SWAPPED = Schedule([SECOND, FIRST, *REST], multistage().tiling, 4)


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (("ring", LAYER, FASTER), {}, "differs from the shipped h100"),
        (("ring", LAYER, structs.replace(H100, calibrated=False)), {}, "is uncalibrated"),
        (("ring", (1, 8192, 128)), {}, "K is 128, far outside"),
        (("multistage", (40_000, 1024, 1024)), {}, "M is 40,000, far outside"),
        (("multistage", SMALL_GEMM), {"weights_in_l2": True}, "GEMMs has its weights in L2"),
        ((TWO_ROUTES, LAYER), {}, "has A copied asynchronously and copied in bulk, with B loaded into registers"),
        ((SWAPPED, SMALL_GEMM), {}, "GEMMs has these ops in this order"),
        ((EXAMPLES / "producer_consumer_by_hand.py", SMALL_GEMM), {}, "synchronisation that was written by hand"),
        (("direct", (2, 4096, 4100)), {}, "rows of A that are not aligned to 16 bytes"),
        (("ring", LAYER), {"depth": 20}, "depth is 20, but 1 to 16"),
        (("multistage", SMALL_GEMM), {"tiling": {"split_k": 8}}, "split_k is 8, but 1 to 4"),
        (("multistage", SMALL_GEMM), {"tiling": {"persistent": True}}, "multistage GEMMs has persistent blocks"),
        (("ring", LAYER), {"pdl_level": PDLLevel.NO_WAIT_OVERLAP_AT_END}, "the PDL level NO_WAIT_OVERLAP_AT_END"),
        (("direct", LAYER), {"depth": 4, "tiling": {"threads": 1024, "rows": 32, "tile_k": 256}}, "may spill"),
        (("multistage", SMALL_GEMM), {"tiling": {"threads": 128, "rows": 192, "tile_m": 128}}, "may spill"),
    ],
)
def test_a_launch_that_is_unlike_the_recorded_ones_keeps_the_figure_with_a_warning(arguments, options, said):
    trust = simulate(*arguments, **options).trust
    assert trust.cases
    assert [said in warning for warning in trust.warnings] == [True]


def test_a_copy_of_a_shipped_machine_is_no_edit():
    assert simulate("ring", LAYER, structs.replace(H100, name="mine")).trust.warnings == ()


def test_the_number_of_slices_makes_no_new_body():
    assert simulate(direct(slices=4), LAYER).trust.warnings == ()


def test_a_gemv_with_recorded_routes_is_no_new_body_in_another_order():
    steps = [step for ch in (A, B) for step in (("load", Op.LOAD_LDS, ch), ("frag", Op.FRAG, ch))]
    assert simulate(Schedule(body(*steps, ("compute", Op.FMA)), ring().tiling, 4), LAYER).trust.warnings == ()


def test_a_fusion_has_no_evidence():
    (warning,) = simulate_on(ring(), Problem.of(LAYER, fusion="bias"), H100).trust.warnings
    assert "has a fusion" in warning


def test_trust_never_changes_the_time():
    assert simulate("ring", (1, 8192, 128)).time_us == predict_us(ring(), Problem(1, 8192, 128), H100)


def test_every_report_has_the_error_and_the_warnings():
    shape = 1, 4096, 256
    run = simulate("ring", shape)
    tuning = tune(shape, "ring", depth=4, tiling={"rows": 8, "threads": 256, "tile_k": 256}, jobs=1)
    comparison = compare("ring", shape, use_gpu=False)
    reports = [
        (run.trust, str(run), run_json("simulate", "ring", "--shape", "1,4096,256")["trust"]),
        (tuning.best.prediction.trust, tuning.text(1), tuning.to_dict(1)["candidates"][0]["trust"]),
        (run.trust, str(comparison), comparison.to_dict()["simulation"]["trust"]),
    ]
    for trust, text, fields in reports:
        assert f"{trust.mean_error_percent}% on average" in text
        assert f"{trust.cases} held-out {trust.kind}" in text
        assert re.search(r"(?i)warning:? +K is 256, far outside", text)
        assert (fields["cases"], fields["warnings"]) == (trust.cases, list(trust.warnings))
