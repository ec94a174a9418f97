"""Indexing, and writing in place. An index that comes from a tensor is checked when the plan runs."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

from tirx_cuda.errors import GraphError, IndexingError
from tirx_cuda.frontends.tensor.arguments import Number, as_number, factor, flag, integer
from tirx_cuda.frontends.tensor.elementwise import Operand
from tirx_cuda.frontends.tensor.maths import ZERO
from tirx_cuda.frontends.tensor.promotion import category
from tirx_cuda.frontends.tensor.shapes import Shapes
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import INTEGERS, computed_in
from tirx_cuda.graph.ops import ACCUMULATORS

X = TypeVar("X", bound="Indexing")


def _in_place(name: str) -> Callable[[X, Operand], X]:
    def method(self: X, other: Operand) -> X:
        result = getattr(self, name)(other)
        if category(result._dtype) > category(self._dtype):
            raise GraphError(f"a {result._dtype} result cannot be written to a {self._dtype} tensor")
        return self.set(result)

    return method


class Indexing(Shapes):
    __slots__ = ()

    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("sub"), _in_place("mul")
    __itruediv__, __ifloordiv__ = _in_place("true_divide"), _in_place("floor_divide")
    __imod__, __ipow__ = _in_place("remainder"), _in_place("pow")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("bitwise_left_shift"), _in_place("bitwise_right_shift")

    def set(self, value: Operand) -> Self:
        """Overwrite it, casting and broadcasting as `copy_` does in torch.

        Its views see the new values, and tensors already made from it keep the old. Its memory changes
        when it, or anything made from it since, is realised.
        """
        if not (
            isinstance(value, Indexing) and (value._storage, value._layout) == (self._storage, self._layout)
        ):
            self._storage.update("set", self._fitted(value, self.shape)._node, attrs=self._layout)
        return self

    copy_ = set

    def _fitted(self, value: Operand, shape: Sequence[int]) -> Self:
        node = self._as(value, self._dtype)
        extra = max(len(node.shape) - len(shape), 0)
        return self._holding(node).squeeze(list(range(extra))).expand(shape)

    def __iter__(self) -> Iterator[Self]:
        return (self.select(0, index) for index in range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        x, indices, first = self._indexed(key)
        if not indices:
            return x
        found = x._gather([x._index(index, axis, wraps=True) for axis, index in enumerate(indices)])
        rank = found.ndim - (x.ndim - len(indices))
        return found.permute(*range(rank, rank + first), *range(rank), *range(rank + first, found.ndim))

    def __setitem__(self, key: Any, value: Operand) -> None:
        if _is_data(key) and self._lift(key)._dtype == "bool":
            mask = self._lift(key)
            mask = mask.reshape(*mask.shape, *[1] * (self.ndim - mask.ndim))
            self.set(self.masked_fill(mask, self._fitted(value, ())))
        else:
            self._put(key, value, adds=False)

    def index_put(self, indices: Sequence[Operand], values: Operand, accumulate: bool = False) -> Self:
        """With `accumulate` false, an element that is named twice gets either value."""
        if not isinstance(indices, Sequence):
            raise GraphError(f"indices must be a tuple of tensors, not {type(indices).__name__}")
        adds = flag("accumulate", accumulate)
        return self._edited(adds, lambda x: x._put(tuple(indices), values, adds))

    def index_select(self, dim: int, index: Operand) -> Self:
        x = self.movedim(dim, 0) if self.ndim else self.reshape(1)
        found = x._gather([x._index(self._vector(index), 0)]).movedim(0, dim)
        return found if self.ndim else found.reshape(())

    def gather(self, dim: int, index: Operand) -> Self:
        index = self._lift(index)
        x, places = self._places(dim, index)
        return x._gather(
            [p if a != self._axis(dim) else x._index(p, a) for a, p in enumerate(places)]
        ).reshape(index.shape)

    def scatter(self, dim: int, index: Operand, src: Operand) -> Self:
        return self._edited(False, lambda x: x._scatter_along(dim, index, src, False))

    def scatter_add(self, dim: int, index: Operand, src: Operand) -> Self:
        return self._edited(True, lambda x: x._scatter_along(dim, index, src, True))

    def index_copy_(self, dim: int, index: Operand, source: Operand) -> Self:
        """`self[..., index, ...] = source`, with no negative indices."""
        self._scatter_slices(dim, index, source, False)
        return self

    def index_copy(self, dim: int, index: Operand, source: Operand) -> Self:
        return self.clone().index_copy_(dim, index, source)

    def index_add(self, dim: int, index: Operand, source: Operand, *, alpha: Number = 1) -> Self:
        source = source if factor("alpha", alpha, self._dtype) == 1 else self._lift(source) * alpha
        return self._edited(True, lambda x: x._scatter_slices(dim, index, source, True))

    def _indexed(self, key: Any) -> tuple[Self, list[Self], int]:
        """The view that a key's integers and slices give, with the axes that its tensors index moved first.

        Also those tensors, and how many of the view's other axes come before theirs in the result.
        """
        parts = list(key) if isinstance(key, tuple) else [key]
        dots = [at for at, part in enumerate(parts) if part is Ellipsis]
        spare = self.ndim - sum(part is not None and part is not Ellipsis for part in parts)
        if spare < 0 or len(dots) > 1:
            raise IndexingError(f"too many indices for a tensor of shape {list(self.shape)}")
        if dots:
            parts[dots[0] : dots[0] + 1] = [slice(None)] * spare
        x, axis, indices = self._view(self._layout), 0, {}
        for part in parts:
            if isinstance(part, numbers.Integral) and not isinstance(part, bool):
                x = x.select(axis, int(part))
                continue
            if part is None:
                x = x.unsqueeze(axis)
            elif isinstance(part, slice):
                start, stop = (None if n is None else integer(n) for n in (part.start, part.stop))
                step = 1 if part.step is None else integer(part.step, least=1)
                chosen = range(x.shape[axis])[start:stop:step]
                x = x._view(x._layout.slice(axis, chosen.start, len(chosen), step))
            else:
                indices[axis] = self._lift(part)
            axis += 1
        axes = list(indices)
        are_neighbours = axes and axes[-1] - axes[0] == len(axes) - 1
        moved = x.permute([*axes, *(a for a in range(x.ndim) if a not in indices)])
        return moved, list(indices.values()), axes[0] if are_neighbours else 0

    def _index(self, index: Self, axis: int, wraps: bool = False, invalid: int = 0) -> Self:
        """As int64, and known to lie within an axis; where it does not, it is `invalid`."""
        size = self.shape[axis]
        if index.numel() and (index._dtype not in INTEGERS or index._dtype == "uint8"):
            why = "; a mask would make the shape depend on the data, so use where" * (index._dtype == "bool")
            raise IndexingError(f"an index must be a signed integer, not {index._dtype}{why}")
        if index.numel() and not size:
            raise IndexingError(f"cannot index an empty dimension of {list(self.shape)}")
        index = index.to("int64")
        if wraps:
            index = (index < ZERO)._select(index + size, index)
        is_valid = (index >= ZERO) & (index < size)
        return index._checked(is_valid, invalid, f"an index is outside a dimension of size {size}", True)

    def _gather(self, indices: Sequence[Self]) -> Self:
        """Valid indices of the first axes."""
        shape = build.broadcast_shapes(*(index._layout.shape for index in indices))
        return self._new(build.make("gather", self._node, *(index.expand(shape)._node for index in indices)))

    def _scatter(self, indices: Sequence[Self], value: Operand, adds: bool) -> None:
        shape = build.broadcast_shapes(*(index._layout.shape for index in indices))
        if self._layout.overlaps:
            raise GraphError("cannot write a view whose elements overlap")
        nodes = [
            self._fitted(value, (*shape, *self.shape[len(indices) :])),
            *(i.expand(shape) for i in indices),
        ]
        self._storage.update("scatter", *(x._node for x in nodes), attrs=(self._layout, adds))

    def _put(self, key: Any, value: Operand, adds: bool) -> None:
        x, indices, first = self._indexed(key)
        if not indices:
            x.set(x + value if adds else value)
            return
        shape, rest = build.broadcast_shapes(*(i._layout.shape for i in indices)), x.shape[len(indices) :]
        given = self._fitted(value, (*rest[:first], *shape, *rest[first:]))
        moved = given.permute(
            [*range(first, first + len(shape)), *range(first), *range(first + len(shape), given.ndim)]
        )
        x._scatter([x._index(index, axis, True, -1) for axis, index in enumerate(indices)], moved, adds)

    def _edited(self, adds: bool, edit: Callable[[Self], None]) -> Self:
        """A copy, changed. Additions are made in a type that a GPU can add atomically."""
        dtype = computed_in(self._dtype)
        copy = self.to(self._dtype if not adds else dtype if dtype in ACCUMULATORS else "int64").clone()
        edit(copy)
        return copy.to(self._dtype)

    def _vector(self, index: Operand) -> Self:
        if (vector := self._lift(index)).ndim > 1:
            raise IndexingError(f"the index must have at most one dimension, not shape {list(vector.shape)}")
        return vector.reshape(vector.numel())

    def _places(self, dim: int, index: Self) -> tuple[Self, list[Self]]:
        """For `gather` and `scatter`: this with at least one axis, and an index for each of them."""
        x, index = (t if t.ndim else t.reshape(1) for t in (self, index))
        axis = self._axis(dim)
        if index.numel() == 0:
            index = index.reshape([0] * x.ndim)
        if index.ndim != x.ndim or any(index.shape[a] > x.shape[a] for a in range(x.ndim) if a != axis):
            raise IndexingError(
                f"an index of shape {list(index.shape)} does not fit shape {list(self.shape)}"
            )
        return x, [index if a == axis else index._positions(a) for a in range(x.ndim)]

    def _scatter_along(self, dim: int, index: Operand, src: Operand, adds: bool) -> None:
        x, places = self._places(dim, self._lift(index))
        if as_number(src) is None and (src := self._lift(src)).ndim == x.ndim:
            src = src[tuple(map(slice, places[0].shape))]
        if places[0].numel():
            x._scatter(
                [p if a != self._axis(dim) else x._index(p, a, False, -1) for a, p in enumerate(places)],
                src,
                adds,
            )

    def _scatter_slices(self, dim: int, index: Operand, source: Operand, adds: bool) -> None:
        x, source = (t.movedim(dim, 0) if t.ndim else t.reshape(1) for t in (self, self._lift(source)))
        x._scatter([x._index(self._vector(index), 0, False, -1)], source, adds)


def _is_data(key: Any) -> bool:
    return hasattr(key, "shape") or isinstance(key, list)
