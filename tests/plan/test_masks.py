"""The attention kernel masks by itself only if the mask really is causal."""

import itertools

import pytest
import torch

import tirx_cuda as tc
from tirx_cuda.plan import attention

LOWEST = torch.finfo(torch.float16).min


def is_plain(scores_of, queries=9, keys=9):
    q, k, v = (tc.Tensor(torch.zeros(2, 2, n, 64).half(), "emulator") for n in (queries, keys, keys))
    row, column = (tc.Tensor.arange(n, device="emulator") for n in (queries, keys))
    plan = (scores_of(q @ k.mT, row[:, None], column).softmax(-1) @ v).plan()
    assert plan.schedule.work_items[-1].kind == "flash_attention"
    return not attention.match(plan._graph, plan._tasks[-1].root).rewrite


def filled(scores, above, value):
    return scores.masked_fill(above, value)


def added(scores, above, value):
    return scores + tc.Tensor.zeros((), dtype="float16", device="emulator").masked_fill(above, value)


@pytest.mark.parametrize("mask", [filled, added])
@pytest.mark.parametrize(
    ("value", "before", "after", "fuses"),
    [
        (LOWEST, 1, 0.125, True),
        (LOWEST, 1e-5, 1, True),
        (-torch.inf, 1, 1e-5, True),
        (LOWEST, 1, 1e-5, False),
        (LOWEST, 100, 1e-3, False),
        (-100, 1, 1, False),
    ],
)
def test_a_finite_mask_must_stay_far_below_the_scores(mask, value, before, after, fuses):
    assert is_plain(lambda scores, row, column: mask(scores * before, column > row, value) * after) == fuses


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (4, 9), (9, 4)])
def test_masks_that_are_nearly_causal(queries, keys):
    rules = [
        lambda i, j, n: j > i + n,
        lambda i, j, n: j - n - 1 >= i,
        lambda i, j, n: ~(j + n <= i),
        lambda i, j, n: i > j + n,
        lambda i, j, n: j > i + i + n,
        lambda i, j, n: (j > i) & (j > n + 2),
        lambda i, j, n: (j > i) | (j < n),
    ]
    causal, fused = torch.ones(queries, keys).triu(1).bool(), 0
    for rule, n in itertools.product(rules, (0, 1, -1)):  # a plan for 0 must not serve the others
        if is_plain(lambda x, i, j: x.masked_fill(rule(i, j, n), -torch.inf), queries, keys):  # noqa: B023
            assert rule(torch.arange(queries)[:, None], torch.arange(keys), n).equal(causal)
            fused += 1
    assert fused >= 3
