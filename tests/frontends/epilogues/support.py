"""Each case is an expression twice: as an epilogue spells it, and in torch, which computes it in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import tirx_cuda as tc
from tirx_cuda.kernels import GemmConfig

slow = pytest.mark.slow
both = pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=slow), "sm_90a"])
NARROW_TILES = {
    "sm_80": GemmConfig("mma", 32, 64, 2),
    "sm_90a": GemmConfig("wgmma", 128, 64, 2),
}  # quick to build


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def factors(m, n, batch=(), b_batch=(), k=16):
    """Small integers over 4, whose sums are exact, so a comparison falls the same way in any precision."""
    a, b = (torch.randint(-3, 4, shape) / 4 for shape in ((*batch, m, k), (*b_batch, n, k)))
    return a.bfloat16(), b.bfloat16().mT


def widened(operands):
    return {n: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for n, x in operands.items()}


def assert_close(actual, expected, name=""):
    """Within the result's own rounding, plus a few float32 roundings on the way."""
    assert actual.shape == expected.shape, name
    if not actual.is_floating_point():
        assert torch.equal(actual, expected.to(actual.dtype)), name
        return
    info = torch.finfo(actual.dtype)
    slack = 1e-12 if actual.dtype == torch.float64 else 4e-6
    finite = expected.double().nan_to_num(0, 0, 0).abs()
    torch.testing.assert_close(
        actual.double(),
        expected.double(),
        rtol=info.eps / 2 + slack,
        atol=max(slack * (finite.max().item() if finite.numel() else 0), info.tiny * info.eps),
        equal_nan=True,
        msg=lambda message: f"{name}: {message}",
    )


def epilogue_of(cases, operands, **options):
    """One epilogue with an output for each case."""
    outputs = ", ".join(f"({ours})" for ours, _ in cases)
    return tc.epilogue(f"def f({', '.join(['accum', *operands])}):\n    return {outputs},", **options)


def expected_of(cases, a, b, operands):
    names = {"torch": torch, "F": F, "math": math, "accum": a.double() @ b.double(), **widened(operands)}
    return [eval(theirs or ours, names) for ours, theirs in cases]


def check(cases, a, b, operands, arch, **options):
    """Runs the cases as one `gemm`, and returns its launches' profiles."""
    options = {"out_dtype": torch.float32, "config": NARROW_TILES[arch], **options}
    with tc.emulator.record() as profiles:
        results = tc.kernels.gemm(
            a, b, epilogue=epilogue_of(cases, operands), arch=arch, **operands, **options
        )
    for (name, _), actual, expected in zip(cases, results, expected_of(cases, a, b, operands), strict=True):
        assert actual.is_contiguous()
        assert_close(actual, expected, name)
    return profiles
