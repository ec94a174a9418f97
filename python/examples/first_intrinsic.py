"""The three forms of an intrinsic, in one kernel. Try `tirx-cuda inspect` on this file too."""

import torch
from tvm.script import tirx as T

import tirx_cuda as tc


@tc.register_codegen("ptx.tanh_approx", arch="sm_75")
def tanh_approx(x: tc.f32) -> tc.f32:
    return tc.asm("tanh.approx.f32 $out, $x;")


@tc.register_codegen("cuda.lerp", pure=True)
def lerp(a: tc.f32, b: tc.f32, t: tc.f32) -> tc.f32:
    return tc.cpp("return fmaf(t, b - a, a);")


@tc.register_codegen("cuda_twice", pure=True)
def twice(x):
    source = "__device__ float twice(float x) { return 2 * x; }"
    return T.cuda.func_call("twice", x, source_code=source, return_type="float32")


@T.prim_func
def squash(A: T.Buffer((4096,), "float32"), B: T.Buffer((4096,), "float32")):
    T.device_entry()
    b = T.cta_id([4])
    t = T.thread_id([256])
    at: T.let = (b * 256 + t) * 4  # TVM vectorises only over an index that cannot change
    for i in T.vectorized(4):
        B[at + i] = T.cuda.twice(lerp(A[at + i], T.ptx.tanh_approx(A[at + i]), 0.75))


if __name__ == "__main__":
    a = torch.randn(4096, device="cuda" if torch.cuda.is_available() else "cpu")
    b = torch.empty_like(a)
    kernel = tc.build(squash)
    kernel(a, b)
    torch.testing.assert_close(b, 2 * a.lerp(a.tanh(), 0.75), rtol=2e-3, atol=1e-6)
    print(kernel, kernel.resources)
