"""FlashInfer's rule for a sampler, whose answers are random: their distribution must be the right one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tirx_cuda.workloads.comparison import Verdict
from tirx_cuda.workloads.inputs import Values
from tirx_cuda.workloads.problem import Case
from tirx_cuda.workloads.workload import Dialect

# Token by token, a vocabulary needs far more samples than an emulator can draw, so tokens are grouped by
# rank. With these sizes a right sampler's variation is about 0.05, and 0.15 is seven deviations above that.
SAMPLES, _GROUPS = 400, 8


class _Limits(NamedTuple):
    variation: float
    slack: float  # of probability, about where top_p falls


_OFFICIAL, _STRICT = _Limits(0.2, 5e-2), _Limits(0.15, 1e-3)


def applies(case: Case) -> bool:
    definition = case.definition
    is_sampler = definition.op_type == "sampling" and len(definition.outputs) == 1
    has_known_inputs = {"probs"} <= definition.inputs.keys() <= {"probs", "top_k", "top_p"}
    return case.dialect == Dialect.FLASHINFER and is_sampler and has_known_inputs


def compare(
    name: str, sample: Callable[[], Tensor], inputs: Values, verdict: Verdict, as_library: bool = False
) -> None:
    """`sample` gives one token for each row of `probs`. The error that is recorded is the variation.

    as_library: it must filter as `kernels.sample` does, and not in any of the format's ways.
    """
    ways = (_in_turn,) if as_library else _WAYS
    rows = inputs["probs"].double().cpu().flatten(0, -2)
    samples = torch.stack([sample().flatten().cpu().long() for _ in range(SAMPLES)], 1)
    top_k, top_p = (
        torch.as_tensor(inputs.get(k, v)).expand(len(rows)) for k, v in (("top_k", 0), ("top_p", 1))
    )
    for row, (probs, tokens) in enumerate(zip(rows, samples, strict=True)):
        ranked, order = probs.sort(descending=True)
        k, p = int(top_k[row]), float(top_p[row])
        for limits, faults in ((_OFFICIAL, verdict.complaints), (_STRICT, verdict.objections)):
            variation = min(_variation(ranked, order, tokens, k, p, limits.slack, way) for way in ways)
            if variation > 1:
                rank = order.argsort()[tokens.clamp(0, len(order) - 1)]
                worst = tokens[rank.where((tokens >= 0) & (tokens < len(order)), len(order)).argmax()]
                faults.append(f"{name}[{row}]: drew {int(worst)}, which is filtered out")
                continue
            verdict.absolute = max(verdict.absolute, variation)
            if variation > limits.variation:
                message = f"the distribution's total variation is {variation:.2f}, over {limits.variation}"
                faults.append(f"{name}[{row}]: {message}")
        if verdict.complaints:
            return
    del verdict.objections[1:]


def _variation(
    ranked: Tensor, order: Tensor, tokens: Tensor, top_k: int, top_p: float, slack: float, way: "_Way"
) -> float:
    """Infinite if a token was drawn that this way of filtering drops."""
    widest = way(ranked, top_k, top_p + slack * (top_p > 0))
    least = ranked[widest > 0].min()  # tokens that tie with the last one count
    if not torch.isin(tokens, order[ranked >= least]).all():
        return math.inf
    # Ties have no order, so each token takes the first rank that has its probability.
    first = torch.searchsorted(-ranked, -ranked)
    expected = way(ranked, top_k, top_p)
    group = ((expected.cumsum(0) - expected) * _GROUPS).long().clamp(max=_GROUPS - 1)[first]
    seen = group[order.argsort()[tokens]].bincount(minlength=_GROUPS) / SAMPLES
    return float((seen - group.bincount(expected, _GROUPS)).abs().sum() / 2)


def _in_turn(ranked: Tensor, top_k: int, top_p: float) -> Tensor:
    """As the references: top-k, and then top-p of what is left, which keeps the token that crosses it."""
    kept = ranked.clone()
    if top_k > 0:
        kept[top_k:] = 0
    if top_p < 1:
        kept[1:][kept.cumsum(0)[:-1] / kept.sum() > top_p] = 0
    return kept / kept.sum()


def _jointly(ranked: Tensor, top_k: int, top_p: float) -> Tensor:
    """As FlashInfer-Bench's evaluator: both masks are of the raw probabilities, and top-p of 0 is none."""
    return _in_turn(_in_turn(ranked, 0, top_p if top_p > 0 else 1), top_k, 1)


def _jointly_within(ranked: Tensor, top_k: int, top_p: float) -> Tensor:
    """The same without the token that crosses top-p, which that evaluator drops if it is a large one."""
    count = int((ranked.cumsum(0) <= top_p).sum()) if 0 < top_p < 1 else len(ranked)
    return _in_turn(_in_turn(ranked, max(count, 1), 1), top_k, 1)


_Way = Callable[[Tensor, int, float], Tensor]
_WAYS = (_in_turn, _jointly, _jointly_within)
