"""`attention` against float64, with the sanitizers on."""

import random

import pytest
import torch

import tirx_cuda as tc
from scripts.launched import kernels_used
from tests.kernels.support import ARCHS, held_to_standard
from tirx_cuda.arch import get_arch
from tirx_cuda.kernels import AttentionConfig, attention
from tirx_cuda.kernels.flash import config

both = pytest.mark.parametrize("arch", ["sm_80", "sm_90a", pytest.param("sm_100a", marks=pytest.mark.slow)])


def inputs(queries, keys, head_dim=128, heads=(2, 1), batch=1, dtype=torch.bfloat16, device="cpu"):
    torch.manual_seed(queries + keys)
    shapes = [(batch, heads[0], queries, head_dim), *[(batch, heads[1], keys, head_dim)] * 2]
    return [
        (torch.randn(shape) * size).to(device, dtype) for shape, size in zip(shapes, (3, 1, 1), strict=True)
    ]


def check(q, k, v, causal=False, **options):
    """Within one rounding of each weight, and one of the result."""
    actual = attention(q, k, v, causal, **options)
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q.double() @ k.mT * options.get("scale", q.shape[3] ** -0.5)
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(1)
    weights = scores.softmax(-1)
    allowed = 0.5 * torch.finfo(q.dtype).eps * (weights @ v.abs() + (weights @ v).abs()) + 2e-5
    assert (actual.shape, actual.dtype) == (q.shape, q.dtype)
    assert ((actual - weights @ v).abs() <= allowed).all()
    return actual


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("head_dim", "dtype", "causal"), [(64, torch.float16, False), (128, torch.bfloat16, True)]
)
@pytest.mark.slow
def test_every_architecture(arch, causal, head_dim, dtype):
    with held_to_standard() as (_, kernels):
        check(*inputs(150, 270, head_dim, (1, 1), dtype=dtype), causal, arch=arch)
    assert {"sm_90a": " HGMMA", "sm_100a": " UTCHMMA"}.get(arch, " HMMA") in kernels[0].sass


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_hoppers_softmax_runs_during_the_product_with_the_values(head_dim):
    q = torch.empty(8, 32, 1024, head_dim, dtype=torch.bfloat16, device="meta")
    with kernels_used() as used:
        tc.estimate(attention, q, q, q, True, gpu="H100")
    _, after_scores = used[0].sass.split("WARPGROUP.DEPBAR.LE gsb0, 0x1")
    during, _ = after_scores.split("WARPGROUP.DEPBAR.LE gsb0, 0x0", 1)
    weights = used[0].sass.count("MUFU.EX2") // 2 - 2  # not the first tile's, nor the factors of its two rows
    assert during.count("MUFU.EX2") >= weights


def sweep():
    generator = random.Random(5)
    edges = [1, 2, 63, 64, 65, 127, 128, 129, 256, 385, 700]
    for seed in range(24):
        heads = generator.choice([(1, 1), (2, 2), (4, 2), (3, 1)])
        lengths = (generator.choice(edges[:-1]), generator.choice(edges))
        yield (
            *lengths,
            generator.choice([64, 128]),
            heads,
            generator.choice([1, 2]),
            generator.random() < 0.5,
            seed,
        )


@pytest.mark.sampled(13)
@pytest.mark.parametrize(("queries", "keys", "head_dim", "heads", "batch", "causal", "seed"), list(sweep()))
def test_a_seeded_sweep(queries, keys, head_dim, heads, batch, causal, seed, tirx_device):
    q, k, v = inputs(
        queries, keys, head_dim, heads, batch, torch.bfloat16 if seed % 3 else torch.float16, tirx_device
    )
    with held_to_standard(seed):
        check(q, k, v, causal, arch=None if q.is_cuda else ["sm_80", "sm_90a"][seed % 2])


@pytest.mark.parametrize(
    "chosen",
    config.candidates(config.Problem(1, 18, None, 128, 128, True, get_arch("sm_90a"), 132)),
    ids=str,
)
@pytest.mark.slow
def test_every_candidate_of_the_autotuner(chosen):
    with held_to_standard(seed=2):
        check(*inputs(9, 650), config=chosen, arch="sm_90a")


@pytest.mark.slow
@both
def test_one_query_against_a_long_cache(arch):
    q, k, v = inputs(1, 5000, heads=(8, 2))
    with held_to_standard() as (profiles, _):
        check(q, k, v, arch=arch)
    assert profiles[0].grid[0] > 20  # the keys are split
    assert profiles[0].global_bytes_read < 1.02 * (k.nbytes + v.nbytes)  # and read once for four heads


def test_causal_attention_skips_masked_tiles():
    with tc.emulator.record() as profiles:
        for causal in (True, False):
            check(*inputs(512, 512, 64, (1, 1)), causal, config=AttentionConfig("mma", 128, 64))
    causal, full = (
        sum(n for op, n in p.opcodes.items() if "mma.sync" in op or "mma_async" in op) for p in profiles
    )
    assert causal * 16 == full * 10  # of 4 x 4 square tiles, those on and under the diagonal


@pytest.mark.slow
@both
def test_views_are_read_in_place(arch):
    fused = torch.randn(2, 300, 3, 2, 64).half()  # [batch, length, qkv, heads, head_dim]
    fused[:, 200:] = torch.nan  # a cache that is not yet full
    q, k, v = fused[:, :200].permute(2, 0, 3, 1, 4)
    with torch.profiler.profile() as ops:
        attention(q, k, v, True, arch=arch)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in ops.events()}
    expected = check(q, k, v, True, arch=arch, scale=0.3)
    assert torch.equal(attention(q, k, v, True, arch=arch, scale=0.3, out=q), expected)
    check(q, k[:, :1].expand(k.shape), v.mT.contiguous().mT, arch=arch)


@pytest.mark.sampled(6)
@both
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (3, 900), (1, 900)])
def test_a_transposed_out_is_written_in_place(arch, queries, keys):
    q, (k, v) = torch.randn(2, 4, queries, 64).half(), torch.randn(2, 2, 2, keys, 64).half()
    memory = torch.full((2, queries, 5, 64), 7.0).half()
    out = memory[:, :, :4].transpose(1, 2)
    with torch.profiler.profile() as ops:
        attention(q, k, v, arch=arch, out=out)
    assert "aten::copy_" not in {event.name for event in ops.events()}
    assert torch.equal(out, check(q, k, v, arch=arch))
    assert (memory[:, :, 4] == 7).all()


@both
def test_large_scores_and_a_maximum_that_keeps_growing(arch):
    q, k, v = inputs(70, 400, 64, (1, 1))
    check(q * 30, k, v, arch=arch)
    for ramp in (torch.linspace(0, 4, 400), torch.linspace(4, 0, 400)):
        check(q.abs(), (k.abs() * ramp[:, None]).bfloat16(), v, arch=arch)


@both
def test_nan_reaches_only_the_queries_that_see_it(arch):
    q, k, v = inputs(200, 200, 64, (1, 1))
    k[0, 0, 150, 3] = torch.nan
    assert (
        attention(q, k, v, True, arch=arch).isnan().all(-1).flatten().tolist() == [False] * 150 + [True] * 50
    )


@both
def test_causal_prefill_ignores_the_unwritten_part_of_a_cache(arch):
    q, k, v = inputs(70, 200, 64, (1, 1))
    expected = check(q, k, v, True, arch=arch)
    k[:, :, 70:] = v[:, :, 70:] = torch.nan
    assert torch.equal(attention(q, k, v, True, arch=arch), expected)


def test_empty_inputs():
    assert attention(*inputs(0, 5)).shape == (1, 2, 0, 128)
    assert not attention(*inputs(3, 0)).any()


Q = torch.ones(1, 4, 8, 64).half()


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((Q.float(),) * 3, {}, "q is float32"),
        ((Q, Q.bfloat16(), Q), {}, "k is bfloat16"),
        ((Q[0],) * 3, {}, r"must be \[batch, heads"),
        ((Q[..., :36],) * 3, {}, "head_dim is 36"),
        ((Q, Q[:, :3], Q[:, :3]), {}, "not a multiple of k's 3"),
        ((Q, Q, Q[:, :, :4]), {}, "v has shape"),
        ((Q, Q.expand(2, 4, 8, 64), Q), {}, "k has shape"),
        ((Q,) * 3, {"arch": "sm_75"}, "needs sm_80"),
        ((Q,) * 3, {"scale": -1}, "positive number"),
        ((Q, Q, Q, Q), {}, "causal must be"),
        ((Q,) * 3, {"config": AttentionConfig("wgmma", 128, 128), "arch": "sm_80"}, "must be one of"),
        ((Q, Q, Q), {"config": AttentionConfig("mma", 64, 64, splits=65)}, "splits must be"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_launch(args, options, message):
    with kernels_used() as used, pytest.raises(tc.Error, match=f"^attention: .*{message}"):
        attention(*args, **options)
    assert used == []
