"""`scaled_gemm`, `int4_gemm` and `grouped_gemm` against float64, with the sanitizers on."""

import random

import ml_dtypes
import numpy as np
import pytest
import torch

import tirx_cuda as tc
from scripts.launched import kernels_used
from tests.kernels.support import held_to_standard
from tirx_cuda.kernels import GemmConfig, launches

k = tc.kernels
TARGETS = ["sm_80", "sm_90a", "sm_100a"]
each_target = pytest.mark.parametrize("arch", TARGETS)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def close(actual, a, b, lost=2**-19):
    """Within the output's rounding, plus what float32 sums may lose."""
    expected, size = a @ b, a.abs() @ b.abs()
    allowed = (
        0.5 * torch.finfo(actual.dtype).eps * expected.abs() + (2**-9 if actual.is_cuda else lost) * size
    )
    assert actual.shape == expected.shape
    assert ((actual.double().cpu() - expected).abs() <= allowed + 1e-7).all()


def dequantised(values, scales, block):
    """fp4 is decoded by ml_dtypes."""
    if values.dtype == torch.float4_e2m1fn_x2:
        pairs = values.view(torch.uint8).cpu().numpy()
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)
        values = torch.from_numpy(codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64))
    spread = scales.cpu().double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return values.cpu().double() * spread[: values.shape[0], : values.shape[1]]


def uneven(rows, columns):
    """Its size changes from block to block, so that a scale in the wrong place shows."""
    sizes = 2 ** torch.randint(-3, 3, (rows, -(-columns // 16))).float().repeat_interleave(16, 1)
    return (torch.randn(rows, columns) * sizes[:, :columns]).bfloat16()


FORMATS = {
    "blocks": (k.quantise_fp8, lambda x, **o: k.quantise_fp8(x, 128, **o), (1, 128), (128, 128)),
    "rows": (k.quantise_fp8, k.quantise_fp8, (1, 128), (1, 128)),
    "mxfp8": (k.quantise_mxfp8, k.quantise_mxfp8, (1, 32), (1, 32)),
    "nvfp4": (k.quantise_nvfp4, k.quantise_nvfp4, (1, 16), (1, 16)),
}


def check_scaled(format, m, n, depth, arch, device="cpu", **options):
    for_a, for_b, block_a, block_b = FORMATS[format]
    (a, scale_a), (b, scale_b) = for_a(uneven(m, depth).to(device)), for_b(uneven(n, depth).to(device))
    actual = k.scaled_gemm(a, b.T, scale_a, scale_b.T, arch=arch, **options)
    close(
        actual, dequantised(a, scale_a, block_a) * options.get("scale", 1), dequantised(b, scale_b, block_b).T
    )


@pytest.mark.sampled(9)
@each_target
@pytest.mark.parametrize("format", ["blocks", pytest.param("rows", marks=slow), "mxfp8", "nvfp4"])
def test_scaled_gemm(format, arch, monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 2)
    with held_to_standard(1) as (_, kernels):
        check_scaled(format, 150, 264, 656 if format == "blocks" else 640, arch, scale=0.25)
    in_hardware = arch == "sm_100a" and format in ("mxfp8", "nvfp4")
    assert ("block_scale" in kernels[-1].ptx) == in_hardware
    assert len(kernels) == 3 or arch == "sm_80" or not (in_hardware or format == "blocks")


def test_scales_in_tensor_memory_leave_room_for_wide_tiles():
    wide = k.GemmConfig("tcgen05", 128, 128, 3)
    with held_to_standard(1):
        check_scaled("nvfp4", 150, 264, 640, "sm_100a", config=wide)


def scaled_sweep():
    generator = random.Random(7)
    for case in range(24):
        m, n = generator.choice([1, 9, 40, 200, 300]), generator.randint(1, 50) * 8
        yield [*FORMATS][case % 4], m, n, generator.randint(1, 60) * 32, TARGETS[case % 3]


@slow
@pytest.mark.parametrize(("format", "m", "n", "depth", "arch"), list(scaled_sweep()))
def test_a_seeded_sweep_of_scaled_gemm(format, m, n, depth, arch, tirx_device):
    with held_to_standard(m):
        check_scaled(format, m, n, depth, arch if tirx_device == "cpu" else None, tirx_device)


@pytest.mark.parametrize(
    ("arch", "dtype", "block_a", "block_b"),
    [
        ("sm_90a", torch.float32, (1, 256), (512, 1)),
        ("sm_90a", torch.float32, (64, 64), (32, 8)),
        pytest.param("sm_89", torch.float32, (128, 128), (128, 64), marks=slow),
        pytest.param("sm_120", torch.float32, (1, 128), (128, 128), marks=slow),
        pytest.param("sm_100a", torch.bfloat16, (1, 128), (128, 128), marks=slow),
    ],
)
def test_any_blocks_follow_from_the_shapes(arch, dtype, block_a, block_b):
    a, b = torch.randn(130, 512).to(torch.float8_e5m2), torch.randn(512, 72).to(torch.float8_e4m3fn)
    scale_a, scale_b = (
        torch.randn([-(-size // each) for size, each in zip(x.shape, block, strict=True)]).to(dtype)
        for x, block in ((a, block_a), (b, block_b))
    )
    with held_to_standard():
        actual = k.scaled_gemm(
            a, b, scale_a, scale_b, scale=torch.tensor([2.0]), out_dtype=torch.float32, arch=arch
        )
    close(actual, 2 * dequantised(a, scale_a, block_a), dequantised(b, scale_b, block_b))


@slow
def test_mxfp4():
    a, b = (
        torch.randint(256, (rows, 160), dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for rows in (20, 136)
    )
    scale_a, scale_b = (
        torch.randint(124, 130, (len(x), 10), dtype=torch.uint8).view(torch.float8_e8m0fnu) for x in (a, b)
    )
    for arch in TARGETS[1:]:
        actual = k.scaled_gemm(a, b.T, scale_a, scale_b.T, arch=arch)
        close(actual, dequantised(a, scale_a, (1, 32)), dequantised(b, scale_b, (1, 32)).T)


@pytest.mark.parametrize("format", FORMATS)
def test_quantising_loses_no_more_than_the_format_must(format):
    _, quantise, _, block = FORMATS[format]
    x = uneven(130, 272)
    x[3] = x[128:, :128] = 0
    values, scales = quantise(x)
    padded = torch.nn.functional.pad(x.double(), (0, -272 % block[1], 0, -130 % block[0]))
    largest = padded.view(-1, block[0], scales.shape[1], block[1]).abs().amax((1, 3))
    wanted = {"mxfp8": 2 ** (largest / 448).log2().ceil(), "nvfp4": (largest / 6).to(torch.float8_e4m3fn)}
    torch.testing.assert_close(
        scales.double(), wanted.get(format, largest / 448).double(), rtol=1e-6, atol=1e-37
    )
    unit = dequantised(torch.ones(130, 272), scales, block)
    allowed = (
        torch.maximum(x.abs() / 4, unit / 4)
        if format == "nvfp4"
        else torch.maximum(x.abs() / 16, unit / 1024)
    )
    assert ((dequantised(values, scales, block) - x).abs() <= allowed * 1.001).all()


@pytest.mark.parametrize("format", ["rows", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_so(format, bad):
    quantise, _, block, _ = FORMATS[format]
    x = uneven(2, 256).index_put((torch.tensor(1), torch.tensor(200)), torch.tensor(bad).bfloat16())
    found = dequantised(*quantise(x), block)
    assert found[1, 200].isnan()
    assert found[0].isfinite().all()


def test_quantising_and_multiplying_compile():
    def linear(x, weight, scales):
        a, scale_a = k.quantise_fp8(x + 1)
        return k.scaled_gemm(a, weight.T, scale_a, scales.T)

    args = uneven(20, 256), *k.quantise_fp8(uneven(128, 256), 128)
    for compiled in (
        tc.compile(linear, device="emulator"),
        torch.compile(linear, backend="aot_eager", fullgraph=True),
    ):
        assert torch.equal(compiled(*args), linear(*args))


def check_int4(m, n, depth, group, dtype, has_zeros, arch, device="cpu", **options):
    a, codes = torch.randn(*m, depth).to(dtype), torch.randint(16, (n, depth))
    scales, zeros = torch.rand(depth // group, n).to(dtype).T, (torch.rand(n, depth // group) * 15).to(dtype)
    given = [x.to(device) for x in (a, k.pack_int4(codes), scales, *[zeros] * has_zeros)]
    weight = (codes.to(dtype).view(n, -1, group) - (zeros[..., None] if has_zeros else 8)) * scales[..., None]
    close(k.int4_gemm(*given, arch=arch, **options), a.double(), weight.double().flatten(1).T)
    return given


@pytest.mark.sampled(4)
@each_target
@pytest.mark.parametrize(
    ("m", "dtype", "has_zeros"), [((3,), torch.float16, True), ((2, 100), torch.bfloat16, False)]
)
def test_int4_gemm(arch, m, dtype, has_zeros, monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 4 if has_zeros else 1)
    with held_to_standard(2) as (profiles, kernels):
        check_int4(m, 136, 672, 96, dtype, has_zeros, arch)
    assert "lop3.b32" in kernels[0].ptx
    assert len(profiles) == 1 or arch == "sm_80"


@slow
@pytest.mark.parametrize("seed", range(15))
def test_a_seeded_sweep_of_int4_gemm(seed, tirx_device, monkeypatch):
    pick = random.Random(seed)
    group, processors = pick.choice([32, 64, 128]), pick.choice([2, 132])
    monkeypatch.setattr(launches, "_processors", lambda *_: processors)
    sizes = (pick.choice([1, 16, 50, 130, 400]),), pick.randint(1, 300), group * pick.randint(1, 12), group
    arch = TARGETS[seed % 3] if tirx_device == "cpu" else None
    with held_to_standard(seed):
        check_int4(*sizes, pick.choice([torch.float16, torch.bfloat16]), seed % 2, arch, tirx_device)


@pytest.mark.parametrize("symmetric", [False, True])
def test_quantised_weights_are_within_half_a_step(symmetric):
    weight = torch.randn(8, 64).half().index_fill(0, torch.tensor(2), 0)
    packed, scales, zeros = k.quantise_int4(weight, 32, symmetric)
    found = k.int4_gemm(torch.eye(64).half(), packed, scales, zeros).T
    assert ((found - weight).abs() <= 0.52 * scales.repeat_interleave(32, 1)).all()
    assert scales.max() < (1 if symmetric else 0.5)


def check_grouped(ends, m, n, depth, arch, device="cpu", dtype=torch.bfloat16, transposed=True, **options):
    a, b = torch.randn(m, depth).to(dtype), torch.randn(len(ends), n, depth).to(dtype).mT
    b = b if transposed else b.contiguous()
    given = (x.to(device) for x in (a, b, torch.tensor(ends, dtype=torch.int32)))
    actual, start = k.grouped_gemm(*given, arch=arch, **options), 0
    for end, matrix in zip(ends, b, strict=True):
        end = min(max(end, start), m)
        close(actual[start:end], a[start:end].double(), matrix.double())
        start = end
    assert not actual[start:].any()


@pytest.mark.slow
@each_target
def test_grouped_gemm_with_empty_groups_and_rows_left_over(arch, monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 4)
    with held_to_standard(3) as (profiles, _):
        check_grouped([0, 3, 3, 200, 333, 333], 340, 136, 200, arch)
        check_grouped([-5, 90, 20, 2**31 - 1, 7, 400], 340, 136, 200, arch)
    assert len(profiles) == 2


@slow
@pytest.mark.parametrize("seed", range(15))
def test_a_seeded_sweep_of_grouped_gemm(seed, tirx_device, monkeypatch):
    pick = random.Random(seed)
    m, processors = pick.choice([5, 70, 600]), pick.choice([2, 132])
    monkeypatch.setattr(launches, "_processors", lambda *_: processors)
    ends = sorted(pick.randint(0, m) for _ in range(pick.choice([1, 3, 31, 70])))
    dtype = pick.choice([torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn])
    arch = TARGETS[seed % 3] if tirx_device == "cpu" else None
    with held_to_standard(seed):
        check_grouped(
            ends, m, pick.randint(1, 40) * 8, pick.randint(1, 300), arch, tirx_device, dtype, seed % 2
        )


@slow
@pytest.mark.parametrize(
    "config",
    [
        GemmConfig("wgmma", 64, 128, 4, pingpong=True),
        GemmConfig("wgmma", 64, 16, 4, cluster=2, swap=True),
        GemmConfig("tcgen05", 128, 64, 4, cluster=2, cluster_n=2),
    ],
    ids=str,
)
def test_groups_in_other_schedules(config, monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 4)
    with held_to_standard(1):
        check_grouped(
            [70, 70, 71, 400],
            410,
            200,
            136,
            "sm_90a" if config.template == "wgmma" else "sm_100a",
            config=config,
        )


A8, A = torch.ones(8, 256).to(torch.float8_e4m3fn), torch.ones(8, 256).half()
ONES, PACKED, ENDS = (
    torch.ones(8, 2),
    torch.ones(8, 32, dtype=torch.int32),
    torch.tensor([4, 8], dtype=torch.int32),
)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("scaled_gemm", (A, A.T, ONES, ONES.T), "a is float16"),
        ("scaled_gemm", (A8, A8, ONES, ONES.T), r"b \[K, N\]"),
        ("scaled_gemm", (A8, A8.T, ONES, ONES.T[:, :3]), r"does not cut \[256, 8\]"),
        ("scaled_gemm", (A8, A8.T, ONES[:, 0], ONES.T), "scale_a has shape"),
        ("scaled_gemm", (A8, A8.T, ONES.int(), ONES.T), "scale_a is int32"),
        ("scaled_gemm", (A8, A8.T, 2.0, ONES.T), "scale_a must be a torch tensor"),
        ("int4_gemm", (A, PACKED[:, :16], ONES.half()), r"packed \[N, K / 8\]"),
        ("int4_gemm", (A, PACKED, ONES), "scales is float32"),
        ("int4_gemm", (A, PACKED, A[:, :16]), "a group is a multiple of 32"),
        ("int4_gemm", (A, PACKED, ONES.half(), A), "zeros has shape"),
        ("pack_int4", (PACKED * 16,), "from 0 to 15"),
        ("pack_int4", (A,), "takes integers"),
        ("quantise_int4", (A, 48), "a multiple of 32"),
        ("grouped_gemm", (A, A.T.expand(2, -1, -1), ENDS.long()), "offsets is int64"),
        ("grouped_gemm", (A, A.T.expand(3, -1, -1), ENDS), "offsets has shape"),
        ("grouped_gemm", (A, A.T, ENDS), r"b \[groups, K, N\]"),
        ("grouped_gemm", (A, A.T.expand(2000, -1, -1), ENDS.repeat(1000)), "at most 1024 groups"),
        ("quantise_fp8", (A[:, :8],), "multiple of 16"),
        ("quantise_fp8", (A, 64), "1 or 128 rows"),
        ("quantise_nvfp4", (A, 0.0), "positive number"),
    ],
)
def test_what_they_cannot_do_is_refused_before_any_launch(name, args, message):
    with kernels_used() as used, pytest.raises(tc.LaunchError, match=f"^{name}: .*{message}"):
        getattr(k, name)(*args)
    assert used == []
