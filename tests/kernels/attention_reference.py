"""Attention in float64, one sequence at a time."""

import math

import torch


def reference(q, k, v, shift, causal=False, batch=0, mask=None, first=0, **options):
    """Of [heads, length, head_dim]: the result, its log-sum-exp, and the error to allow.

    That is one rounding of each weight, and one of the result. The two functions count queries from `first`.
    """
    eps, group, get = torch.finfo(q.dtype).eps, len(q) // len(k), options.get
    q, k, v = (x.cpu().double() for x in (q, k, v))
    k, v = (
        (x * (get(name) or 1)).repeat_interleave(group, 0) for x, name in ((k, "k_scale"), (v, "v_scale"))
    )
    scores = q @ k.mT * (get("scale") or q.shape[2] ** -0.5)
    head, query, key = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if cap := get("softcap"):
        scores = cap * (scores / cap).tanh()
    if get("score_mod"):
        scores = get("score_mod")(scores, torch.tensor(batch), head, query + first, key)
    seen = torch.ones_like(key, dtype=torch.bool)
    if mask is not None:
        scores, seen = (scores, mask.cpu()) if mask.dtype == torch.bool else (scores + mask.cpu(), seen)
    if causal or get("window"):
        seen = seen & (key <= query + shift) & (key > query + shift - (get("window") or 2**40))
    if get("mask_mod"):
        seen = seen & get("mask_mod")(torch.tensor(batch), head, query + first, key)
    sinks = torch.full([len(q)], -math.inf) if get("sinks") is None else get("sinks").cpu()
    scores = torch.cat(
        [scores.where(seen, -math.inf), sinks.double().view(-1, 1, 1).expand(*q.shape[:2], 1)], 2
    )
    weights = scores.softmax(2).where(scores.amax(2, True) != -math.inf, 0)[..., :-1]
    return weights @ v, scores.logsumexp(2), 0.5 * eps * (weights @ v.abs() + (weights @ v).abs()) + 2e-5


def assert_right(found, lse, expected):
    result, expected_lse, allowed = expected
    assert found.shape == result.shape
    assert ((found.cpu() - result).abs() <= allowed).all()
    if lse is not None:
        torch.testing.assert_close(lse.cpu(), expected_lse.float(), rtol=1e-5, atol=1e-4)
