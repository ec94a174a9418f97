"""The library's estimated times, beside those that were measured for other libraries on real GPUs.

.venv/bin/python -m scripts.bench_timings FOLDER [PART...] [--rows N] [--seed S]

FOLDER has `gemm.csv.gz`, `prefill.csv.gz` and `decode.csv.gz`, from the data of ai-dynamo/aiconfigurator.
Each ratio is their time over ours, so more is better. Ours is an estimate, so it proves no lead.
"""

import argparse
import csv
import gzip
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tirx_cuda as tc
from tirx_cuda.timing.estimate import Estimate

Row = dict[str, Any]

PAGE_SIZE = 16


class Part(NamedTuple):
    file: str
    gpu: str
    peer: str
    takes: Callable[[Row], bool]
    estimate: Callable[[Row, str], Estimate]
    flops: Callable[[Row], float]


def blank(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def gemm(row: Row, gpu: str) -> Estimate:
    return tc.estimate(tc.kernels.gemm, blank(row["m"], row["k"]), blank(row["n"], row["k"]).T, gpu=gpu)


def block_scaled(row: Row, gpu: str) -> Estimate:
    """Their time includes quantising `a`, so ours does too."""

    def linear(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> None:
        a, scale_a = tc.kernels.quantise_fp8(x)
        tc.kernels.scaled_gemm(a, weight.T, scale_a, scales.T)

    m, n, k = row["m"], row["n"], row["k"]
    weight, scales = blank(n, k, dtype=torch.float8_e4m3fn), blank(n // 128, k // 128, dtype=torch.float32)
    return tc.estimate(linear, blank(m, k), weight, scales, gpu=gpu)


def product(gpu: str, peer: str, dtype: str, estimate: Callable[[Row, str], Estimate]) -> Part:
    def takes(row: Row) -> bool:
        return row["dtype"] == dtype and row["m"] <= 8192 and all(1024 <= row[size] <= 16384 for size in "nk")

    return Part("gemm", gpu, peer, takes, estimate, lambda row: 2 * row["m"] * row["n"] * row["k"])


def ends(count: int, each: int) -> torch.Tensor:
    return torch.arange(count + 1, dtype=torch.int32) * each


def prefill(row: Row, gpu: str) -> Estimate:
    tokens, indptr = row["batch"] * row["length"], ends(row["batch"], row["length"])
    q, k, v = (blank(tokens, row[name], row["head_dim"]) for name in ("heads", "kv_heads", "kv_heads"))
    function, window = tc.kernels.ragged_attention, row["window"] or None
    return tc.estimate(function, q, k, v, indptr, indptr, True, window=window, gpu=gpu)


def decode(row: Row, gpu: str) -> Estimate:
    batch, pages = row["batch"], -(-row["length"] // PAGE_SIZE)
    q = blank(batch, row["heads"], row["head_dim"])
    k, v = (blank(batch * pages, PAGE_SIZE, row["kv_heads"], row["head_dim"]) for _ in range(2))
    last = torch.full([batch], (row["length"] - 1) % PAGE_SIZE + 1, dtype=torch.int32)
    tables = ends(batch, pages), torch.randperm(batch * pages, dtype=torch.int32), last
    return tc.estimate(tc.kernels.paged_attention, q, k, v, *tables, window=row["window"] or None, gpu=gpu)


def attention(estimate: Callable[[Row, str], Estimate], gpu: str, peer: str, kernel: str = "") -> Part:
    def takes(row: Row) -> bool:
        is_long = estimate is decode or row["length"] >= 1024
        return is_long and row["head_dim"] <= 256 and kernel in ("", row["kernel"])

    def flops(row: Row) -> float:
        seen = min(row["window"] or row["length"], row["length"])
        pairs = seen if estimate is decode else seen * (row["length"] - seen / 2)
        return 4 * row["batch"] * row["heads"] * row["head_dim"] * pairs

    return Part(estimate.__name__, gpu, peer, takes, estimate, flops)


PARTS = {
    "gemm-H100": product("H100", "cuBLAS", "bfloat16", gemm),
    "gemm-B200": product("B200", "cuBLAS", "bfloat16", gemm),
    "fp8-H100": product("H100", "DeepGEMM", "fp8_block", block_scaled),
} | {
    f"{estimate.__name__}-{gpu}": attention(estimate, gpu, *peer)
    for estimate in (prefill, decode)
    for gpu, *peer in [
        ("H100", "FlashAttention-3", "fa3"),
        ("B200", "the best"),
        ("A100", "FlashAttention-2"),
    ]
}


def sample(folder: Path, part: Part, count: int, seed: int) -> list[Row]:
    """Where several back ends ran one problem, the best of them stands for it."""
    best: dict[tuple[Any, ...], Row] = {}
    with gzip.open(folder / f"{part.file}.csv.gz", "rt") as file:
        for text in csv.DictReader(file):
            time, row = (
                float(text.pop("microseconds")),
                {k: int(v) if v.isdigit() else v for k, v in text.items()},
            )
            key = tuple(value for name, value in row.items() if name != "kernel")
            if (
                row["gpu"] == part.gpu
                and part.takes(row)
                and (key not in best or time < best[key]["microseconds"])
            ):
                best[key] = row | {"microseconds": time}
    return random.Random(seed).sample(list(best.values()), count)


def compare(name: str, rows: list[Row]) -> None:
    part, ratios, rates = PARTS[name], [], []
    for row in rows:
        ours = part.estimate(row, part.gpu)
        ratios.append(row["microseconds"] / ours.microseconds)
        rates.append(part.flops(row) / ours.microseconds / 1e6)
        sizes = " ".join(f"{key}={value}" for key, value in row.items() if isinstance(value, int))
        times = f"{row['microseconds']:.1f} us measured, {ours.microseconds:.1f} estimated"
        print(f"  {ratios[-1]:.2f}  {sizes}: {times}, {rates[-1]:.0f} TFLOP/s", flush=True)
    print(
        f"{name}: {statistics.geometric_mean(ratios):.3f} of {part.peer} over {len(rows)} rows, from "
        f"{min(ratios):.2f} to {max(ratios):.2f} with a median of {statistics.median(ratios):.2f}; "
        f"at most {max(rates):.0f} TFLOP/s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for chosen in options.parts or PARTS:
        compare(chosen, sample(options.folder, PARTS[chosen], options.rows, options.seed))
