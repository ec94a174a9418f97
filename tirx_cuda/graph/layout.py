"""Strided views. Reshaping, permuting, slicing and broadcasting all give one, so chains of them merge."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tirx_cuda.graph.node import Shape


class Layout(NamedTuple):
    """Element `i` of the view is element `offset + dot(i, strides)` of what it views."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, offset: int = 0) -> Layout:
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= size or 1
        return Layout(shape, tuple(reversed(strides)), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The fewest (size, stride) axes that give the same elements in the same order."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                joins = runs and runs[-1][1] == size * stride
                runs.append((size * runs.pop()[0] if joins else size, stride))
        return runs

    @property
    def is_dense(self) -> bool:
        """Whether it is one run of neighbouring elements."""
        return self.size == 0 or [stride for _, stride in self.runs] in ([], [1])

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest element that it views."""
        ends = [(size - 1) * stride for size, stride in self.runs]
        return self.offset + sum(e for e in ends if e < 0), self.offset + sum(e for e in ends if e > 0)

    @property
    def distinct(self) -> int:
        """At most how many different elements it views."""
        low, high = self.reach
        return (
            min(high - low + 1, math.prod(size for size, stride in self.runs if stride)) if self.size else 0
        )

    @property
    def overlaps(self) -> bool:
        """Whether two of its elements might be the same."""
        reach = 1
        for stride, size in sorted((abs(stride), size) for size, stride in self.runs) if self.size else ():
            if stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    @property
    def inverse(self) -> Layout | None:
        """If it only reorders the first `size` elements: the view of it that puts them back."""
        if self.offset or not self.size:
            return None
        sizes, strides = (tuple(run[i] for run in self.runs) for i in range(2))
        axes = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
        return Layout.dense(sizes).permute(axes) if Layout(sizes, strides).permute(axes).is_dense else None

    def has_rows_in_chunks(self, chunk: int) -> bool:
        """Whether its rows are contiguous, do not run into each other, and are whole, aligned chunks."""
        *outer, (length, step) = zip(self.shape, self.strides, strict=True)
        strides = [stride for size, stride in outer if size > 1]
        is_whole = step == 1 and not any(count % chunk for count in (self.offset, length, *strides))
        return is_whole and all(stride >= length for stride in strides)

    def is_aligned_with(self, size: int) -> bool:
        """Whether it is all of `size` elements in order, each perhaps repeated."""
        runs = self.runs
        if runs and runs[-1][1] == 0:
            runs.pop()
        return self.offset == 0 and runs == ([(size, 1)] if size != 1 else [])

    def permute(self, axes: Sequence[int]) -> Layout:
        return Layout(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Layout:
        stride = self.strides[axis]
        return Layout(
            (*self.shape[:axis], count, *self.shape[axis + 1 :]),
            (*self.strides[:axis], stride * step, *self.strides[axis + 1 :]),
            self.offset + start * stride * (count > 0),
        )

    def expand(self, shape: Shape) -> Layout:
        """`shape` is one that it broadcasts to."""
        new = len(shape) - len(self.shape)
        kept = zip(shape[new:], self.shape, self.strides, strict=True)
        return Layout(
            shape, (*[0] * new, *(stride if to == size else 0 for to, size, stride in kept)), self.offset
        )

    def reshape(self, shape: Shape) -> Layout | None:
        """None if that takes a copy."""
        if self.is_dense:
            return Layout.dense(shape, self.offset)
        runs, strides = self.runs, []
        left, stride = runs.pop()
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)
