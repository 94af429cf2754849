"""Every example that needs no GPU runs as its own docstring says, and shows what it is there to show."""

import re
import runpy
import shlex

import pytest

from pipelens import check, simulate
from support.commands import EXAMPLES, run_json

ON_A_GPU = {"accelerate_model", "decoder_layer", "own_kernel_spans", "torch_profile", "triton_matmul"}
RACY = "racy_ring"
CUBE = (4096, 4096, 4096)


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["schedule"]


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("[a-z]*.py")} - ON_A_GPU))
def test_an_example_runs_as_it_says(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = EXAMPLES / f"{name}.py"
    commands = re.findall(r"^ *pipelens (.*)$", path.read_text(encoding="utf-8"), re.MULTILINE)
    assert commands
    for command in commands:
        verb, file, *options = shlex.split(command)
        assert file == f"examples/{name}.py"
        fields = run_json(verb, path, *options, status=int(name == RACY))
        if verb == "simulate":
            assert fields["time_us"] >= fields["bound_us"] > 0
            assert fields["race"] is None
        else:
            assert fields["valid"] == (name != RACY)
            assert name == RACY or not fields.get("findings")


@pytest.mark.parametrize("name", sorted(ON_A_GPU))
def test_an_example_that_is_left_out_says_that_it_needs_a_gpu(name):
    assert "Needs a GPU" in (EXAMPLES / f"{name}.py").read_text(encoding="utf-8").splitlines()[0]


@pytest.mark.parametrize(
    ("name", "right", "wrong", "kind"),
    [
        ("cutlass_multistage", "STAGES - 2", "STAGES - 1", "weak-wait"),
        ("cutlass_multistage", "b.barrier()", "pass", "missing-barrier"),
        ("producer_consumer_by_hand", "ahead=-1, ", "", "weak-wait"),
        ("producer_consumer_by_hand", "arrivals=2", "arrivals=1", "wrong-arrivals"),
        ("producer_consumer_by_hand", "tile_k * 2", "tile_k", "wrong-bytes"),
        ("producer_consumer_by_hand", "phase=1", "phase=0", "deadlock"),
        ("attention_turns", "second, 1)", "second, 0)", "deadlock"),
        ("mi355x_single_buffer", "b.barrier()", "pass", "missing-barrier"),
    ],
)
def test_an_examples_own_synchronisation_is_what_keeps_it_right(name, right, wrong, kind, tmp_path):
    path = tmp_path / "faulty.py"
    path.write_text((EXAMPLES / f"{name}.py").read_text(encoding="utf-8").replace(right, wrong), encoding="utf-8")
    assert check(path).findings[0].kind == kind


def test_cutlass_reaches_its_published_speed_on_an_a100():
    assert simulate(example("cutlass_multistage"), CUBE, "a100").tflops == pytest.approx(250, rel=0.15)


def test_the_protocol_by_hand_is_as_fast_as_the_derived_one_and_as_an_h100():
    derived, by_hand = (simulate(example(name), CUBE) for name in ("producer_consumer", "producer_consumer_by_hand"))
    assert by_hand.time_us == pytest.approx(derived.time_us, rel=0.01)
    assert derived.time_us == pytest.approx(174, rel=0.1)  # Measured, with these tiles and stages.


def test_attention_has_the_footprint_and_the_time_of_flash_attention_2():
    run = simulate(example("attention"))
    assert (run.lds_bytes, run.occupancy) == (64 * 1024, 2)
    assert run.time_us == pytest.approx(764, rel=0.15)  # PyTorch's, measured on an H100.


def test_consumers_that_take_turns_share_the_work_of_one_attention():
    run = simulate(example("attention_turns"))
    assert run.tflops * run.time_us * 1e6 == pytest.approx(4 * 32 * 4096 * 4096 * 128)
    assert run.bottleneck == "tensor cores"


@pytest.mark.parametrize("name", ["single_buffer", "ping_pong", "four_wave"])
def test_a_gemm_for_the_mi355x_has_the_ops_of_upstreams_body(name):
    bare = example(f"upstream_{name}")
    channels = {op.channel for op in bare} | {-1}  # The single-buffer body has one channel for both operands.

    def outline(ops):
        return [(op.role, op.channel, op.stage, op.subtile, op.k_offset) for op in ops if op.channel in channels]

    assert outline(example(f"mi355x_{name}").ops) == outline(bare)


def test_on_the_mi355x_two_buffers_beat_one():
    single, ping_pong = (simulate(example(f"mi355x_{name}"), CUBE, "mi355x") for name in ("single_buffer", "ping_pong"))
    assert ping_pong.time_us < 0.9 * single.time_us
    assert (single.lds_bytes, ping_pong.lds_bytes) == (2 * 256 * 64 * 2, 4 * 256 * 64 * 2)


def test_taking_turns_hides_the_softmax_behind_the_products():
    pressure = simulate(example("attention_turns")).pressure
    assert pressure["tensor cores"] > 0.85
    assert pressure["tensor cores"] + pressure["SFU"] > 1.2, "they would not fit one after the other"
