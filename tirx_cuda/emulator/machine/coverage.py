"""Which bytes of a buffer were accessed."""

import numpy as np

from tirx_cuda.emulator.numerics.arrays import Array


class Coverage:
    """The marks of a large buffer take memory only where they are set."""

    def __init__(self) -> None:
        self._marks: dict[int, Array] = {}  # by the size of an access: one for each aligned cell
        self._low, self._high = 2**63, 0

    def mark(self, length: int, offsets: Array, size: int) -> None:
        if size not in self._marks:
            self._marks[size] = np.zeros(length // size + 1, bool)
        self._marks[size][offsets >> size.bit_length() - 1] = True
        self._low, self._high = min(self._low, int(offsets.min())), max(self._high, int(offsets.max()) + size)

    def count(self, base: int) -> int:
        """`base` is the buffer's address, to which cells are aligned."""
        if len(self._marks) < 2:
            spans = (
                (size, marks[self._low // size : self._high // size + 1])
                for size, marks in self._marks.items()
            )
            return sum(size * int(np.count_nonzero(marks)) for size, marks in spans)
        covered = np.zeros(self._high - self._low, bool)
        for size, marks in self._marks.items():
            first = self._low // size
            starts = (np.flatnonzero(marks[first : self._high // size + 1]) + first) * size + -base % size
            for byte in range(size):
                covered[starts + (byte - self._low)] = True
        return int(np.count_nonzero(covered))
