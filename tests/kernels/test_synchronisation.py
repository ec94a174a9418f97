"""A clean run proves something only if the sanitizers would see these kernels go wrong."""

import pytest
import torch

import tirx_cuda as tc
from tests.support import run_map
from tirx_cuda.kernels import launches

PAIRS = tc.kernels.GemmConfig("wgmma", 128, 128, 4, cluster=2)


def nothing(pending: int = 0) -> None:
    return tc.asm("")


def nothing_at_all() -> None:
    return tc.asm("")


def no_barrier(relaxed: bool = False) -> None:
    return tc.asm("")


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("op", "replacement", "arch"),
    [
        ("cp_async_wait", nothing, "sm_80"),
        ("wgmma_wait", nothing, "sm_90a"),
        ("tma_store_wait", nothing, "sm_90a"),
        ("fence_async_proxy", nothing_at_all, "sm_90a"),
        ("cluster_barrier", no_barrier, "sm_90a"),
    ],
)
def test_gemm_without_one_of_its_waits_is_caught(monkeypatch, op, replacement, arch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 2)
    a = torch.randn(264, 328, generator=torch.manual_seed(0)).half()
    with tc.override_codegen(f"cuda.tc.{op}", replacement), pytest.raises(tc.emulator.KernelFault):
        tc.kernels.gemm(a, a.T, arch=arch, config=PAIRS if op == "cluster_barrier" else None)


def test_a_users_shuffles():
    @tc.register_codegen("ptx.shuffle")
    def shuffle(x: tc.i32, mode: str, lanes: int) -> tc.i32:
        return tc.asm("shfl.sync.$mode.b32 $out, $x, $lanes, 31, -1;")

    def butterfly_sum(x):
        for lanes in (16, 8, 4, 2, 1):
            x = x + shuffle(x, "bfly", lanes)  # each call stands in the sum many times, and runs once
        return x

    lane_ids = torch.arange(32, dtype=torch.int32)
    assert run_map(lambda x: shuffle(x, "down", 1), lane_ids).tolist() == [*range(1, 32), 31]
    with tc.emulator.record() as profiles:
        assert run_map(butterfly_sum, lane_ids).tolist() == [496] * 32
    assert profiles[0].opcodes["shfl.sync.bfly.b32"] == 5
