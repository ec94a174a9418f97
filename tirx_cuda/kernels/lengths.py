"""One size of a call that may change, such as M or a cache's length, without a new plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Length(int):
    """`factor` times that size. Multiplying it gives another; any other arithmetic gives a plain int."""

    factor: int

    def __new__(cls, size: int, factor: int = 1) -> Length:
        length = super().__new__(cls, size * factor)
        length.factor = factor
        return length

    def __mul__(self, by: int) -> int:
        return Length(self // self.factor, self.factor * by) if type(by) is int and by > 0 else int(self) * by

    __rmul__ = __mul__

    def stride(self, stride: int, inner: int) -> int:
        """That of an axis outside its own, whose stride is `inner`. It grows too, if it is a multiple."""
        size = self // self.factor
        return Length(size, stride // size) if stride and inner and stride % (self * inner) == 0 else stride


class Varying(NamedTuple):
    """An op's promise: for any size in `sizes`, its launches differ only in each `Length`."""

    length: Length
    sizes: range
    axis: int  # from the end
    tensors: Sequence[Tensor]  # those given that have the size there

    def holds_for(self, given: Sequence[Tensor]) -> bool:
        """Not if one of its tensors is also another of a call's arguments, whose size is fixed."""
        own, everyone = ([*map(id, tensors)] for tensors in (self.tensors, given))
        return all(own.count(x) == everyone.count(x) for x in own)

    def layout(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        """A given tensor's shape and strides."""
        shape, strides = list(tensor.shape), list(tensor.stride())
        if any(tensor is own for own in self.tensors):
            shape[self.axis] = self.length
            strides[: self.axis] = [self.length.stride(x, strides[self.axis]) for x in strides[: self.axis]]
        return shape, strides


def bucket(size: int, steps: int = 8) -> range:
    """The sizes that are served alike: `steps` buckets for each doubling, at least 16 wide past 16."""
    top = 1 << (size - 1).bit_length()
    width = max(top // 2 // steps, min(16, top // 2), 1)
    last = -(-size // width) * width
    return range(last - width + 1, last + 1)
