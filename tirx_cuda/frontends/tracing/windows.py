"""Convolution and pooling, over strided views of every window."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tirx_cuda.frontends.tensor.promotion import Fixed
from tirx_cuda.frontends.tensor.tensor import ZERO, Tensor
from tirx_cuda.graph.elements import computed_in
from tirx_cuda.graph.layout import Layout

Ints = Sequence[int]


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    """A product of the weights with the windows. With one channel a group it is a sum of shifted inputs."""
    kernel, rank = weight.shape[2:], weight.ndim - 2
    stride, padding, dilation, extra = (_each(v, rank) for v in (stride, padding, dilation, output_padding))
    margins = [(p, p) for p in padding]
    weight = weight.unflatten(0, (groups, weight.shape[0] // groups))
    if transposed:  # an ordinary convolution of the input with zeros between its elements
        x, stride = _spread(x, stride), [1] * rank
        weight = weight.transpose(1, 2).flip(range(3, 3 + rank))
        reaches = (d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True))
        margins = [(reach, reach + more) for reach, more in zip(reaches, extra, strict=True)]
    windows = _windows(_padded(x, margins, ZERO), kernel, stride, dilation)
    batch, places, (_, outputs, inputs) = x.shape[0], windows.shape[2 : 2 + rank], weight.shape[:3]
    taps, sums = math.prod(kernel), computed_in(x._dtype)
    if inputs == 1:
        factors = weight.reshape(groups, outputs, *[1] * rank, *kernel).to(sums)
        total = (windows.unsqueeze(2).to(sums) * factors).sum(range(-rank, 0), dtype=sums)
    else:
        columns = windows.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
        columns = columns.reshape(batch, groups, inputs * taps, math.prod(places))
        total = weight.reshape(groups, outputs, inputs * taps).matmul(columns, out_dtype=sums)
    total = total.reshape(batch, groups * outputs, *places)
    return total if bias is None else total + bias.reshape(len(bias), *[1] * rank).to(sums)


def average_pool(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """Over the last two axes. With `ceil_mode` a window may reach past the padding; that never counts."""
    kernel, stride, padding = (_each(values, 2) for values in (kernel, stride or kernel, padding))
    overhangs = []
    for size, taps, step, margin in zip(x.shape[-2:], kernel, stride, padding, strict=True):
        last = (size + 2 * margin - taps + (step - 1) * ceil_mode) // step * step
        last -= step * (last >= size + margin)
        overhangs.append((0, last + taps - size - 2 * margin))

    def sums(values: Tensor, outside: Fixed) -> Tensor:
        padded = _padded(_padded(values, [(p, p) for p in padding], outside), overhangs, ZERO)
        return _windows(padded, kernel, stride, (1, 1)).sum((-2, -1))

    x = x.to(computed_in(x._dtype))
    counts = divisor or sums(x._fitted(Fixed(1), x.shape[-2:]), Fixed(int(counts_padding)))
    return sums(x, ZERO).div(counts, rounding_mode=None if x.is_floating_point() else "trunc")


def _each(values: Ints, rank: int) -> list[int]:
    return list(values) * rank if len(values) == 1 else list(values)


def _padded(x: Tensor, margins: Sequence[tuple[int, int]], value: Fixed) -> Tensor:
    flat = [size for pair in reversed(margins) for size in pair]
    return x.pad(flat, value=value) if any(flat) else x


def _spread(x: Tensor, steps: Ints) -> Tensor:
    for axis, step in enumerate(steps, 2):
        if step > 1:
            margins = [(0, step - 1), *[(0, 0)] * (x.ndim - axis - 1)]
            spread = _padded(x.unsqueeze(axis + 1), margins, ZERO).flatten(axis, axis + 1)
            x = spread.narrow(axis, 0, spread.shape[axis] - step + 1)
    return x


def _windows(x: Tensor, kernel: Ints, stride: Ints, dilation: Ints) -> Tensor:
    """The last axes become each window's place, and then the place within it."""
    (shape, strides, offset), rank = x._layout, len(kernel)
    axes = list(zip(shape[-rank:], strides[-rank:], kernel, stride, dilation, strict=True))
    places = [(size - gap * (taps - 1) - 1) // step + 1 for size, _, taps, step, gap in axes]
    steps = [*(along * step for _, along, _, step, _ in axes), *(along * gap for _, along, _, _, gap in axes)]
    return x._view(Layout((*shape[:-rank], *places, *kernel), (*strides[:-rank], *steps), offset))
