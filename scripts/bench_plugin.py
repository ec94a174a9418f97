"""The time to a first launch, instruction counts and launch cost, each beside its peer in one run.

.venv/bin/python -m scripts.bench_plugin [build] [kernels] [launch]
"""

import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts import standin
from scripts.baselines import triton_kernels
from scripts.baselines.compiled import compile_triton
from scripts.baselines.workloads import run_inductor, run_triton
from scripts.launched import kernels_used
from tirx_cuda import emulator
from tirx_cuda.arch import get_arch
from tirx_cuda.compiler import header
from tirx_cuda.kernels import launches
from tirx_cuda.kernels.op import BENCHMARKS, OPS
from tirx_cuda.registry.function import render
from tirx_cuda.runtime import gpu
from tirx_cuda.tools.bench import error_of

ARCH = get_arch("sm_90a")
ROWS, WIDTH = 4096, 4096  # Inductor's kernels are specialised to this shape
ROUNDS = 15


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        names = ("TIRX_CUDA_CACHE_DIR", "TRITON_CACHE_DIR")
        with mock.patch.dict(os.environ, dict.fromkeys(names, folder)):
            yield


def milliseconds(call: Callable[[], object]) -> float:
    """With nothing remembered in memory, as in a process that has yet to meet the kernel."""
    render.cache_clear()
    launches.built.cache_clear()
    launches.forget()
    gpu._loaded.clear()
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def handwritten_rmsnorm() -> Any:
    """What a user might write: parsed TVMScript, where the library traces its template."""

    @T.prim_func
    def rmsnorm(x: T.handle, W: T.Buffer((WIDTH,), "bfloat16"), y: T.handle):
        rows = T.int32()
        X = T.match_buffer(x, (rows, WIDTH), "bfloat16")
        Y = T.match_buffer(y, (rows, WIDTH), "bfloat16")
        T.device_entry()
        row = T.cta_id([rows])
        t = T.thread_id([512])
        v = T.alloc_local((8,), "float32")
        w = T.alloc_local((8,), "float32")
        partials = T.alloc_shared((16,), "float32")
        T.cuda.tc.load_floats(v, X.ptr_to([row, t * 8]))
        T.cuda.tc.load_floats(w, W.ptr_to([t * 8]))
        total = T.float32(0)
        for i in T.unroll(8):
            total += v[i] * v[i]
        partials[t // 32] = T.cuda.tc.warp_sum(total)
        T.cuda.cta_sync()
        scale = T.rsqrt(T.cuda.tc.warp_sum(partials[t % 16], 16) / WIDTH + 1e-6)
        for i in T.unroll(8):
            v[i] *= scale * w[i]
        T.cuda.tc.store_floats(Y.ptr_to([row, t * 8]), v)

    return rmsnorm


def first_launch() -> None:
    x, out, w = (standin.as_cuda(torch.zeros(shape).bfloat16()) for shape in [(2, WIDTH)] * 2 + [(WIDTH,)])
    function, types, constants, multiples_of_16, options = triton_kernels.KERNELS["rmsnorm"]

    def one_round() -> dict[str, float]:
        times, parsed = {}, handwritten_rmsnorm()
        calls = {
            "library": lambda: tc.kernels.rmsnorm(x, w, out=out, arch=ARCH.name),
            "tc.build": lambda: tc.build(parsed, ARCH.name)(x, w, out),
        }
        with empty_caches():
            times["triton"] = milliseconds(
                lambda: compile_triton(function, types, constants, 90, multiples_of_16, **options)
            )
            times["parse"] = milliseconds(handwritten_rmsnorm)
        for name, call in calls.items():
            with standin.watching() as driver:
                with empty_caches():
                    times[name], times[f"{name} hit"] = milliseconds(call), milliseconds(call)
                with empty_caches(), mock.patch.object(header, "candidates", lambda source, arch: [source]):
                    times[f"{name} stock"] = milliseconds(call)
            if (len(driver.images), len(driver.launches)) != (3, 3):
                sys.exit(f"{name}: each call must load its cubin and launch it")
        return times

    rounds = [one_round() for _ in range(ROUNDS + 1)][1:]  # the first loads each compiler
    ms = {key: min(times[key] for times in rounds) for key in rounds[0]}
    print(f"\nbf16 RMSNorm, from the call to its launch on the stand-in driver, best of {ROUNDS}")
    print(f"  Triton takes {ms['triton']:.0f} ms to reach a cubin, without its launcher. Of that time:")
    for name in ("library", "tc.build"):
        cold, hit = ms[name], ms[f"{name} hit"]
        print(
            f"  {name:9}cold {cold / ms['triton']:.2f} ({cold:.0f} ms), a disk hit {hit / ms['triton']:.3f} "
            f"({hit:.1f} ms); cold is {ms[f'{name} stock'] / cold:.1f}x the stock header's speed"
        )
    print(
        f"  The library's includes tracing. Before tc.build, TVM parses for {ms['parse'] / ms['triton']:.2f}."
    )


def instruction_counts() -> None:
    print(f"\nWarp instructions for each bf16 row of {WIDTH}, counted by the emulator")
    torch.manual_seed(0)
    for name in ("rmsnorm", "softmax", "silu_mul"):
        case = BENCHMARKS[name]
        inputs = case.inputs(lambda *shape: torch.randn(shape).bfloat16(), ROWS, WIDTH)
        expected = case.reference(*(tensor.double() for tensor in inputs))
        with emulator.record() as profiles, kernels_used() as used:
            out = OPS[name].function(*inputs, arch=ARCH.name)
        runs = {
            "ours": (out, profiles[0]),
            "Triton": run_triton(name, *inputs),
            "Inductor": run_inductor(name, *inputs),
        }
        for who, (result, _) in runs.items():
            if error_of(result, expected, case.error_floor) > 2:
                sys.exit(f"{who}: {name} gives a wrong result")
        counts = {who: profile.warp_instructions / ROWS for who, (_, profile) in runs.items()}
        profile, resources = profiles[0], used[0].resources
        moved = (profile.global_bytes_read + profile.global_bytes_written) / ((len(inputs) + 1) * out.nbytes)
        accesses = sorted(op for op in profile.opcodes if op.startswith(("ld.global", "st.global")))
        occupancy = ARCH.occupancy(resources.threads, resources.registers, resources.shared_bytes)
        print(
            f"  {name:9}{counts['ours'] / min(counts['Triton'], counts['Inductor']):.2f} of the better peer "
            f"({', '.join(f'{who} {count:.0f}' for who, count in counts.items())})\n"
            f"{'':11}moves each byte {moved:g}x, with {', '.join(accesses)}\n"
            f"{'':11}{resources.spill_bytes} bytes spilled, {profile.shared_bank_conflicts} bank conflicts, "
            f"{occupancy:.0%} occupancy"
        )


def on_standin(part: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "scripts.bench_plugin", f"{part}-on-stand-in"]
        subprocess.run(command, env=standin.environment(Path(folder)), check=True)


@standin.with_properties
def launch_cost() -> None:
    x, up, out, w = (standin.as_cuda(torch.zeros(s).bfloat16()) for s in [(8, WIDTH)] * 3 + [(WIDTH,)])
    a, b, c, q, o = (
        standin.as_cuda(torch.zeros(s).bfloat16()) for s in [(256, 256)] * 3 + [(1, 2, 256, 64)] * 2
    )
    calls = {
        "rmsnorm": ((x, w), out),
        "softmax": ((x,), out),
        "silu_mul": ((x, up), out),
        "gemm": ((a, b), c),
        "attention": ((q, q, q), o),
    }
    print("\nA warm call on the stand-in driver, output allocation aside")
    for name, (inputs, result) in calls.items():
        ((kernel, args),) = OPS[name].launches(*inputs, out=result).steps
        names = {"ours": getattr(tc.kernels, name), "bare": kernel._on_gpu, "out": result}
        names |= {f"x{n}": x for n, x in enumerate(inputs)} | {f"a{n}": x for n, x in enumerate(args)}
        statements = [
            f"ours({', '.join(f'x{n}' for n in range(len(inputs)))}, out=out)",
            f"bare({', '.join(f'a{n}' for n in range(len(args)))})",
        ]
        rounds = [
            [timeit.timeit(s, number=5000, globals=names) / 5e-3 for s in statements] for _ in range(40)
        ]
        ours, bare = map(min, zip(*rounds, strict=True))
        print(f"  {name:10}{ours / bare:.2f}x a bare tvm-ffi call ({ours:.2f} and {bare:.2f} us)")
    new_sizes()


@functools.cache
def scratch(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The stand-in has no allocator."""
    return standin.as_cuda(torch.empty(shape, dtype=dtype))


@mock.patch.object(torch.Tensor, "new_empty", lambda _, shape, dtype: scratch(tuple(shape), dtype))
def new_sizes() -> None:
    """Each is timed once, at sizes that no call has had, after every third size of the same range."""
    x, y, weight = (
        torch.zeros(4096, 1024).bfloat16(),
        torch.zeros(4096, 1024).bfloat16(),
        torch.zeros(1024, 1024).bfloat16(),
    )
    weight = standin.as_cuda(weight.T)
    q, cache = torch.zeros(4, 32, 1, 128).bfloat16(), torch.zeros(2, 4, 8, 1024, 128).bfloat16()
    pages = torch.zeros(1024, dtype=torch.int32)
    cases = {
        "gemm, M to 1024": (
            tc.kernels.gemm,
            lambda m: (standin.as_cuda(x[:m]), weight, standin.as_cuda(y[:m])),
        ),
        "attention, one query": (
            tc.kernels.attention,
            lambda n: map(standin.as_cuda, (q, *cache[:, :, :, :n], q.clone())),
        ),
        "paged_attention, one query": (
            tc.kernels.paged_attention,
            lambda n: map(
                standin.as_cuda,
                (q[:, :, 0], *cache.view(2, -1, 16, 8, 128), pages[:5], pages[:n], q[:, :, 0].clone()),
            ),
        ),
    }
    for name, (function, make) in cases.items():
        sizes = sorted(random.Random(0).sample(range(1, 1025), 1024), key=lambda size: size % 3 != 1)
        times = []
        for size, (*inputs, out) in zip(sizes, [[*make(size)] for size in sizes], strict=True):
            start = time.perf_counter()
            function(*inputs, out=out)
            times += [(time.perf_counter() - start) * 1e6] * (size % 3 != 1)
        print(f"  {name}: a new size takes {statistics.median(times):.1f} us at the median")


PARTS = {
    "build": functools.partial(on_standin, "build"),
    "kernels": instruction_counts,
    "launch": functools.partial(on_standin, "launch"),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        (PARTS | {"build-on-stand-in": first_launch, "launch-on-stand-in": launch_cost})[part]()
