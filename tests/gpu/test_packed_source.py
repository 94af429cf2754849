"""What can be told of the kernels for quantised weights with no GPU."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from pipelens import Op, PDLLevel, PipelineBody, Schedule, Tiling, check, load_weights, quantize
from pipelens.gpu.codegen import cuda_file, generate
from pipelens.gpu.runtime.repacking import packing_of, repack
from pipelens.gpu.validation.quantized_inputs import quantized_operands
from pipelens.reference.dtypes import DTYPES
from pipelens.reference.interpreter import interpret_block
from pipelens.reference.quantized import E8M0, exact_values
from pipelens.sim.gemm.plan import make_gemm_plan
from pipelens.sim.gemv.builtin import multistage, packed_folded, packed_ring, packed_wgmma
from pipelens.sim.gemv.packing import Packing
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.kernel.plan import Card
from pipelens.sim.machine import load_machine
from pipelens.sim.recordings.programs import StoredProblem, StoredSchedule, fingerprint
from support.packed_bodies import EVERY_PACKED, EVERY_PACKING, one_role

H100, A100 = (Card.of(load_machine(name)) for name in ("h100", "a100"))
LAYER = Problem.of((8, 4096, 4096), "int4")


def as_type(bits, dtype):
    return bits.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)


def code_values(words, format, step, pair, element):
    """As `Dequantizer::exact` takes them from a lane's four words."""
    if format == "int4":
        return words[..., step] >> 4 * pair >> 16 * element & 15
    if format == "mxfp4":
        word = words[..., step]
        magnitude = word << 6 - 3 * pair if pair < 3 else word >> 3
        both = word << (2 + pair if pair < 2 else pair - 2) & 0x80008000 | magnitude & 0x01C001C0
        return as_type(both >> 16 * element, DTYPES["bf16"]) * 2.0**126
    byte = words[..., 2 * step + pair // 2] >> 16 * (pair % 2) >> 8 * element & 255
    return byte if format == "int8" else as_type(byte, DTYPES["fp8"])


def as_lanes_read_it(packed, packing, n, k):
    """The matrix, from the registers of mma.m16n8k16 as the PTX manual lays them out."""
    codes, scales = packing.records(n, k)
    words = packed[: codes.end].view(np.uint32).reshape(codes.strips, codes.length, 32, 4)
    scale_type = DTYPES.get(packing.scale_dtype, E8M0)
    fields = packed[codes.end :].view(f"u{scale_type.itemsize}").reshape(scales.strips, scales.length, 8, 2, -1)
    matrix, lane = np.full((codes.strips, 16, codes.length * codes.k), np.nan), np.arange(32)
    for record, step, pair, element in np.ndindex(codes.length, codes.k // 16, 4, 2):
        first = record * codes.k + 16 * step
        entry = fields[:, first // packing.group, lane // 4, pair % 2]
        zero = entry[..., 1] if packing.zeros else {"int4": 8, "int8": 128}.get(packing.format, 0)
        values = code_values(words[:, record], packing.format, step, pair, element).astype(np.float64) - zero
        rows, columns = lane // 4 + 8 * (pair % 2), first + 2 * (lane % 4) + 8 * (pair // 2) + element
        matrix[:, rows, columns] = values * as_type(entry[..., 0], scale_type)
    return matrix.reshape(-1, matrix.shape[-1])


def assert_repacked(weights):
    (n, k), packing = weights.shape, packing_of(weights)
    seen = as_lanes_read_it(repack(weights, packing), packing, n, k)
    np.testing.assert_array_equal(seen[:n, :k], exact_values(weights, slice(None), slice(None)))
    assert np.isfinite(seen).all()


@pytest.mark.parametrize("packing", EVERY_PACKING, ids=str)
def test_each_lane_finds_its_weights(packing):
    _, weights = quantized_operands((1, 141, 201), "bf16", packing, kind="normal")
    assert packing_of(weights) == packing
    assert_repacked(weights)


@pytest.mark.parametrize(("format", "size", "group"), [("fp8-block", 128, 128), ("int8", -1, 128), ("int4", 48, 16)])
def test_larger_blocks_repeat_their_scales(format, size, group):
    weights = quantize(np.random.default_rng(0).standard_normal((150, 300)), format, size)
    assert packing_of(weights).group == group
    assert_repacked(weights)


def test_zeros_that_say_nothing_are_dropped():
    weights = quantize(np.ones((4, 256)), "int4")
    assert not packing_of(replace(weights, zeros=np.full((4, 2), 8), groups=np.arange(256) // 128)).zeros


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": np.arange(48) % 3}, "desc_act"),
        ({"block": (1, 20)}, "groups of 20"),
        ({"scales": np.ones((4, 3))}, "scales of type float64"),
        ({"scales": np.full((4, 3), np.nan, np.float32)}, "NaN"),
        ({"zeros": np.full((4, 3), 7.5)}, "not whole numbers"),
    ],
)
def test_weights_that_no_kernel_takes_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        packing_of(replace(quantize(np.ones((4, 48)), "int4", 16), **changes))


def test_the_experts_of_a_stack_start_on_whole_strips():
    stack = quantize(np.random.default_rng(0).standard_normal((3, 20, 300)), "mxfp4")
    packing = packing_of(stack)
    experts = repack(stack, packing).reshape(3, -1)
    assert [experts.shape[1] % part.strip_bytes for part in packing.records(20, 300)] == [0, 0]
    np.testing.assert_array_equal(experts[2, : packing.nbytes(20, 300)], repack(stack[2], packing))


@pytest.mark.parametrize("name", EVERY_PACKED)
def test_each_body_is_free_of_races_and_computes_its_product(name):
    schedule = EVERY_PACKED[name]()
    schedule.require_race_free()
    assert interpret_block(schedule.lowered(PDLLevel.ON, True), budget=3000).problem is None
    assert fingerprint(StoredSchedule.of(schedule).build(), LAYER) == fingerprint(schedule, LAYER)


def test_scales_that_nothing_waits_for_are_a_race():
    with PipelineBody() as b:
        for channel in range(3):
            b.load(Op.LOAD_LDS, ch=channel)
        b.wait(1)
        b.barrier()
        for channel in range(3):
            b.frag(Op.FRAG, ch=channel)
        b.op(Op.DEQUANTIZE)
        b.compute(Op.MMA)
        b.barrier()
    schedule = Schedule(b.done(), Tiling(64, 128, 128, tile_m=8), derive_sync=False)
    assert "FRAG(S)" in str(check(schedule))
    assert interpret_block(schedule.lowered()).problem


def test_the_loop_is_the_program_instruction_by_instruction():
    code = generate(make_gemm_plan(packed_ring(), LAYER, H100)).code
    producer, consumer = re.findall(r"for \(u32 s = 0;.*?\n(.*?)\n *}\n", code, re.DOTALL)
    assert re.findall(r"(\w+)\.bulk", producer) == ["codes", "scales", "a"]
    assert re.findall(r"(\w+)<Part", consumer) == ["frag", "frag", "frag", "run", "mma"]


@pytest.mark.parametrize(("tile_m", "registers"), [(1, 4), (2, 4), (4, 8), (8, 16)])
def test_folding_holds_a_group_of_a_in_few_registers(tile_m, registers):
    """An MMA's column factor is two registers for each 16 of K, which folded stretches share."""
    launch = make_gemm_plan(packed_folded(Tiling(16, 32, 128, tile_m=tile_m)), LAYER, H100).launch
    assert launch.layout_of(0).held(launch.kernel.tensors["A"]) == 2 * registers


def test_only_kernels_that_use_tma_take_tensor_maps():
    codes = [generate(make_gemm_plan(make(), LAYER, H100)).code for make in (packed_ring, packed_folded)]
    assert ["__grid_constant__ TensorMaps" in code for code in codes] == [True, False]


def test_a_stored_problem_keeps_its_scales():
    problem = replace(LAYER, packing=Packing("int4", 32, "fp16", True))
    assert StoredProblem.of(problem).build() == problem != LAYER


@pytest.mark.parametrize(
    ("schedule", "problem", "message"),
    [
        (multistage(), LAYER, "has no Op.DEQUANTIZE"),
        (packed_ring(), Problem(8, 64, 64), "dequantises, so it cannot take bf16"),
        (packed_ring(Tiling(32, 288, 256, tile_m=8)), LAYER, "16 along n and 128 along k"),
        (packed_wgmma(Tiling(128, 384, 128, tile_m=64, multicast=2)), LAYER, "use multicast_a"),
        (one_role(Op.LOAD_LDS, Tiling(64, 128, 128, tile_m=8), 2, slices=4), LAYER, "no multiple of 64"),
        (packed_folded(Tiling(16, 128, 512, tile_m=3)), LAYER, "of 8 along the other axis, or else 1, 2 or 4"),
        (packed_folded(Tiling(16, 128, 512, tile_m=8)), LAYER, "skips LDS"),
        (packed_ring(Tiling(16, 160, 512)), LAYER, "takes A through LDS"),
    ],
)
def test_what_cannot_be_generated_is_refused_with_its_cause(schedule, problem, message):
    with pytest.raises(ValueError, match=message):
        make_gemm_plan(schedule, problem, H100)


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("arch", "card", "names"), [("sm_90a", H100, ["ring", "wgmma", "folded"]), ("sm_80", A100, ["direct", "folded"])]
)
def test_nvcc_keeps_the_weights_in_registers_and_the_wgmmas_in_flight(tmp_path, arch, card, names):
    sources = [generate(make_gemm_plan(EVERY_PACKED[name](), LAYER, card)) for name in names]
    (tmp_path / "k.cu").write_text("\n".join([*map(cuda_file, sources[0].headers), *(each.code for each in sources)]))
    command = ["nvcc", "-std=c++17", "--cubin", f"-arch={arch}", "-Xptxas", "-v", "k.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(\d+) bytes stack frame", done.stderr) == ["0"] * len(sources)
    assert "serialized" not in done.stderr


@pytest.mark.parametrize("folder", ["gptq-int4", "gptq-int8", "awq-int4", "fp8-block", "fp8-tensor"])
def test_real_checkpoints_are_repacked_whole(test_data, folder):
    if not (path := test_data / "quantised" / folder).is_dir():
        pytest.skip(f"the outside test files have no {folder}")
    (weights,) = load_weights(path).values()
    assert_repacked(weights)
