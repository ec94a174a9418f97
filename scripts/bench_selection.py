"""SASS instructions of small kernels: from stock TVM with its default fast math, and from `tc.build`.

.venv/bin/python -m scripts.bench_selection [ARCH]
"""

import re
import sys
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tirx_cuda.arch import get_arch
from tirx_cuda.compiler import nvrtc, toolkit

THREADS = 32


def elementwise(function: Any, dtype: str, lanes: int = 1) -> Any:
    @T.prim_func
    def kernel(A: T.Buffer((THREADS * lanes,), dtype), B: T.Buffer((THREADS * lanes,), dtype)):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([THREADS])
        for i in T.vectorized(lanes):
            B[t * lanes + i] = function(A[t * lanes + i])

    return kernel


def atomic_add(dtype: str, lanes: int) -> Any:
    @T.prim_func
    def kernel(A: T.Buffer((THREADS * lanes,), dtype), B: T.Buffer((THREADS * lanes,), dtype)):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([THREADS])
        values = T.alloc_local((lanes,), dtype)
        for i in T.vectorized(lanes):
            values[i] = A[t * lanes + i]
        for i in T.unroll(lanes):
            T.cuda.atomic_add(B.ptr_to([t * lanes + i]), values[i])

    return kernel


@T.prim_func
def butterfly(A: T.Buffer((THREADS,), "int32"), B: T.Buffer((THREADS,), "int32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([THREADS])
    total = A[t]
    for step in T.unroll(5):
        total += T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), total, 16 >> step, 32, 32)
    B[t] = total


@T.prim_func
def funnel(A: T.Buffer((3, THREADS), "uint32"), B: T.Buffer((THREADS,), "uint32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([THREADS])
    B[t] = A[0, t] << A[2, t] | A[1, t] >> 32 - A[2, t]


@dataclass(frozen=True)
class Case:
    function: Any
    target: int | None  # on sm_90
    fast_math: bool = False


CASES = {
    "copy": Case(elementwise(lambda x: x, "float32"), 10),
    "int32 T.cuda.warp_sum": Case(elementwise(T.cuda.warp_sum, "int32"), 13),
    "int32 shuffle loop": Case(butterfly, 13),
    "atomic add, 4 x float32": Case(atomic_add("float32", 4), 11),
    "atomic add, 2 x float16": Case(atomic_add("float16", 2), 11),
    "funnel shift": Case(funnel, 16),
    "int32 popcount": Case(elementwise(T.popcount, "int32"), None),
    "GELU with erf": Case(elementwise(lambda x: 0.5 * x * (1 + T.erf(x * 2**-0.5)), "float32"), 17, True),
    "SiLU": Case(elementwise(lambda x: x / (1 + T.exp(-x)), "float32"), 13, True),
    "tanh, 8 x float16": Case(elementwise(T.tanh, "float16", 8), 23, True),
}


def instructions(sass: str) -> int:
    """Without the padding after the last exit: a branch to itself, and NOPs."""
    opcodes = re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@!?\w+\s+)?(\w+)", sass)
    while opcodes[-1] in ("NOP", "BRA"):
        opcodes.pop()
    return len(opcodes)


def stock_count(function: Any, arch: str) -> int | None:
    """None if TVM cannot build it."""
    try:
        module = tvm.compile(function, {"kind": "cuda", "arch": arch}, tir_pipeline="tirx").mod
    except tvm.error.InternalError:
        return None
    compiled = nvrtc.compile_source(module.imports[0].inspect_source("cuda"), get_arch(arch), fast_math=True)
    return instructions(toolkit.disassemble(compiled.cubin))


def main(arch: str = "sm_90") -> None:
    print(f"{f'SASS instructions on {arch}':28}{'stock':>6}{'ours':>6}{'target':>8}  rules")
    for name, case in CASES.items():
        kernel = tc.build(case.function, arch, case.fast_math)
        stock, target = stock_count(case.function, arch), case.target if arch == "sm_90" else None
        rules = ", ".join(kernel.rules) + " (fast math)" * case.fast_math
        print(f"{name:28}{stock or 'fails':>6}{instructions(kernel.sass):6}{target or '':>8}  {rules}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
