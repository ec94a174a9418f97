"""GEMM and attention beside Triton's, by what can be counted with no GPU.

.venv/bin/python -m scripts.bench_tensor_cores [loops] [bytes]
"""

import sys

import torch

import tirx_cuda as tc
from scripts import sass
from scripts.baselines import triton_kernels
from scripts.baselines.workloads import run_triton
from tirx_cuda import emulator
from tirx_cuda.compiler.toolkit import disassemble
from tirx_cuda.kernels.launching import kernels_used
from tirx_cuda.kernels.parts.pipeline import CONSUMER_WARPS

ARCHS = {"sm_80": 80, "sm_90a": 90}
PEERS = {
    "gemm": {80: ["matmul"], 90: ["matmul", "matmul_tma"]},
    "attention": {80: ["attention"], 90: ["attention"]},
}


def per_megaflop(listing: str) -> float:
    """SASS instructions that all warps issue in the main loop. A producer warp's own loop counts too."""
    main = sass.main_loop(listing)
    count = float(len(main.instructions))
    if not main.has("UTMALDG") and "USETMAXREG" in listing:
        producer = next(loop for loop in sass.loops(listing) if loop.has("UTMALDG"))
        count += len(producer.instructions) / CONSUMER_WARPS
    return count / main.flops * 1e6


def main_loops() -> None:
    print("\nSASS instructions for each MFLOP in the main loop, bf16")
    a, q = torch.zeros(256, 256).bfloat16(), torch.zeros(1, 1, 128, 128).bfloat16()
    tall = torch.zeros(2048, 64).bfloat16()
    calls = {
        "large gemm": lambda arch: tc.kernels.gemm(tall, tall.T.contiguous(), arch=arch),
        "small gemm": lambda arch: tc.kernels.gemm(a, a, arch=arch),
        "attention": lambda arch: tc.kernels.attention(q, q, q, arch=arch),
    }
    for name, call in calls.items():
        for arch, capability in ARCHS.items():
            with kernels_used() as used:
                call(arch)
            ours = per_megaflop(used[0].sass)
            peers = [triton_kernels.build(peer, capability) for peer in PEERS[name.split()[-1]][capability]]
            theirs = min(per_megaflop(disassemble(peer.cubin)) for peer in peers)
            print(f"  {name:11}{arch:7}{ours / theirs:.2f} of Triton's best ({ours:.0f} and {theirs:.0f})")


def global_bytes() -> None:
    torch.manual_seed(0)
    a, b = torch.randn(2048, 512).bfloat16(), torch.randn(512, 2048).bfloat16()
    with emulator.record() as profiles:
        ours = tc.kernels.gemm(a, b, arch="sm_90a")
    theirs, peer = run_triton("matmul", a, b)
    for result in (ours, theirs):
        torch.testing.assert_close(result, (a.double() @ b.double()).bfloat16(), rtol=1e-2, atol=1e-3)
    read = sum(profile.global_bytes_read for profile in profiles)
    print(f"\nHopper GEMM at 2048 x 2048 x 512 reads {read / peer.global_bytes_read:.2f} of Triton's bytes")

    q = torch.randn(1, 1, 2048, 128).bfloat16()
    print("\nTensor-core instructions of causal attention at length 2048, against unmasked")
    for arch in ARCHS:
        with emulator.record() as profiles:
            for causal in (True, False):
                tc.kernels.attention(q, q, q, causal, arch=arch)
        causal, full = (
            sum(n for op, n in p.opcodes.items() if "mma.sync" in op or "mma_async" in op) for p in profiles
        )
        print(f"  {arch:7}{causal / full:.2f}")


PARTS = {"loops": main_loops, "bytes": global_bytes}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
