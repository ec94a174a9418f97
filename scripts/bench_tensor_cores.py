"""GEMM and attention beside Triton's, by what can be counted with no GPU.

.venv/bin/python -m scripts.bench_tensor_cores [loops] [bytes] [epilogues]
"""

import sys

import torch

import tirx_cuda as tc
from scripts import sass
from scripts.baselines import triton_kernels
from scripts.baselines.workloads import run_triton
from scripts.launched import kernels_used
from tirx_cuda import emulator
from tirx_cuda.compiler.toolkit import disassemble
from tirx_cuda.kernels.op import OPS

ARCHS = {"sm_80": 80, "sm_90a": 90}
CONSUMER_WARPS = 8
PEERS = {
    "gemm": {80: ["matmul"], 90: ["matmul", "matmul_tma"]},
    "attention": {80: ["attention"], 90: ["attention"]},
}
EPILOGUES = {
    "plain": None,
    "bias": "accum + bias",
    "bias, GELU, residual": "gelu(accum + bias) + C",
    "heads first": "permute(reshape(accum, new_shape=(-1, 16, 128)), indices=(1, 0, 2))",
    "row sums alone": "sum(accum, dim=[1])",
    "result and column max": "accum, max(accum, dim=[0])",
}
WIDEST = {
    "sm_80": tc.kernels.GemmConfig("mma", 128, 256, 3),
    "sm_90a": tc.kernels.GemmConfig("wgmma", 128, 256, 4, 2),
}
COUNTS = ("global_bytes_read", "global_bytes_written", "warp_instructions")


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
    a, q = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(4096, 4096), (1, 32, 4096, 128)])
    for name, args in {"gemm": (a, a), "attention": (q, q, q)}.items():
        for arch, capability in ARCHS.items():
            (kernel,) = OPS[name].launches(*args, arch=arch).kernels
            ours = per_megaflop(kernel.sass)
            peers = [triton_kernels.build(peer, capability) for peer in PEERS[name][capability]]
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
            sum(n for op, n in p.opcodes.items() if "mma.sync" in op or "mma_async" in op)
            for p in profiles
            if "merge" not in p.entry
        )
        print(f"  {arch:7}{causal / full:.2f}")


def epilogues() -> None:
    torch.manual_seed(0)
    m, n, k = 1152, 2048, 64
    a, w, bias, c = (torch.randn(shape).bfloat16() for shape in ((m, k), (n, k), (n,), (m, n)))
    print(f"\nEpilogues at {m} x {n} x {k}, bf16. Bytes are over all launches, against the plain GEMM's")
    for arch in ARCHS:
        plain = None
        for name, text in EPILOGUES.items():
            f = text and tc.epilogue(f"def f(accum, bias, C): return {text}")
            options = {"epilogue": f, "bias": bias, "C": c} if f else {}
            with kernels_used() as used, emulator.record() as profiles:
                tc.kernels.gemm(a, w.T, arch=arch, config=WIDEST[arch], **options)
            counts = [sum(getattr(p, field) for p in profiles) for field in COUNTS]
            plain = plain or counts
            read, written = counts[0] / plain[0], counts[1] / plain[1]
            print(
                f"  {arch:7}{name:23}launches {len(profiles)}, registers {used[0].resources.registers}, "
                f"spills {sum(kernel.resources.spill_bytes for kernel in used)}, "
                f"conflicts {sum(p.shared_bank_conflicts for p in profiles)}, read {read:.2f}, "
                f"written {written:.2f}, instructions for each sum {counts[2] * 32 / m / n:.0f}",
                flush=True,
            )


PARTS = {"loops": main_loops, "bytes": global_bytes, "epilogues": epilogues}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
