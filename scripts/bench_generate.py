"""Greedy `generate()` on the device `cpu`, beside eager's in the same run.

python -m scripts.bench_generate [--model NAME] [--dtype float32] [--tokens 64] [--compiler tc.compile]

The model comes from Hugging Face. Once warm, ours and eager's take turns, and each time is the median.
"""

import argparse
import statistics
import time
import warnings
from typing import Any
from unittest import mock

import torch
import transformers

import tirx_cuda as tc
from tirx_cuda.frontends.tracing import cache

PROMPT = "Tell a long story about a lighthouse keeper who finds a map."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiler", choices=["torch.compile", "tc.compile"], default="torch.compile")
    options = parser.parse_args()
    warnings.filterwarnings("error", "tirx_cuda leaves")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(options.model)(PROMPT, return_tensors="pt")
    eager = model.forward
    if options.compiler == "tc.compile":
        ours = tc.compile(eager, "cpu")
    else:
        ours = torch.compile(eager, backend="tirx_cuda", options={"device": "cpu"}, fullgraph=True)

    def generate(forward: Any) -> tuple[torch.Tensor, float]:
        model.forward, start = forward, time.perf_counter()
        counts = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens}
        return model.generate(**prompt, do_sample=False, **counts), time.perf_counter() - start

    with mock.patch.object(cache, "Trace", wraps=cache.Trace) as traces:
        (expected, _), (found, first) = generate(eager), generate(ours)
        times = [(generate(eager)[1], generate(ours)[1]) for _ in range(options.rounds)]
    theirs, warm = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"{options.model} in {options.dtype}, on {torch.get_num_threads()} thread(s)")
    print(f"Tokens equal to eager's: {(found == expected)[0, -options.tokens :].sum()} of {options.tokens}")
    print(f"Traces: {traces.call_count}")
    print(f"Over eager's time of {theirs:.2f} s: {warm / theirs:.2f} warm, and {first / theirs:.0f} at first")


if __name__ == "__main__":
    main()
