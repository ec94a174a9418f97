"""`gemm` with an epilogue: its options, its costs, and what it refuses."""

# ruff: noqa: F821
import types

import pytest
import torch
import torch.nn.functional as F

import tirx_cuda as tc
from scripts.launched import kernels_used
from tests.frontends.epilogues.support import NARROW_TILES, assert_close, both, check, factors, randn, slow
from tests.kernels.support import held_to_standard
from tirx_cuda.frontends.epilogues import fused
from tirx_cuda.kernels import GemmConfig, gemm
from tirx_cuda.runtime import recording


@tc.epilogue
def bias_gelu(accum, bias, C, alpha):
    return gelu(alpha * accum + bias) + C


@tc.epilogue
def biased(accum, bias, alpha=1):
    return alpha * accum + bias


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("n", [264, pytest.param(320, marks=slow)])
def test_bias_gelu_residual_costs_only_its_operands(arch, n):
    config = tc.kernels.GemmConfig("wgmma" if arch == "sm_90a" else "mma", 128, 256, 3)  # the largest tiles
    (a, b), bias, c = factors(136, n, k=64), randn(n), randn(136, n)
    with held_to_standard(seed=1) as (profiles, kernels):
        actual = gemm(a, b, epilogue=bias_gelu, bias=bias, C=c, alpha=0.5, config=config, arch=arch)
    assert_close(actual, F.gelu(0.5 * a.double() @ b.double() + bias) + c)
    (profile,), (kernel,) = profiles, kernels
    assert profile.global_bytes_written == actual.nbytes
    assert ("m64n256" in kernel.ptx) if arch == "sm_90a" else (kernel.sass.count("HMMA") == 128)
    assert "U16" not in "".join(line for line in kernel.sass.splitlines() if "LDG" in line or "STG" in line)


@both
def test_a_new_m_or_number_builds_nothing_and_a_repeat_plans_nothing(arch, monkeypatch):
    planned, plan = [], fused._planned
    monkeypatch.setattr(fused, "_planned", lambda *args: planned.append(args) or plan(*args))
    with kernels_used() as used:
        for m, alpha in [(70, 0.5), (70, 0.5), (70, -2.0), (91, 0.5), (91, 3)]:
            (a, b), bias = factors(m, 40), randn(40)
            actual = gemm(a, b, epilogue=biased, bias=bias, alpha=alpha, arch=arch)
            assert_close(actual, alpha * a.double() @ b.double() + bias)
    assert (len(used), len(set(used)), len(planned)) == (5, 1, 3)


def test_a_changed_constant_is_noticed():
    factor, settings, shifts = 2.0, types.SimpleNamespace(power=1), [0.0]
    f = tc.epilogue(lambda accum: (accum * factor) ** settings.power + shifts[0])
    a = torch.ones(8, 8).half()
    assert gemm(a, a, epilogue=f).unique() == 16
    factor = 0.5
    assert gemm(a, a, epilogue=f).unique() == 4
    shifts[0] = 1.0
    assert gemm(a, a, epilogue=f).unique() == 5
    settings.power = 2
    assert gemm(a, a, epilogue=f).unique() == 17


@both
def test_scales_come_first_unless_it_takes_them(arch):
    a, b = (x.to(torch.float8_e4m3fn) for x in factors(70, 40))
    rows, bias, accum = torch.rand(70, 1), randn(40), a.double() @ b.double()
    actual = gemm(a, b, epilogue=biased, bias=bias, scale_a=rows, scale_b=0.5, arch=arch)
    assert actual.dtype == torch.bfloat16
    assert_close(actual, accum * rows * 0.5 + bias)
    own = tc.epilogue("def f(accum, scale_a):\n    return accum + scale_a")
    assert_close(gemm(a, b, epilogue=own, scale_a=rows, scale_b=2, arch=arch), accum * 2 + rows)


@slow
@both
def test_int8_and_tf32(arch):
    a, b = (torch.randint(-128, 128, (size, 32), dtype=torch.int8) for size in (70, 40))
    actual = gemm(a, b.T, epilogue=biased, bias=0.5, arch=arch)
    assert actual.dtype == torch.float32
    assert_close(actual, a.double() @ b.double().T + 0.5)
    x = torch.full((70, 8), 1 + 2.0**-20)
    assert torch.equal(gemm(x, torch.eye(8), epilogue=biased, bias=0, arch=arch), x)
    assert gemm(x, torch.eye(8), epilogue=biased, bias=0, arch=arch, tf32=True).unique() == 1


@both
def test_out(arch):
    (a, b), c = factors(70, 40), randn(70, 40)
    expected, canvas = a.double() @ b.double() + c, torch.zeros(70 * 40 + 16).bfloat16()
    direct, written = canvas[8:-8].view(70, 40), []
    with kernels_used(lambda args: written.extend(x.data_ptr() for x in args if torch.is_tensor(x))):
        for out in (direct, canvas[7:-9].view(70, 40), canvas[8:-8].view(40, 70).T, c):
            assert gemm(a, b, epilogue=biased, bias=c, out=out, arch=arch) is out
            assert_close(out, expected)
    assert written.count(direct.data_ptr()) == 1
    assert not canvas[:7].any()
    assert not canvas[-8:].any()


@pytest.mark.parametrize("config", [None, GemmConfig("mma", 16, 64, 2, splits=3)])
def test_a_split_k_runs_it_once_on_the_total(config):
    cases = [
        ("relu(accum + C)", "(accum + C).relu()"),
        ("accum.T > 0", None),
        ("sum(accum, dim=[1])", "accum.sum(1)"),
    ]
    profiles = check(cases, *factors(5, 42, k=1024), {"C": randn(5, 42)}, "sm_80", config=config)
    assert "gemm_add_splits" in profiles[1].entry


@pytest.mark.parametrize(
    ("left", "right"),
    [((16,), (16,)), ((2, 5, 16), (16,)), ((0, 16), (16, 8)), ((5, 0), (0, 8)),
     pytest.param((2, 1, 5, 16), (3, 16, 8), marks=slow)],
)  # fmt: skip
def test_shapes_broadcast_as_in_torch(left, right):
    a, b = randn(*left).requires_grad_(), randn(*right)
    assert_close(gemm(a, b, epilogue=biased, bias=2.0, arch="sm_80"), a.double() @ b.double() + 2)


def test_a_bad_index_is_an_error_at_its_line():
    f = tc.epilogue("def f(accum, table, tokens):\n    return accum + table[tokens]")
    with pytest.raises(tc.IndexingError, match="<epilogue>:2"):
        gemm(*factors(2, 8), epilogue=f, table=randn(3, 8), tokens=torch.tensor([1, 3]))


def test_it_is_planned_and_drawn_with_no_data(tmp_path):
    a, bias = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta"), torch.empty(4096, device="meta")
    with kernels_used() as used:
        plan = bias_gelu.plan(a, a, bias=bias, C=a, alpha=2, arch="sm_80")
        bias_gelu.draw(tmp_path / "f.dot")
    assert [cluster.kind for cluster in plan.fusion.clusters] == ["dot_epilogue"]
    assert plan.static_total_bytes == 4 * a.nbytes + bias.nbytes
    assert all(op in (tmp_path / "f.dot").read_text() for op in ("matmul", "erf", "dot_general"))
    assert used == []
    reducing = tc.epilogue(lambda accum: sum(accum.T, dim=[1])).plan()
    assert tc.Plan.from_json(reducing.to_json()) == reducing


def test_it_can_be_exported():
    """Exporting refuses a function that does anything but allocate, take views and launch."""

    def layer(a, b, bias):
        return gemm(a, b, epilogue=biased, bias=bias, alpha=0.25, arch="sm_80")

    (launch,) = recording.trace("layer", layer, [*factors(70, 40), randn(40)], {}).launches
    assert 0.25 in launch.args


def test_gelu_of_every_half_is_within_rounding():
    """With a half result, `erf` is approximated where it is added to 1."""
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(256, 256)
    f = tc.epilogue("def f(accum, x):\n    return gelu(x + accum), erf(2 * (x + accum))")
    zeros = torch.zeros(256, 8).half()
    activated, bare = gemm(zeros, zeros.T, epilogue=f, x=x, config=NARROW_TILES["sm_80"], arch="sm_80")
    x = x.double()
    expected = x / 2 * torch.erfc(-x / 2**0.5)
    torch.testing.assert_close(activated.double(), expected, rtol=2**-11, atol=3e-7, equal_nan=True)
    torch.testing.assert_close(bare.double(), (2 * x).erf(), rtol=2**-11 + 1e-6, atol=3e-8, equal_nan=True)


A = torch.ones(8, 8).half()
PAIR = tc.epilogue("def pair(accum):\n    D, E = accum, -accum\n    return D, E")
INTEGRAL = tc.epilogue("def f(accum):\n    return accum", compute_dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "biased needs bias=; it takes bias, alpha"),
        ({"bias": 1, "beta": 1}, "has no operand beta"),
        ({"bias": 1, "accum": A}, "has no operand accum"),
        ({"bias": "1"}, "bias= must be a torch tensor"),
        ({"bias": [1]}, "bias= must be a torch tensor"),
        ({"bias": A.to("meta")}, "dense tensor on the CPU or a CUDA GPU"),
        ({"bias": A.to_sparse()}, "dense tensor"),
        ({"bias": A.cfloat()}, "cannot hold torch.complex64"),
        ({"bias": 10**400}, "too large"),
        ({"bias": None}, "not a NoneType"),
        ({"bias": A[0, :3]}, r"(?s)test_calls.py:\d+: shapes \[8, 8\] and \[3\] do not broadcast.*\^"),
        ({"bias": 1, "scale_a": A[0]}, "would scale columns"),
        ({"bias": 1, "arch": "sm_75"}, "needs sm_80"),
        ({"bias": 1, "config": GemmConfig("wgmma", 128, 128, 4), "arch": "sm_80"}, "template must be mma"),
        ({"bias": 1, "out": A[:4].clone()}, "out has shape"),
        ({"bias": 1, "out": A.float(), "out_dtype": torch.float16}, "out is float32"),
        ({"bias": 1, "out_dtype": 5}, "cannot hold 5"),
        ({"epilogue": PAIR, "out": A.clone()}, "out must be a dict, since the outputs are D, E"),
        ({"epilogue": PAIR, "out_dtype": {"F": torch.float32}}, "out_dtype names 'F'"),
        ({"epilogue": PAIR, "out": dict.fromkeys("DE", A.clone())}, "one tensor for two outputs"),
        ({"epilogue": INTEGRAL}, "needs int8 inputs"),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(options, message):
    with kernels_used() as used, pytest.raises(tc.Error, match=message):
        gemm(A, A, **{"epilogue": biased, **options})
    assert used == []


@pytest.mark.parametrize("compute", [torch.float32, torch.int32])
def test_integers_stay_exact(compute):
    f = tc.epilogue(
        "def f(accum, ids, seed, bits): return accum + (ids + seed) % 2**bits + ids // 2**40, ids ^ seed",
        compute_dtype=compute,
    )
    a, ids, seed = torch.ones(4, 16, dtype=torch.int8), torch.arange(4)[:, None] + 2**40, 123456789
    expected = [(16 + (ids + seed) % 8 + 1).expand(4, 4).tolist(), (ids ^ seed).tolist()]
    for results in (
        gemm(a, a.T, epilogue=f, ids=ids, seed=seed, bits=3),
        f(a.int() @ a.int().T, ids, seed, 3),
    ):
        assert [x.tolist() for x in results] == expected


def test_a_bad_index_leaves_out_as_it_was():
    f, out = tc.epilogue("def f(accum, table, tokens): return accum + table[tokens]"), randn(2, 8)
    before = out.clone()
    with pytest.raises(tc.IndexingError):
        gemm(*factors(2, 8), epilogue=f, table=randn(3, 8), tokens=torch.tensor([1, 3]), out=out)
    assert out.equal(before)
