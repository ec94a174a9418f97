"""Views, which share their tensor's storage as in torch, and joining tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import torch

from tirx_cuda.errors import GraphError, IndexingError
from tirx_cuda.frontends.tensor.arguments import Sizes, integer, integers
from tirx_cuda.frontends.tensor.core import storages_of
from tirx_cuda.frontends.tensor.elementwise import Operand
from tirx_cuda.frontends.tensor.maths import Maths
from tirx_cuda.frontends.tensor.promotion import Fixed, dtype_name, promote
from tirx_cuda.graph import build
from tirx_cuda.graph.layout import Layout


class Shapes(Maths):
    __slots__ = ()

    def _view(self, layout: Layout) -> Self:
        return self._of(self._storage, layout)

    def _axes(self, dims: Sizes) -> list[int]:
        axes = [self._axis(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
        if len(set(axes)) != len(axes):
            raise GraphError(f"{list(axes)} names a dimension twice")
        return axes if self.ndim else []

    def reshape(self, *shape: Sizes) -> Self:
        sizes = integers(*shape, least=-1)
        known = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known:
            sizes = tuple(self.numel() // known if size == -1 else size for size in sizes)
        if -1 in sizes or math.prod(sizes) != self.numel():
            raise GraphError(f"cannot reshape {list(self.shape)} to {list(integers(*shape))}")
        layout = self._layout.reshape(sizes)
        return self._view(layout) if layout else self._new(build.reshape(self._node, sizes))

    def view(self, *shape: Any) -> Self:
        """A reshape that must share memory. Given a dtype of the same width, a copy of the same bits."""
        if len(shape) == 1 and isinstance(shape[0], torch.dtype | str):
            dtype = dtype_name(shape[0])
            return self if dtype == self._dtype else self._new(build.make("bitcast", self._node, attrs=dtype))
        if (reshaped := self.reshape(*shape))._storage is not self._storage:
            raise GraphError(f"no view of this {list(self.shape)} tensor has that shape; use reshape")
        return reshaped

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        start, end, shape = self._axis(start_dim), self._axis(end_dim) + 1, self._layout.shape
        if start >= end:
            raise GraphError("flatten's start_dim comes after its end_dim")
        return self.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        axis = self._axis(dim)
        return self.reshape(*self.shape[:axis], *integers(sizes), *self.shape[axis + 1 :])

    def unsqueeze(self, dim: int) -> Self:
        axis = self._axis(dim, extra=1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, dim: Sizes | None = None) -> Self:
        axes = range(self.ndim) if dim is None else self._axes(dim)
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def permute(self, *dims: Sizes) -> Self:
        axes = self._axes(integers(*dims))
        if len(axes) != self.ndim:
            raise GraphError(f"permute needs all {self.ndim} dimensions, not {list(integers(*dims))}")
        return self._view(self._layout.permute(axes))

    def transpose(self, dim0: int, dim1: int) -> Self:
        a, b = self._axis(dim0), self._axis(dim1)
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def movedim(self, source: Sizes, destination: Sizes) -> Self:
        moved, places = self._axes(source), self._axes(destination)
        if len(moved) != len(places):
            raise GraphError(f"movedim needs one destination for each of {moved}, not {places}")
        axes = [axis for axis in range(self.ndim) if axis not in moved]
        for place, axis in sorted(zip(places, moved, strict=True)):
            axes.insert(place, axis)
        return self.permute(axes)

    @property
    def T(self) -> Self:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Self:
        return self.transpose(-1, -2)

    def t(self) -> Self:
        if self.ndim > 2:
            raise GraphError(f"t() takes at most 2 dimensions, not {self.ndim}")
        return self.T

    def expand(self, *sizes: Sizes) -> Self:
        wanted = integers(*sizes, least=-1)
        own = (-1,) * (len(wanted) - self.ndim) + self._layout.shape
        shape = tuple(size if to == -1 else to for to, size in zip(wanted, own, strict=False))
        if (
            len(wanted) < self.ndim
            or -1 in shape
            or any(n not in (to, 1, -1) for to, n in zip(shape, own, strict=True))
        ):
            raise GraphError(f"cannot expand {list(self.shape)} to {list(wanted)}")
        return self._view(self._layout.expand(shape))

    broadcast_to = expand

    def expand_as(self, other: Any) -> Self:
        if not hasattr(other, "shape"):
            raise GraphError(f"expand_as takes a tensor, not {type(other).__name__}")
        return self.expand(other.shape)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        axis, (start, length) = self._axis(dim), integers(start, length)
        size = self._layout.shape[axis] if self.ndim else -1
        start += size * (start < 0)
        if not 0 <= start <= start + length <= size:
            raise IndexingError(
                f"dimension {dim} of {list(self.shape)} has no {length} elements from {start} on"
            )
        return self._view(self._layout.slice(axis, start, length))

    def select(self, dim: int, index: int) -> Self:
        size = self._layout.shape[self._axis(dim)] if self.ndim else 0
        if not -size <= integer(index) < size:
            raise IndexingError(f"index {index} is outside dimension {dim} of {list(self.shape)}")
        return self.narrow(dim, index, 1).squeeze(dim)

    def split(self, split_size: Sizes, dim: int = 0) -> tuple[Self, ...]:
        size = self._length(dim)
        if isinstance(split_size, Sequence):
            sizes = integers(split_size, least=0)
        else:
            each = integer(split_size, least=min(size, 1))
            sizes = tuple(min(each, size - start) for start in range(0, size or 1, each or 1))
        if sum(sizes) != size:
            raise GraphError(f"sizes {list(sizes)} do not add up to dimension {dim} of {list(self.shape)}")
        return tuple(map(functools.partial(self.narrow, dim), itertools.accumulate(sizes, initial=0), sizes))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        each = -(-self._length(dim) // integer(chunks, least=1))
        return self.split(each or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return tuple(self.select(dim, index) for index in range(self._length(dim)))

    def contiguous(self) -> Self:
        return self if self._layout.is_dense else self.clone()

    def clone(self) -> Self:
        return self._new(self._node)

    def flip(self, *dims: Sizes) -> Self:
        base, layout = build.viewed(self._node)
        for axis in self._axes(integers(*dims)):
            layout = layout.slice(axis, layout.shape[axis] - 1, layout.shape[axis], -1)
        return self._new(build.view(base, layout))

    def repeat(self, *repeats: Sizes) -> Self:
        counts = integers(*repeats, least=0)
        if len(counts) < self.ndim:
            raise GraphError(f"repeat needs a count for each of {self.ndim} dimensions")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self._layout.shape, strict=True))
        tiled = self.reshape([n for _, size in pairs for n in (1, size)]).expand(
            [n for pair in pairs for n in pair]
        )
        return tiled.clone().reshape([count * size for count, size in pairs])

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Self:
        x, axis = (self.flatten(), 0) if dim is None else (self, self._axis(dim))
        repeats = integer(repeats, least=0)
        wide = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
        return wide.clone().flatten(axis, axis + 1)

    @classmethod
    def cat(cls, tensors: Sequence[Self], dim: int = 0) -> Self:
        if not storages_of(tensors) or min(x.ndim for x in tensors) == 0:
            raise GraphError("cat takes a list of tensors, each with at least one dimension")
        dtype = functools.reduce(promote, (x._dtype for x in tensors))
        first, *rest = [x for x in tensors if x.shape != (0,)] or tensors  # torch ignores those
        return first._new(build.cat([first._as(x, dtype) for x in (first, *rest)], first._axis(dim)))

    @classmethod
    def stack(cls, tensors: Sequence[Self], dim: int = 0) -> Self:
        storages_of(tensors)
        return cls.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    def pad(self, pad: Sequence[int], mode: str = "constant", value: Operand = None) -> Self:
        """As `torch.nn.functional.pad`: margins before and after, from the last dimension back."""
        margins = integers(pad)
        if mode != "constant" or len(margins) % 2 or len(margins) > 2 * self.ndim:
            raise GraphError(
                "pad takes two margins for each of the last dimensions, and only mode='constant'"
            )
        x, filler = self.clone(), self._as(Fixed(0) if value is None else value, self._dtype)
        if filler.size != 1:
            raise GraphError(f"pad's value must be one number, not a tensor of shape {list(filler.shape)}")
        for axis, before, after in zip(range(self.ndim)[::-1], margins[::2], margins[1::2], strict=False):
            padded = self._new(build.pad(x._node, axis, max(before, 0), max(after, 0), filler))
            x = padded.narrow(axis, max(-before, 0), x.shape[axis] + before + after)
        return x

    def tril(self, diagonal: int = 0) -> Self:
        return self._diagonals().le(integer(diagonal))._select(self, self._beside(Fixed(False)))

    def triu(self, diagonal: int = 0) -> Self:
        return self._diagonals().ge(integer(diagonal))._select(self, self._beside(Fixed(False)))

    def _diagonals(self) -> Self:
        if self.ndim < 2:
            raise GraphError(f"a tensor of shape {list(self.shape)} has no diagonal")
        rows, columns = (self._new(build.arange(size)) for size in self.shape[-2:])
        return columns - rows.unsqueeze(1)

    def _positions(self, axis: int) -> Self:
        """Each element's index along an axis."""
        counted = self._new(build.arange(self.shape[axis]))
        return counted.reshape(len(counted), *[1] * (self.ndim - axis - 1)).expand(self.shape)
