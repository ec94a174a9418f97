"""Times the device `cpu` against torch eager and torch.compile, side by side in one run.

    python -m scripts.bench_cpu [--repeats N] [--threads N]

The functions are those that the GPU kernels are compared on.
Each time is the least of N interleaved runs, with the same threads, and with malloc reusing memory so that
nobody pays for fresh pages. A first call is with empty disk caches, and after both compilers' imports and
one small function, whose time is shown apart. torch.compile needs a C++ compiler.
Exits with 1 if a geometric mean misses its target.
"""

import argparse
import ctypes
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import torch
from rich.console import Console
from rich.table import Table
from torch.utils._pytree import tree_leaves

import tirx_cuda as tc
from scripts.baselines.inductor_kernels import CASES, GRAPH_CASES
from tirx_cuda.dtypes import name_of

Job = Callable[[], object]

NAMES = ("rmsnorm_residual", "layernorm_gelu", "softmax", "rope", "silu_mul")
DTYPES = (torch.bfloat16, torch.float32)
TARGETS = {"eager / ours": 3, "compile / ours": 1, "first: compile / ours": 10}
RATIOS = (*TARGETS, "copy / ours")

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's malloc.h


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def best_times(jobs: list[Job], repeats: int) -> list[float]:
    return [
        min(times) for times in zip(*([seconds(job) for job in jobs] for _ in range(repeats)), strict=True)
    ]


def measure(function: Callable, args: list[torch.Tensor], repeats: int) -> tuple[list[float], list[float]]:
    """Steady times of ours, eager, torch.compile and a copy of as many bytes; and the two first calls."""
    ours = partial(tc.compile(function, device="cpu"), *args)
    eager, theirs = partial(function, *args), partial(torch.compile(function, dynamic=False), *args)
    firsts = [seconds(ours), seconds(theirs)]
    tolerance = 4e-2 if args[0].dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(ours(), eager(), rtol=tolerance, atol=tolerance)
    moved = sum(x.nbytes for x in (*args, *tree_leaves(ours())))
    source, target = torch.ones(2, moved // 2, dtype=torch.uint8)
    return best_times([ours, eager, theirs, partial(target.copy_, source)], repeats), firsts


def run(repeats: int) -> bool:
    console, table = Console(width=190), Table("case", "dtype", box=None)
    for heading in (
        "ours ms",
        "eager ms",
        "compile ms",
        "copy ms",
        "first: ours s",
        "first: compile s",
        *RATIOS,
    ):
        table.add_column(heading, justify="right")
    start_up = measure(lambda x: x + 1, [torch.ones(8)], 1)[1]
    ratios: dict[torch.dtype, list[list[float]]] = {dtype: [] for dtype in DTYPES}
    for dtype, found in ratios.items():
        for name in NAMES:
            function, *shapes = (CASES | GRAPH_CASES)[name]
            times, firsts = measure(function, [torch.randn(shape).to(dtype) for shape in shapes], repeats)
            found.append(
                [times[1] / times[0], times[2] / times[0], firsts[1] / firsts[0], times[3] / times[0]]
            )
            figures = [*(1e3 * taken for taken in times), *firsts, *found[-1]]
            table.add_row(name, name_of(dtype), *(f"{x:.2f}" for x in figures))
    groups = {name_of(dtype): found for dtype, found in ratios.items()}
    groups["both"] = [row for found in ratios.values() for row in found]
    means = {name: [geometric_mean(x) for x in zip(*found, strict=True)] for name, found in groups.items()}
    for name, figures in means.items():
        table.add_row("geometric mean", name, *[""] * 6, *(f"{x:.2f}" for x in figures))
    table.add_row("target", *[""] * 7, *map(str, TARGETS.values()))
    console.print(f"4096 x 4096, {torch.get_num_threads()} threads, torch {torch.__version__}", table)
    console.print(
        "The first function of the process, x + 1: ours {:.1f} s, torch.compile {:.1f} s".format(*start_up)
    )
    return all(mean >= target for mean, target in zip(means["both"], TARGETS.values(), strict=False))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        os.environ.update(TIRX_CUDA_CACHE_DIR=ours, TORCHINDUCTOR_CACHE_DIR=theirs)
        return 0 if run(options.repeats) else 1


if __name__ == "__main__":
    sys.exit(main())
