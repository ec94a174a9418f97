"""Small kernels and child processes for tests."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests" / "stored"


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def map_function(function, source, result=None, size=32, lanes=1, s_tir=False):
    """`B[i] = function(A[i])`, with `lanes` elements for each thread in a vectorised loop."""
    result, threads = result or source, size // lanes
    if s_tir:

        @T.prim_func(s_tir=True)
        def scheduled(A: T.Buffer((size,), source), B: T.Buffer((size,), result)):
            for t in T.thread_binding(threads, thread="threadIdx.x"):
                for i in T.vectorized(lanes):
                    with T.sblock("map"):
                        v = T.axis.spatial(size, t * lanes + i)
                        B[v] = function(A[v])

        return scheduled

    @T.prim_func
    def mapped(A: T.Buffer((size,), source), B: T.Buffer((size,), result)):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([threads])
        for i in T.vectorized(lanes):
            B[t * lanes + i] = function(A[t * lanes + i])

    return mapped


def run_map(function, x, result=None, arch=None, **options):
    out = torch.zeros(x.shape, dtype=result or x.dtype, device=x.device)
    tc.build(map_function(function, dtype_name(x.dtype), dtype_name(out.dtype), len(x), **options), arch)(
        x, out
    )
    return out


def stock_source(function, arch="sm_90a", pipeline="tirx"):
    executable = tvm.compile(function, {"kind": "cuda", "arch": arch}, tir_pipeline=pipeline)
    return executable.mod.imports[0].inspect_source("cuda")


def global_accesses(profile):
    return {opcode for opcode in profile.opcodes if opcode.startswith(("ld.global", "st.global"))}


def is_128_bits(opcode):
    return opcode.endswith(("v4.f32", "v4.b32", "v4.u32", "v2.b64", "v2.u64", "v2.f64", "v8.b16"))


def start_python(folder, code, *args, name="program.py", **environment):
    """TVMScript needs its source in a file."""
    path = folder / name
    path.write_text(textwrap.dedent(code))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, path, *args], env=os.environ | environment, **pipes)


def output_of(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return out


def run_python(*args, **options):
    return output_of(start_python(*args, **options))
