"""Triton's and Inductor's kernels give torch's results with no report, and their barriers are all needed."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from scripts.baselines import inductor_kernels, triton_kernels
from scripts.baselines.workloads import run_inductor, run_triton, triton_call
from tirx_cuda import emulator

CAPABILITIES = (80, 90)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_rounds_to(actual, expected, atol=1e-3):
    """Within one bf16 rounding of a float64 reference."""
    torch.testing.assert_close(actual.double(), expected, rtol=2**-7, atol=atol)


ROW_KERNELS = {
    "rmsnorm": lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
    "softmax": lambda x: x.softmax(-1),
    "silu_mul": lambda gate, up: F.silu(gate) * up,
    "layernorm_gelu": lambda x, w: F.gelu(F.layer_norm(x, w.shape, w)),
}


def row_inputs(name, width):
    x = randn(6, width)
    return {"softmax": [x], "silu_mul": [x, x.flip(0)]}.get(name, [x, randn(width)])


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("width", [4096, 1008])
@pytest.mark.parametrize("name", ["rmsnorm", "softmax", "silu_mul"])
def test_triton_row_kernels(name, width, capability):
    inputs = row_inputs(name, width)
    out, profile = run_triton(name, *inputs, capability=capability)
    assert_rounds_to(out, ROW_KERNELS[name](*(x.double() for x in inputs)), atol=1e-6)
    assert profile.global_bytes_written == out.nbytes


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("name", inductor_kernels.CASES)
@pytest.mark.slow
def test_inductor_kernels(name, capability):
    inputs = row_inputs(name, 4096)
    out, _ = run_inductor(name, *inputs, capability=capability)
    assert_rounds_to(out, ROW_KERNELS[name](*(x.double() for x in inputs)), atol=1e-5)


def matmul_inputs(name, m, n, k):
    dtype = torch.float8_e4m3fn if name.endswith("fp8") else torch.bfloat16
    a, b = randn(m, k, dtype=dtype), randn(n, k, 1, dtype=dtype)[..., 0]
    return [a, b.T.contiguous() if name == "matmul" else b], a.double() @ b.double().T


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(
    ("name", "capability"),
    [(name, capability) for name in ("matmul", "matmul_tma", "matmul_tma_dev") for capability in CAPABILITIES]
    + [("matmul_tma_fp8", 89), ("matmul_tma_fp8", 90), ("matmul", 100), ("matmul_tma", 100)],
)
def test_triton_matmuls(name, capability, seed):
    inputs, expected = matmul_inputs(name, 256, 384, 640)
    out, profile = run_triton(name, *inputs, capability=capability, seed=seed)
    assert_rounds_to(out, expected)
    assert any(
        opcode.startswith({90: "wgmma", 100: "tcgen05.mma"}.get(capability, "mma"))
        for opcode in profile.opcodes
    )


@pytest.mark.parametrize("capability", [*CAPABILITIES, 100])
def test_triton_attention(capability):
    q, k, v = randn(3, 2, 256, 128)
    out, _ = run_triton("attention", q, k, v, capability=capability)
    assert_rounds_to(out, F.scaled_dot_product_attention(q.double(), k.double(), v.double()), atol=4e-3)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_exact_mode_runs_a_whole_matmul(capability):
    inputs, expected = matmul_inputs("matmul", 128, 128, 128)
    assert_rounds_to(run_triton("matmul", *inputs, capability=capability, exact=True)[0], expected)


SYNCHRONISATION = re.compile(
    r"^\s*(?:@!?%?\w+ +)?(bar\.sync|[\w.]*wait_group[\w.]*|[\w.]*commit_group|fence\.proxy\.async"
    r"|wgmma\.fence|mbarrier\.try_wait)[^;]*;",
    re.MULTILINE,
)
TENSOR_MEMORY_SYNCHRONISATION = re.compile(
    r"^\s*(?:@!?%?\w+ +)?(tcgen05\.(?:wait::\w+|fence::\w+|commit)|mbarrier\.try_wait)[^;]*;", re.MULTILINE
)

# The deletions that no sanitizer reports, as (instruction, which of its kind), with why each is harmless.
_CP_ASYNC_PROLOGUE = {
    ("bar.sync", 1): "it stands between copies into different stages, and nothing has read either yet",
    ("cp.async.commit_group", 1): "the first two groups become one, and the first wait covers both anyway",
}
_STORED = "the loaded values are stored before anything overwrites or frees their source"
HARMLESS = {
    ("matmul", 100): {("tcgen05.wait::ld", 1): _STORED},
    ("matmul_tma", 100): {("tcgen05.wait::ld", 1): _STORED},
    ("attention", 100): {
        **{("tcgen05.wait::ld", number): _STORED for number in range(1, 6)},
        **{("tcgen05.wait::st", number): "the next wait comes before any use" for number in (1, 2, 4)},
        ("mbarrier.try_wait", 3): "the wait just before it was for a later commit of the same thread",
    },
    ("matmul", 80): _CP_ASYNC_PROLOGUE,
    ("matmul", 90): _CP_ASYNC_PROLOGUE,
    ("matmul_tma", 90): {
        **{
            ("bar.sync", number): "thread 0 does all the prologue; any one of its five barriers publishes it"
            for number in range(1, 6)
        },
        ("bar.sync", 6): "every thread has just waited on the mbarrier itself",
        ("bar.sync", 8): "it stands between two TMA loads that the same thread issues",
        ("bar.sync", 9): "each warpgroup's results overwrite only rows of A that no other warpgroup reads",
        ("bar.sync", 11): "only `ret` follows it",
    },
}


@pytest.mark.parametrize(("name", "capability"), HARMLESS)
@pytest.mark.slow
def test_deleting_any_needed_barrier_or_wait_is_caught(name, capability):
    kernel = triton_kernels.build(name, capability)
    inputs, expected = matmul_inputs(name, 128, 128, 320)
    if name == "attention":
        inputs = randn(3, 1, 256, 128)
        expected = F.scaled_dot_product_attention(*inputs.double())
    seen, missed = [], set()
    for found in (TENSOR_MEMORY_SYNCHRONISATION if capability == 100 else SYNCHRONISATION).finditer(
        kernel.ptx
    ):
        seen.append(found[1].removesuffix(".sync.aligned"))
        # A deleted try_wait must not leave its loop spinning on an unset predicate.
        stand_in = "mov.pred complete, 1;" if "try_wait" in found[1] else ""
        mutant = dataclasses.replace(
            kernel, ptx=kernel.ptx[: found.start()] + stand_in + kernel.ptx[found.end() :]
        )
        grid, args, out = triton_call(name, *inputs)
        try:
            mutant.launch(grid, *args)
        except emulator.KernelFault:
            continue
        missed.add((seen[-1], seen.count(seen[-1])))
        for seed in (1,) if name == "attention" else (1, 2, 3):
            mutant.launch(grid, *args, seed=seed)
            assert_rounds_to(out, expected, atol=4e-3 if name == "attention" else 1e-3)
    assert len(seen) > len(missed)
    assert missed == set(HARMLESS[name, capability])
