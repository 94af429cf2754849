"""What `linear` asks of `gemv_gpu`, shown on the CPU by a stand-in that follows the addresses that it is given."""

import ctypes
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode

from pipelens import DeviceContext, PDLLevel, reference
from pipelens.gpu.runtime.relaunching import RepeatedCall
from pipelens.reference.fusion import arrays_of
from pipelens.torch import Linear, accelerate, functional, kernels, linear
from pipelens.torch.extras import NO_EXTRAS
from pipelens.torch.weights import Weights
from support.tensors import BF16, drawn, error, quantized

N, K = 32, 48


def array_at(view):
    memory = (ctypes.c_uint8 * len(view.extent)).from_address(view.extent.start)
    return np.ndarray(view.shape, view.dtype, memory, strides=[step * view.dtype.itemsize for step in view.strides])


@pytest.fixture
def launches(monkeypatch):
    made, ctx = [], object.__new__(DeviceContext)

    def on_the_host(call, ctx, addresses):
        (c, a, b), keywords = call.arguments_at(addresses)
        made.append({"b": b, "call": call, **keywords})
        if b.packing:  # The reference cannot read those.
            return
        fusion, transpose_b = keywords["fusion"], keywords["transpose_b"]
        fusion = fusion and replace(fusion, **{name: array_at(view) for name, view in arrays_of(fusion).items()})
        array_at(c)[:] = reference.gemv(array_at(a), array_at(b), transpose_b, fusion=fusion)

    monkeypatch.setattr(kernels, "context_for", lambda device: ctx)
    monkeypatch.setattr(functional, "_shortcuts", {})
    monkeypatch.setattr(RepeatedCall, "__call__", on_the_host)
    return made


def test_all_the_extras_are_one_launch(launches):
    x, weight, bias = drawn(K, 3).T[None], drawn(N, K, scale=0.2), drawn(2 * N)[::2]
    extras = {"residual": drawn(1, 3, N)[..., ::2], "norm_weight": drawn(2 * K)[::2]}
    y = linear(x, weight, bias, **extras, norm_eps=0.5, gate="silu")
    assert [launch["b"].pointer for launch in launches] == [weight.data_ptr()]
    wide = {name: tensor.double() for name, tensor in extras.items()}
    assert error(y, linear(x.double(), weight.double(), bias.double(), **wide, norm_eps=0.5, gate="silu")) < 0.01


def test_weights_stored_by_input_are_read_in_place_and_their_gate_is_left_to_pytorch(launches):
    x, weight = drawn(2, K), drawn(K, N, scale=0.2).T
    assert error(linear(x, weight, gate="silu"), linear(x.double(), weight.double(), gate="silu")) < 0.01
    assert [(launch["b"].pointer, launch["fusion"]) for launch in launches] == [(weight.data_ptr(), None)]


@pytest.mark.parametrize(
    ("rows", "dtype", "ours"), [(16, BF16, 1), (17, BF16, 0), (1, torch.half, 1), (1, torch.float, 0)]
)
def test_what_is_served(launches, rows, dtype, ours):
    linear(drawn(rows, K, dtype=dtype), drawn(N, K, dtype=dtype))
    assert len(launches) == ours


def test_a_call_that_needs_a_gradient_launches_too(launches):
    assert Linear(K, N, dtype=BF16)(drawn(1, K)).grad_fn
    assert len(launches) == 1


def test_weights_are_constant_only_if_promised_and_not_just_written(launches):
    x, weight = drawn(1, K), drawn(2 * N, 2 * K)
    linear(x, weight[:, :K])
    linear(x, weight[:, :K], constant_weights=True)
    linear(x, weight[::2, ::2], constant_weights=True)  # It has to be copied.
    with torch.autocast("cpu", BF16):
        linear(x, weight[:, :K].float(), constant_weights=True)
        linear(x.float(), weight[:, :K], constant_weights=True)
    promised, plain = (True, PDLLevel.ON), (False, PDLLevel.ON)
    asked = [(launch["constant_weights"], launch["pdl_level"]) for launch in launches]
    assert asked == [plain, promised, plain, plain, promised]


def test_only_fused_products_of_plain_constant_weights_let_the_next_kernel_start_at_once(launches):
    x, weight, residual = drawn(1, K), drawn(N, K), drawn(1, N)
    linear(x, weight, residual=residual, constant_weights=True)
    linear(x, weight, residual=residual)
    linear(x, quantized("int4", N, K), residual=residual, constant_weights=True)
    assert [launch["pdl_level"] for launch in launches] == [PDLLevel.OVERLAP_AT_BEGINNING, PDLLevel.ON, PDLLevel.ON]


def test_a_weight_that_is_computed_for_each_call_is_not_constant(launches):
    layer = Linear(K, N, dtype=BF16, constant_weights=True)
    layer(drawn(1, K))
    torch.nn.utils.parametrizations.weight_norm(layer)(drawn(1, K))
    assert [launch["constant_weights"] for launch in launches] == [True, False]


def layer_arguments():
    extras = {"residual": drawn(2, N), "norm_weight": drawn(K)}
    return {"x": drawn(2, K), "weight": drawn(N, K, scale=0.2), "bias": drawn(N), **extras}


def assert_right(arguments):
    wide = {name: each.double() if torch.is_tensor(each) else each for name, each in arguments.items()}
    assert error(linear(**arguments), linear(**wide)) < 0.01


def test_a_repeated_call_is_not_checked_again_and_reads_its_own_tensors(launches, monkeypatch):
    linear(**layer_arguments())
    arguments = layer_arguments()
    expected = linear(**{name: tensor.double() for name, tensor in arguments.items()})
    monkeypatch.setattr(functional, "_fit_together", lambda *_: pytest.fail("it was checked again"))
    assert error(linear(**arguments), expected) < 0.01
    assert len(launches) == 2


@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual", "norm_weight"])
def test_a_repeated_call_notices_any_change_to_a_tensor(launches, name):
    arguments = layer_arguments()
    tensor = arguments[name]
    assert_right(arguments)
    assert_right(arguments | {name: torch.stack([tensor, -tensor], -1)[..., 0]})
    assert_right(arguments | {name: torch.cat([drawn(1), tensor.flatten()])[1:].view_as(tensor)})
    assert launches[-1]["call"] is not launches[0]["call"]  # It is planned for the lesser alignment.
    assert linear(**arguments | {name: tensor.clone().requires_grad_()}).grad_fn
    for changed in (tensor.float(), tensor.to("meta"), tensor[..., 1:].clone()):
        launches.clear()
        with suppress(RuntimeError):
            linear(**arguments | {name: changed})
        assert not any(launch["fusion"] and launch["fusion"].norm_weight for launch in launches)


def test_a_repeated_call_notices_other_options(launches):
    x, weight, vector = drawn(K), drawn(K, K, scale=0.2), drawn(K)
    options = [{"bias": vector}, {"residual": vector}, {"norm_weight": vector}, {"norm_weight": vector, "norm_eps": 9}]
    for each in (*options, {"constant_weights": True}, {}, {"gate": "silu"}, {"gate": "gelu_tanh"}):
        assert_right({"x": x, "weight": weight, **each})
    assert len({launch["call"] for launch in launches}) == 8


def test_a_repeated_call_notices_what_surrounds_it(launches):
    layer, x = Linear(K, N, dtype=BF16), drawn(1, K)
    with torch.no_grad():
        layer(x)
        with torch.autocast("cpu", torch.half):
            assert layer(x).dtype == torch.half
        with FlopCounterMode(display=False) as counter:
            layer(x)
        assert counter.get_total_flops() == 2 * N * K
        assert error(torch.vmap(layer)(x[None])[0], layer(x)) < 0.01
    assert layer(x).grad_fn


@pytest.mark.filterwarnings("ignore:weights that pipelens had merged")
def test_a_repeated_call_notices_that_merged_tensors_lie_apart(launches):
    x, weight, bias = drawn(1, K), drawn(N, K, scale=0.2), drawn(N)
    for step, bias_step in ((1, 1), (-1, 1), (1, -1)):
        parts, biases = weight.chunk(2)[::step], bias.chunk(2)[::bias_step]
        y = functional.apply(x, Weights(parts, N, K), biases, NO_EXTRAS, False)
        assert error(y, x.double() @ torch.cat(parts).double().T + torch.cat(biases)) < 0.01


@pytest.mark.parametrize(("format", "rows"), [(None, [1, 2, 16]), ("int4", [1, 2, 16, 32, 48, 50])])
def test_a_warm_up_covers_each_range_of_rows_once(format, rows, launches, monkeypatch):
    compiled = []
    monkeypatch.setattr("pipelens.torch.warming.precompile", lambda calls, stages: compiled.extend(calls))
    monkeypatch.setattr(RepeatedCall, "__call__", lambda call, ctx, addresses: launches.append(call.problem.m))
    accelerate(Linear(K, N, dtype=BF16), quantize=format, batch_sizes=[2, 1, *range(16, 51)])
    assert sorted(problem.m for _, problem in compiled) == launches == rows


def test_a_rehearsal_launches_nothing_and_finds_each_product_once(launches):
    weight, bias = drawn(N, K), drawn(N)
    with kernels.rehearsing() as found:
        for rows in (1, 2, 2, 40):
            linear(drawn(rows, K), weight, bias)
    assert not launches
    assert sorted((problem.shape, problem.fused.bias) for _, problem in found) == [((m, N, K), "bf16") for m in (1, 2)]
