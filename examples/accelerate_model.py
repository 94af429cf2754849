"""Generate text with a small language model, before and after `accelerate`. Needs a GPU to gain, and transformers.

python examples/accelerate_model.py                     # downloads SmolLM2, 270 MB
python examples/accelerate_model.py --random-weights    # the same sizes, with no network
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from pipelens.torch import accelerate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOLLM2 = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
PROFILED_TOKENS = 3


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time a language model before and after pipelens.torch.accelerate.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--random-weights", action="store_true", help="download nothing; there is then no text")
    parser.add_argument("--prompt", default="A graphics card is fast at multiplying matrices because")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--quantize", choices=["int4", "int8", "fp8-block", "mxfp4"])
    parser.add_argument(
        "--out", type=Path, default=Path("pipelens-out"), help="the folder for profiles and the picture"
    )
    given = parser.parse_args()
    if given.tokens < 1 or not given.prompt:
        parser.error("give a prompt, and at least one token to generate")
    return given


def loaded(given: argparse.Namespace) -> tuple[Any, Any, torch.Tensor]:
    """The model, its tokenizer if it has one, and the prompt's tokens."""
    if given.random_weights:
        return AutoModelForCausalLM.from_config(SMOLLM2, dtype=torch.bfloat16), None, torch.arange(1, 10)[None]
    try:
        model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(given.model)
    except OSError as error:
        sys.exit(f"Could not load {given.model}: {error}\nWith no network, pass --random-weights.")
    return model, tokenizer, tokenizer(given.prompt, return_tensors="pt").input_ids


def generate(model: Any, prompt: torch.Tensor, count: int) -> list[int]:
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, **options)[0].tolist()


def measure(name: str, model: Any, tokenizer: Any, prompt: torch.Tensor, given: argparse.Namespace) -> Path:
    """Print the speed and the text, and save a profile of a few more steps."""
    # PyTorch's own first calls are slow, and on a GPU so is its attention at each length that it has not yet seen.
    generate(model, prompt, given.tokens if DEVICE == "cuda" else 2)
    start = time.perf_counter()
    tokens = generate(model, prompt, given.tokens)
    print(f"{name}: {given.tokens / (time.perf_counter() - start):.1f} tokens a second on {DEVICE}")
    if tokenizer:
        print(f"  {tokenizer.decode(tokens)!r}")
    with torch.profiler.profile() as profiler:
        generate(model, prompt, PROFILED_TOKENS)
    profiler.export_chrome_trace(str(trace := given.out / f"{name}.json"))
    return trace


def main() -> None:
    given = arguments()
    given.out.mkdir(parents=True, exist_ok=True)
    model, tokenizer, prompt = loaded(given)
    model, prompt = model.to(DEVICE).eval(), prompt.to(DEVICE)

    before = measure("before", model, tokenizer, prompt, given)
    accelerate(model, quantize=given.quantize, batch_sizes=(1, prompt.shape[1]))
    if given.quantize and DEVICE == "cpu":
        print("With no GPU, the weights are unpacked for every token, so this takes minutes. --tokens shortens it.")
    after = measure("after", model, tokenizer, prompt, given)

    plot = ["pipelens", "plot", str(before), str(after), "--out", str(given.out / "before-and-after.png")]
    print("\n$", *plot, flush=True)
    sys.exit(subprocess.run([sys.executable, "-m", *plot]).returncode)


if __name__ == "__main__":
    main()
