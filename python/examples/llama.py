"""A Llama-architecture model on lazy tensors, with a KV cache.

    python python/examples/llama.py "Why is the sky blue?" [--model NAME_OR_FOLDER] [--device cpu]

It needs `transformers` for the tokenizer. A model's name is downloaded from the Hugging Face Hub.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import tirx_cuda as tc


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
    return Path(snapshot_download(model, allow_patterns=patterns))


def frequencies(config: dict, head_dim: int) -> torch.Tensor:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta, kind = (
        rope.get("rope_theta", config.get("rope_theta", 1e4)),
        rope.get("rope_type", rope.get("type")),
    )
    plain = 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    if kind in (None, "default"):
        return plain
    if kind != "llama3":
        raise ValueError(f"this example has no RoPE of type {kind!r}")
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(
        0, 1
    )
    return plain * (kept + (1 - kept) / rope["factor"])


class Llama:
    """The cache has a fixed length and positions are data, so every decoding step has the same plan."""

    def __init__(self, model: str, device: str = "cpu", dtype: str = "float32", length: int = 256) -> None:
        folder = folder_of(model)
        self.config = config = json.loads((folder / "config.json").read_text())
        if config.get("model_type") != "llama" or config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"{model} is not a Llama")
        self.device, self.length, self.position = device, length, 0
        self.weights = {name: w.to(dtype) for name, w in tc.load_safetensors(folder, device).items()}
        self.head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        angles = torch.arange(length)[:, None] * frequencies(config, self.head_dim).repeat(2)
        self.cos, self.sin = (tc.Tensor(table, device).to(dtype) for table in (angles.cos(), angles.sin()))
        shape = (config.get("num_key_value_heads") or config["num_attention_heads"], length, self.head_dim)
        self.caches = [
            [tc.Tensor.zeros(shape, dtype=dtype, device=device) for _ in "kv"]
            for _ in range(config["num_hidden_layers"])
        ]
        tc.realize(*self.weights.values(), self.cos, self.sin, *(x for cache in self.caches for x in cache))

    def linear(self, x: tc.Tensor, name: str) -> tc.Tensor:
        return x.linear(self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x: tc.Tensor, name: str) -> tc.Tensor:
        return x.rms_norm(x.shape[-1], eps=self.config["rms_norm_eps"]) * self.weights[f"{name}.weight"]

    def attention(self, x: tc.Tensor, layer: int, positions: tc.Tensor) -> tc.Tensor:
        name, (keys, values) = f"model.layers.{layer}.self_attn", self.caches[layer]

        def heads(part: str) -> tc.Tensor:
            return self.linear(x, f"{name}.{part}_proj").unflatten(1, (-1, self.head_dim)).transpose(0, 1)

        def rotated(x: tc.Tensor) -> tc.Tensor:
            first, second = x.chunk(2, -1)
            return x * self.cos[positions] + tc.Tensor.cat([-second, first], -1) * self.sin[positions]

        keys.index_copy_(1, positions, rotated(heads("k")))
        values.index_copy_(1, positions, heads("v"))
        visible = tc.Tensor.arange(self.length, device=self.device) <= positions[:, None]
        mixed = rotated(heads("q")).scaled_dot_product_attention(keys, values, visible, enable_gqa=True)
        return self.linear(mixed.transpose(0, 1).flatten(1), f"{name}.o_proj")

    def __call__(self, tokens: list[int]) -> tc.Tensor:
        """The logits that follow these tokens, and all that it was given before."""
        positions = tc.Tensor(range(self.position, self.position + len(tokens)), self.device)
        self.position += len(tokens)
        table = self.weights["model.embed_tokens.weight"]
        x = tc.Tensor(tokens, self.device).embedding(table)
        for layer in range(len(self.caches)):
            name = f"model.layers.{layer}"
            x = x + self.attention(self.norm(x, f"{name}.input_layernorm"), layer, positions)
            normed = self.norm(x, f"{name}.post_attention_layernorm")
            gate, up = (self.linear(normed, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self.linear(gate.silu() * up, f"{name}.mlp.down_proj")
        return self.norm(x[-1], "model.norm").linear(self.weights.get("lm_head.weight", table))

    def generate(self, tokens: list[int], count: int) -> Iterator[int]:
        """Greedily, up to and including an end token."""
        ends = self.config.get("eos_token_id")
        for _ in range(count):
            tokens = [self(tokens).argmax().item()]
            yield tokens[0]
            if tokens[0] in (ends if isinstance(ends, list) else [ends]):
                return


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Answer a prompt with a Llama-architecture model.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    options = parser.parse_args()

    tokenizer, text = AutoTokenizer.from_pretrained(options.model), options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)
    length = -(-(len(prompt) + options.tokens) // 128) * 128
    model, start = Llama(options.model, options.device, options.dtype, length), time.perf_counter()
    answer = list(model.generate(prompt, options.tokens))
    print(tokenizer.decode(answer, skip_special_tokens=True))
    print(f"{len(answer)} tokens in {time.perf_counter() - start:.1f} s, with compilation", file=sys.stderr)


if __name__ == "__main__":
    main()
