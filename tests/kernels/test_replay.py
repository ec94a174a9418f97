"""A repeated call skips planning, and still gives what a first call would."""

import pytest
import torch

import tirx_cuda as tc
from tirx_cuda.kernels import checks, launches


@pytest.fixture
def planned(monkeypatch):
    calls, target = [], checks.target
    monkeypatch.setattr(
        checks, "target", lambda *args, **options: calls.append(1) or target(*args, **options)
    )
    launches.forget()
    torch.manual_seed(0)
    return calls


def check_gemm(a, b, **options):
    expected = (a.double() @ b.double() * options.get("scale_a", 1)).half()
    torch.testing.assert_close(tc.kernels.gemm(a, b, **options), expected, rtol=2e-3, atol=1e-4)


def halves(*shape):
    return torch.randn(shape).half()


def test_new_tensors_with_packing_a_split_and_scales(planned):
    for _ in range(2):
        check_gemm(halves(3, 1001), halves(1001, 9), scale_a=torch.rand(3, 1))
    assert len(planned) == 1


def test_each_call_has_its_own_result(planned):
    q, k, v = halves(1, 2, 1, 64), halves(1, 1, 600, 64), halves(1, 1, 600, 64)
    first, second = tc.kernels.attention(q, k, v), tc.kernels.attention(q, k.clone(), -v)
    assert len(planned) == 1
    assert torch.equal(first, -second)
    assert first.any()


def test_whatever_changes_the_plan_is_in_the_key(planned):
    a, b = halves(16, 16), halves(16, 16)
    check_gemm(a, a)
    check_gemm(a, b)  # no longer one tensor
    check_gemm(a, halves(257)[1:].view(16, 16))
    check_gemm(a, b.T)
    check_gemm(a, b, scale_a=2.0)
    check_gemm(a, b, scale_a=3.0)
    check_gemm(a, b, out=halves(16, 16))
    whole = halves(24, 16)
    check_gemm(whole[:16], b, out=whole[8:])
    assert len(planned) == 8


def test_torchs_copies_are_repeated_too(planned):
    for _ in range(2):
        check_gemm(halves(16, 16), halves(16, 16), out=halves(16, 16).T)
        check_gemm(halves(2, 1, 8, 16), halves(1, 3, 16, 8))
    assert len(planned) == 2
