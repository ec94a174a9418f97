"""SASS instructions of whole kernels: TVMScript that calls an intrinsic, and CUDA C++ with inline PTX.

python -m scripts.bench_intrinsics [ARCH...]

Each pair has the same launch, the same guard on its index and the same results. The C++ has `__restrict__`,
launch bounds, 32-bit indices and vector accesses, and `volatile` only where an instruction needs it.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm.script import tirx as T

import tirx_cuda as tc
from scripts.bench_selection import instructions
from tirx_cuda import ops
from tirx_cuda.arch import get_arch
from tirx_cuda.compiler import nvrtc, toolkit
from tirx_cuda.dtypes import BY_TVM_NAME

BLOCKS, THREADS = 4, 256

KERNEL = """
#include <cuda_fp16.h>
extern "C" __global__ void __launch_bounds__({threads})
kernel(const {source}* __restrict__ A, {result}* __restrict__ B, int n) {{
  int i = blockIdx.x * {threads} + threadIdx.x;
  if (i < n) {{ {body} }}
}}
"""


@tc.register_codegen("cuda.compared.dot_bytes")
def dot_bytes(a: tc.u32, b: tc.u32, c: tc.u32) -> tc.u32:
    return tc.asm("dp4a.u32.u32 $out, $a, $b, $c;")


@tc.register_codegen("cuda.compared.swap_bytes")
def swap_bytes(x: tc.u32) -> tc.u32:
    return tc.asm("prmt.b32 $out, $x, 0, 0x0123;")


@tc.register_codegen("cuda.compared.int4_pairs")
def int4_pairs(word: tc.u32) -> tc.u32[4]:
    """Eight 4-bit integers as pairs of f16, by way of 1024 + x."""
    pair = "shr.u32 t, $word, {1}; lop3.b32 t, t, 0x000f000f, 0x64006400, 0xea; sub.f16x2 $out[{0}], t, bias;"
    return tc.asm(
        ".reg .b32 t, bias; mov.b32 bias, 0x64006400;" + "".join(pair.format(j, 4 * j) for j in range(4))
    )


@tc.register_codegen("cuda.compared.wide_sum")
def wide_sum(a: tc.u32[2], b: tc.u32[2]) -> tuple[tc.u32, tc.u32]:
    return tc.asm("add.cc.u32 $out0, $a[0], $b[0]; addc.u32 $out1, $a[1], $b[1];")


@dataclass(frozen=True)
class Pair:
    """A thread reads `reads` elements of A, and writes `writes` of B."""

    source: str
    reads: int
    result: str
    writes: int
    script: Any  # from the registers that were read, to a value or the registers to write
    cuda: str
    is_elementwise: bool = False  # then `script` takes one element, in a vectorised loop

    def function(self) -> Any:
        source, reads, result, writes, script = self.source, self.reads, self.result, self.writes, self.script
        is_elementwise = self.is_elementwise

        @T.prim_func
        def kernel(
            A: T.Buffer((BLOCKS * THREADS * reads,), source),
            B: T.Buffer((BLOCKS * THREADS * writes,), result),
            n: T.int32,
        ):
            T.device_entry()
            block = T.cta_id([BLOCKS])
            thread = T.thread_id([THREADS])
            i: T.let = block * THREADS + thread
            if i < n:
                if is_elementwise:
                    for j in T.vectorized(reads):
                        B[i * reads + j] = script(A[i * reads + j])
                else:
                    x = T.alloc_local((reads,), source)
                    y = T.alloc_local((writes,), result)
                    for j in T.vectorized(reads):
                        x[j] = A[i * reads + j]
                    assign(y, script(x), writes)
                    for j in T.vectorized(writes):
                        B[i * writes + j] = y[j]

        return kernel

    def compiled_cuda(self, arch: str) -> nvrtc.Compiled:
        types = {"source": BY_TVM_NAME[self.source].cuda, "result": BY_TVM_NAME[self.result].cuda}
        source = KERNEL.format(threads=THREADS, body=self.cuda, **types)
        return nvrtc.compile_file(Path("kernel.cu"), source, get_arch(arch))


def assign(registers: Any, values: Any, count: int) -> None:
    for j in range(count):
        T.buffer_store(registers, values if count == 1 else values[j], [j])


F32, F16, U32, I32 = "float32", "float16", "uint32", "int32"
PAIRS = {
    "tanh_approx": Pair(
        F32, 1, F32, 1, ops.tanh_approx,
        'asm("tanh.approx.f32 %0, %1;" : "=f"(B[i]) : "f"(A[i]));',
        is_elementwise=True,
    ),
    "exp2_approx, 4 x f32": Pair(
        F32, 4, F32, 4, ops.exp2_approx,
        """float4 v = ((const float4*)A)[i];
        auto f = [](float& x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); };
        f(v.x); f(v.y); f(v.z); f(v.w);
        ((float4*)B)[i] = v;""",
        is_elementwise=True,
    ),
    "tanh_approx, 8 x f16": Pair(
        F16, 8, F16, 8, ops.tanh_approx,
        """uint4 v = ((const uint4*)A)[i];
        auto f = [](unsigned& x) { asm("tanh.approx.f16x2 %0, %0;" : "+r"(x)); };
        f(v.x); f(v.y); f(v.z); f(v.w);
        ((uint4*)B)[i] = v;""",
        is_elementwise=True,
    ),
    "silu_approx, 4 x f32": Pair(
        F32, 4, F32, 4, ops.silu_approx,
        """float4 v = ((const float4*)A)[i];
        auto f = [](float x) {
          float h = 0.5f * x, t;
          asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(h));
          return fmaf(h, t, h);
        };
        ((float4*)B)[i] = make_float4(f(v.x), f(v.y), f(v.z), f(v.w));""",
        is_elementwise=True,
    ),
    "half_fma with relu, 8 x f16": Pair(
        F16, 8, F16, 8, lambda x: ops.half_fma(x, x, x, relu=True),
        """uint4 v = ((const uint4*)A)[i];
        auto f = [](unsigned& x) { asm("fma.rn.relu.f16x2 %0, %0, %0, %0;" : "+r"(x)); };
        f(v.x); f(v.y); f(v.z); f(v.w);
        ((uint4*)B)[i] = v;""",
        is_elementwise=True,
    ),
    "max_nan": Pair(
        F32, 2, F32, 1, lambda x: ops.max_nan(x[0], x[1]),
        """float2 v = ((const float2*)A)[i];
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(B[i]) : "f"(v.x), "f"(v.y));""",
    ),
    "pack_fp8": Pair(
        F32, 4, U32, 1, lambda x: ops.pack_fp8(x, "e4m3"),
        """float4 v = ((const float4*)A)[i];
        asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
            "mov.b32 %0, {l, h}; }" : "=r"(B[i]) : "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));""",
    ),
    "funnel_left": Pair(
        U32, 4, U32, 1, lambda x: ops.funnel_left(x[0], x[1], x[2] + x[3], wrap=True),
        """uint4 v = ((const uint4*)A)[i];
        asm("shf.l.wrap.b32 %0, %1, %2, %3;" : "=r"(B[i]) : "r"(v.y), "r"(v.x), "r"(v.z + v.w));""",
    ),
    "warp_sum, i32": Pair(
        I32, 1, I32, 1, lambda x: ops.warp_sum(x[0]),
        'asm volatile("redux.sync.add.s32 %0, %1, -1;" : "=r"(B[i]) : "r"(A[i]));',
    ),
    "warp_sum, f32": Pair(
        F32, 1, F32, 1, lambda x: ops.warp_sum(x[0]),
        """float x = A[i], y;
        #pragma unroll
        for (int step = 16; step; step /= 2) {
          asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(y) : "f"(x), "r"(step));
          x += y;
        }
        B[i] = x;""",
    ),
    "a user's prmt": Pair(
        U32, 1, U32, 1, swap_bytes,
        'asm("prmt.b32 %0, %1, 0, 0x0123;" : "=r"(B[i]) : "r"(A[i]));',
        is_elementwise=True,
    ),
    "a user's dp4a": Pair(
        U32, 4, U32, 1, lambda x: dot_bytes(x[0], x[1], dot_bytes(x[2], x[3], 0)),
        """uint4 v = ((const uint4*)A)[i];
        auto f = [](unsigned a, unsigned b, unsigned c) {
          asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
          return c;
        };
        B[i] = f(v.x, v.y, f(v.z, v.w, 0));""",
    ),
    "a user's lop3, int4 to f16": Pair(
        U32, 1, U32, 4, lambda x: int4_pairs(x[0]),
        """unsigned w = A[i];
        auto f = [](unsigned x) {
          asm("lop3.b32 %0, %0, 0x000f000f, 0x64006400, 0xea;" : "+r"(x));
          asm("sub.f16x2 %0, %0, %1;" : "+r"(x) : "r"(0x64006400));
          return x;
        };
        ((uint4*)B)[i] = make_uint4(f(w), f(w >> 4), f(w >> 8), f(w >> 12));""",
    ),
    "a user's add.cc, two results": Pair(
        U32, 4, U32, 2, lambda x: wide_sum(x[0:2], x[2:4]),
        """uint4 v = ((const uint4*)A)[i];
        asm("add.cc.u32 %0, %0, %2; addc.u32 %1, %1, %3;" : "+r"(v.x), "+r"(v.y) : "r"(v.z), "r"(v.w));
        ((uint2*)B)[i] = make_uint2(v.x, v.y);""",
    ),
}  # fmt: skip


def counts(pair: Pair, arch: str) -> tuple[int, int]:
    """Ours, and CUDA C++'s."""
    ours = tc.build(pair.function(), arch, select=False)
    return instructions(ours.sass), instructions(toolkit.disassemble(pair.compiled_cuda(arch).cubin))


def main(archs: list[str]) -> None:
    rows = {name: [counts(pair, arch) for arch in archs] for name, pair in PAIRS.items()}
    print(f"{'SASS instructions, ours / C++':32}" + "".join(f"{arch:>12}" for arch in archs))
    for name, row in rows.items():
        print(f"{name:32}" + "".join(f"{f'{ours} / {theirs}':>12}" for ours, theirs in row))
    totals = [sum(ours <= theirs for ours, theirs in column) for column in zip(*rows.values(), strict=True)]
    print(f"{'no longer':32}" + "".join(f"{f'{total} of {len(rows)}':>12}" for total in totals))


if __name__ == "__main__":
    main(sys.argv[1:] or ["sm_89", "sm_90a", "sm_100a", "sm_120"])
