"""Ops in terms of others, where torch has no such form, or one that differs from device to device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tirx_cuda.frontends.tracing.windows import Ints, each

aten: Any = torch.ops.aten


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> Any:
    entry, forget, new, exit = (F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h)).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + entry.sigmoid() * new.tanh()
    return exit.sigmoid() * cell.tanh(), cell


def _gru_cell(x: Tensor, state: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Tensor:
    given, kept = F.linear(x, w_x, b_x).chunk(3, -1), F.linear(state, w_h, b_h).chunk(3, -1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    new = (given[2] + reset * kept[2]).tanh()
    return (state - new) * update + new


def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_shape: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """For the input it is the opposite convolution. For the weight it is one along the batch."""
    rank, found = x.ndim - 2, list[Tensor | None]([None] * 3)
    stride, padding, dilation = (each(values, rank) for values in (stride, padding, dilation))
    wide, narrow = (grad, x) if transposed else (x, grad)
    if wanted[0]:
        axes = zip(wide.shape[2:], narrow.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        left = [
            0 if transposed else size + 2 * p - (n - 1) * s - d * (k - 1) - 1 for size, n, k, s, p, d in axes
        ]
        whole = aten.convolution(grad, weight, None, stride, padding, dilation, not transposed, left, groups)
        found[0] = _cropped(whole, x)
    if wanted[1]:
        batches = torch.unflatten(wide, 1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        sums = aten.convolution(
            batches, narrow.transpose(0, 1), None, dilation, padding, stride, False, [0], groups
        )
        found[1] = _cropped(sums.transpose(0, 1), weight)
    if wanted[2]:
        found[2] = grad.sum((0, *range(2, grad.ndim)))
    return tuple(found)


def _cropped(x: Tensor, like: Tensor) -> Tensor:
    return x[tuple(map(slice, like.shape))]


def _average_pool_backward(pool: Any, rank: int) -> Callable[..., Tensor]:
    def backward(grad: Tensor, x: Tensor, kernel: Ints, stride: Ints, padding: Ints, *options: Any) -> Tensor:
        kernel, stride, padding = (each(values, rank) for values in (kernel, stride or kernel, padding))
        ones = grad.new_ones((1, *x.shape[-rank:]), dtype=torch.promote_types(grad.dtype, torch.float32))
        means, sums = (pool(ones, kernel, stride, padding, *options[:2], by) for by in (options[2], 1))
        shares = (grad * (means / sums)).reshape(-1, 1, *grad.shape[-rank:])
        whole = aten.convolution(shares, ones.new_ones((1, 1, *kernel)), None, stride, [0], [1], True, [0], 1)
        axes = zip(padding, x.shape[-rank:], whole.shape[2:], strict=True)
        return F.pad(whole, [n for p, size, has in reversed([*axes]) for n in (-p, size + p - has)]).reshape(
            x.shape
        )

    return backward


def _max_pool_backward(rank: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    """The last of the options is where each maximum was found."""
    zeros, places = torch.zeros_like(x).flatten(-rank), options[-1].flatten(-rank)
    return zeros.scatter_add(-1, places, grad.flatten(-rank)).view_as(x)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.avg_pool2d_backward.default: _average_pool_backward(aten.avg_pool2d, 2),
    aten.avg_pool3d_backward.default: _average_pool_backward(aten.avg_pool3d, 3),
    aten.convolution_backward.default: _convolution_backward,
    aten.gru_cell.default: _gru_cell,
    aten.lstm_cell.default: _lstm_cell,
    aten.max_pool2d_with_indices_backward.default: functools.partial(_max_pool_backward, 2),
    aten.max_pool3d_with_indices_backward.default: functools.partial(_max_pool_backward, 3),
}
