"""The one node type."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """A value, and the op that gives it. Its elements are numbered in row-major order.

    Nodes are ordered by `serial`, as they were made. That keeps a program's reads before its writes.
    """

    op: str
    inputs: tuple[Node, ...]
    attrs: Any  # hashable; see the op table
    shape: Shape
    dtype: str
    data: Any = None  # an input's memory or a scalar's value, which are no part of the graph's structure
    origin: Any = None  # what a front end knows of an input's memory
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str:
        """For people to read, as `float32[2, 3]`."""
        return f"{self.dtype}{list(self.shape)}"

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"
