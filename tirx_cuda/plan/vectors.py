"""What neighbouring elements of a loop have in common, which decides how a vector of them is accessed."""

import functools

from tirx_cuda.graph.rules import REDUCTIONS
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import COLUMN, Loop, Step, steps_in

VECTOR, LANE = "q", "lane"


class Vectors:
    """The variable `along` is `q * size + lane`."""

    def __init__(self, loop: Loop, along: str, size: int) -> None:
        self._loop, self._along, self._size = loop, along, size
        self._split: dict[Index, Index] = {}

    def split(self, index: Index) -> Index:
        """In terms of `q` and `lane`."""
        if index not in self._split:
            position = Index.variable(VECTOR) * self._size + Index.variable(LANE, self._size)
            self._split[index] = index.where(self._along, position)
        return self._split[index]

    def sign_of(self, index: Index) -> Index:
        """An index that is negative just where this one is, with no `lane` if it can do without."""
        coarse = self.split(index) // self._size
        return self.split(index) if LANE in coarse.variables else coarse

    @functools.cached_property
    def varies(self) -> list[bool]:
        """Whether each step may differ from lane to lane."""

        def moves(step: Step) -> bool:
            place = step.place and (self.sign_of if step.op == "negative" else self.split)(step.place)
            return step.op == "accum" or bool(place and LANE in place.variables)

        return self._loop.following(moves, stops=REDUCTIONS if self._along == COLUMN else ())

    def stride(self, index: Index, guard: int | None = None) -> int | None:
        """How far an access moves from lane to lane. None if that varies, or if its guard does."""
        if any(self.varies[number] for number in (*steps_in(index), *([] if guard is None else [guard]))):
            return None
        return self.split(index).stride(LANE)
