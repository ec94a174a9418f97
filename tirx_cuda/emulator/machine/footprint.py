"""The bytes of a cluster's shared memory that one instruction touches, and who touches each."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.numerics.arrays import CELLS, Array

BANKS = 32
BANK_BYTES = 4


class Footprint:
    """Thread `lanes[i]` accesses `size` aligned bytes at `offsets[i]`.

    Loops and later batches meet the same footprints again, so all that follows from one is kept.
    """

    def __init__(self, lanes: Array, offsets: Array, size: int) -> None:
        self.lanes = lanes
        self.offsets = offsets
        self.size = size
        self.index = offsets // size
        self.start = int(offsets.min())
        self.end = int(offsets.max()) + size

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def gather(self, shared: Array) -> Array:
        """The cells of `Batch.shared` under it, of shape (rows, accesses), with no checks."""
        return shared.view(CELLS[self.size]).take(self.index, axis=1)

    def subset(self, keep: Array) -> "Footprint":
        return self if keep.all() else Footprint(self.lanes[keep], self.offsets[keep], self.size)

    @cached_property
    def word_index(self) -> Array:
        """The 4-byte words that each access lies in, of shape (accesses, words)."""
        return np.asarray(self.offsets[:, None] // 4 + np.arange(max(self.size // 4, 1)))

    @cached_property
    def words(self) -> int:
        """The same words as a bit mask: a quick test of whether two footprints may overlap."""
        first = self.start // 4
        touched = np.zeros(-(-self.end // 4) - first, bool)
        touched[self.word_index - first] = True
        return int.from_bytes(np.packbits(touched, bitorder="little").tobytes(), "little") << first

    @cached_property
    def _by_offset(self) -> Array:
        return np.argsort(self.offsets, kind="stable")

    @cached_property
    def repeats(self) -> tuple[Array, Array]:
        """Pairs of accesses to the same address; each is paired with the next such."""
        order = self._by_offset
        same = (np.diff(self.offsets[order]) == 0).nonzero()[0]
        return order[same], order[same + 1]

    @cached_property
    def bank_conflicts(self) -> int:
        """Wavefronts beyond the fewest possible.

        A wavefront serves 128 bytes: a whole warp of 4-byte accesses, half a warp of 8-byte ones or
        a quarter of 16-byte ones. Threads that access the same word share a broadcast.
        """
        width = max(self.size, BANK_BYTES)
        columns = BANKS * BANK_BYTES // width
        phases = self.lanes // min(columns, WARP_SIZE)
        distinct = np.unique(phases << 32 | self.offsets // width)
        load = np.bincount(
            (distinct >> 32) * columns + distinct % columns, minlength=(phases.max() + 1) * columns
        )
        depth = load.reshape(-1, columns).max(axis=1)
        return int(depth.sum()) - int(np.count_nonzero(depth))

    def overlaps(self, other: "Footprint") -> tuple[Array, Array]:
        """Every pair (one of my accesses, one of `other`'s) that shares a byte."""
        order = other._by_offset
        theirs = other.offsets[order]
        first = np.searchsorted(theirs, self.offsets - other.size, "right")
        counts = np.searchsorted(theirs, self.offsets + self.size, "left") - first
        mine = np.arange(len(counts)).repeat(counts)
        return mine, order[np.arange(len(mine)) + (first - (counts.cumsum() - counts))[mine]]
