"""SGLang 0.5.14's Triton attention on H100, at the times that NVIDIA's aiconfigurator project measured.

Only the kernels' own files are loaded from the package. They are called as its attention layer calls them.
"""

import csv
import functools
import gzip
import importlib
import importlib.util
import random
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import tirx_cuda as tc
from scripts.fit_estimates.rows import Row
from tirx_cuda.emulator.sampling.sample import Sample
from tirx_cuda.estimation.stand_ins import StandIns
from tirx_cuda.runtime.sampling import samples_of
from tirx_cuda.timing.gpus import GPUS

GPU = GPUS["H100"]
SPLITS = 8
OPS = "sglang.srt.layers.attention.triton_ops"
# The layer also writes each new token's key and value into the cache, a warp to a token.
WRITE_CACHE = """
__global__ void write_cache(const uint4* k, const uint4* v, uint4* keys, uint4* values, int n, int width) {
  long token = blockIdx.x * 4 + threadIdx.x / 32;
  if (token >= n) return;
  #pragma unroll 4
  for (long i = token * width + threadIdx.x % 32; i < (token + 1) * width; i += 32) {
    uint4 key = __ldg(k + i), value = __ldg(v + i);
    keys[i] = key, values[i] = value;
  }
}
"""


def load(name: str) -> Any:
    if OPS not in sys.modules:
        root = Path(importlib.util.find_spec("sglang").submodule_search_locations[0]).parent
        for depth in range(1, OPS.count(".") + 2):
            parts = OPS.split(".")[:depth]
            sys.modules[".".join(parts)] = package = types.ModuleType(".".join(parts))
            package.__path__ = [str(root.joinpath(*parts))]
        answers = {"is_cuda": lambda: True, "is_hip": lambda: False, "is_gfx95_supported": lambda: False}
        sys.modules["sglang.srt.utils"] = types.SimpleNamespace(**answers)
    return importlib.import_module(f"{OPS}.{name}")


def blank(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return StandIns().of("", torch.empty(shape, dtype=dtype, device="meta"))


def samples(
    phase: str, batch: int, length: int, heads: int, kv_heads: int, dim: int, window: int
) -> list[Sample]:
    with tc.emulate(GPU.arch.name):
        tokens = batch * length if phase == "prefill" else batch
        q, out = blank(tokens, heads, dim), blank(tokens, heads, dim)
        k, v = blank(tokens, kv_heads, dim), blank(tokens, kv_heads, dim)
        seen = min(length, window or length)
        keys, values = (blank(batch * (length if phase == "prefill" else seen), kv_heads, dim) for _ in "kv")
        starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
        if phase == "prefill":
            empty = torch.zeros(1, dtype=torch.int64, device="cuda")
            rest = starts.long() * length, starts * 0, empty, None, True, None, length, 1.0, 1.0
            attend = functools.partial(
                load("extend_attention").extend_attention_fwd, q, k, v, out, keys, values, *rest,
                sliding_window_size=window - 1,
            )  # fmt: skip
        else:
            splits = torch.zeros(batch, dtype=torch.int32, device="cuda")
            sizes = batch, 1, heads, kv_heads, SPLITS, GPU.processors, max(1 << (batch - 1).bit_length(), 256)
            load("metadata").get_num_kv_splits_triton[(1,)](splits, splits + length, *sizes)
            partial = (
                blank(batch, heads, SPLITS, dim, dtype=torch.float32),
                blank(batch, heads, SPLITS, dtype=torch.float32),
            )
            rest = (
                starts * seen,
                torch.arange(batch * seen, device="cuda"),
                *partial,
                splits,
                SPLITS,
                dim**-0.5,
                1.0,
                1.0,
            )
            attend = functools.partial(
                load("decode_attention").decode_attention_fwd, q, keys, values, out, *rest
            )
        write = tc.build_cuda(WRITE_CACHE, GPU.arch.name)["write_cache"]
        words = [each.view(torch.int32) for each in (k, v, keys, values)]
        return samples_of(
            lambda: (write.launch(-(-tokens // 4), 128, *words, tokens, kv_heads * dim // 8), attend()), GPU
        )


def measured(timings: Path, count: int) -> Iterator[tuple[Row, Callable[[], list[Sample]]]]:
    """A seeded draw of `count` rows of each table. Those with one number of heads are a family."""
    for phase in ("prefill", "decode"):
        with gzip.open(timings / f"{phase}.csv.gz", "rt") as file:
            table = [
                row for row in csv.DictReader(file) if (row["gpu"], row["kernel"]) == (GPU.name, "triton")
            ]
        for row in random.Random(0).sample(table, len(table))[:count]:
            sizes = [
                int(row[name]) for name in ("batch", "length", "heads", "kv_heads", "head_dim", "window")
            ]
            name, time = f"{phase}.{'x'.join(map(str, sizes))}", float(row["microseconds"])
            yield (
                Row("sglang", f"{row['heads']} heads", name, GPU.name, time, is_warm=True),
                functools.partial(samples, phase, *sizes),
            )
