"""The model of Triton's matmul foresees what Triton's compiler does, and serves its autotuner.

triton_facts.csv holds what Triton 3.6 and its ptxas made of examples/triton_matmul.py. `benchmarks/triton_facts.py`
wrote it, and the model had no part in that.
"""

import csv
import importlib
import runpy
import sys
import warnings
from math import inf
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from msgspec import structs

import pipelens
from pipelens import Op, check
from pipelens.sim.costs.kernel.workload import kernel_workload
from pipelens.sim.engine.actions import Load
from pipelens.sim.engine.extrapolation import run_quickly
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.kernel.plan import Card
from pipelens.sim.machine import load_machine
from pipelens.sim.pipeline.pdl import PDLLevel
from pipelens.sim.pipeline.program import Barrier, Wait, WgmmaWait
from pipelens.sim.recordings.recording import load_recording
from pipelens.sim.triton.costs import TritonCosts, TritonFootprint
from pipelens.sim.triton.loop import kernel_of, plan_matmul
from pipelens.sim.triton.matmul import Config, Matmul
from pipelens.triton import matmul_model
from support.commands import EXAMPLES
from support.machines import H100

with Path(__file__).with_name("triton_facts.csv").open(encoding="utf-8") as file:
    FACTS = [
        {name: int(value) if value else None for name, value in row.items()} for row in csv.DictReader([*file][1:])
    ]
USUAL, OTHERS = FACTS[:128], FACTS[128:]
CARDS = {90: Card.of(H100), 80: Card.of(load_machine("a100"))}
SIZES = {"M": 512, "N": 1024, "K": 1024}
CONFIG = {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "num_warps": 8, "num_stages": 3}
model = matmul_model()


def matmul_of(row):
    problem = Problem(row["m"], row["n"], row["k"], transpose_b=bool(row["transpose_b"]))
    return Matmul(Config(*(row[name] for name in Config._fields[:5])), problem, CARDS[row["capability"]], (3, 6))


def test_lds_warps_and_instructions_are_tritons():
    for row in FACTS:
        matmul = matmul_of(row)
        factors = matmul.factors.values()
        foreseen = {
            "shared": matmul.lds_bytes,
            **dict(zip(("warps_m", "warps_n"), matmul.warp_grid, strict=True)),
            "wgmmas": matmul.instructions * matmul.uses_wgmma,
            "mmas": matmul.instructions * (not matmul.uses_wgmma),
            "copies": sum(factor.loads for factor in factors if factor.pipelined),
            "loads": sum(factor.loads for factor in factors if not factor.pipelined),
        }
        assert row | foreseen == row


def test_what_ptxas_serialises_and_spills_is_foreseen():
    for row in FACTS:
        matmul = matmul_of(row)
        assert matmul.is_serialised == row["serialised"] or not matmul.fits, row
        assert matmul.spilled or row["spill_bytes"] < 200, row
    assert not any(matmul_of(row).spilled for row in USUAL)


def test_an_sm_holds_as_many_blocks_as_with_the_real_registers():
    def blocks(row, registers):
        warps_of_a_scheduler = 16384 // (-(-registers // 8) * 8 * 32)
        return min(4 * warps_of_a_scheduler // row["warps"], 233_472 // (row["shared"] + 1024))

    assert [row for row in USUAL if blocks(row, matmul_of(row).registers) != blocks(row, row["registers"])] == []


def test_a_step_has_tritons_waits_and_tensor_core_instructions():
    for row in [*USUAL[::13], *OTHERS]:
        if not (matmul := matmul_of(row)).fits:
            continue
        plan = plan_matmul(matmul)
        step = plan.program.programs[0].steady
        waits = [[item.pending for item in step if isinstance(item, kind)] or [None] for kind in (Wait, WgmmaWait)]
        assert waits == [[row["copy_wait"]], [0 if row["serialised"] else row["wgmma_wait"]]], row
        assert sum(demand.wgmmas for demand in plan.demands) == row["wgmmas"] * row["warps"] / 4, row
        assert sum(demand.mmas for demand in plan.demands) == row["mmas"] * row["warps"], row
        if row["transpose_b"]:  # With only A misaligned, Triton spares one.
            assert sum(isinstance(item, Barrier) for item in step) == row["barriers"], row


def test_the_loop_has_no_race():
    kernel = kernel_of(Matmul(Config(32, 64, 32, 2, 3), Problem(64, 64, 256), CARDS[90]))
    assert Op.MMA in {op.tag for op in kernel.ops}
    assert check(kernel).valid


def test_blocks_go_down_a_group_before_they_go_across():
    grid = plan_matmul(Matmul(Config(64, 64, 32, 4, 3), Problem(640, 192, 64), CARDS[90])).grid
    tiles = [tuple(grid.tiles_of(block).values()) for block in (0, 7, 8, 23, 24, 25, 26, 29)]
    assert tiles == [(0, 0), (7, 0), (0, 1), (7, 2), (8, 0), (9, 0), (8, 1), (9, 2)]


def test_rows_past_the_edge_are_loaded_again_but_not_from_dram():
    matmul = Matmul(Config(256, 64, 64, 8, 3), Problem(64, 1024, 1024), CARDS[90])
    footprint = TritonFootprint(plan_matmul(matmul), H100, PDLLevel.OFF)
    assert footprint.l2_read_bytes == 16 * (256 + 64) * 1024 * 2
    assert footprint.dram_read_bytes == pytest.approx((64 + 1024) * 1024 * 2)


def test_a_miss_brings_only_half_a_line():
    """So with rows of 64 bytes every tile waits for DRAM, where in our own kernels every other one would hit."""
    matmul = Matmul(Config(64, 64, 32, 4, 2), Problem(64, 64, 1024), CARDS[90])
    workload = kernel_workload(TritonCosts(TritonFootprint(plan_matmul(matmul), H100, PDLLevel.OFF), 1.0))
    assert {action.pattern.missing for action in workload.actions(0, 1)[0] if isinstance(action, Load)} == {1}


def test_the_shortcuts_change_the_time_little():
    config, problem = Config(128, 64, 64, 4, 4), Problem(1024, 4096, 2048)
    footprint = TritonFootprint(plan_matmul(Matmul(config, problem, CARDS[90])), H100, PDLLevel.OFF)
    in_full = run_quickly(kernel_workload(TritonCosts(footprint, H100.sm.mma_clock_ghz))).interval
    assert model(*problem.shape, *config) == pytest.approx(in_full / 1e6, rel=0.05)


def test_with_mma_sync_it_comes_near_our_recorded_gemm_of_the_same_tile():
    without_wgmma = matmul_model(structs.replace(H100, capability=89))
    cases = [case for case in load_recording("h100-gemm-compare").cases if case.schedule.name == "multistage"]
    assert cases
    for case in cases:
        tiling = case.schedule.build().tiling
        sizes = *case.problem.build().shape, tiling.tile_m, tiling.rows, tiling.tile_k, tiling.threads // 32
        assert 1e3 * without_wgmma(*sizes, num_stages=5) == pytest.approx(case.measurement.time_us, rel=0.2)


def test_stages_hide_the_latency_of_a_grid_that_leaves_sms_idle():
    one, two, four = (model(**SIZES, **CONFIG | {"num_stages": stages}) for stages in (1, 2, 4))
    assert one > two > 1.2 * four


@pytest.mark.parametrize(
    "changes",
    [
        {"BLOCK_SIZE_N": 256, "num_stages": 5},  # 240 KiB of LDS
        {"BLOCK_SIZE_N": 256, "num_warps": 4},  # 256 sums a thread
        {"maxnreg": 64},
    ],
)
def test_what_cannot_fit_takes_for_ever(changes):
    assert model(**SIZES, **CONFIG | changes) == inf


def test_other_arguments_of_the_kernel_change_nothing():
    others = {"a_ptr": object(), "self": 1, "grid": len, "warmup": False, "num_ctas": 1, "maxnreg": None, "SPLIT_K": 1}
    assert model(**SIZES, **CONFIG, **others, GROUP_SIZE_M=8) == model(**SIZES, **CONFIG) < inf


@pytest.mark.parametrize("transpose_b", [True, False])
@pytest.mark.parametrize("block_m", [32, 128])
def test_misaligned_rows_are_slow_and_said_to_be_rough(transpose_b, block_m):
    other, config = matmul_model(transpose_b=transpose_b), CONFIG | {"BLOCK_SIZE_M": block_m}
    with pytest.warns(UserWarning, match="K is no multiple of 16"):
        assert other(**SIZES | {"K": 1000}, **config) > 1.2 * other(**SIZES, **config)


def test_only_triton_3_6_serialises_the_wgmmas_of_a_wide_block(monkeypatch):
    """ptxas reports it for this block in 3.6.0, and not in 3.5.1, 3.7.1, 3.8.0 or 3.9.0."""
    wide = SIZES | CONFIG | {"BLOCK_SIZE_N": 256}
    before, serialised, after = (matmul_model(triton_version=each)(**wide) for each in ("3.5.1", "3.6", "3.10.0+git"))
    assert serialised > before == after
    for installed, expected in (("3.6.0", serialised), ("3.9.0", after)):
        monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=installed))
        assert matmul_model()(**wide) == expected


def test_the_short_names_of_block_sizes_serve_too():
    large = {"M": 8192, "N": 8192, "K": 1024}
    short = {name.replace("_SIZE", ""): value for name, value in CONFIG.items()}
    assert model(**large, **short, GROUP_M=1) == model(**large, **CONFIG, GROUP_SIZE_M=1) != model(**large, **CONFIG)


@pytest.mark.parametrize("name", ["N", "BLOCK_SIZE_K"])
def test_a_size_under_another_name_gets_the_remedy(name):
    with pytest.raises(TypeError, match=rf"got no {name}\..*model\({name}=YOURS"):
        model(**{key.lower() if key == name else key: value for key, value in (SIZES | CONFIG).items()})


@pytest.mark.parametrize("name", SIZES)
def test_an_empty_product_does_not_stop_the_autotuner(name):
    assert 0 < model(**SIZES | {name: 0}, **CONFIG) < inf


def test_a_type_may_be_spelled_as_pytorch_does():
    assert matmul_model(dtype="torch.bfloat16")(**SIZES, **CONFIG) == model(**SIZES, **CONFIG)


def tensor(dtype):
    return SimpleNamespace(data_ptr=int, dtype=f"torch.{dtype}")


@pytest.mark.parametrize(
    ("transpose_b", "others", "said"),
    [
        (True, {"a": tensor("float32"), "c": tensor("float16")}, ["first tensor, a, is float32"]),
        (True, {"a": tensor("float16"), "c": tensor("float32")}, []),
        (True, {"stride_bk": 1024, "stride_bn": 1}, ["pass transpose_b=False"]),
        (False, {"stride_bk": 1, "stride_bn": 1024}, ["pass transpose_b=True"]),
        (True, {"stride_bk": 1, "stride_bn": 1024}, []),
        (False, {"stride_bk": 1024, "stride_bn": 1}, []),
    ],
)
def test_arguments_that_belie_the_model_give_a_warning(transpose_b, others, said):
    with warnings.catch_warnings(record=True, action="always") as caught:
        matmul_model(transpose_b=transpose_b)(**SIZES, **CONFIG, **others)
    assert all(words in str(warning.message) for words, warning in zip(said, caught, strict=True))


def test_what_is_not_simulated_is_said():
    with pytest.warns(UserWarning, match="num_ctas is not simulated"):
        model(**SIZES, **CONFIG, num_ctas=2)
    with pytest.warns(UserWarning, match="a100 is uncalibrated"):
        matmul_model("a100")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"machine": "mi300x"}, "only for NVIDIA's Ampere"),
        ({"machine": structs.replace(H100, capability=100)}, "only for NVIDIA's Ampere"),
        ({"machine": "h1000"}, "unknown machine"),
        ({"dtype": "fp8"}, "only for the types bf16 and fp16"),
        ({"triton_version": 3.6}, "triton_version must be a string"),
        ({"triton_version": "latest"}, "triton_version must be a string"),
        ({"transpose_b": "nk"}, "transpose_b must be"),
    ],
)
def test_a_model_that_cannot_be_made_is_refused(arguments, said):
    with pytest.raises(ValueError, match=said):
        matmul_model(**arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [("M", -1), ("K", 1024.0), ("BLOCK_SIZE_N", 96), ("BLOCK_SIZE_K", 8), ("num_warps", 6), ("num_stages", -1)],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} must be"):
        model(**SIZES | CONFIG | {name: value})


def test_importing_pipelens_is_enough(monkeypatch):
    monkeypatch.delattr(pipelens, "triton")
    assert pipelens.triton.matmul_model is matmul_model


def test_tritons_autotuner_keeps_the_fastest_that_fit():
    triton = pytest.importorskip("triton")
    kernel = runpy.run_path(str(EXAMPLES / "triton_matmul.py"))["matmul"].fn
    sizes = {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 8}
    configs = [triton.Config(sizes, num_warps=8, num_stages=stages) for stages in (9, 1, 2, 4)]
    tuner = triton.autotune(configs, ["M"], {"perf_model": model, "top_k": 2})(kernel)
    tuner.nargs = dict.fromkeys(kernel.arg_names[:10], 1024)
    assert [config.num_stages for config in tuner.prune_configs({"grid": len, "warmup": False})] == [4, 2]


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES.parent / "benchmarks")
    return importlib.import_module("triton_ranking")


def test_the_benchmark_scores_a_ranking_as_worked_out_on_paper(benchmark_script):
    script, measured = benchmark_script, [10.0, 20.0, 25.0, 40.0, 50.0, 12.5, 100.0]
    timed = [script.Timed(Config(64, 64, 32, 4, n), 1.0, [(1.0, us, 999.0)]) for n, us in enumerate(measured)]
    saved = script.Saved(load_recording("h100-gemm-compare").header, "3.6.0", [(64, 64, 64)], timed)
    score = script.score(saved, 0, [60.0, 10.0, 25.0, 40.0, 50.0, 12.5, 100.0], ranking_s=0.25)
    assert (score.pick.stages, score.top_pick, score.best_of_top) == (1, 0.5, 0.8)
    assert score.error == pytest.approx((5 + 0.5) / 7)
    lines = [line.split() for line in script.report(saved, [score], "h100").splitlines()]
    assert ["mean", "78.6%", "50.0%", "80.0%", "100.0%"] in lines
    assert ["saved", "2.0", "s"] in lines  # Two configurations of 1.125 s, less the ranking.


def test_the_ranking_of_a_recorded_shape_is_as_good_as_published(benchmark_script):
    file = EXAMPLES.parent / "benchmarks" / "triton-h100.json"
    saved = msgspec.json.decode(file.read_bytes(), type=benchmark_script.Saved)
    saved.shapes, saved.configs = saved.shapes[:1], saved.configs[::2]
    (score,) = benchmark_script.score_model(saved, saved.header.machine())
    assert score.error < 0.08
    assert score.best_of_top > 0.98


@pytest.mark.gpu
def test_the_benchmark_times_and_checks_tritons_kernels(ctx, benchmark_script):
    pytest.importorskip("triton")
    configs = [Config(64, 64, 32, 4, 3), Config(128, 128, 64, 8, 2), Config(256, 128, 128, 8, 5)]
    saved = benchmark_script.measure(ctx, [(64, 1024, 1024), (400, 1024, 1024)], configs)
    assert [each.config for each in saved.configs] == configs[:2]
    assert all(1 < min(times) < 1000 for each in saved.configs for times in each.times_us)


@pytest.mark.gpu
def test_the_example_compiles_five_configurations_and_is_right(ctx):
    pytest.importorskip("triton"), pytest.importorskip("torch")
    names = runpy.run_path(str(EXAMPLES / "triton_matmul.py"), run_name="__main__")
    assert len(names["matmul"].configs_timings) == 5
