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
    grain: int = 1  # the longest register array that it meets in order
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

    def meets(self, size: int) -> bool:
        """Whether an aligned value of this size has one element for each of the loop's, or of its arrays."""
        return size > 0 and self.count % size == 0 and self.grain % (self.count // size) == 0

    def spread(self, count: int, length: int) -> bool:
        """Loop over `count` elements, in arrays of `length`, if the ops so far allow that."""
        width = self.anchor.shape[-1] if self.anchor and self.anchor.op == "matmul" else self.width
        may_grow = not (self.width or self.anchor) and count % self.count == 0
        grain = max(length, self.grain * count // self.count)
        if width % length or grain > max(length, self.grain) or not (count == self.count or may_grow):
            return False
        self.count, self.grain = count, grain
        return True

    def merge_into(self, late: Group, count: int, width: int = 0) -> bool:
        """Move into a later group, if both loop over `count` alike and nothing between needs this one.

        If those are the results of rows of `width`, one of the groups may loop over the rows' elements.
        """
        small, large = sorted((self, late), key=lambda group: group.count)
        by_row = large.count == count * width > count and not small.width and small.grain == 1
        widths = {self.width, late.width, width * by_row} - {0}
        is_alike = small.count == count and (by_row or large.count == count) and len(widths) <= 1
        is_free = self.is_open and late.is_open and not (self.anchor or late.anchor)
        grain = max(self.grain, late.grain)
        is_alike = is_alike and max(widths, default=0) % grain == 0
        fits = late.position < self.deadline and self.steps + late.steps <= MOST_STEPS
        if not (is_alike and is_free and fits):
            return False
        self.merged = late
        late.ops += self.ops
        late.stored += self.stored
        late.count, late.width, late.grain = large.count, max(widths, default=0), grain
        late.steps += self.steps
        late.deadline = min(self.deadline, late.deadline)
        return True
