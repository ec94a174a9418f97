"""The ops of one launch, while fusion gathers them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tirx_cuda.graph.node import Node

MOST_STEPS = 160  # in one kernel, which bounds its arguments and the time to compile it


@dataclass(eq=False)
class Group:
    """It loops over `count` elements, in rows of `width` if it reduces, and runs where its last op stands."""

    position: int
    count: int
    is_open: bool  # whether more ops may join
    ops: list[Node] = field(default_factory=list)
    stored: list[Node] = field(default_factory=list)
    width: int = 0
    steps: int = 0
    anchor: Node | None = None  # a matmul or an update, which excludes reductions
    deadline: float = math.inf  # it must run before this position
    merged: Group | None = None

    @property
    def final(self) -> Group:
        """The group that has its ops now."""
        group = self
        while group.merged:
            group = group.merged
        return group

    def merge_into(self, late: Group, count: int) -> bool:
        """Move into a later group, if both loop over `count` alike and nothing between needs this one."""
        is_alike = self.count == late.count == count and len({self.width, late.width} - {0}) <= 1
        is_free = self.is_open and late.is_open and not (self.anchor or late.anchor)
        fits = late.position < self.deadline and self.steps + late.steps <= MOST_STEPS
        if not (is_alike and is_free and fits):
            return False
        self.merged = late
        late.ops += self.ops
        late.stored += self.stored
        late.width, late.steps = self.width or late.width, self.steps + late.steps
        late.deadline = min(self.deadline, late.deadline)
        return True
