"""Launches for each layer of GPT-2 and Llama through `torch.compile`, beside the ops that eager calls.

python -m scripts.bench_models [--arch sm_80]

Counts come from the emulator, as the difference between two layers and one. Eager's leave out views and
`empty`, which launch nothing; each of its other ops is at least one launch on a GPU.
"""

import argparse
import warnings
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tirx_cuda import emulator

MODELS = ("gpt2", "llama")
VOCABULARY = 96


def model(name: str, layers: int, dtype: torch.dtype, attention: str = "sdpa") -> Any:
    """Small, with random weights, and heads of 64."""
    import transformers

    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": 128,
        "num_attention_heads": 2,
        "vocab_size": VOCABULARY,
    }
    sizes |= {"intermediate_size": 192, "num_key_value_heads": 1} if name == "llama" else {}
    config = transformers.AutoConfig.for_model(name, bos_token_id=None, eos_token_id=None, **sizes)
    torch.manual_seed(0)
    return (
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(dtype).eval()
    )


def tokens() -> torch.Tensor:
    return torch.randint(VOCABULARY, (2, 11), generator=torch.Generator().manual_seed(0))


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.count += not (func.is_view or name == "_unsafe_view" or "empty" in name)
        return func(*args, **kwargs or {})


@torch.no_grad()
def counts(name: str, layers: int, attention: str, arch: str) -> tuple[int, int, float]:
    """Our launches, eager's ops, and the largest difference in a logit."""
    module, ids = model(name, layers, torch.float16, attention), tokens()
    with _Counting() as eager:
        expected = module(ids).logits
    torch.compiler.reset()
    options = {"device": "emulator", "arch": arch}
    with emulator.record() as launches:
        logits = torch.compile(module, backend="tirx_cuda", options=options, fullgraph=True)(ids).logits
    return len(launches), eager.count, (logits - expected).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="sm_90a")
    arch = parser.parse_args().arch
    warnings.filterwarnings("error", "tirx_cuda leaves")
    print("| Model | Attention | Launches a layer | Eager's ops a layer | Ratio | Largest difference |")
    print("|---|---|--:|--:|--:|--:|")
    for name in MODELS:
        for attention in ("sdpa", "eager"):
            one, two = (counts(name, layers, attention, arch) for layers in (1, 2))
            ours, eager = two[0] - one[0], two[1] - one[1]
            print(
                f"| {name} | {attention} | {ours} | {eager} | {ours / eager:.2f} | {two[2]:.1e} |", flush=True
            )


if __name__ == "__main__":
    main()
