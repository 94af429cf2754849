"""`linear` and `Linear` against PyTorch in float64: eager, compiled, differentiated and in CUDA graphs."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from pipelens.torch import Linear, linear
from support.tensors import BF16, Graphs, drawn, error, quantized, stored_bytes, values_of

N, K = 96, 160
FORMS = ["int4", "int8", "fp8-block", "mxfp4", "gptq", "desc_act"]
CLOSE = 0.01
"""A few roundings to bf16."""


def exact(x, weight, bias=None, residual=None, norm_weight=None, norm_eps=1e-6, gate=None):
    x = x.double().cpu()
    if norm_weight is not None:
        x = x / (x.square().mean(-1, keepdim=True) + norm_eps).sqrt() * norm_weight.double().cpu()
    y = x @ weight.double().cpu().T + (0 if bias is None else bias.double().cpu())
    if gate:
        first, second = y[..., : len(weight) // 2], y[..., len(weight) // 2 :]
        inner = first if gate == "silu" else (8 / torch.pi) ** 0.5 * (first + 0.044715 * first**3)
        y = first * inner.sigmoid() * second
    return y + (0 if residual is None else residual.double().cpu())


def layer_on(device, dtype=BF16):
    return drawn(N, K, device=device, dtype=dtype, scale=K**-0.5), drawn(N, device=device, dtype=dtype)


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (1, 2, 1, 2), (40,)])
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_any_rank(device, leading, dtype):
    x, (weight, bias) = drawn(*leading, K, device=device, dtype=dtype), layer_on(device, dtype)
    for given in (None, bias):
        y = linear(x, weight, given)
        assert (y.dtype, y.device) == (dtype, x.device)
        assert error(y, exact(x, weight, given)) < CLOSE


@pytest.mark.parametrize("shape", [(0, K), (3, 0, K)])
def test_an_empty_batch(device, shape):
    x, (weight, bias) = drawn(*shape, device=device).requires_grad_(), layer_on(device)
    assert linear(x, quantized("int4", N, K), bias).shape == (*shape[:-1], N)
    linear(x, weight.requires_grad_(), bias).sum().backward()
    assert not weight.grad.any()
    with torch.no_grad():
        assert linear(x, weight, norm_weight=weight[0], gate="silu").shape == (*shape[:-1], N // 2)


def test_views_with_any_strides(device):
    wide, x, bias = drawn(2 * N, 2 * K, device=device), drawn(K, 4, device=device).T, drawn(2 * N, device=device)[::2]
    for weight in (wide[:N, 1 : K + 1], wide[::2, ::2], wide[:K, :N].T, wide[:1, :K].expand(N, K)):
        assert error(linear(x, weight, bias), exact(x, weight, bias)) < CLOSE


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 24])
def test_quantised_weights(device, form, rows):
    x, weights, bias = drawn(rows, K, device=device), quantized(form, N + 3, K), drawn(N + 3, device=device)
    assert error(linear(x, weights, bias), exact(x, values_of(weights), bias)) < CLOSE


@pytest.mark.parametrize("form", FORMS)
def test_packed_weights_read_back_exactly(form):
    weights = quantized(form, 150, 288)
    assert torch.equal(Linear.from_weights(weights).weight, values_of(weights))


@pytest.mark.parametrize("name", ["awq-int4", "fp8-block", "fp8-tensor", "gptq-int4", "gptq-int8"])
def test_packed_weights_of_real_checkpoints_read_back_exactly(name, test_data):
    from pipelens import QuantizedWeights, load_weights

    found = [each for each in load_weights(test_data / "quantised" / name).values() if type(each) is QuantizedWeights]
    assert found
    assert all(torch.equal(Linear.from_weights(weights).weight, values_of(weights)) for weights in found)


@pytest.mark.parametrize("form", [None, "int4", "desc_act"])
@pytest.mark.parametrize(
    ("rows", "n", "gate"), [(1, 128, "silu"), (5, 40, "gelu_tanh"), (2, N, None), (24, 64, "silu")]
)
def test_a_norm_a_gate_and_a_residual(device, form, rows, n, gate):
    weight = quantized(form, n, K) if form else drawn(n, K, device=device, scale=K**-0.5)
    x, bias = drawn(1, rows, K, device=device, scale=0.1), drawn(n, device=device, scale=0.3)
    residual = drawn(1, rows, n // 2 if gate else n, device=device, scale=0.3)
    extras = {
        "residual": residual,
        "norm_weight": 1 + drawn(K, device=device, scale=0.5),
        "norm_eps": 0.01,
        "gate": gate,
    }
    expected = exact(x, values_of(weight) if form else weight, bias, **extras)
    assert error(linear(x, weight, bias, **extras), expected) < CLOSE


def test_what_no_kernel_takes_broadcasts_and_promotes_as_in_pytorch(device):
    x, (weight, bias) = drawn(3, K, device=device), layer_on(device)
    assert torch.equal(linear(x, weight[0]), F.linear(x, weight[0]))
    assert torch.equal(linear(x, weight, bias[:1]), F.linear(x, weight, bias[:1]))
    y = linear(x, weight, residual=bias.float())
    assert y.dtype == torch.float32
    assert error(y, exact(x, weight, bias)) < CLOSE


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda x, w: linear(x[:, 1:], w), RuntimeError, "shapes cannot be multiplied"),
        (lambda x, w: linear(x.repeat(1, 2), quantized("desc_act", N, K)), RuntimeError, "shapes cannot be multiplied"),
        (lambda x, w: linear(x.float(), w), RuntimeError, "dtype"),
        (lambda x, w: linear(x.long(), quantized("int4", N, K)), TypeError, "floating"),
        (lambda x, w: linear(x, w, gate="relu"), ValueError, "unknown gate 'relu': use one of silu, gelu_tanh"),
        (lambda x, w: linear(x, w[1:], gate="silu"), ValueError, "has 95 rows"),
        (
            lambda x, w: linear(x, w.tolist()),
            TypeError,
            "weight must be a torch.Tensor or a QuantizedWeights, not list",
        ),
        (lambda x, w: linear(x, w, [0.0] * N), TypeError, "bias"),
        (lambda x, w: Linear.from_weights(w, w[0]), ValueError, r"not \(96, 160\) and \(160,\)"),
    ],
)
def test_bad_arguments(device, change, kind, words):
    with pytest.raises(kind, match=words):
        change(drawn(2, K, device=device), layer_on(device)[0])


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(device, extras, compiled):
    tensors = {"x": drawn(2, 3, K, device=device), **dict(zip(("weight", "bias"), layer_on(device), strict=True))}
    options = {"gate": "silu"} if extras else {}
    if extras:
        tensors |= {
            "norm_weight": 1 + drawn(K, device=device, scale=0.3),
            "residual": drawn(2, 3, N // 2, device=device),
        }
    for tensor in tensors.values():
        tensor.requires_grad_()
    y = (torch.compile(linear, fullgraph=True, backend="aot_eager") if compiled else linear)(**tensors, **options)
    seed = torch.randn_like(y)
    expected = torch.autograd.grad(exact(**tensors, **options), list(tensors.values()), seed.double().cpu())
    for got, right in zip(torch.autograd.grad(y, list(tensors.values()), seed), expected, strict=True):
        assert error(got, right) < 2 * CLOSE


def test_first_and_second_gradients_against_finite_differences():
    x, weight, bias = (drawn(*shape, dtype=torch.float64).requires_grad_() for shape in ((4,), (3, 4), (3,)))
    assert torch.autograd.gradcheck(linear, (x, weight, bias), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(linear, (x, weight, bias))


def test_gradients_pass_through_quantised_weights(device):
    x, weights = drawn(2, K, device=device).requires_grad_(), quantized("desc_act", N, K)
    linear(x, weights).sum().backward()
    assert error(x.grad[1], values_of(weights).sum(0)) < CLOSE


def test_torch_func(device):
    x, (weight, bias) = drawn(3, K, device=device), layer_on(device)
    assert error(torch.vmap(lambda row: linear(row, weight, bias))(x), exact(x, weight, bias)) < CLOSE
    assert error(torch.func.grad(lambda row: linear(row, weight).sum())(x[0]), weight.double().sum(0)) < CLOSE


def test_the_op_passes_pytorchs_checks(device):
    x, (weight, bias) = drawn(2, 3, K, device=device), layer_on(device)
    parts, biases = ([half.clone().requires_grad_() for half in whole.chunk(2)] for whole in (weight, bias))
    op = torch.ops.pipelens.linear
    torch.library.opcheck(op, (x, parts, N, "", None, biases, None, None, 1e-6, None, False))
    torch.library.opcheck(op, (x, [weight], N, "", None, [], x[..., : N // 2], x[0, 0], 1e-6, "silu", False))


@pytest.mark.parametrize("form", [None, "int4", "desc_act"])
@pytest.mark.parametrize("as_module", [False, True])
def test_one_graph_serves_every_batch_size(device, form, as_module):
    weight, bias = layer_on(device)
    weight = quantized(form, N, K) if form else weight
    call, backend = Linear.from_weights(weight, bias) if as_module else lambda x: linear(x, weight, bias), Graphs()
    compiled = torch.compile(lambda x: call(2 * x) + 1, fullgraph=True, dynamic=True, backend=backend)
    with torch.no_grad():
        for rows in (2, 5, 40):
            x = drawn(rows, K, device=device)
            assert error(compiled(x), exact(2 * x, values_of(weight) if form else weight, bias) + 1) < CLOSE
    assert backend.calls_of_our_op() == [1]


@pytest.mark.parametrize(("rows", "left_to_the_compiler"), [(16, False), (17, True)])
def test_with_many_rows_the_compiler_gets_the_steps_round_the_product(device, rows, left_to_the_compiler):
    (weight, _), x, graphs = layer_on(device), drawn(rows, K, device=device), []

    def backend(graph, inputs):
        graphs.append([getattr(node.target, "__name__", "") for node in graph.graph.nodes])
        return graph

    with torch.no_grad():
        torch.compile(linear, fullgraph=True, dynamic=False, backend=backend)(x, weight, gate="silu")
    assert ["silu" in names for names in graphs] == [left_to_the_compiler]


def test_a_compiled_call_follows_the_quantised_weights_that_it_is_given(device):
    x, compiled = drawn(2, K, device=device), torch.compile(linear, fullgraph=True, backend="aot_eager")
    for seed in range(3):
        weights = quantized("int4", N, K, seed)
        assert error(compiled(x, weights), exact(x, values_of(weights))) < CLOSE


def test_two_quantised_weights_in_one_graph(device):
    x, first, second = drawn(2, K, device=device), quantized("int4", K, K), quantized("int4", K, K, seed=1)
    compiled = torch.compile(lambda x: linear(linear(x, first), second), fullgraph=True, backend="aot_eager")
    assert error(compiled(x), exact(exact(x, values_of(first)), values_of(second))) < CLOSE


def test_inductor(device):
    (weight, bias), packed = layer_on(device), Linear.from_weights(quantized("int4", K, N // 2)).to(device)

    def block(x):
        return packed(linear(x, weight, bias, norm_weight=weight[0], gate="silu")).relu()

    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for rows in (2, 3):
            x = drawn(rows, K, device=device)
            assert error(compiled(x), block(x)) < CLOSE


def test_export_and_tracing_see_the_op(device):
    layer, x = Linear(K, N, device=device, dtype=BF16).requires_grad_(False), drawn(2, K, device=device)
    exported = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert "pipelens.linear" in str(exported.graph)
    other = drawn(3, K, device=device)
    assert error(exported.module()(other), exact(other, layer.weight, layer.bias)) < CLOSE
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 2 * N * K


def test_a_fused_call_that_was_exported_runs_and_refuses_a_gradient():
    class Gated(Linear):
        def forward(self, x):
            return linear(x, self.weight, self.bias, gate="silu")

    layer, x = Gated(K, N), torch.randn(2, K)
    with torch.no_grad():
        exported = torch.export.export(layer, (x,))
    y = exported.module()(x)
    assert error(y, exact(x, layer.weight, layer.bias, gate="silu")) < 1e-5
    with pytest.raises(RuntimeError, match="traced with no gradients"):
        y.sum().backward()


def test_autocast(device):
    layer, x = Linear(K, N, device=device), drawn(2, K, device=device, dtype=torch.float32)
    with torch.autocast(device, BF16):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (BF16, torch.float32)
    assert error(y, exact(x, layer.weight, layer.bias)) < CLOSE
    assert error(layer.weight.grad[0], x.sum(0)) < CLOSE


def test_a_layer_has_the_state_of_pytorchs(device):
    theirs, ours = torch.nn.Linear(K, N, device=device, dtype=BF16), Linear(K, N, device=device, dtype=BF16)
    ours.load_state_dict(theirs.state_dict())
    x = drawn(2, K, device=device)
    assert error(ours(x), theirs(x)) < CLOSE
    assert Linear.from_weights(theirs.weight).weight is theirs.weight


def test_a_quantised_layer_moves_converts_and_copies(device):
    weights, bias = quantized("desc_act", N, K), drawn(N, dtype=torch.float32)
    layer, x = Linear.from_weights(weights, bias).to(device, torch.float16), drawn(2, K, dtype=torch.float16)
    assert layer.weight.dtype == torch.float16
    assert stored_bytes(layer) < 0.7 * 2 * N * K
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert error(each(x.to(device)), exact(x, values_of(weights), bias)) < CLOSE


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.__iadd__(1),
        lambda weight: setattr(weight, "data", torch.ones(N, K)),
        lambda weight: weight.detach().copy_(torch.ones(N, K)),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: torch.nn.init.zeros_(weight),
        lambda weight: torch.nn.init.normal_(weight),
        lambda weight: torch.add(torch.ones(N, K), 1, out=weight),
    ],
)
def test_a_write_to_a_quantised_layers_weight_is_refused(write):
    with pytest.raises(RuntimeError, match="cannot be written"):
        write(Linear.from_weights(quantized("int4", N, K)).weight)


def test_a_quantised_layers_weight_is_dequantised_only_for_its_values(monkeypatch):
    weights = quantized("int4", N, K)
    layer = Linear.from_weights(weights)
    assert torch.equal(torch.zeros(N, K).add_(layer.weight.data), values_of(weights))
    assert torch.equal(torch.cat([layer.weight]), torch.from_numpy(layer.weight.numpy()))
    monkeypatch.setattr(layer, "_dequantized", lambda: pytest.fail("it was dequantised"))
    assert (layer.weight.shape, layer.weight.size(1), layer.weight.dtype) == ((N, K), K, torch.float32)
    with pytest.raises(TypeError, match=r"use module\.to\(dtype\)"):
        layer.type(torch.float16)


def test_a_state_with_sorted_groups_does_not_load_into_a_layer_without():
    layer, state = (
        Linear.from_weights(quantized("gptq", N, K)),
        Linear.from_weights(quantized("desc_act", N, K)).state_dict(),
    )
    with pytest.raises(RuntimeError, match="is packed as 'int4 32 fp16 zeros sorted'"):
        layer.load_state_dict(state, strict=False)


def test_a_quantised_layer_loads_only_the_same_packing():
    layer, other = (Linear.from_weights(quantized("int8", N, 128, seed)) for seed in (0, 1))
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer.weight, other.weight)
    with pytest.raises(
        RuntimeError, match="codes is packed as 'fp8-block 128 fp32', but this layer as 'int8 128 bf16'"
    ):
        layer.load_state_dict(Linear.from_weights(quantized("fp8-block", N, 128)).state_dict())
    assert torch.equal(layer.weight, other.weight)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [None, "int4", "desc_act"])
@pytest.mark.parametrize("constant", [False, True])
def test_a_cuda_graph_follows_its_input(cuda, form, constant):
    weight, bias = layer_on(cuda)
    weight = quantized(form, N, K) if form else weight
    layer, x = Linear.from_weights(weight, bias, constant_weights=constant), drawn(2, K, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        y = layer(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert error(y, exact(x, values_of(weight) if form else weight, bias)) < CLOSE


@pytest.mark.gpu
def test_reduce_overhead(cuda):
    layer = Linear(K, N, device=cuda, dtype=BF16)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x = drawn(1, K, device=cuda)
            assert error(compiled(x), exact(x, layer.weight, layer.bias)) < CLOSE


@pytest.mark.gpu
def test_our_kernel_runs_on_the_current_stream(cuda):
    (weight, bias), x, stream = layer_on(cuda), drawn(1, K, device=cuda), torch.cuda.Stream()
    linear(x, weight, bias)
    torch.cuda.synchronize()
    with torch.profiler.profile() as profiler, torch.cuda.stream(stream):
        torch.cuda._sleep(10_000_000)
        y = linear(2 * x, weight, bias)
        stream.synchronize()
    assert error(y, exact(2 * x, weight, bias)) < CLOSE
    assert any(event.name.startswith("pipelens_gemv") for event in profiler.events())
