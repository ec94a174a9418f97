"""Inputs that random numbers will not do for: tables, routes, and what keeps a recurrence from growing."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tirx_cuda.workloads.trace import Failure, Status

Drawn = dict[str, Tensor]


def _lengths(total: int, most: Tensor, what: str) -> Tensor:
    """At random, each from 1 to its `most`, with that total."""
    if not len(most) <= total <= most.sum():
        reason = (
            f"{total} {what} do not make {len(most)} sequences that each have some, and a key for each query"
        )
        raise Failure(Status.INVALID_REFERENCE, f"{reason}; choose other sizes with --axis")
    spare = (most - 1).cumsum(0)
    places = torch.randperm(int(spare[-1]) if len(most) else 0)[: total - len(most)]
    return 1 + torch.searchsorted(spare, places, right=True).bincount(minlength=len(most))


def _shared_out(total: int, count: int, what: str) -> Tensor:
    """Between random cuts, so that some are far longer than others."""
    if not 0 < count <= total:
        _lengths(total, torch.ones(max(count, 0), dtype=torch.long), what)
    cuts = torch.randperm(max(total - 1, 0))[: count - 1].sort().values + 1
    return F.pad(F.pad(cuts, (1, 0)), (0, 1), value=total).diff()[:count]


def _ends(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def _distinct(count: int, among: int) -> Tensor:
    """As far as there are enough."""
    return torch.randperm(max(count, among))[:count] % max(among, 1)


def ragged(q: Tensor, k: Tensor, kv_indptr: Tensor) -> Drawn:
    keys = _shared_out(len(k), len(kv_indptr) - 1, "keys")
    return {"kv_indptr": _ends(keys), "qo_indptr": _ends(_lengths(len(q), keys, "queries"))}


def pages(
    kv_indptr: Tensor, kv_indices: Tensor, kv_last_page_len: Tensor | None = None, **others: Any
) -> Drawn:
    q, cache = (others["q"], others["k_cache"]) if "q" in others else (others["q_nope"], others["ckv_cache"])
    counts, size = _shared_out(len(kv_indices), len(kv_indptr) - 1, "pages"), cache.shape[1]
    queries = _lengths(len(q), counts * size, "queries") if "qo_indptr" in others else torch.ones_like(counts)
    drawn = {
        "kv_indptr": _ends(counts),
        "kv_indices": _distinct(len(kv_indices), len(cache)),
        "qo_indptr": _ends(queries),
    }
    if kv_last_page_len is not None:
        last = torch.randint(1, size + 1, counts.shape).maximum(queries - (counts - 1) * size)
        drawn["kv_last_page_len"] = F.pad(last, (0, len(kv_last_page_len) - len(last)), value=size)
    return drawn


def routes(
    gemm1_weights: Tensor, routing_logits: Tensor | None = None, topk_ids: Tensor | None = None
) -> Drawn:
    """No two logits of a token are equal, since `torch.topk` may then choose either."""
    if routing_logits is not None:
        count = routing_logits.shape[1]
        return {
            "routing_logits": (torch.rand(routing_logits.shape).argsort() - count // 2)
            * 2.0 ** -round(math.log2(count / 4))
        }
    if topk_ids is None:
        return {}
    experts = torch.rand(len(topk_ids), max(len(gemm1_weights), topk_ids.shape[1])).argsort()[
        :, : topk_ids.shape[1]
    ]
    return {"topk_ids": experts << 16 | torch.randn(topk_ids.shape).softmax(1).bfloat16().view(torch.int16)}


def delta_rule(k: Tensor, cu_seqlens: Tensor | None = None, initial_state: Tensor | None = None) -> Drawn:
    """With longer keys than a model's unit vectors, the state overflows within a few tokens."""
    drawn = {"k": F.normalize(k.float(), dim=-1)}
    if cu_seqlens is not None:
        drawn["cu_seqlens"] = _ends(_shared_out(len(k), len(cu_seqlens) - 1, "tokens"))
    if initial_state is not None:
        drawn["initial_state_indices"] = _distinct(len(k), len(initial_state))
    return drawn


def mamba(state: Tensor, x: Tensor, A: Tensor) -> Drawn:
    return {"A": -A.abs(), "state_batch_indices": _distinct(len(x), len(state))}
