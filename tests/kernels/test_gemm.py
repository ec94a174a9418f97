"""`gemm` against float64, with the sanitizers on."""

import random

import numpy as np
import pytest
import torch

import tirx_cuda as tc
from scripts.launched import kernels_used
from tests.kernels.support import ARCHS, held_to_standard
from tirx_cuda.arch import get_arch
from tirx_cuda.kernels import GemmConfig, gemm, launches
from tirx_cuda.kernels.matmul import choice, config

DTYPES = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "tf32": torch.float32,
    "s8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2,
}  # fmt: skip
both = pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])


def matrix(*shape, kind="bf16", transposed=False, device="cpu"):
    values = torch.randn(*shape[:-2], *shape[-2:][:: -1 if transposed else 1])
    values = (values * 50).clamp(-128, 127) if kind == "s8" else values
    values = values.to(DTYPES[kind]).to(device)
    return values.mT if transposed else values


def check(a, b, **options):
    """Within the output's rounding, plus what float32 sums (or TF32 inputs) may lose."""
    actual = gemm(a, b, **options)
    scale = (
        torch.as_tensor(options.get("scale_a", 1)).double()
        * torch.as_tensor(options.get("scale_b", 1)).double()
    )
    expected, size = a.double() @ b.double() * scale, a.double().abs() @ b.double().abs() * scale.abs()
    assert actual.shape == expected.shape
    if actual.dtype == torch.int32:
        assert torch.equal(actual.double(), expected)
    else:
        is_coarse = options.get("tf32") or (a.is_cuda and a.itemsize == 1)
        allowed = (
            0.5 * torch.finfo(actual.dtype).eps * expected.abs() + (2**-9 if is_coarse else 2**-19) * size
        )
        assert ((actual.double() - expected).abs() <= allowed + 1e-7).all()
    return actual


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def small_gpu(monkeypatch):
    """With 4 SMs, a small problem gets the tiles and the persistent loop of a large one."""
    monkeypatch.setattr(launches, "_processors", lambda *_: 4)


@both
def test_a_tiny_product(arch):
    a, b = torch.tensor([[1.5, -2]]).bfloat16(), torch.tensor([[4], [0.5]]).bfloat16()
    assert gemm(a, b, arch=arch).tolist() == [[5.0]]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("kind", ["bf16", "f32", "tf32", "s8", "e4m3"])
@pytest.mark.usefixtures("small_gpu")
@pytest.mark.slow
def test_every_type_on_every_architecture(kind, arch):
    with held_to_standard() as (_, kernels):
        check(
            matrix(136, 304, kind=kind),
            matrix(304, 264, kind=kind, transposed=True),
            arch=arch,
            tf32=kind == "tf32",
        )
    letter = {"s8": "I", "e4m3": "Q" if arch in ("sm_89", "sm_90a", "sm_100a", "sm_120") else "H"}.get(
        kind, "H"
    )
    mnemonic = {"sm_90a": "{}GMMA", "sm_100a": "UTC{}MMA"}.get(arch, "{}MMA").format(letter)
    assert ("MMA." not in kernels[-1].sass) if kind == "f32" else (mnemonic in kernels[-1].sass)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("transposed_b", [False, True])
@pytest.mark.parametrize("transposed_a", [False, True])
@both
@pytest.mark.usefixtures("small_gpu")
def test_halves_are_read_in_place_in_any_layout(arch, transposed_a, transposed_b):
    a, b = matrix(264, 200, transposed=transposed_a), matrix(200, 328, transposed=transposed_b)
    with held_to_standard(seed=1) as (profiles, _):
        check(a, b, arch=arch)
    assert len(profiles) == 1


def sweep():
    generator = random.Random(4)
    for case in range(28):
        m = generator.choice([1, 2, 16, 17, 64, generator.randint(65, 300), generator.randint(65, 300)])
        n, k = (generator.randint(1, top) * generator.choice([1, 8, 16]) for top in (24, 40))
        layouts = (generator.random() < 0.5, generator.random() < 0.5)
        yield list(DTYPES)[case % 7], generator.choice([(), (), (2,)]), m, n, k, *layouts, case


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    ("kind", "batch", "m", "n", "k", "transposed_a", "transposed_b", "seed"), list(sweep())
)
def test_a_seeded_sweep(kind, batch, m, n, k, transposed_a, transposed_b, seed, tirx_device):
    a = matrix(*batch, m, k, kind=kind, transposed=transposed_a, device=tirx_device)
    b = matrix(*batch, k, n, kind=kind, transposed=transposed_b, device=tirx_device)
    with held_to_standard(seed):
        check(
            a,
            b,
            tf32=kind == "tf32",
            arch=None if a.is_cuda else ["sm_90a", "sm_80", "sm_90a", "sm_89"][seed // 7],
        )


def every_candidate():
    problem = config.Problem(1, 64, 256, 16, "f16", get_arch("sm_80"), (108,))
    return choice.candidates(problem)


@pytest.mark.parametrize("chosen", every_candidate(), ids=str)
@pytest.mark.slow
def test_every_candidate_of_the_autotuner(chosen):
    a, b = matrix(136, 600, kind="f16"), matrix(600, 72, kind="f16", transposed=chosen.stages % 4 == 0)
    with held_to_standard(seed=chosen.stages):
        check(a, b, arch="sm_80", config=chosen)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bf16", "e4m3"])
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.usefixtures("small_gpu")
def test_persistent_blocks_take_many_tiles(kind, seed):
    """Two clusters share 20 tiles or more, in two groups of rows, so the ring wraps between tiles."""
    with held_to_standard(seed) as (profiles, kernels):
        a, b = matrix(2400, 144, kind=kind), matrix(144, 264, kind=kind, transposed=True)
        check(a, b, arch="sm_90a", config=GemmConfig("wgmma", 128, 256, 4, cluster=2))
    assert profiles[0].grid == (4, 1, 1)
    for feature in ("multicast::cluster", "global.shared::cta.bulk_group", "wgmma.mma_async"):
        assert any(feature in opcode for opcode in profiles[0].opcodes)
    assert kernels[0].sass.count("USETMAXREG") == 2


@pytest.mark.parametrize("kind", ["bf16", "s8", "f32"])
@pytest.mark.parametrize("m", [1, 64])
def test_few_rows_split_k_and_read_b_once(m, kind):
    a, b = matrix(m, 2064, kind=kind), matrix(2064, 130, kind=kind, transposed=True)
    with held_to_standard() as (profiles, _):
        check(a, b)
    assert profiles[0].grid[0] > 2
    assert profiles[0].global_bytes_read < b.nbytes + 9 * a.nbytes or m > 1


def test_more_splits_than_tiles_of_k():
    check(matrix(3, 72), matrix(72, 8), config=GemmConfig("mma", 16, 128, 4, splits=5))


@pytest.mark.parametrize(("arch", "template"), [("sm_80", "mma"), ("sm_90a", "wgmma")])
def test_m_n_and_k_do_not_recompile(arch, template):
    with kernels_used() as used:
        for m, n, k in [(65, 264, 64), (300, 512, 8), (129, 200, 136)]:
            check(matrix(m, k), matrix(k, n), arch=arch, config=GemmConfig(template, 64, 128, 3))
    assert len(set(used)) == 1


@pytest.mark.parametrize(("arch", "m"), [("sm_80", 70), ("sm_89", 70), ("sm_90a", 70), ("sm_90a", 5)])
def test_fp8_with_scales(arch, m):
    a, b = matrix(2, m, 1040, kind="e4m3"), matrix(1040, 40, kind="e5m2", transposed=True)
    with held_to_standard():
        assert (
            check(a, b, scale_a=torch.rand(2, m, 1), scale_b=torch.rand(1, 40).half(), arch=arch).dtype
            == torch.bfloat16
        )
        check(a, b, scale_a=0.25, scale_b=torch.tensor(3.0), out_dtype=torch.float32, arch=arch)


@pytest.mark.parametrize("shape", [(3, 1, 1), (70, 1), (3, 70, 1), (1, 40)])
def test_a_broadcast_scale_is_never_expanded(shape):
    scale, spans = torch.rand(shape), []
    with kernels_used(lambda args: spans.extend(a for a in args if torch.is_tensor(a))):
        check(matrix(3, 70, 32), matrix(32, 40), scale_a=scale, arch="sm_80")
    assert spans[-1].untyped_storage().nbytes() == scale.nbytes


def test_fp8_sums_are_kept_in_float32():
    """With the hardware's own short sums, 4096 small terms on top of a large one would be lost."""
    a = torch.full((65, 4096), 2.0**-4).index_fill(1, torch.tensor([0]), 256).to(torch.float8_e4m3fn)
    with tc.emulator.options(exact=True):
        out = gemm(a, a[:8].T, out_dtype=torch.float32, arch="sm_90a")
    assert (out - (256**2 + 4095 / 256)).abs().max() <= 128 / 256  # only the first tile's terms


@pytest.mark.slow
@both
def test_int8_results(arch):
    a, b = matrix(70, 48, kind="s8"), matrix(48, 24, kind="s8")
    assert check(a, b, arch=arch).dtype == torch.int32
    assert check(a, b, scale_a=torch.rand(70, 1), arch=arch).dtype == torch.float32
    check(a, b, out_dtype=torch.bfloat16, arch=arch)


@both
def test_float32_stays_float32(arch):
    a = torch.full((70, 8), 1 + 2.0**-20)
    assert torch.equal(gemm(a, torch.eye(8), arch=arch), a)
    assert gemm(a, torch.eye(8), arch=arch, tf32=True).unique() == 1
    rounded = gemm(torch.full((70, 8), 1 + 0.75 * 2.0**-10), torch.eye(8), arch=arch, tf32=True)
    assert rounded.unique() == (1 if arch == "sm_90a" else 1 + 2.0**-10)  # wgmma truncates


@both
@pytest.mark.parametrize(
    ("left", "right"),
    [((40,), (40,)), ((40,), (2, 40, 8)), ((2, 70, 40), (40,)), ((3, 30, 40), (40, 8)),
     ((70, 40), (3, 40, 8)), ((2, 1, 70, 40), (3, 40, 8)),
     ((0, 40), (40, 8)), ((5, 0), (0, 8)), ((0, 5, 40), (40, 8))],
)  # fmt: skip
def test_shapes_broadcast_as_in_torch(arch, left, right):
    check(torch.randn(left).bfloat16(), torch.randn(right).bfloat16(), arch=arch)


@pytest.mark.slow
@both
def test_views_and_out(arch):
    big = matrix(200, 200)
    big[:, 192:] = big[192:] = torch.nan  # just past the views' edges
    check(big[:192, :192], big[:192, 8:88], arch=arch)
    check(big[1:100, 3:80], big[:154:2, 5:190:3], arch=arch)
    check(big[:1, :64].expand(70, 64), big[:64, :1].expand(64, 9), arch=arch)
    a, b = big[:72, :72].clone().requires_grad_(), big[72:144, :72].clone()
    canvas = torch.zeros(72 * 73 + 1).bfloat16()
    for out in (canvas[1:-72].view(72, 72), canvas[:-1].view(73, 72)[1:].T):
        assert check(a, b, out=out, arch=arch) is out
    assert canvas[0] == canvas[-1] == 0
    assert torch.equal(gemm(a, b, out=b, arch=arch), out)


@both
def test_offsets_past_2_31_elements(arch):
    a = torch.from_numpy(np.zeros((66, 2**25 + 2**20), np.float16))[:, :64]  # otherwise never touched
    check(a.copy_(matrix(66, 64)), matrix(64, 8, kind="f16"), arch=arch)


A = torch.ones(8, 8).half()


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, A[:4], {}, r"cannot multiply shapes \(8, 8\) and \(4, 8\)"),
        (A.expand(2, 8, 8), A.expand(3, 8, 8), {}, "cannot multiply"),
        (A[0, 0], A, {}, "at least one dimension"),
        (A, A.bfloat16(), {}, "b is bfloat16; it must be float16"),
        (A.double(), A.double(), {}, "a is float64"),
        (A, torch._neg_view(A), {}, "b.resolve_neg"),
        (A, A, {"out": A.clone().as_strided((8, 8), (4, 1))}, "overlap"),
        (A, None, {}, "b must be a torch tensor"),
        (A, A, {"arch": "sm_75"}, "needs sm_80 or later"),
        (A, A, {"out_dtype": torch.int32}, "must be one of float32"),
        (A, A, {"out": A[:4]}, "out has shape"),
        (A, A, {"out": A.float(), "out_dtype": torch.float16}, "out is float32"),
        (A, A, {"scale_a": "2"}, "scale_a must be a torch tensor"),
        (A, A, {"scale_a": torch.ones(8)}, "would scale columns"),
        (A, A, {"scale_b": torch.ones(3)}, "does not broadcast"),
        (A, A, {"bias": A}, "no argument 'bias', and no epilogue"),
        (A, A, {"epilogue": lambda accum: accum}, "must come from tc.epilogue"),
        (A, A, {"out_dtype": {"D": torch.float32}}, "must be one of float32"),
        (A, A, {"config": "fast"}, "not of type GemmConfig"),
        (A, A, {"config": GemmConfig("wgmma", 128, 128, 4), "arch": "sm_80"}, "template must be mma"),
        (A, A, {"config": GemmConfig("mma", 128, 256, 3), "arch": "sm_89"}, "bytes of shared memory"),
        (A, A, {"config": GemmConfig("mma", 100, 128, 3)}, "block_m must be"),
        (A[:1].expand(2**30 + 1, 8), A[:, :1], {}, "at most"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_launch(a, b, options, message):
    with kernels_used() as used, pytest.raises(tc.Error, match=f"^gemm: .*{message}"):
        gemm(a, b, **options)
    assert used == []


def schedules():
    """Any that `why_not` allows must be right, whether or not the default would take it."""
    pick, found = random.Random(5), 0
    while found < 44:
        arch, template = pick.choice([("sm_90a", "wgmma"), ("sm_100a", "tcgen05")])
        kind = pick.choice(["bf16", "bf16", "f16", "tf32", "s8", "e4m3"])
        shape = pick.choice([64, 128, 192, 256]), 16 * pick.randint(1, 16), pick.randint(2, 5)
        cluster = pick.choice([1, 2, 2, 4]), pick.choice([1, 1, 1, 2, 3, 8]), pick.choice([1, 1, 2, 4])
        chosen = GemmConfig(template, *shape, *cluster, pick.random() < 0.3, pick.random() < 0.3)
        problem = config.Problem(1, 1, 1, 1, kind, get_arch(arch), (), epilogue=int(kind == "s8"))
        if not config.why_not(chosen, problem):
            found += 1
            yield pytest.param(arch, kind, chosen, found, marks=[pytest.mark.slow] * (found > 8))


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("arch", "kind", "chosen", "seed"), list(schedules()), ids=str)
@pytest.mark.usefixtures("small_gpu")
def test_a_seeded_sweep_of_schedules(arch, kind, chosen, seed):
    pick = random.Random(seed)
    batch, (m, n, k) = pick.choice([(), (), (2,)]), (8 * pick.randint(1, top) for top in (60, 60, 80))
    a, b = (matrix(*batch, *shape, kind=kind, transposed=pick.random() < 0.5) for shape in ((m, k), (k, n)))
    with held_to_standard(seed):
        check(a, b, arch=arch, config=chosen, tf32=kind == "tf32")
    if chosen.splits > 1 and arch == "sm_90a":  # Blackwell adds splits alike, but has no exact model
        results = []
        for order in seed, seed + 1:  # unless it is exact, the emulator's own products depend on the order
            with tc.emulator.options(seed=order, exact=True):
                results.append(
                    gemm(a[..., :72, :], b[..., :200], arch=arch, config=chosen, tf32=kind == "tf32")
                )
        assert torch.equal(*results)


@pytest.mark.parametrize("gpu", ["H100", "B200"])
def test_few_tiles_still_fill_the_gpu(gpu):
    a, b = (torch.empty(rows, 8192, dtype=torch.bfloat16, device="meta") for rows in (128, 1024))
    (launch,) = tc.estimate(gemm, a, b.T, gpu=gpu).launches
    assert launch.blocks >= 90
    assert launch.waves <= 1
    assert 0.8 * launch.flops <= 2 * 128 * 1024 * 8192 or gpu == "B200"


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_no_division_and_no_load_before_the_previous_launch_has_ended(arch):
    with kernels_used() as used:
        check(matrix(2, 200, 64), matrix(2, 64, 128), scale_b=torch.tensor(2.0), arch=arch)
    before, _, after = used[0].sass.partition("ACQBULK")
    assert "UTMACCTL.PF" in before
    assert not any(name in before for name in ("LDG", "UTMALDG"))
    assert "LDG" in after
    assert not any(name in used[0].ptx for name in ("div.", "rem."))
    assert "tirx.use_programtic_dependent_launch" in str(used[0]._program.cuda_module)
