"""A step of a transformers model after `accelerate`, against the best PyTorch in the same run.

python benchmarks/decode_step.py llama-1b llama-8b --traces traces/

Weights are random, of the real sizes. A decode step follows a prompt of 128. Compiled steps have a static cache of 256,
and are replayed as CUDA graphs, in turn; eager ones have the default cache, which grows. "The best PyTorch" has merged
q, k and v and merged gate and up weights, and coordinate descent tuning.
Needs a GPU, PyTorch and transformers. Exits with 1 if a target is missed.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from timeit import timeit
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

from pipelens.torch import accelerate

PROMPT, CACHE, PREFILL = 128, 256, 2048
ROUNDS, STEPS = 9, 8
"""All steps together must fit in the cache."""
PYTORCH = "PyTorch"
NO_SLOWER = 1 / 1.02
LOGIT_ERROR_LIMIT = 1.2
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "1b": ("llama", (2048, 8192, 16, 32, 8), {"vocab_size": 128256, "tie_word_embeddings": True}),
    "8b": ("llama", (4096, 14336, 32, 32, 8), {"vocab_size": 128256, "tie_word_embeddings": False}),
    "qwen": ("qwen2", (1536, 8960, 28, 12, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),
}
OPTIONS = {"bf16": {}, "constant": {"constant_weights": True}, "int4": {"quantize": "int4"}}


class Case(NamedTuple):
    model: str
    targets: dict[str, float]
    """For some of OPTIONS, the least speed over PyTorch's."""
    batch: int = 1
    prefill: bool = False
    compiled: bool = True


CASES = {
    "llama-1b": Case("1b", {"bf16": NO_SLOWER, "constant": 1.12}),
    "llama-8b": Case("8b", {"bf16": NO_SLOWER, "constant": 1.06, "int4": 2.1}),
    **{f"batch-{batch}": Case("1b", {"bf16": NO_SLOWER}, batch) for batch in (8, 16, 64)},
    "prefill": Case("1b", {"bf16": NO_SLOWER}, prefill=True),
    "eager-qwen": Case("qwen", {"bf16": NO_SLOWER}, compiled=False),
}


class PartOfMerged(nn.Module):
    """One of several layers with one input. The first to be called multiplies for all."""

    def __init__(self, merged: nn.Linear | None, waiting: list[Tensor], sizes: list[int]) -> None:
        super().__init__()
        self.merged, self.waiting, self.sizes = merged, waiting, sizes

    def forward(self, x: Tensor) -> Tensor:
        if self.merged is not None:
            self.waiting.extend(self.merged(x).split(self.sizes, -1))
        return self.waiting.pop(0)


def with_merged_weights(model: Any) -> Any:
    for layer in model.model.layers:
        for parent, names in ((layer.self_attn, ("q_proj", "k_proj", "v_proj")), (layer.mlp, ("gate_proj", "up_proj"))):
            parts, waiting = [getattr(parent, name) for name in names], []
            merged, sizes = parts[0], [part.out_features for part in parts]
            for name, _ in list(merged.named_parameters()):
                setattr(merged, name, nn.Parameter(torch.cat([getattr(part, name) for part in parts])))
            for name in names:
                setattr(parent, name, PartOfMerged(merged if name == names[0] else None, waiting, sizes))
    return model


def random_model(name: str, device: str, layers: int | None) -> Any:
    family, sizes, others = MODELS[name]
    fields = dict(zip(SIZES, sizes, strict=True)) | others | ({"num_hidden_layers": layers} if layers else {})
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields), dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms start as ones and biases as zeros, which would hide a wrong one.
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tokens_for(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(1000, (batch, length), generator=torch.Generator().manual_seed(length)).to(model.device)


def step_of(model: Any, case: Case) -> Callable[[], object]:
    forward = model.forward
    if case.compiled:
        forward = torch.compile(forward, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})
    if case.prefill:
        inputs = {"input_ids": tokens_for(model, case.batch, PREFILL), "use_cache": False}
    else:
        cache = StaticCache(config=model.config, max_cache_len=CACHE) if case.compiled else DynamicCache()
        model(tokens_for(model, case.batch, PROMPT), past_key_values=cache, logits_to_keep=1)
        position = torch.full((1, 1), PROMPT, device=model.device)
        inputs = {"input_ids": tokens_for(model, case.batch, 1), "position_ids": position, "past_key_values": cache}

    def step() -> object:
        return forward(**inputs, logits_to_keep=1)

    step()
    step()
    if not case.compiled or model.device.type != "cuda":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # `step` keeps alive the tensors that the graph reads.


def microseconds(step: Callable[[], object]) -> float:
    if not torch.cuda.is_available():
        return 1e6 * timeit(step, number=STEPS) / STEPS
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()  # The host queues the timed steps while this one runs.
    start.record()
    for _ in range(STEPS):
        step()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / STEPS


def logit_error_ratio(ours: Any, original: Any) -> float:
    """Our error against an fp32 run of the same, perhaps dequantised, weights, over that of PyTorch's bf16 run."""
    plain, tokens = copy.deepcopy(original).float(), tokens_for(ours, 1, 16)
    for name, layer in plain.named_modules():
        if isinstance(layer, nn.Linear) and hasattr(quantized := ours.get_submodule(name), "codes"):
            layer.weight.copy_(copy.deepcopy(quantized).float().weight)

    def logits(model: Any) -> Tensor:
        """A token at a time, as in decoding."""
        cache, steps = StaticCache(config=model.config, max_cache_len=CACHE), tokens.split(1, 1)
        return torch.cat([model(token, past_key_values=cache).logits.float() for token in steps])

    right = logits(plain)
    for parameter in plain.parameters():  # Not the buffers: the rotary frequencies stay in fp32.
        parameter.data = parameter.data.bfloat16()
    return ((logits(ours) - right).norm() / (logits(plain) - right).norm()).item()


@lru_cache(maxsize=1)
def built_model(name: str, variant: str, device: str, layers: int | None) -> Any:
    """A variant's model. Each variant has a process of its own, so that all compile at once."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = random_model(CASES[name].model, device, layers)
    if variant == PYTORCH:
        model = with_merged_weights(model)
    else:
        model = accelerate(model, batch_sizes=(CASES[name].batch,), quiet=True, **OPTIONS[variant])
    torch.cuda.empty_cache()
    return model


@lru_cache(maxsize=1)
def prepared_step(name: str, *which: Any) -> Callable[[], object]:
    model, case = built_model(name, *which), CASES[name]
    if not case.compiled and model.device.type == "cuda":  # cuDNN takes long to plan its attention for each new length.
        rehearsal = step_of(model, case)
        for _ in range(ROUNDS + 1):
            microseconds(rehearsal)
    return step_of(model, case)


def keep(make: Callable[..., object], *which: Any) -> None:
    """Make something that stays in its process."""
    make(*which)


def time_step(*which: Any) -> float:
    return microseconds(prepared_step(*which))


def trace_step(path: Path, *which: Any) -> None:
    with torch.profiler.profile() as profiler:
        time_step(*which)
    profiler.export_chrome_trace(str(path))


def take_turns(calls: dict[str, Callable[[], Future[float]]]) -> dict[str, float]:
    """The median of each variant's times."""
    rounds = [{variant: call().result() for variant, call in calls.items()} for _ in range(ROUNDS)]
    return {variant: median(each[variant] for each in rounds) for variant in calls}


def compare_speeds(name: str, targets: dict[str, float], given: argparse.Namespace) -> bool:
    """Print the case's times, and return whether it met its targets."""
    which = {variant: (name, variant, given.device, given.layers) for variant in (PYTORCH, *targets)}
    with ExitStack() as stack:
        workers = {variant: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for variant in which}
        pending = [worker.submit(keep, object) for worker in workers.values()]  # This starts the processes.
        for variant, worker in workers.items():  # One at a time, since building takes more memory than the model.
            worker.submit(keep, built_model, *which[variant]).result()
            pending.append(worker.submit(keep, prepared_step, *which[variant]))
        for future in pending:
            future.result()
        times = take_turns({each: partial(worker.submit, time_step, *which[each]) for each, worker in workers.items()})
        print(f"{name}, {PYTORCH}: {times[PYTORCH]:.0f} us")
        speeds = {variant: times[PYTORCH] / times[variant] for variant in targets}
        for variant, speed in speeds.items():
            print(f"{name}, {variant}: {times[variant]:.0f} us, {speed:.3f}x (target: at least {targets[variant]:.2f})")
        for variant, worker in workers.items() if given.traces else ():
            path = given.traces / f"{name}-{variant}.json.gz"
            worker.submit(trace_step, path, *which[variant]).result()
    return all(speeds[variant] >= target for variant, target in targets.items())


@torch.no_grad()
def compare_logits(name: str, targets: dict[str, float], given: argparse.Namespace) -> bool:
    """The same for the logits. The fp32 copy that judges them takes twice the model's memory."""
    torch.manual_seed(0)
    original, ratios = random_model(CASES[name].model, given.device, given.layers), []
    for variant in targets:
        ratios.append(logit_error_ratio(accelerate(copy.deepcopy(original), quiet=True, **OPTIONS[variant]), original))
        print(f"{name}, {variant}: logits' error {ratios[-1]:.2f} of PyTorch's (target: at most {LOGIT_ERROR_LIMIT})")
    return all(ratio <= LOGIT_ERROR_LIMIT for ratio in ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=list(CASES), help="each compiles for a minute or more")
    parser.add_argument("--variants", nargs="+", choices=list(OPTIONS), default=OPTIONS, help="each holds a model")
    parser.add_argument("--logits", action="store_true", help="compare the logits of a batch of 1, and time nothing")
    parser.add_argument("--traces", type=Path, help="a folder for a profile of each variant, for `pipelens plot`")
    parser.add_argument("--layers", type=int, help="fewer than the real number, for a quick look")
    parser.add_argument("--device", default="cuda", help="cpu only tries the script")
    given = parser.parse_args()
    if given.traces:
        given.traces.mkdir(parents=True, exist_ok=True)
    compare, met = compare_logits if given.logits else compare_speeds, []
    for name in given.cases:
        targets = {variant: target for variant, target in CASES[name].targets.items() if variant in given.variants}
        met.append(compare(name, targets, given))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
