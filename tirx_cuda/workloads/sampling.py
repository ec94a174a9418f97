"""FlashInfer's rule for a sampler, whose answers are random: their distribution must be the right one."""

from collections.abc import Callable

import torch
from torch import Tensor

from tirx_cuda.workloads.comparison import Verdict
from tirx_cuda.workloads.inputs import Values
from tirx_cuda.workloads.problem import Case
from tirx_cuda.workloads.workload import Dialect

_MOST_VARIATION = 0.2
# Token by token, a vocabulary needs far more samples than an emulator can draw, so tokens are grouped by
# rank. With these sizes a right sampler's variation is about 0.05, and 0.2 is ten deviations above that.
_SAMPLES, _GROUPS = 400, 8
_SLACK = 1e-3  # of probability, for a solution that sums in float32 to find where top_p falls


def applies(case: Case) -> bool:
    definition = case.definition
    is_sampler = definition.op_type == "sampling" and len(definition.outputs) == 1
    has_known_inputs = {"probs"} <= definition.inputs.keys() <= {"probs", "top_k", "top_p"}
    return case.dialect == Dialect.FLASHINFER and is_sampler and has_known_inputs


def compare(name: str, sample: Callable[[], Tensor], inputs: Values, verdict: Verdict) -> None:
    """`sample` gives one token for each row of `probs`. The error that is recorded is the variation."""
    rows = inputs["probs"].double().cpu().flatten(0, -2)
    samples = torch.stack([sample().flatten().cpu().long() for _ in range(_SAMPLES)], 1)
    top_k, top_p = (
        torch.as_tensor(inputs.get(k, v)).expand(len(rows)) for k, v in (("top_k", 0), ("top_p", 1))
    )
    for row, (probs, tokens) in enumerate(zip(rows, samples, strict=True)):
        ranked, order = probs.sort(descending=True)
        k, p = int(top_k[row]), float(top_p[row])
        least = ranked[_kept(ranked, k, p + _SLACK) > 0].min()  # tokens that tie with the last one count
        allowed = torch.isin(tokens, order[ranked >= least])
        if not allowed.all():
            verdict.complaints.append(
                f"{name}[{row}]: drew {int(tokens[~allowed][0])}, which is filtered out"
            )
            return
        # Ties have no order, so each token takes the first rank that has its probability.
        first = torch.searchsorted(-ranked, -ranked)
        expected = _kept(ranked, k, p)
        group = ((expected.cumsum(0) - expected) * _GROUPS).long().clamp(max=_GROUPS - 1)[first]
        seen = group[order.argsort()[tokens]].bincount(minlength=_GROUPS) / _SAMPLES
        variation = float((seen - group.bincount(expected, _GROUPS)).abs().sum() / 2)
        verdict.absolute = max(verdict.absolute, variation)
        if variation > _MOST_VARIATION:
            message = f"the distribution's total variation is {variation:.2f}, over {_MOST_VARIATION}"
            verdict.complaints.append(f"{name}[{row}]: {message}")
            return


def _kept(ranked: Tensor, top_k: int, top_p: float) -> Tensor:
    """The distribution after top-k and then top-p, which keeps the token that crosses it."""
    kept = ranked.clone()
    if top_k > 0:
        kept[top_k:] = 0
    if top_p < 1:
        kept[1:][kept.cumsum(0)[:-1] / kept.sum() > top_p] = 0
    return kept / kept.sum()
