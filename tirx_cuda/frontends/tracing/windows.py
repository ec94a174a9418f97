"""Convolution and pooling, over strided views of every window."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tirx_cuda.frontends.tensor.promotion import Fixed
from tirx_cuda.frontends.tensor.tensor import ZERO, Tensor
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import computed_in, limits
from tirx_cuda.graph.layout import Layout

Ints = Sequence[int]

_FEW_ELEMENTS = 2**21  # of windows, which are never worth more launches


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
    rank = weight.ndim - 2
    stride, padding, dilation, extra = (each(v, rank) for v in (stride, padding, dilation, output_padding))
    weight = weight.unflatten(0, (groups, weight.shape[0] // groups))
    if transposed:
        axes = zip(x.shape[2:], weight.shape[3:], stride, padding, dilation, extra, strict=True)
        total = _transposed(x, weight.transpose(1, 2), [_Axis(*axis) for axis in axes])
    else:
        total = _correlated(_padded(x, [(p, p) for p in padding], ZERO), weight, stride, dilation)
    return total if bias is None else total + bias.reshape(len(bias), *[1] * rank).to(total.dtype)


def _correlated(x: Tensor, weight: Tensor, stride: Ints, dilation: Ints) -> Tensor:
    """A product of the weights with the windows. With one channel a group it is a sum of shifted inputs.

    weight: [groups, outputs, inputs, *kernel]
    """
    (groups, outputs, inputs, *kernel), rank = weight.shape, weight.ndim - 3
    windows, sums = _windows(x, kernel, stride, dilation), computed_in(x._dtype)
    shape, terms = (x.shape[0], groups * outputs, *windows.shape[2 : 2 + rank]), inputs * math.prod(kernel)
    if inputs == 1:
        factors = weight.reshape(groups, outputs, *[1] * rank, *kernel).to(sums)
        return (windows.unsqueeze(2).to(sums) * factors).sum(range(-rank, 0), dtype=sums).reshape(shape)

    def product(part: Tensor) -> Tensor:
        batch, places = part.shape[0], part.shape[2 : 2 + rank]
        columns = part.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
        columns = columns.reshape(batch, groups, terms, math.prod(places))
        return (
            weight.reshape(groups, outputs, terms)
            .matmul(columns, out_dtype=sums)
            .reshape(batch, shape[1], *places)
        )

    # The product needs its windows in memory, so it takes no more at once than its input and result hold.
    most = max(x.numel() + math.prod(shape), _FEW_ELEMENTS)
    if windows.numel() <= most:
        return product(windows)
    count = int(-(-windows.numel() // most))
    axis = 0 if shape[0] >= min(count, shape[2]) else 2
    return Tensor.cat([product(part) for part in windows.chunk(count, axis)], axis)


class _Axis(NamedTuple):
    """Of a transposed convolution. Its outputs take turns in `stride` phases, each with some of the taps."""

    size: int
    taps: int
    stride: int
    padding: int
    dilation: int
    extra: int

    @property
    def length(self) -> int:
        return (
            (self.size - 1) * self.stride
            + self.dilation * (self.taps - 1)
            + 1
            - 2 * self.padding
            + self.extra
        )

    def phases(self) -> Iterator[tuple[int, list[int], int]]:
        """For each run of phases that read the same inputs: how many, the first's taps, and its start."""

        def read(phase: int) -> dict[int, int]:
            places = {tap: phase + self.padding - tap * self.dilation for tap in range(self.taps)}
            return {tap: place // self.stride for tap, place in places.items() if place % self.stride == 0}

        def alike(phase: int) -> object:
            return list(read(phase).values()) if self.dilation == 1 else phase

        for _, (first, *others) in itertools.groupby(range(self.stride), alike):
            yield 1 + len(others), list(read(first)), min(read(first).values(), default=0)


def _transposed(x: Tensor, weight: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """Each phase is an ordinary convolution. Those that read the same inputs are more channels of one."""
    (groups, outputs, inputs), rank = weight.shape[:3], len(axes)
    places = [(axis.length + axis.stride - 1) // axis.stride for axis in axes]
    steps = [axis.stride // math.gcd(axis.stride, axis.dilation) for axis in axes]  # from tap to tap
    gaps = [axis.dilation // math.gcd(axis.stride, axis.dilation) for axis in axes]  # from input to input

    def phases(*chosen: tuple[int, list[int], int]) -> Tensor:
        """As [batch, channels, *phases, *places]."""
        if len(chosen) < rank:
            return Tensor.cat([phases(*chosen, run) for run in axes[len(chosen)].phases()], 2 + len(chosen))
        counts, taps, starts = zip(*chosen, strict=True)
        shape, kernel = (x.shape[0], groups * outputs, *counts, *places), list(map(len, taps))
        if 0 in kernel:
            return x._fitted(ZERO, shape).to(computed_in(x._dtype))
        own = weight[..., *(slice(tap[0], tap[-1] + count) for tap, count in zip(taps, counts, strict=True))]
        own = _windows(own, kernel, [1] * rank, steps).flip(range(-rank, 0)).movedim(2, 2 + rank)
        reaches = zip(starts, places, gaps, kernel, axes, strict=True)
        margins = [(-start, start + n + gap * (k - 1) - axis.size) for start, n, gap, k, axis in reaches]
        own = own.reshape(groups, outputs * math.prod(counts), inputs, *kernel)
        return _correlated(_padded(x, margins, ZERO), own, [1] * rank, gaps).reshape(shape)

    turns = phases().permute(0, 1, *(at for n in range(2, 2 + rank) for at in (n + rank, n)))
    whole = turns.reshape(*turns.shape[:2], *(n * axis.stride for n, axis in zip(places, axes, strict=True)))
    return whole[..., *(slice(axis.length) for axis in axes)]


def average_pool(
    rank: int,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """Over the last `rank` axes. What a window reaches past the padding never counts."""
    kernel, stride, padding = (each(values, rank) for values in (kernel, stride or kernel, padding))
    overhangs = [(0, past) for past in _overhangs(x, kernel, stride, padding, ceil_mode)]

    def sums(values: Tensor, outside: Fixed) -> Tensor:
        padded = _padded(_padded(values, [(p, p) for p in padding], outside), overhangs, ZERO)
        return _windows(padded, kernel, stride, [1] * rank).sum(range(-rank, 0))

    x = x.to(computed_in(x._dtype))
    counts = divisor or sums(x._fitted(Fixed(1), x.shape[-rank:]), Fixed(int(counts_padding)))
    return sums(x, ZERO).div(counts, rounding_mode=None if x.is_floating_point() else "trunc")


def max_pool(
    rank: int,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Over the last `rank` axes. With each maximum's place among them: the first, or else the last NaN's."""
    kernel, stride, padding, dilation = (each(v, rank) for v in (kernel, stride or kernel, padding, dilation))
    spans = [gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    margins = [
        (p, p + past)
        for p, past in zip(padding, _overhangs(x, spans, stride, padding, ceil_mode), strict=True)
    ]
    axes, count = range(-rank, 0), math.prod(x.shape[-rank:])
    values = _windows(_padded(x, margins, Fixed(limits(x._dtype)[0])), kernel, stride, dilation)
    places = x._new(build.arange(count)).reshape(x.shape[-rank:])
    places = _windows(_padded(places, margins, Fixed(limits("int64")[1])), kernel, stride, dilation)
    greatest = values.amax(axes, keepdim=True)
    ranks = (-places).where(values.isnan(), places.where(values.eq(greatest), count))
    return greatest.squeeze(axes), ranks.amin(axes).abs()


def _overhangs(x: Tensor, spans: Ints, stride: Ints, padding: Ints, ceil_mode: bool) -> Iterator[int]:
    """How far the last window reaches past the padding, as it may with `ceil_mode`. It starts before that."""
    for size, span, step, margin in zip(x.shape[-len(spans) :], spans, stride, padding, strict=True):
        last = (size + 2 * margin - span + step - 1) // step * step if ceil_mode else size + 2 * margin - span
        yield max(last - step * (last >= size + margin) + span - size - 2 * margin, 0)


def each(values: Ints, rank: int) -> list[int]:
    return list(values) * rank if len(values) == 1 else list(values)


def _padded(x: Tensor, margins: Sequence[tuple[int, int]], value: Fixed) -> Tensor:
    flat = [size for pair in reversed(margins) for size in pair]
    return x.pad(flat, value=value) if any(flat) else x


def _windows(x: Tensor, kernel: Ints, stride: Ints, dilation: Ints) -> Tensor:
    """The last axes become each window's place, and then the place within it."""
    (shape, strides, offset), rank = x._layout, len(kernel)
    axes = list(zip(shape[-rank:], strides[-rank:], kernel, stride, dilation, strict=True))
    places = [(size - gap * (taps - 1) - 1) // step + 1 for size, _, taps, step, gap in axes]
    steps = [*(along * step for _, along, _, step, _ in axes), *(along * gap for _, along, _, _, gap in axes)]
    return x._view(Layout((*shape[:-rank], *places, *kernel), (*strides[:-rank], *steps), offset))
