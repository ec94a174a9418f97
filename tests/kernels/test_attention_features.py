"""Every kind of attention against float64, over pairs of features, with the sanitizers on."""

import itertools
import math
import random

import pytest
import torch

import tirx_cuda as tc
from scripts.launched import kernels_used
from tests.kernels.attention_reference import assert_right, reference
from tests.kernels.support import held_to_standard
from tirx_cuda.kernels import launches

kernels = tc.kernels
TARGETS = ["sm_80", "sm_90a", "sm_100a"]
each_target = pytest.mark.parametrize("arch", TARGETS)


def ends(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def paged(sequences, page_size, order):
    """A cache in which every slot that no sequence uses holds NaN; and each one's pages."""
    counts = [-(-len(x) // page_size) for x in sequences]
    cache = torch.full((len(order), page_size, *sequences[0].shape[1:]), math.nan)
    for x, pages in zip(sequences, order[: sum(counts)].split(counts), strict=True):
        slots = (pages[:, None] * page_size + torch.arange(page_size)).flatten()[: len(x)]
        cache.flatten(0, 1)[slots] = x.float()
    return cache.to(sequences[0].dtype), counts


def check(
    kind,
    lengths,
    heads=(4, 2),
    sizes=(128, 128),
    dtype=torch.bfloat16,
    cache=None,
    page_size=16,
    device="cpu",
    **options,
):
    """`lengths` are each sequence's queries and keys."""
    torch.manual_seed(len(lengths) + sizes[0])
    q = [(2 * torch.randn(m, heads[0], sizes[0])).to(dtype) for m, _ in lengths]
    k, v = ([torch.randn(n, heads[1], size).to(cache or dtype) for _, n in lengths] for size in sizes)
    qo_indptr = ends([m for m, _ in lengths])
    if kind == "dense":
        args = [torch.stack(x).transpose(1, 2) for x in (q, k, v)]
    elif kind == "ragged":
        tail = [torch.full((3, *x[0].shape[1:]), math.nan).to(x[0].dtype) for x in (k, v)]
        args = [
            torch.cat(q),
            torch.cat([*k, tail[0]]),
            torch.cat([*v, tail[1]]),
            qo_indptr,
            ends(map(len, k)),
        ]
    else:
        order = torch.randperm(sum(n // page_size + 2 for _, n in lengths), dtype=torch.int32)
        (k_cache, counts), (v_cache, _) = paged(k, page_size, order), paged(v, page_size, order)
        last = torch.tensor([(n - 1) % page_size + 1 for _, n in lengths], dtype=torch.int32)
        args = [torch.cat(q), k_cache, v_cache, ends(counts), order, *[last] * (page_size > 1)]
        if kind == "mla":
            args[:3] = *args[0].split([512, 64], 2), *k_cache[:, :, 0].split([512, 64], 2)
            v = [x[..., :512] for x in k]
    given = options | (
        {"qo_indptr": qo_indptr} if kind in ("paged", "mla") and {m for m, _ in lengths} != {1} else {}
    )
    function = kernels.attention if kind == "dense" else getattr(kernels, f"{kind}_attention")
    moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}
    found = function(*(x.to(device) for x in args), **moved)
    found, lse = found if options.get("return_lse") else (found, None)
    mask = options.pop("mask", None)
    for n, (queries, keys) in enumerate(lengths):
        own = [
            x
            if x is None
            else x[n]
            if kind == "dense"
            else x[qo_indptr[n] : qo_indptr[n + 1]].transpose(0, 1)
            for x in (found, lse)
        ]
        shift = keys - queries if kind != "dense" or options.get("causal") == "bottom_right" else 0
        own_mask = None if mask is None else mask.expand(len(lengths), heads[0], queries, keys)[n]
        place = {"batch": n, "first": 0 if kind == "dense" else max(shift, 0)}
        assert_right(
            *own,
            reference(*(x[n].transpose(0, 1) for x in (q, k, v)), shift, mask=own_mask, **place, **options),
        )


SLOPES, DOCUMENTS = torch.linspace(0.01, 0.2, 12), torch.arange(800) // 150


def alibi(score, batch, head, query, key):
    return score - SLOPES[head] * (query - key + batch).abs()


def same_document(batch, head, query, key):
    return (DOCUMENTS[query] == DOCUMENTS[key]) & (key % 7 != head)


FEATURES = {
    "causal": lambda pick, case: {"causal": True},
    "bottom_right": lambda pick, case: {"causal": "bottom_right"},
    "window": lambda pick, case: {"window": pick.choice([1, 40, 200])},
    "softcap": lambda pick, case: {"softcap": pick.choice([2.0, 50.0])},
    "sinks": lambda pick, case: {"sinks": torch.linspace(-2, 6, case["heads"][0])},
    "lse": lambda pick, case: {"return_lse": True},
    "score_mod": lambda pick, case: {"score_mod": alibi},
    "mask_mod": lambda pick, case: {"mask_mod": same_document},
    "fp8": lambda pick, case: {
        "cache": pick.choice([torch.float8_e4m3fn, torch.float8_e5m2]),
        "k_scale": 0.5,
        "v_scale": 3.0,
    },
    "sizes": lambda pick, case: {
        "sizes": pick.choice([(8, 8), (40, 40), (96, 96), (192, 128), (200, 200), (256, 256)])
    },
    "mask": lambda pick, case: {"mask": random_mask(pick, case)},
}


def random_mask(pick, case):
    (queries, keys), count = case["lengths"][0], len(case["lengths"])
    values = torch.randn(
        pick.choice([(queries, keys), (count, 1, 1, keys), (case["heads"][0], queries, keys)]),
        generator=torch.manual_seed(0),
    )
    return pick.choice([values > -0.5, values.where(values > -1, -math.inf).half()])


def pairs():
    """Each pair of features, on the targets in turn. The kind, the lengths and the rest are drawn."""
    for number, (names, arch) in enumerate(itertools.product(itertools.combinations(FEATURES, 2), TARGETS)):
        if (number // 3 + number) % 3 == 0:
            yield pytest.param(names, arch, number, id="-".join([*names, arch]))


@pytest.mark.sampled(28)
@pytest.mark.parametrize(("names", "arch", "seed"), list(pairs()))
def test_a_seeded_sweep_over_pairs_of_features(names, arch, seed, monkeypatch):
    pick = random.Random(seed)
    kind, processors = (
        "dense" if "mask" in names else pick.choice(["dense", "ragged", "paged"]),
        pick.choice([2, 3, 12]),
    )
    monkeypatch.setattr(launches, "_processors", lambda *_: processors)
    queries = pick.choice([[1], [0, 1, 3, 9], [30, 70, 150]])
    lengths = [
        (pick.choice(queries), pick.choice([0, 1, 63, 130, 300, 400])) for _ in range(pick.randint(1, 3))
    ]
    lengths[0] = max(lengths[0][0], 1), max(lengths[0][1], 2)
    case = {
        "lengths": lengths[:1] * len(lengths) if kind == "dense" else lengths,
        "heads": pick.choice([(1, 1), (2, 2), (3, 1), (8, 2), (5, 1)]),
        "sizes": pick.choice([(64, 64), (128, 128)]),
        "dtype": pick.choice([torch.float16, torch.bfloat16]),
        "page_size": pick.choice([1, 3, 16, 200]),
    }
    for name in names:
        case |= FEATURES[name](pick, case)
    with held_to_standard(seed):
        check(kind, **case, arch=arch)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", [*TARGETS, pytest.param("sm_120", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "lengths", [[(1, 70), (1, 0)], pytest.param([(9, 40), (0, 5), (3, 3)], marks=pytest.mark.slow)]
)
def test_latent_attention(arch, lengths, monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 2)
    with held_to_standard(1):
        check(
            "mla",
            lengths,
            (16, 1),
            (576, 576),
            page_size=4,
            causal=True,
            scale=0.05,
            return_lse=True,
            arch=arch,
        )


@pytest.mark.parametrize("kind", ["dense", "ragged", "paged"])
@pytest.mark.gpu
def test_on_a_gpu(kind):
    for lengths in [(1, 3000)] * 3, [(300, 500)] * 2:
        check(kind, lengths, causal="bottom_right", softcap=30.0, return_lse=True, device="cuda")


@pytest.mark.gpu
def test_a_captured_decode_step_reads_new_lengths():
    q, (k, v) = torch.randn(2, 4, 64).half().cuda(), torch.randn(2, 40, 16, 2, 64).half().cuda()
    args, graph = (q, k, v, ends([1, 2]).cuda(), torch.randperm(40).int().cuda()), torch.cuda.CUDAGraph()
    kernels.paged_attention(*args)
    with torch.cuda.graph(graph):
        found = kernels.paged_attention(*args)
    args[3].copy_(ends([30, 7]))
    graph.replay()
    assert torch.equal(found, kernels.paged_attention(*args))


def products(profiles):
    """On tensor cores."""
    return sum(
        n
        for p in profiles
        for op, n in p.opcodes.items()
        if op.startswith(("mma.", "wgmma.mma", "tcgen05.mma"))
    )


@pytest.mark.slow
def test_a_window_skips_most_of_the_work(monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 1)  # so that the estimate follows every tile
    q = torch.empty(1, 1, 8192, 128, dtype=torch.bfloat16, device="meta")
    narrow, full = (
        tc.estimate(kernels.attention, q, q, q, True, window=w, gpu="H100").launches[0].flops
        for w in (512, None)
    )
    assert narrow <= full / 5


@pytest.mark.slow
@each_target
def test_a_mask_function_skips_hidden_tiles_and_leaves_visible_ones_alone(arch, monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 2)
    blocks, config = (
        torch.arange(512) // 128,
        kernels.AttentionConfig(
            "mma" if arch == "sm_80" else "wgmma" if arch == "sm_90a" else "tcgen05", 128, 64
        ),
    )
    counts = []
    for mask_mod in (None, lambda b, h, q, k: blocks[q] == blocks[k]):
        with tc.emulator.record() as profiles:
            check("dense", [(512, 512)], (1, 1), (64, 64), mask_mod=mask_mod, config=config, arch=arch)
        counts.append(products(profiles))
    assert counts[0] == 4 * counts[1]
    assert not any(op.startswith("ld.global") and "64" in op for op in profiles[-1].opcodes)  # of `blocks`


@pytest.mark.sampled(3)
@each_target
def test_a_users_intrinsic_acts_on_the_scores(arch):
    @tc.register_codegen("ptx.clip_score", pure=True)
    def clip(x: tc.f32) -> tc.f32:
        return tc.asm("min.f32 $out, $x, 0f3F000000;")

    q, k, v = torch.randn(3, 1, 2, 70, 64, generator=torch.manual_seed(0)).half()
    with kernels_used() as used:
        found = kernels.attention(q, k, v, score_mod=lambda s, b, h, i, j: clip(s), arch=arch)
    assert_right(found[0], None, reference(q[0], k[0], v[0], 0, score_mod=lambda s, *_: s.clamp(max=0.5)))
    assert "0f3F000000" in used[0].ptx


def test_a_decoded_query_is_at_its_sequences_end():
    (q, k, v), tables = torch.randn(3, 40, 2, 64).half(), (ends([1]), ends([40]))
    found = kernels.ragged_attention(q[:1], k, v, *tables, mask_mod=lambda b, h, query, key: query == key)
    assert torch.equal(found[0], v[39])


def test_a_functions_integers_have_64_bits():
    large = 2**33
    check("dense", [(5, 40)], mask_mod=lambda b, h, i, j: (i * 1103515245 + j * 987654321 + large) % 7 < 4)


def test_a_functions_tensors_and_numbers_are_read_at_each_call():
    bias, factor = torch.randn(40), 2.0

    def score_mod(score, batch, head, query, key):
        return score * factor + bias[key]

    for change in range(3):
        check("dense", [(5, 40)], score_mod=score_mod)
        bias, factor = (bias.neg_(), factor) if change else (torch.randn(40), 0.5)
    bias, (q, k, v) = bias[:39], torch.ones(3, 1, 1, 40, 8).half()
    assert kernels.attention(q, k, v, score_mod=score_mod).isnan().all()


@pytest.mark.sampled(3)
@each_target
def test_a_row_that_a_finite_mask_hides_is_as_in_torch(arch):
    mask = torch.zeros(4, 70).index_fill(0, torch.tensor(1), torch.finfo(torch.float32).min)
    q, k, v = (torch.randn(1, 1, n, 64).half() for n in (4, 70, 70))
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask)
    torch.testing.assert_close(
        kernels.attention(q, k, v, mask=mask, arch=arch).float(), expected, rtol=2e-3, atol=2e-3
    )


@pytest.mark.slow
@each_target
def test_bad_tables_touch_no_other_memory(arch, monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 2)
    q, (k, v) = torch.randn(6, 2, 64).half(), torch.randn(2, 5, 4, 1, 64).half()
    pages = torch.tensor([0, 5, 1, -1, 2**31 - 1, 2, 3], dtype=torch.int32)
    found = kernels.paged_attention(q[:4], k, v, ends([2, 2, 1, 2]), pages, arch=arch)
    assert found.isnan().flatten(1).all(1).tolist() == [True, True, True, False]
    assert torch.equal(found[3:], kernels.paged_attention(q[3:4], k, v, ends([2]), pages[5:], arch=arch))
    wild = torch.tensor([[3, -7, 2**31 - 1, 2], [9, 1, 0, -(2**31)]], dtype=torch.int32)
    for qo_indptr, kv_indptr in wild, wild.flip(0):
        kernels.paged_attention(q, k, v, kv_indptr, pages, kv_indptr[1:], qo_indptr=qo_indptr, arch=arch)
        kernels.ragged_attention(q, k[0], v[0], qo_indptr, kv_indptr, arch=arch)


@pytest.mark.slow
def test_tokens_of_no_sequence_and_sequences_with_no_keys_give_zeros():
    q, tables = torch.randn(9, 2, 64).half(), (ends([4]) + 2, ends([3]))
    found, lse = kernels.ragged_attention(q, q, q, *tables, return_lse=True)
    assert (
        found.flatten(1).any(1).tolist() == (lse[:, 0] > -math.inf).tolist() == [2 <= n < 6 for n in range(9)]
    )
    assert not kernels.ragged_attention(q, q[:0], q[:0], *tables).any()
    cache = torch.empty(0, 4, 2, 64).half()
    assert not kernels.paged_attention(q[:1], cache, cache, ends([0]), ends([])[:0]).any()


@pytest.mark.slow
def test_they_compile_with_both_results():
    def step(q, cache, indptr, indices):
        result, lse = kernels.paged_attention(q * 2, cache, cache, indptr, indices, window=5, return_lse=True)
        return result + 1, lse

    args = torch.randn(2, 2, 64).half(), torch.randn(3, 4, 1, 64).half(), ends([1, 2]), ends([1, 1])
    for compiled in (
        tc.compile(step, device="emulator"),
        torch.compile(step, backend="aot_eager", fullgraph=True),
    ):
        torch.testing.assert_close(compiled(*args), step(*args), rtol=0, atol=0)


Q, CACHE, ENDS = torch.ones(2, 4, 64).half(), torch.ones(3, 4, 2, 64).half(), ends([1, 1])
DENSE = (Q[None],) * 3


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("attention", DENSE, {"window": 0}, "window must be a positive integer"),
        ("attention", DENSE, {"softcap": 0.0}, "softcap must be a positive number"),
        ("attention", DENSE, {"sinks": torch.ones(3)}, "sinks has shape"),
        ("attention", DENSE, {"mask": torch.ones(3, 4)}, "does not broadcast"),
        ("attention", DENSE, {"mask": torch.ones(4, 4).long()}, "mask is int64"),
        ("attention", DENSE, {"causal": "top_left"}, "causal must be"),
        ("attention", DENSE, {"score_mod": 3}, "must be a function"),
        ("attention", DENSE, {"score_mod": lambda b, h, q, k: q}, r"must take \(score, batch"),
        ("attention", DENSE, {"mask_mod": lambda b, h, q, k: q - k}, "must return one bool"),
        ("attention", DENSE, {"score_mod": lambda s, b, h, q, k: s + SLOPES.sum()}, "one score at a time"),
        ("paged_attention", (Q, CACHE, CACHE, ENDS.long(), ENDS), {}, "kv_indptr is int64"),
        ("paged_attention", (Q, CACHE, CACHE, ENDS[:2], ENDS), {}, "kv_indptr has shape"),
        ("paged_attention", (Q, CACHE, CACHE, ENDS, ENDS, ENDS), {}, "kv_last_page_len has shape"),
        ("paged_attention", (Q, Q, Q, ENDS, ENDS), {}, r"must be \[pages, page_size"),
        ("paged_attention", (Q, CACHE, CACHE, ENDS, None), {}, "kv_indices must be a torch tensor"),
        ("ragged_attention", (Q, Q, Q[:1], ENDS, ENDS), {}, "v has shape"),
        ("mla_attention", (Q, Q, Q, Q, ENDS, ENDS), {}, "q_nope has shape"),
    ],
)
def test_what_they_cannot_do_is_refused_before_any_launch(name, args, options, message):
    with kernels_used() as used, pytest.raises(tc.Error, match=message):
        getattr(kernels, name)(*args, **options)
    assert used == []
