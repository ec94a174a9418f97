"""torch's version of each kernel, and how far a result is from it."""

from typing import Any

import torch
import torch.nn.functional as F

Tensor = torch.Tensor


def _merged_heads(*qkv: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2).contiguous()


# One for each kind of kernel that the graph compiler generates. The library's ops add their own.
FUNCTIONS: dict[str, Any] = {
    "transposed_add": lambda a, b: torch.sigmoid(a) + b.T,
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    "column_sums": lambda x: (x * x).sum(0),
    "running_sums": lambda x: x.cumsum(-1),
    "linear_relu": lambda x, weight, bias: F.linear(x, weight, bias).relu(),
    "merged_heads": _merged_heads,
}


def draw(inputs: list[dict[str, Any]], device: torch.device) -> list[Tensor]:
    torch.manual_seed(0)
    drawn = []
    for wanted in inputs:
        shape, dtype = list(wanted["shape"]), getattr(torch, wanted["dtype"])
        values = torch.randn(shape[::-1] if wanted["transposed"] else shape, device=device)
        values = (values if dtype.is_floating_point else values * 20).to(dtype)
        drawn.append(values.T if wanted["transposed"] else values)
    return drawn


def error_of(found: Tensor, check: dict[str, Any], inputs: list[Tensor]) -> float:
    """The largest relative error, in epsilons of its type; for integers, the largest difference.

    A value under `floor` times the typical size in its row counts as that large.
    """
    function, wide = FUNCTIONS[check["function"]], [tensor.float().double() for tensor in inputs]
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
