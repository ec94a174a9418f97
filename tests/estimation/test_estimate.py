"""`tc.estimate`: what it takes, what it leaves alone, and how it stands to measured times."""

import numpy as np
import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc

COPY = """
__global__ void copy(const uint4* __restrict__ a, uint4* __restrict__ b) {
  int i = blockIdx.x * 1024 + threadIdx.x;
  for (int j = 0; j < 1024; j += 256) b[i + j] = a[i + j];
}
"""


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@T.prim_func
def gather(
    A: T.Buffer((1 << 20,), "float32"), Places: T.Buffer((65536,), "int32"), B: T.Buffer((65536,), "float32")
):
    T.device_entry()
    b = T.cta_id([256])
    t = T.thread_id([256])
    B[b * 256 + t] = A[Places[b * 256 + t]]


@pytest.mark.parametrize(("gpu", "terabytes"), [("H100", 3.0), ("H200", 4.3)])
def test_a_copy_comes_out_near_its_measured_rate(gpu, terabytes):
    a, b = meta(1 << 29), meta(1 << 29)
    estimate = tc.estimate(tc.build_cuda(COPY, "sm_90a")["copy"].launch, a.nbytes >> 14, 256, a, b, gpu=gpu)
    assert 2 * a.nbytes / estimate.microseconds / 1e6 == pytest.approx(terabytes, rel=0.08)
    assert (estimate.bound, estimate.advice) == ("dram", [])
    assert estimate.low < estimate.microseconds < estimate.high
    assert estimate.launches[0].dram_bytes == 2 * a.nbytes


@pytest.mark.slow
def test_a_large_product_is_bound_by_tensor_cores_and_never_beats_their_peak():
    estimate = tc.estimate(tc.kernels.gemm, meta(4096, 4096), meta(4096, 4096).T)
    (launch,) = estimate.launches
    assert launch.flops == pytest.approx(2 * 4096**3, rel=0.05)
    assert 500 < 2 * 4096**3 / estimate.microseconds / 1e6 < 989
    assert estimate.bound == "tensor"
    assert launch.waves == 1


@pytest.mark.slow
def test_a_causal_mask_halves_the_products_of_blocks_of_unequal_work():
    q = meta(1, 32, 2048, 128)
    whole, causal = (tc.estimate(tc.kernels.attention, q, q, q, causal=each) for each in (False, True))
    assert causal.launches[0].flops / whole.launches[0].flops == pytest.approx(17 / 32, rel=0.1)
    assert 0.5 < causal.microseconds / whole.microseconds < 0.75


def test_a_tiny_kernel_is_bound_by_its_launch():
    estimate = tc.estimate(tc.kernels.silu_mul, meta(1, 64), meta(1, 64), gpu="A100")
    assert estimate.bound == "launch"
    assert not any("Vectorise" in advice.text for advice in estimate.advice)  # few lanes, but each is wide
    assert str(estimate).startswith("Estimate for A100, not a measurement: ")


def test_indices_steer_it_and_so_cannot_be_meta():
    a, b = meta(1 << 20, dtype=torch.float32), meta(65536, dtype=torch.float32)
    near = torch.arange(65536, dtype=torch.int32)
    sectors = [
        max(line.global_sectors for line in tc.estimate(gather, a, places, b).launches[0].lines)
        for places in (near, near * 16)
    ]
    assert sectors == [3 * 65536 // 8, 65536 + 2 * 65536 // 8]
    with pytest.raises(
        tc.LaunchError, match=r"(?s)argument 1 is a meta tensor, but its values steer.*A\[Places"
    ):
        tc.estimate(gather, a, near.to("meta"), b)


def test_a_kernel_is_built_again_for_another_gpu_and_cuda_source_is_refused():
    args = torch.zeros(1 << 20), torch.zeros(65536, dtype=torch.int32), torch.zeros(65536)
    assert tc.estimate(tc.build(gather, "sm_80"), *args, gpu="b200").gpu == "B200"
    with pytest.raises(tc.ArchError, match="built for sm_80; build it for H100's sm_90a"):
        tc.estimate(tc.build_cuda(COPY, "sm_80")["copy"].launch, 1, 256, meta(1 << 14), meta(1 << 14))
    with pytest.raises(tc.ArchError, match="choose one of A100, H100, H200, B200"):
        tc.estimate(gather, *args, gpu="T4")


STEERED = """
__global__ void count(int* lengths) { lengths[blockIdx.x] += 100 + blockIdx.x; }
__global__ void walk(const int* lengths, const float* a, float* b) {
  float sum = 0;
  for (int j = 0; j < lengths[blockIdx.x]; ++j) sum += a[j * 32 + threadIdx.x];
  b[blockIdx.x * 32 + threadIdx.x] = sum;
}
"""


def test_an_earlier_launch_steers_a_later_one_and_no_memory_is_changed():
    module = tc.build_cuda(STEERED, "sm_90a")
    lengths, b = np.zeros(64, np.int32), torch.full((64 * 32,), 7.0)

    def both(a):
        a.add_(1)
        module["count"].launch(64, 1, lengths)
        module["walk"].launch(64, 32, lengths, a, b)

    a = torch.zeros(200 * 32)
    estimate = tc.estimate(both, a)
    assert [launch.name for launch in estimate.launches] == ["count", "walk"]
    sectors = sum(line.global_sectors for line in estimate.launches[1].lines)
    assert sectors == pytest.approx(4 * sum(range(100, 164)), rel=0.05)
    assert (lengths.any(), a.any(), b.unique().tolist()) == (False, False, [7.0])
    assert estimate.not_counted == ("add_",)
    assert "Not counted, since torch would run them: add_" in str(estimate)


QUEUE = """
__global__ void drain(int* next, int* arrived, float* b, int tasks) {
  __shared__ int task;
  while (true) {
    if (threadIdx.x == 0) task = atomicAdd(next, 1);
    __syncthreads();
    if (task >= tasks) break;
    b[task * 32 + threadIdx.x] = 1;
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    atomicAdd(arrived, 1);
    while (*(volatile int*)arrived != gridDim.x) {}
  }
}
"""


def test_a_block_takes_its_share_of_a_queue_and_passes_a_barrier_of_the_grid():
    counters = [torch.zeros(1, dtype=torch.int32) for _ in range(2)]
    launch = tc.build_cuda(QUEUE, "sm_90a")["drain"].launch
    estimate = tc.estimate(launch, 100, 32, *counters, meta(5000 * 32, dtype=torch.float32), 5000)
    assert max(line.global_sectors for line in estimate.launches[0].lines) == 5000 * 4


def test_a_compiled_function_and_stock_tvm_are_estimated():
    fused = tc.compile(lambda x, w: torch.nn.functional.gelu(x @ w).softmax(-1))
    estimate = tc.estimate(fused, meta(512, 256), meta(256, 512))
    assert (len(estimate.launches), estimate.not_counted) == (2, ())
    args = torch.zeros(1 << 20), torch.arange(65536, dtype=torch.int32), torch.zeros(65536)
    stock = tc.estimate(lambda *args: tvm.compile(gather, target="cuda", tir_pipeline="tirx")(*args), *args)
    assert stock.microseconds == pytest.approx(tc.estimate(gather, *args).microseconds, rel=0.1)


def test_a_triton_kernel_is_estimated_at_its_own_lines():
    triton = pytest.importorskip("triton")
    globals()["tl"] = tl = triton.language

    @triton.jit
    def every_eighth(a, b):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        x = tl.load(a + i * 8)
        tl.store(b + i, x)

    a, b = meta(1 << 25, dtype=torch.float32), meta(1 << 22, dtype=torch.float32)
    first = tc.estimate(lambda a, b: every_eighth[(4096,)](a, b), a, b).advice[0]
    assert (first.file, first.source) == (__file__, "x = tl.load(a + i * 8)")
    assert "12% of the 32-byte sectors" in first.text


def test_a_function_that_launches_nothing_is_refused():
    with pytest.raises(tc.LaunchError, match=r"launched no kernel; torch's own ops \(matmul\)"):
        tc.estimate(lambda a, b: a @ b, meta(8, 8), meta(8, 8))


def test_a_sample_counts_what_a_whole_run_does():
    a, b = torch.randn(128, 256, dtype=torch.float16), torch.randn(256, 128, dtype=torch.float16)
    with tc.emulator.record() as profiles:
        tc.kernels.gemm(a, b, arch="sm_80")
        estimate = tc.estimate(tc.kernels.gemm, a, b, gpu="A100")
    for profile, launch in zip(profiles, estimate.launches, strict=True):
        assert sum(line.global_sectors for line in launch.lines) == profile.global_sectors
        assert sum(line.bank_conflicts for line in launch.lines) == profile.shared_bank_conflicts
        assert launch.dram_bytes <= profile.distinct_bytes_read + profile.distinct_bytes_written
