"""What the simulator charges for a fusion, and which fusions and schedules it refuses."""

from dataclasses import replace

import pytest

from pipelens import Tiling, simulate
from pipelens.sim.costs.fusion.gemm import kernel_costs
from pipelens.sim.engine.actions import LDS
from pipelens.sim.gemv.builtin import direct, multistage, packed_folded, packed_ring, packed_wgmma
from pipelens.sim.gemv.fused import Fused
from pipelens.sim.gemv.fusing import fuses
from pipelens.sim.gemv.packing import Packing
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.simulator import place_gemm
from support.commands import run
from support.machines import H100

KERNELS = {"direct": "bf16", "packed-ring": "int4"}


@pytest.mark.parametrize(("name", "dtype"), KERNELS.items())
def test_its_arrays_are_read_and_a_gate_halves_what_is_written(name, dtype):
    plain, fused = (simulate(name, (2, 256, 4096), dtype=dtype, fusion=at) for at in ("", "norm,bias,silu,residual"))
    assert fused.traffic.dram_read_bytes - plain.traffic.dram_read_bytes == 2 * (4096 + 256 + 2 * 128)
    assert (plain.traffic.dram_write_bytes, fused.traffic.dram_write_bytes) == (1024, 512)


@pytest.mark.parametrize(("name", "dtype"), KERNELS.items())
def test_a_gate_and_a_norm_each_take_time(name, dtype):
    steps = ["silu", "norm"]
    times = [simulate(name, (1, 64, 4096), dtype=dtype, fusion=steps[:count]).time_us for count in range(3)]
    assert times == sorted(set(times))
    assert times[-1] < 1.5 * times[0]


def test_beside_a_folded_a_the_norms_weight_is_loaded_with_it():
    """A warp's 128 of a row of A, and so of the weight, are four loads of two lines each."""
    schedule, passes = packed_folded(Tiling(16, 128, 512, tile_m=1)), []
    for fused in (Fused(), Fused(norm="bf16")):
        problem = Problem(1, 64, 4096, "bf16", "int4", "bf16", True, packing=Packing.usual("int4"), fused=fused)
        costs = kernel_costs(place_gemm(schedule, problem, H100), 1.0)
        passes += [cycles for unit, cycles, _ in costs.of(2).demands if unit == LDS]
    assert passes == [4 * 4 * 2, 2 * 4 * 4 * 2]


def test_the_report_says_that_no_fusion_was_timed():
    assert ["has a fusion" in str(simulate("direct", (1, 64, 4096), fusion=at)) for at in ("", "bias")] == [False, True]


def test_a_norms_weight_takes_registers_in_a_gemv_and_lds_beside_quantised_weights():
    plain, fused = (simulate("direct", (1, 64, 4096), fusion=at) for at in ("", "norm"))
    assert fused.registers - plain.registers >= 4096 * 2 // 4 // 256
    plain, fused = (simulate("packed-ring", (1, 64, 4096), dtype="int4", fusion=at) for at in ("bias", "norm"))
    assert 0 <= fused.lds_bytes - plain.lds_bytes - 4096 * 2 < 512


def test_a_gemm_cannot_read_its_residual_faster_than_dram():
    plain, fused = (simulate("multistage", (2048, 2048, 32), fusion=at) for at in ("", "residual"))
    assert fused.time_us - plain.time_us > 2048 * 2048 * 2 / 3.35e6 / 2
    assert fused.time_us > fused.bound_us > plain.bound_us


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (Problem.of((16, 64, 64), fusion="norm,silu"), True),
        (Problem.of((17, 64, 64), fusion="norm"), False),
        (Problem.of((17, 64, 64), "int4", fusion="silu"), False),
        (Problem.of((999, 63, 64), transpose_b=False, fusion="bias,residual"), True),
        (Problem.of((1, 64, 64), transpose_b=False, fusion="norm"), False),
        (Problem.of((1, 48, 64), "int4", fusion="norm"), True),
        (Problem.of((1, 48, 64), "int4", fusion="silu"), False),
        (Problem.of((1, 64, 40000), "int4", fusion="norm"), False),
        (replace(Problem(1, 64, 64), fused=Fused(norm="fp32")), False),
    ],
    ids=str,
)
def test_which_problems_fuse(problem, expected):
    assert fuses(problem) is expected


@pytest.mark.parametrize(
    ("schedule", "dtype", "fusion", "message"),
    [
        (direct(Tiling(3, 128, 1024)), "bf16", "silu", "make rows even"),
        (multistage(), "bf16", "norm", "cannot do a norm or a gate"),
        (packed_wgmma(), "int4", "norm", "cannot do a norm or a gate"),
        (packed_ring(Tiling(16, 160, 512, tile_m=8)), "int4", "silu", "multiple of 32"),
        (direct(), "bf16", "silu,gelu_tanh", "one of silu or gelu_tanh"),
        (direct(), "bf16", "relu", "not 'relu'"),
    ],
)
def test_refusals(schedule, dtype, fusion, message):
    with pytest.raises(ValueError, match=message):
        simulate(schedule, (1, 64, 1024), dtype=dtype, fusion=fusion)


def test_the_command_prints_the_fused_kernel():
    result = run("simulate", "direct", "--shape", "1,64,4096", "--fusion", "silu,norm", "--cuda")
    assert "pipelens_gemv_m1_n64_k4096_bf16_nk_norm_silu_" in result.stdout
