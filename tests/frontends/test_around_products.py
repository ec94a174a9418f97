"""What compiled code runs inside a product's kernel: making its operands, and quantising its result."""

import pytest
import torch

import tirx_cuda as tc
from tests.kernels.support import held_to_standard
from tirx_cuda.kernels import GemmConfig

each_target = pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def nibble():
    @tc.register_codegen("ptx.signed_nibble", pure=True)
    def signed_nibble(word: tc.i32, place: tc.i32) -> tc.f32:
        return tc.asm(".reg .s32 n; shl.b32 n, $place, 2; bfe.s32 n, $word, n, 4; cvt.rn.f32.s32 $out, n;")

    return signed_nibble


def small(*shape, dtype=torch.bfloat16):
    """Sums of these are exact."""
    return torch.randint(-2, 3, shape).to(dtype)


@each_target
def test_a_users_intrinsic_makes_the_weights(arch, nibble):
    def linear(x, words, scales, bias):
        codes = nibble(words[..., None], torch.arange(8, dtype=torch.int32))
        weight = (codes.view(*scales.shape, -1) * scales[..., None]).flatten(1).to(x.dtype)
        return (x @ weight.T).float() + bias

    x, words = small(20, 192), torch.randint(-(2**31), 2**31, (136, 24), dtype=torch.int32)
    scales, bias = 2.0 ** torch.randint(-2, 2, (136, 3)), torch.randn(136)
    codes = (words[..., None] >> 4 * torch.arange(8) & 15 ^ 8) - 8
    weight = codes.flatten(1) * scales.double().repeat_interleave(64, 1)
    with held_to_standard(1) as (profiles, _):
        actual = tc.compile(linear, device="emulator", arch=arch)(x, words, scales, bias)
    assert torch.equal(actual, (x.double() @ weight.T).bfloat16().float() + bias)
    assert [profile.global_bytes_written for profile in profiles] == [actual.nbytes]


CASES = {
    "a": lambda x, w: x.relu() @ w,
    "b, with N contiguous": lambda x, w: x @ (w * 2),
    "both": lambda x, w: (x + 1) @ w.abs(),
    "a transposed": lambda x, w: (w - 1).T @ x.T,
    "a part": lambda x, w: (x * x)[8:, 8:] @ w[8:],
    "batches": lambda x, w: (x.view(2, 36, -1) * 2) @ (w[None] + torch.arange(2).to(w)[:, None, None]),
    "a pole past the edge": lambda x, w: (1 / (x.abs().clamp(min=1))) @ w,
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("sm_90a", torch.bfloat16),
        pytest.param("sm_80", torch.float16, marks=pytest.mark.slow),
        pytest.param("sm_100a", torch.float16, marks=pytest.mark.slow),
        pytest.param("sm_90a", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_an_operand_is_never_stored(case, arch, dtype):
    x, w = small(72, 136, dtype=dtype), small(136, 88, dtype=dtype)
    compiled = tc.compile(CASES[case], device="emulator", arch=arch)
    with held_to_standard(2):
        assert torch.equal(compiled(x, w), CASES[case](x.double(), w.double()).to(dtype))
    plan = compiled.plan(x, w)
    assert len(plan.schedule.work_items) == 1
    assert tc.Plan.from_json(plan.to_json()) == plan


def overwrites(x, w):
    y = x * 2
    x.zero_()
    return y @ w


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ((y := x * 2) @ w, y),
        lambda x, w: (y := x * 2) @ y.T,
        lambda x, w: (y := x * 2) @ w + y,
        overwrites,
    ],
)
def test_an_operand_that_is_needed_again_or_too_late_is_stored(function):
    x, w = small(16, 16), small(16, 16)
    expected = function(x.clone(), w)
    torch.testing.assert_close(tc.compile(function, device="emulator")(x, w), expected, rtol=0, atol=0)


def quantised(y, block):
    blocks = y.float().unflatten(-1, (-1, block))
    scales = (blocks.abs().amax(-1) / 6).clamp(min=2**-9).to(torch.float8_e4m3fn)
    scaled = (blocks / scales.float()[..., None]).flatten(-2)
    return tc.ops.pack_fp4(scaled.unflatten(-1, (-1, 8))), scales


@pytest.mark.sampled(3)
@each_target
@pytest.mark.parametrize(
    ("m", "block"),
    [(130, 16), pytest.param(5, 16, marks=pytest.mark.slow), pytest.param(70, 32, marks=pytest.mark.slow)],
)
def test_quantising_a_result_by_blocks_stays_in_its_launch(arch, m, block):
    x, w, bias = small(m, 520), small(160, 520), small(160)
    compiled = tc.compile(
        lambda x, w, b: quantised((x @ w.T + b).relu(), block), device="emulator", arch=arch
    )
    with held_to_standard(3) as (profiles, _):
        words, scales = compiled(x, w, bias)
    assert [profile.global_bytes_written for profile in profiles] == [words.nbytes + scales.nbytes]
    expected = quantised(((x.double() @ w.double().T).bfloat16() + bias).relu(), block)
    assert torch.equal(words, expected[0])
    assert torch.equal(scales.float(), expected[1].float())


@pytest.mark.parametrize(
    ("block", "arch", "config"),
    [
        (2, "sm_80", None),
        (8, "sm_90a", GemmConfig("wgmma", 64, 16, 4, splits=2, swap=True)),
        (32, "sm_90a", GemmConfig("wgmma", 64, 96, 4, pingpong=True)),
        (16, "sm_100a", GemmConfig("tcgen05", 128, 80, 4, cluster=2)),
    ],
)
def test_an_epilogue_may_use_a_few_columns_reduction(block, arch, config):
    centred = tc.epilogue(f"""def centred(accum):
        blocks = reshape(accum, new_shape=(70, -1, {block}))
        return reshape(blocks - reshape(sum(blocks, dim=[2]), new_shape=(70, -1, 1)), new_shape=(70, -1))""")
    x, w = small(70, 264), small(224, 264)
    with held_to_standard() as (profiles, _):
        actual = tc.kernels.gemm(x, w.T, epilogue=centred, out_dtype=torch.float32, arch=arch, config=config)
    blocks = (x.float() @ w.float().T).view(70, -1, block)
    assert torch.equal(actual, (blocks - blocks.sum(2, True)).view(70, -1))
    assert len(profiles) == 1
