"""How long `tc.estimate` takes for a large GEMM, its build included, and what it says of a plain copy.

python -m scripts.bench_estimate
"""

import os
import tempfile
import time

import torch

import tirx_cuda as tc

COPY = """
__global__ void copy(const uint4* __restrict__ from, uint4* __restrict__ to) {
  long first = blockIdx.x * 1024L + threadIdx.x;
  for (int i = 0; i < 4; i++) to[first + 256 * i] = from[first + 256 * i];
}
"""
MEASURED = {"H100": 3.0, "H200": 4.3}  # TB/s, by other people


def copy(source: torch.Tensor, target: torch.Tensor, arch: str) -> None:
    tc.build_cuda(COPY, arch)["copy"].launch(source.nbytes // 16384, 256, source, target)


def main() -> None:
    a = torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta")
    start = time.perf_counter()
    found = tc.estimate(tc.kernels.gemm, a, a.T)
    seconds = time.perf_counter() - start
    print(f"A GEMM of 8192 cubed is estimated at {found.microseconds:.0f} us, in {seconds:.1f} s.")
    source, target = (torch.empty(2**28, dtype=torch.int32, device="meta") for _ in range(2))
    for gpu, measured in MEASURED.items():
        rate = 2 * source.nbytes / tc.estimate(copy, source, target, gpu=gpu).microseconds / 1e6
        print(
            f"A copy of 1 GiB on {gpu}: an estimated {rate:.2f} TB/s, {rate / measured:.2f} of the measured."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TIRX_CUDA_CACHE_DIR"] = cache
        main()
