"""Reductions, scans and sorting. Narrow floats accumulate in float32, and integers add up in int64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from tirx_cuda.errors import GraphError, IndexingError
from tirx_cuda.frontends.tensor.arguments import flag, integer, number
from tirx_cuda.frontends.tensor.core import Core
from tirx_cuda.frontends.tensor.indexing import Indexing
from tirx_cuda.frontends.tensor.maths import ZERO
from tirx_cuda.frontends.tensor.promotion import DTypeLike, Fixed
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import computed_in, itemsize, limits
from tirx_cuda.graph.ops import ACCUMULATORS

Dims = int | Sequence[int] | None

_TENSORS = (Core, torch.Tensor, np.ndarray)
_SORTED_AT_ONCE = 2048  # keys that a block sorts in shared memory


class Ranked(NamedTuple):
    values: Any
    indices: Any


class Reductions(Indexing):
    __slots__ = ()

    def _reduced(self, dim: Dims) -> list[int]:
        return (self._axes(dim) if dim is not None else []) or list(range(self.ndim))

    def _accumulator(self) -> Self:
        dtype = computed_in(self._dtype)
        return self.to(dtype if dtype in ACCUMULATORS else "int32" if itemsize(dtype) < 4 else "int64")

    def _reduce(self, op: str, dim: Dims, keepdim: bool) -> Self:
        axes, x = self._reduced(dim), self._accumulator()
        kept = [axis for axis in range(self.ndim) if axis not in axes]
        outer, length = tuple(self.shape[a] for a in kept), math.prod(self.shape[a] for a in axes)
        axes.sort(key=lambda axis: -x._layout.strides[axis])
        rows = build.reshape(x.permute([*kept, *axes])._node, (*outer, length))
        if length > 1:
            node = build.make(op, rows)
        elif length == 0 and op in ("max", "min"):
            raise GraphError(f"cannot take the {op} of an empty dimension of {list(self.shape)}")
        elif length == 0:
            node = build.full(outer, build.const(op == "prod", x._dtype))
        else:
            node = build.reshape(rows, outer)
        result = self._new(node).to(self._dtype)
        if not flag("keepdim", keepdim):
            return result
        return result.reshape([1 if axis in axes else size for axis, size in enumerate(self.shape)])

    def _summand(self, dtype: DTypeLike | None) -> Self:
        return self.to("int64") if dtype is None and not self.is_floating_point() else self._in(dtype)

    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Self:
        return self._summand(dtype)._reduce("sum", dim, keepdim)

    def prod(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Self:
        return self._summand(dtype)._reduce("prod", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("max", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("min", dim, keepdim)

    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """As in torch, an empty list of dimensions reduces none, and uint8 stays uint8."""
        found = self.to("bool").to("int32")
        if not isinstance(dim, Sequence) or dim:
            found = found._reduce("max" if self.numel() else "sum", dim, keepdim)
        return found.to("uint8" if self._dtype == "uint8" else "bool")

    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        found = ~self.logical_not().any(dim, keepdim)
        return found.to("uint8") if self._dtype == "uint8" else found

    def _floats(self, function: str) -> Self:
        if not self.is_floating_point():
            raise GraphError(f"{function} needs floats, not {self._dtype}")
        return self._widened()

    def _count(self, dim: Dims) -> int:
        return math.prod(self.shape[axis] for axis in self._reduced(dim))

    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Self:
        x = self._in(dtype)
        return (x._floats("mean").sum(dim, keepdim) / self._count(dim)).to(x._dtype)

    def var(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Self:
        x = self._floats("var")
        lost = flag("unbiased", unbiased) if correction is None else number("correction", correction)
        freedom = max(self._count(dim) - lost, 0)
        return ((x - x.mean(dim, True)).square().sum(dim, keepdim) / freedom).to(self._dtype)

    def std(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Self:
        return self._floats("std").var(dim, unbiased, keepdim, correction=correction).sqrt().to(self._dtype)

    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Self:
        x = self._widened()
        top = x.amax(dim, True) if self._count(dim) else x.sum(dim, True)
        top = top.masked_fill(top.isinf(), ZERO)
        total = (x - top).exp().sum(dim, True).log() + top
        total = total if flag("keepdim", keepdim) else total.squeeze(self._reduced(dim))
        return total.to(self._dtype) if self.is_floating_point() else total

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Self:
        """The first of equal values, and a NaN before any number."""
        return self._first("max", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Self:
        return self._first("min", dim, keepdim)

    def _first(self, op: str, dim: int | None, keepdim: bool) -> Self:
        if dim is None or not self.ndim:
            place = self.flatten()._first(op, 0 if dim is None else self._axis(dim), False)
            return place.reshape([1] * self.ndim) if flag("keepdim", keepdim) else place
        x, axis = self._accumulator(), self._axis(dim)
        is_best = x.eq(x._reduce(op, axis, True)) | x.isnan()
        dtype = "int32" if self.shape[axis] < 2**31 else "int64"
        places = self._positions(axis).to(dtype).where(is_best, Fixed(limits(dtype)[1]))
        return places.amin(axis, keepdim).to("int64")

    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        """Of everything; along a dimension, as (values, indices); or elementwise with another tensor."""
        if dim is None or isinstance(dim, _TENSORS):
            return self.amax() if dim is None else self.maximum(dim)
        return Ranked(self.amax(dim, keepdim), self.argmax(dim, keepdim))

    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None or isinstance(dim, _TENSORS):
            return self.amin() if dim is None else self.minimum(dim)
        return Ranked(self.amin(dim, keepdim), self.argmin(dim, keepdim))

    def cumsum(self, dim: int, *, dtype: DTypeLike | None = None) -> Self:
        x = self._summand(dtype)
        if not x.numel() or not x._axes(dim):
            return x.clone()
        return x._accumulator().movedim(dim, -1)._scan("cumsum").movedim(-1, dim).to(x._dtype).contiguous()

    def _scan(self, op: str) -> Self:
        return self._new(build.make(op, self._node))

    def argsort(self, dim: int = -1, descending: bool = False, stable: bool = False) -> Self:
        return self.sort(dim, descending).indices  # type: ignore[no-any-return]

    def sort(self, dim: int = -1, descending: bool = False, stable: bool = False) -> Ranked:
        """Always stable. NaN is larger than any number."""
        return self.topk(self._length(dim) if self.ndim else 1, dim, flag("descending", descending))

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
        """Always sorted, with the first of equal values first."""
        x = self.movedim(dim, -1) if self._axes(dim) else self.reshape(1)
        if not 0 <= integer(k) <= x.shape[-1]:
            raise IndexingError(f"dimension {dim} of {list(self.shape)} has no {k} elements")
        keys = ~x._keys() if flag("largest", largest) else x._keys()
        indices = keys._smallest(k) if x.numel() else keys.narrow(-1, 0, k).to("int64")
        found = (x._taken(indices), indices)
        return Ranked(*(t.movedim(-1, dim).contiguous() if self.ndim else t.reshape(()) for t in found))

    def _keys(self) -> Self:
        """Signed integers in the order of the values."""
        x = self._accumulator()
        if x._dtype == "uint64":
            return x.view("int64") ^ Fixed(-(2**63))
        if not x.is_floating_point():
            return x
        bits = x.view(f"int{8 * itemsize(x._dtype)}")
        highest = Fixed(limits(bits._dtype)[1])
        return x.isnan()._select(highest, (bits < ZERO)._select(-(bits & highest), bits))

    def _smallest(self, k: int) -> Self:
        """The places of the `k` smallest keys. In a long row, each part first finds its own."""
        *outer, length = self.shape
        if length <= _SORTED_AT_ONCE or not 0 < k <= _SORTED_AT_ONCE // 4:
            return self._scan("argsort").narrow(-1, 0, k)
        padded = self.pad((0, -length % _SORTED_AT_ONCE), value=Fixed(limits(self._dtype)[1]))
        parts = padded.reshape(*outer, -1, _SORTED_AT_ONCE)
        best = parts._smallest(k)
        places = (best + best._positions(best.ndim - 2) * _SORTED_AT_ONCE).flatten(-2)
        return places._taken(parts._taken(best).flatten(-2)._smallest(k))

    def _taken(self, indices: Self) -> Self:
        """Along the last axis, at indices known to be valid."""
        return self._gather([*map(indices._positions, range(self.ndim - 1)), indices])
