"""torch's version of each kernel, and how far a result is from it."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F

Tensor = torch.Tensor


def _merged_heads(*qkv: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2).contiguous()


def _capped_window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = 2 * (q @ k.mT * q.shape[3] ** -0.5 / 2).tanh()
    return scores.where(torch.ones_like(scores).tril().triu(-69).bool(), -torch.inf).softmax(3) @ v


def _delta_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, rate: Tensor) -> Tensor:
    """One token's results, with one tensor for both gates and one for both rates."""
    decayed = state[:, None] * (-rate.exp() * F.softplus(gate + rate)).exp()[..., None, None]
    change = gate.sigmoid()[..., None] * (v - (decayed @ k[..., None])[..., 0])
    return ((decayed + change[..., None] * k[..., None, :]) @ q[..., None])[..., 0] * q.shape[3] ** -0.5


def _mamba(state: Tensor, x: Tensor, rates: Tensor, gate: Tensor, bias: Tensor) -> Tensor:
    step = F.softplus(x + bias)[..., None]
    new = state * (rates * step).exp() + step * x[..., None] * gate[:, :, None]
    return (new @ gate[..., None])[..., 0] + bias * x


# One for each kind of kernel that the graph compiler generates. The library's ops add their own.
FUNCTIONS: dict[str, Any] = {
    "transposed_add": lambda a, b: torch.sigmoid(a) + b.T,
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    "column_sums": lambda x: (x * x).sum(0),
    "running_sums": lambda x: x.cumsum(-1),
    "linear_relu": lambda x, weight, bias: F.linear(x, weight, bias).relu(),
    "relu_linear": lambda x, weight: F.linear(x.relu(), weight),
    "block_maxima": lambda x, weight: F.linear(x, weight).unflatten(-1, (-1, 16)).amax(-1),
    "merged_heads": _merged_heads,
    "quantised": F.linear,
    "capped_window": _capped_window,
    "delta_rule": _delta_rule,
    "mamba": _mamba,
    "greedy": lambda probs, seed: probs.argmax(1),
}
# For each, its inputs, from a function that draws a tensor of a shape, and from its sizes.
INPUTS: dict[str, Any] = {
    "transposed_add": lambda draw, m, n: [draw(m, n), draw(n, m)],
    "layer_norm": lambda draw, m, n: [draw(m, n), draw(n), draw(n)],
    "column_sums": lambda draw, m, n: [draw(m, n)],
    "running_sums": lambda draw, m, n: [draw(m, n)],
    "linear_relu": lambda draw, m, n, k: [draw(m, k), draw(n, k), draw(n)],
    "relu_linear": lambda draw, m, n, k: [draw(m, k), draw(n, k)],
    "block_maxima": lambda draw, m, n, k: [draw(m, k), draw(n, k)],
    "merged_heads": lambda draw, *shape: [draw(*shape) for _ in range(3)],
    "capped_window": lambda draw, *shape: [draw(*shape) for _ in range(3)],
    "delta_rule": lambda draw, b, h, d: [
        draw(b, h, d, d),
        *(draw(b, 1, h, d) for _ in range(3)),
        draw(b, 1, h),
        draw(h),
    ],
    "mamba": lambda draw, b, h, d: [
        draw(b, h, d, d),
        draw(b, h, d),
        -draw(h, d, d).abs(),
        draw(b, h, d),
        draw(h, d),
    ],
    "greedy": lambda draw, m, n: [draw(m, n).softmax(1), draw(1).long()],
    # Small integers, with a 6 in every block, which each format holds exactly or nearly so.
    "quantised": lambda draw, m, n, k: [
        draw(rows, k).round().clamp(-4, 4).masked_fill(torch.arange(k, device=draw(1).device) % 16 == 0, 6)
        for rows in (m, n)
    ],
}


def draw(inputs: dict[str, Any], device: torch.device) -> list[Tensor]:
    """`inputs` may give other shapes for some of the tensors that are drawn, and say which are transposed."""
    torch.manual_seed(0)
    dtype, numbers = getattr(torch, inputs["dtype"]), itertools.count()

    def random(*shape: int) -> Tensor:
        number = next(numbers)
        shape, is_transposed = inputs["shapes"].get(str(number), shape), number in inputs["transposed"]
        values = torch.randn(shape[::-1] if is_transposed else shape, device=device)
        values = (values if dtype.is_floating_point else values * 20).to(dtype)
        return values.T if is_transposed else values

    return list(INPUTS[inputs["function"]](random, *inputs["sizes"]))


def error_of(found: Tensor, check: dict[str, Any], inputs: list[Tensor]) -> float:
    """The largest relative error, in epsilons of its type; for integers, the largest difference.

    A value under `floor` times the typical size in its row counts as that large.
    """
    function, wide = (
        FUNCTIONS[check["function"]],
        [x if x.dtype == torch.int32 else x.float().double() for x in inputs],
    )
    if check["function"] == "attention":  # one sequence at a time, since float64 holds every score
        exact = torch.cat(
            [function(*(t[None] for t in parts), **check["options"]) for parts in zip(*wide, strict=True)]
        )
    else:
        exact = function(*wide)
    if found.shape != exact.shape:
        raise ValueError(f"the result has shape {tuple(found.shape)}, not {tuple(exact.shape)}")
    errors = (found.double() - exact).abs()
    if found.is_floating_point():
        info, typical = torch.finfo(found.dtype), exact.square().mean(-1, keepdim=True).sqrt()
        errors /= torch.maximum(exact.abs(), check["floor"] * typical).clamp(min=info.tiny) * info.eps
    return float(errors.nan_to_num(nan=torch.finfo(errors.dtype).max).max())
