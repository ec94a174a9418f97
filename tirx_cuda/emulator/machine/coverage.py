"""Which bytes of a buffer were accessed."""

import numpy as np

from tirx_cuda.emulator.numerics.arrays import Array

_MOST_PENDING = 1 << 16  # runs


class Coverage:
    """Held as runs of bytes, so that its size follows neither the buffer's nor, as a rule, the grid's."""

    def __init__(self) -> None:
        self._starts: list[Array] = []
        self._ends: list[Array] = []
        self._pending, self._limit = 0, _MOST_PENDING

    def mark(self, offsets: Array, size: int) -> None:
        breaks = np.flatnonzero(offsets[1:] - offsets[:-1] != size)
        self._starts += [offsets[:1].copy(), offsets[breaks + 1]]
        self._ends += [offsets[breaks] + size, offsets[-1:] + size]
        self._pending += len(breaks) + 64  # an array costs about as much as that many runs
        if self._pending > self._limit:
            self._merge()

    def count(self) -> int:
        if not self._starts:
            return 0
        self._merge()
        return int((self._ends[0] - self._starts[0]).sum())

    def _merge(self) -> None:
        starts, ends = np.sort(np.concatenate(self._starts)), np.sort(np.concatenate(self._ends))
        gaps = starts[1:] > ends[:-1]
        self._starts, self._ends = [starts[np.r_[True, gaps]]], [ends[np.r_[gaps, True]]]
        self._pending, self._limit = 0, max(_MOST_PENDING, len(self._starts[0]))
