"""The gradients of the library's ops, as tensor code in float32. Our compilers fuse it like any other.

A rule takes the result's gradient, and by name each of the op's arguments that it allows for. It gives the
gradients by name too. Any other argument must have its default, or else a backward pass raises.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tirx_cuda.runtime import gradients

Gradients = dict[str, Tensor]

_IMMATERIAL = ("arch", "config", "out_dtype", "tf32")  # they change only how the result is rounded
_QUERIES = 256  # whose scores attention's gradient holds at once


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _rmsnorm(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> Gradients:
    scale = (_wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()
    normed, inner = _wide(x) * scale, grad * _wide(weight)
    return {"x": (inner - normed * (inner * normed).mean(-1, keepdim=True)) * scale, "weight": grad * normed}


def _through_softmax(grad: Tensor, weights: Tensor) -> Tensor:
    return weights * (grad - (grad * weights).sum(-1, keepdim=True))


def _softmax(grad: Tensor, x: Tensor) -> Gradients:
    return {"x": _through_softmax(grad, _wide(x).softmax(-1))}


def _silu_mul(grad: Tensor, gate: Tensor, up: Tensor) -> Gradients:
    gate, sigmoid = _wide(gate), _wide(gate).sigmoid()
    return {"gate": grad * _wide(up) * sigmoid * (1 + gate * (1 - sigmoid)), "up": grad * gate * sigmoid}


def _gemm(grad: Tensor, a: Tensor, b: Tensor, scale_a: Any, scale_b: Any) -> Gradients:
    """Operands of one byte have none."""
    scales = {name: x for name, x in (("scale_a", scale_a), ("scale_b", scale_b)) if x is not None}
    found = {}
    for name, scale in scales.items():
        if isinstance(scale, Tensor) and scale.requires_grad:
            found[name] = math.prod(
                (x for own, x in scales.items() if own != name), start=grad * (_wide(a) @ _wide(b))
            )
    if a.itemsize == 1:
        return found
    grad, left, right = math.prod(scales.values(), start=grad), _wide(a), _wide(b)
    if b.ndim == 1:
        grad, right = grad.unsqueeze(-1), right.unsqueeze(-1)
    if a.ndim == 1:
        grad, left = grad.unsqueeze(-2), left.unsqueeze(0)
    if right.ndim == 2:  # one tall product, and not one for each matrix of the batch
        grad, left = grad.flatten(0, -2), left.flatten(0, -2)
    found["a"] = (grad @ right.mT).sum_to_size(left.shape).reshape(a.shape)
    return found | {"b": (left.mT @ grad).sum_to_size(right.shape).reshape(b.shape)}


def _attention(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: Any,
    scale: float | None,
    mask: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Gradients:
    """It finds the weights again for a block of queries at a time, so its memory is linear in the length."""
    (batch, heads, queries, head_dim), (_, groups, keys, _) = q.shape, k.shape
    if not (q.numel() and k.numel()):
        return {"q": torch.zeros_like(q), "k": torch.zeros_like(k), "v": torch.zeros_like(v)}
    scale = head_dim**-0.5 if scale is None else scale
    shift = keys - queries if causal == "bottom_right" else 0
    causal = causal or window
    seen = min(keys, queries + shift) if causal else keys  # the rest of a cache may hold NaN
    wide_k, wide_v = _wide(k[:, :, :seen]), _wide(v[:, :, :seen])

    def grouped(x: Tensor) -> Tensor:
        """A group's heads are rows of one product. Rounded, its operands suit tensor cores."""
        return _wide(x.to(q.dtype).reshape(batch, groups, -1, x.shape[-1]))

    of_q: list[Tensor] = []
    of_k: Any = 0
    of_v: Any = 0
    for block in range(count := int((queries + _QUERIES - 1) // _QUERIES)):
        start, stop = block * _QUERIES, queries if block == count - 1 else (block + 1) * _QUERIES
        own_q, own_grad = grouped(q[:, :, start:stop]), grouped(grad[:, :, start:stop])
        scores = (own_q @ wide_k.mT * scale).view(batch, heads, stop - start, seen)
        slope: Any = 1
        if softcap:
            scores = (scores / softcap).tanh()
            scores, slope = softcap * scores, 1 - scores * scores
        if mask is not None:
            own = mask.expand(*mask.shape[:-2], queries, keys)[..., start:stop, :seen]
            scores = scores.where(own, -math.inf) if own.dtype == torch.bool else scores + own
        if causal:
            last = torch.arange(start + shift, stop + shift, device=q.device)[:, None]
            back = last - torch.arange(seen, device=q.device)
            scores = scores.where((back >= 0) & (back < window) if window else back >= 0, -math.inf)
        weights = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
        of_scores = grouped(_through_softmax((own_grad @ wide_v.mT).view_as(weights), weights) * slope)
        of_q.append((of_scores @ wide_k * scale).view(batch, heads, stop - start, head_dim))
        of_k, of_v = of_k + of_scores.mT @ own_q * scale, of_v + grouped(weights).mT @ own_grad
    unseen = (0, 0, 0, keys - seen)
    return {"q": torch.cat(of_q, 2), "k": F.pad(of_k, unseen), "v": F.pad(of_v, unseen)}


_RULES: dict[str, Callable[..., Gradients]] = {
    "rmsnorm": _rmsnorm,
    "softmax": _softmax,
    "silu_mul": _silu_mul,
    "gemm": _gemm,
    "attention": _attention,
}


def of(
    name: str, parameters: Sequence[inspect.Parameter], by_name: Callable[..., dict[str, Any]] | None = None
) -> gradients.Derivative | None:
    """For calls of an op that give it these parameters, in order. None if it has no gradient.

    by_name: decodes the arguments of a torch op.
    """
    if (rule := _RULES.get(name)) is None:
        return None
    allowed, names = list(inspect.signature(rule).parameters), [p.name for p in parameters]
    others = [(n, p.default) for n, p in enumerate(parameters) if p.name not in (*allowed, *_IMMATERIAL)]

    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        gradients.describe(ctx, inputs, output)
        ctx.unusual = [names[n] for n, usual in others if torch.is_tensor(inputs[n]) or inputs[n] != usual]
        ctx.given = [None if torch.is_tensor(x) else x for x in inputs]
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in inputs))

    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
        if ctx.unusual:
            return gradients.missing(f"{name} with {ctx.unusual[0]}=", ctx, grad)
        values = [
            x if saved is None else saved for saved, x in zip(ctx.saved_tensors, ctx.given, strict=True)
        ]
        given = by_name(tuple(values)) if by_name else dict(zip(names, values, strict=True))
        with torch.autocast(grad.device.type, enabled=False):
            found = rule(_wide(grad), **{own: x for own, x in given.items() if own in allowed})
        wanted = [own for own, described in zip(names, ctx.inputs, strict=True) if described]
        if lacking := [own for own in wanted if own not in found]:
            return gradients.missing(f"{name}'s {lacking[0]}", ctx, grad)
        return tuple(
            gradients.fitted(found[own], x) if own in wanted else None
            for own, x in zip(names, values, strict=True)
        )

    return gradients.Derivative(setup, backward)
