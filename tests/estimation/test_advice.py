"""Pairs of a slow kernel and its fix. The first advice names the line marked `HERE`."""

import re
from dataclasses import dataclass

import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc

N = 1 << 24
KERNEL = "__global__ void kernel(const float* __restrict__ a, float* __restrict__ b, int n) {{\n{}\n}}"


@dataclass
class Pair:
    """`«slow|fixed»` marks what differs."""

    words: str
    body: str
    grids: tuple[int, int]
    threads: int = 256
    shared_bytes: tuple[int, int] = (0, 0)

    def source(self, is_fixed):
        return KERNEL.format(re.sub(r"«(.*?)\|(.*?)»", lambda choice: choice[1 + is_fixed], self.body))

    def estimate(self, is_fixed, gpu):
        kernel = tc.build_cuda(self.source(is_fixed), {"H100": "sm_90a", "B200": "sm_100a"}[gpu])["kernel"]
        a, b = (torch.empty(N, device="meta") for _ in "ab")
        launch = self.grids[is_fixed], self.threads, a, b, N
        return tc.estimate(kernel.launch, *launch, shared_bytes=self.shared_bytes[is_fixed], gpu=gpu)


PAIRS = {
    "strided": Pair(
        "sectors",
        """int i = blockIdx.x * 256 + threadIdx.x;
        float x = a[«i % 4096 * 4096 + i / 4096|i»];  // HERE
        b[i] = x + 1;""",
        (N // 256,) * 2,
    ),
    "conflicts": Pair(
        "Bank conflicts",
        """__shared__ float tile[32][«32|33»];
        int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        for (int row = warp; row < 32; row += 8) tile[row][lane] = a[blockIdx.x * 1024 + row * 32 + lane];
        __syncthreads();
        for (int row = warp; row < 32; row += 8) {
          float x = tile[lane][row] + tile[lane][31 - row];  // HERE
          b[blockIdx.x * 1024 + row * 32 + lane] = x;
        }""",
        (N // 1024,) * 2,
    ),
    "few blocks": Pair(
        "8 blocks",
        """int first = blockIdx.x * 256 + threadIdx.x;  // HERE
        #pragma unroll 4
        for (int i = first; i < n / 64; i += gridDim.x * 256) ((float4*)b)[i] = ((const float4*)a)[i];""",
        (8, 1024),
    ),
    "ragged wave": Pair(
        "last of 2 waves",
        """int i = blockIdx.x * 1024 + threadIdx.x;  // HERE
        float x = a[i];
        #pragma unroll 50
        for (int step = 0; step < «10000|12500»; ++step) x = x * x + 0.25f;
        b[i] = x;""",
        (160, 128),
        1024,
        (120 << 10,) * 2,
    ),
    "narrow": Pair(
        "Vectorise",
        """using Word = «short|uint4»;
        int i = blockIdx.x * 256 + threadIdx.x;
        ((Word*)b)[i] = ((const Word*)a)[i];  // HERE""",
        (N * 2 // 256, N // 4 // 256),
    ),
    "local array": Pair(
        "local memory",
        """int i = blockIdx.x * 256 + threadIdx.x;
        float sums[32] = {}, x = a[i];
        for (int pass = 0; pass < n >> 19; ++pass)
          «_Pragma("unroll 1")|_Pragma("unroll")»
          for (int j = 0; j < 32; ++j)
            sums[j] = sums[j] * x + sums[31 - j] + 1;  // HERE
        b[i] = sums[0] + sums[17];""",
        (4096,) * 2,
    ),
    "one counter": Pair(
        "atomics",
        """float4 v = ((const float4*)a)[blockIdx.x * 256 + threadIdx.x];
        float x = v.x + v.y + v.z + v.w;
        «|for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step); if (threadIdx.x % 32 == 0)»
        atomicAdd(b, x);  // HERE""",
        (N // 1024,) * 2,
    ),
    "one load at a time": Pair(
        "Nothing overlaps",
        """const float4* row = (const float4*)a + blockIdx.x * 8192;
        float sum = 0;
        «_Pragma("unroll 1")|_Pragma("unroll 16")»
        for (int j = threadIdx.x; j < 8192; j += 32) {
          float4 v = row[j];  // HERE
          sum += v.x + v.y + v.z + v.w;
        }
        b[blockIdx.x * 32 + threadIdx.x] = sum;""",
        (512,) * 2,
        32,
    ),
    "greedy for shared memory": Pair(
        "200 KiB of shared memory",
        """int i = blockIdx.x * 256 + threadIdx.x;  // HERE
        ((float4*)b)[i] = ((const float4*)a)[i];""",
        (N // 1024,) * 2,
        shared_bytes=(200 << 10, 16 << 10),
    ),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("gpu", ["H100", pytest.param("B200", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PAIRS)
def test_the_first_advice_names_the_line_and_the_fix_is_faster(name, gpu):
    pair = PAIRS[name]
    slow, fixed = pair.estimate(False, gpu), pair.estimate(True, gpu)
    first = slow.advice[0]
    assert pair.words in first.text
    assert pair.source(False).splitlines()[first.line - 1].endswith("// HERE")
    assert fixed.microseconds < 0.9 * slow.microseconds
    assert 0 < first.microseconds < slow.microseconds
    assert all(item.microseconds < first.microseconds / 2 for item in fixed.advice if pair.words in item.text)


def test_a_product_on_fma_pipes_is_told_of_tensor_cores_at_its_python_line():
    @T.prim_func
    def product(
        A: T.Buffer((1024, 1024), "float32"),
        B: T.Buffer((1024, 1024), "float32"),
        C: T.Buffer((1024, 1024), "float32"),
    ):
        T.device_entry()
        column, row = T.cta_id([4, 1024])
        t = T.thread_id([256])
        total = T.float32(0)
        for k in range(1024):
            total = total + A[row, k] * B[k, column * 256 + t]
        C[row, column * 256 + t] = total

    a = torch.empty(1024, 1024, device="meta")
    slow = tc.estimate(product, a, a.clone(), a.clone())
    first = slow.advice[0]
    assert (first.file, first.source) == (__file__, "total = total + A[row, k] * B[k, column * 256 + t]")
    assert "tensor cores are idle" in first.text
    assert tc.estimate(tc.kernels.gemm, a.half(), a.half()).microseconds < slow.microseconds / 5


WGMMA = """
__global__ void __launch_bounds__(128) kernel(float* out, int n) {
  extern __shared__ char tiles[];
  unsigned long long matrix = __cvta_generic_to_shared(tiles) >> 4 | 1ull << 62 | 64ull << 32;
  float d[4] = {};
  for (int k = 0; k < n; ++k) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    #pragma unroll
    for (int j = 0; j < 4; ++j) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(matrix + 2 * j));
      TOUCH
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  }
  out[blockIdx.x * 128 + threadIdx.x] = d[0] + d[1] + d[2] + d[3];
}
"""


def test_a_wgmma_that_ptxas_serialises_is_named():
    def estimate(touch):
        kernel = tc.build_cuda(WGMMA.replace("TOUCH", touch), "sm_90a")["kernel"]
        return tc.estimate(kernel.launch, 132, 128, torch.empty(132 * 128), 200, shared_bytes=16384)

    slow, fixed = estimate("d[0] *= 0.5f;"), estimate("")
    assert "serialised" in slow.advice[0].text
    assert '"+f"(d[0])' in WGMMA.splitlines()[slow.advice[0].line - 1]
    assert not any("serialised" in item.text for item in fixed.advice)
    assert fixed.microseconds < slow.microseconds / 1.5
