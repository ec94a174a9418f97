"""`sample` against a sort."""

import math

import pytest
import torch

import tirx_cuda as tc
from tests.kernels.support import held_to_standard
from tirx_cuda.kernels import sample


def kept(probs, top_k, top_p):
    ranked, order = probs.double().sort(descending=True, stable=True)
    ranked[top_k or len(ranked) :] = 0
    if top_p is not None:
        ranked[1:][ranked.cumsum(0)[:-1] > top_p * ranked.sum()] = 0
    return (ranked / ranked.sum())[order.argsort()]


def chi_squared_holds(tokens, expected):
    counts, possible = tokens.cpu().bincount(minlength=len(expected)), expected > 0
    assert not counts[~possible].any()
    statistic = ((counts - expected * len(tokens)) ** 2 / (expected * len(tokens)))[possible].sum()
    freedom = torch.tensor(max(int(possible.sum()) - 1, 1)).double()
    return torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-4


WEIGHTS = torch.tensor([3, 9, 0, 5, 5, 1, 5, 2, 14, 5, 0, 4.0])


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (4, None), (None, 0.7), (6, 0.8)])
def test_the_distribution(top_k, top_p, tirx_device):
    probs = torch.zeros(1100)
    probs[[0, 1, 2, 3, 5, 130, 512, 513, 700, 1024, 1025, 1099]] = (
        WEIGHTS  # in several threads, and several of one's
    )
    tokens = sample(probs.to(tirx_device).expand(500, -1), top_k, top_p, generator=torch.manual_seed(1))
    assert chi_squared_holds(tokens, kept(probs, top_k, top_p))
    assert not chi_squared_holds(tokens, kept(probs**3, top_k, None) / 2 + kept(probs, top_k, top_p) / 2)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (1, torch.float32),
        (1001, torch.bfloat16),
        (9000, torch.float32),
        pytest.param(270_000, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_no_filtered_token_is_drawn(size, dtype, tirx_device):
    random = torch.randn(size, generator=torch.manual_seed(0)).softmax(0)
    rows = [
        random,
        torch.ones(size),
        torch.arange(size) == size - 1,
        (random * size).round().clamp(min=1) * 1e-40 if dtype == torch.float32 else random,
    ]
    limits = [(1, 1.0), (0, 0.0), (5, 1.0), (0, 0.01), (7, 0.5), (size + 1, 0.3)][:: 1 + 3 * (size > 10**5)]
    probs = torch.stack([row.to(dtype) for row in rows for _ in limits])
    top_k, top_p = (torch.tensor(each * len(rows)) for each in zip(*limits, strict=True))
    with held_to_standard(1):
        tokens = sample(*(x.to(tirx_device) for x in (probs, top_k, top_p)), generator=torch.manual_seed(2))
    for row, k, p, token in zip(probs, top_k.tolist(), top_p.tolist(), tokens.tolist(), strict=True):
        assert token >= 0
        assert kept(row, k, p * (1 + 1e-5))[token] > 0


def test_a_generator_makes_it_reproducible():
    probs, generator = torch.ones(8, 1100), torch.Generator()
    first, second = (sample(probs, generator=generator.manual_seed(3)) for _ in range(2))
    assert torch.equal(first, second)
    assert len(set(first.tolist())) > 4
    assert not torch.equal(first, sample(probs, generator=generator))


def test_a_row_that_is_no_distribution_gives_minus_one():
    probs = torch.zeros(5, 1100)
    probs[1:, 7], probs[1:, 600] = 1, torch.tensor([math.nan, math.inf, -0.5, -0.0])
    assert sample(probs, 5, 0.9).tolist() == [-1, -1, -1, -1, 7]
    assert sample(probs[:0]).shape == (0,)


@pytest.mark.parametrize(("top_k", "top_p"), [(50, None), (None, 0.1), (None, 0.9), (50, 0.9)])
@pytest.mark.slow
def test_a_row_is_read_at_most_four_times_on_average(top_k, top_p):
    probs = torch.randn(4, 65536, generator=torch.manual_seed(0)).softmax(1)
    with tc.emulator.record() as profiles:
        sample(probs, top_k, top_p)
    assert profiles[0].global_bytes_read <= 4 * probs.nbytes


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((WEIGHTS,), "probs has shape"),
        (([0.5],), "must be a torch tensor"),
        ((WEIGHTS[None].long(),), "probs is int64"),
        ((WEIGHTS[None], 0.9), "top_k must be an integer"),
        ((WEIGHTS[None], None, 50), "top_p must be from 0 to 1"),
        ((WEIGHTS[None], None, math.nan), "top_p must be from 0 to 1"),
        ((WEIGHTS[None], torch.ones(2).int()), "top_k has shape"),
    ],
)
def test_what_it_cannot_do_is_refused(args, message):
    with pytest.raises(tc.LaunchError, match=f"^sample: .*{message}"):
        sample(*args)
