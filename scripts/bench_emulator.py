"""Times the emulator against Triton's interpreter and against itself, side by side in one run.

    python -m scripts.bench_emulator [--repeats N] [--beside CHECKOUT]

Each time is the least CPU time of N runs, after a first run that compiles and decodes. RMSNorm is on
1024 x 4096 and the matmuls are 512 x 512 x 512, in bf16. With --beside, it instead times RMSNorm and
causal attention (32 heads of 2048 x 128, once) here and in another checkout of this project.
These are times of simulators on a CPU: they say nothing about a kernel's speed on a GPU.
Exits with 1 if a ratio misses its target.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads spin, which counts as CPU time

import torch
from rich.console import Console
from rich.table import Table

import tirx_cuda as tc
from scripts.baselines import triton_kernels
from scripts.baselines.workloads import run_triton, triton_call
from tirx_cuda import emulator

Job = Callable[[], object]


def best_times(jobs: list[Job], repeats: int) -> list[float]:
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats + 1):
        for job, taken in zip(jobs, times, strict=True):
            start = time.process_time()
            job()
            taken.append(time.process_time() - start)
    return [min(taken[1:]) for taken in times]


def inputs(name: str, scale: int = 1) -> list[torch.Tensor]:
    """`scale` multiplies the grid."""
    shapes = {"rmsnorm": [(1024 * scale, 4096), (4096,)], "matmul": [(512 * scale, 512), (512, 512)]}[name]
    return [torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16() for shape in shapes]


def interpret(name: str, repeats: int) -> float:
    function, _, constants, _, _ = triton_kernels.KERNELS[name]
    grid, args, _ = triton_call(name, *inputs(name))
    return best_times([partial(function[grid], *args, **constants)], repeats)[0]


def interpreter_time(name: str, repeats: int) -> float:
    """Triton chooses its interpreter when it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", __spec__.name, "--interpret", name, "--repeats", str(repeats)]
    return float(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}))


def library_times(repeats: int) -> list[float]:
    """Of RMSNorm and of attention."""
    (rmsnorm,) = best_times([partial(tc.kernels.rmsnorm, *inputs("rmsnorm"))], 5 * repeats)
    qkv = torch.randn((3, 1, 32, 2048, 128), generator=torch.Generator().manual_seed(0)).bfloat16()
    tc.kernels.attention(*qkv[:, :, :1, :256], causal=True)
    start = time.process_time()
    tc.kernels.attention(*qkv, causal=True)
    return [rmsnorm, time.process_time() - start]


def beside(checkout: Path, repeats: int) -> Iterator[tuple[str, float, float, str, float]]:
    command = [sys.executable, __file__, "--library", "--repeats", str(repeats)]
    ours, theirs = (
        json.loads(subprocess.check_output(command, cwd=root, env=os.environ | {"PYTHONPATH": str(root)}))
        for root in (Path(__file__).parents[1], checkout.resolve())
    )
    yield "RMSNorm: here / there", ours[0], theirs[0], "≤", 1
    yield "causal attention: here / there", ours[1], theirs[1], "≤", 0.33


def unchecked(job: Job) -> Job:
    def run() -> None:
        with emulator.options(checks=False):
            job()

    return run


def comparisons(repeats: int) -> Iterator[tuple[str, float, float, str, float]]:
    """What is compared, the two times, and the target for their ratio."""
    interpreter = {name: interpreter_time(name, repeats) for name in ("rmsnorm", "matmul")}
    kernels = [
        ("RMSNorm, ours", "rmsnorm", tc.kernels.rmsnorm),
        ("RMSNorm, Triton's", "rmsnorm", partial(run_triton, "rmsnorm")),
        ("matmul, sm_80", "matmul", partial(run_triton, "matmul", capability=80)),
        ("matmul, sm_90a", "matmul", partial(run_triton, "matmul", capability=90)),
        ("matmul with TMA, sm_90a", "matmul", partial(run_triton, "matmul_tma", capability=90)),
    ]
    for label, name, kernel in kernels:
        job, larger = partial(kernel, *inputs(name)), partial(kernel, *inputs(name, 10))
        checked, bare, tenfold = best_times([job, unchecked(job), larger], repeats)
        if name == "rmsnorm":
            yield f"{label}: interpreter / emulator", interpreter[name], checked, "≥", 10
        else:
            yield f"{label}: emulator / interpreter", checked, interpreter[name], "≤", 3
        yield f"{label}: checks on / off", checked, bare, "≤", 3
        yield f"{label}: 10 times the grid / the grid", tenfold, checked, "≤", 12


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--interpret", help=argparse.SUPPRESS)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--library", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    repeats = max(arguments.repeats, 1)
    torch.set_num_threads(1)
    if arguments.interpret:
        print(interpret(arguments.interpret, repeats))
        return 0
    if arguments.library:
        print(json.dumps(library_times(repeats)))
        return 0
    if arguments.beside and not (arguments.beside / "tirx_cuda").is_dir():
        parser.error(f"{arguments.beside} is not a checkout of this project")

    rows = beside(arguments.beside, repeats) if arguments.beside else comparisons(repeats)
    table, missed = Table("Comparison", "CPU seconds", "Ratio", "Target", box=None), False
    for what, top, bottom, relation, target in rows:
        met = top / bottom >= target if relation == "≥" else top / bottom <= target
        missed |= not met
        verdict = f"{relation} {target}" + ("" if met else " MISSED")
        table.add_row(what, f"{top:.3f} / {bottom:.3f}", f"{top / bottom:.2f}", verdict)
    Console(width=110).print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
