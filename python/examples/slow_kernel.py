"""A kernel that walks down columns, and the same after taking the estimate's advice.

tirx-cuda inspect python/examples/slow_kernel.py:slow --gpu H100
"""

import torch
from tvm.script import tirx as T

import tirx_cuda as tc


@T.prim_func
def slow(A: T.Buffer((4096, 4096), "float32"), B: T.Buffer((4096, 4096), "float32")):
    T.device_entry()
    part, column = T.cta_id([16, 4096])
    t = T.thread_id([256])
    B[part * 256 + t, column] = A[part * 256 + t, column] * 2.0


@T.prim_func
def fast(A: T.Buffer((4096, 4096), "float32"), B: T.Buffer((4096, 4096), "float32")):
    T.device_entry()
    part, row = T.cta_id([4, 4096])
    t = T.thread_id([256])
    for i in T.vectorized(4):  # neighbouring threads take neighbouring 16 bytes
        B[row, part * 1024 + t * 4 + i] = A[row, part * 1024 + t * 4 + i] * 2.0


if __name__ == "__main__":
    a, b = torch.empty(2, 4096, 4096, device="meta")
    before, after = (tc.estimate(kernel, a, b, gpu="H100") for kernel in (slow, fast))
    print(before, after, sep="\n\n")
    assert before.advice
    assert after.high < before.low
