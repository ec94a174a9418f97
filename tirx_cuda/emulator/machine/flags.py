"""Happens-before within a cluster through flags, in shared or global memory."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.buffers import TAG_SHIFT, in_window
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.semantics import Scope
from tirx_cuda.emulator.machine.shared_addresses import OFFSET_MASK
from tirx_cuda.emulator.machine.spaces import flatten, threads_of
from tirx_cuda.emulator.numerics.arrays import Array

_MAX_PLACES = 64  # beyond this many, neighbours are merged, which can only hide a race


class _Place(NamedTuple):
    """The range of addresses that one instruction used, in any row."""

    start: int
    end: int


class Flags(Unit):
    def __init__(self, batch: Batch) -> None:
        self.released: dict[_Place, Array] = {}  # for each place, a vector for each block that may acquire it

    def publish(self, batch: Batch, space: str, address: Array, lanes: Mask, size: int) -> None:
        """The running step writes a flag: with a release, or else after whatever fences came before."""
        clocks, semantics, geometry = batch.unit(Clocks), batch.step.semantics, batch.geometry
        index = np.flatnonzero(lanes.any(axis=0))
        if not semantics.releases and not clocks.memory_fenced[:, index].any():
            return

        def released(writers: Array, scope: Scope) -> Array:
            if semantics.releases and semantics.scope >= scope and len(writers):
                return clocks.release(writers)
            return clocks.release_fenced(writers, scope)

        ranks = range(geometry.ranks)
        vectors = np.stack([released(index[geometry.rank[index] == rank], Scope.BLOCK) for rank in ranks])
        if geometry.ranks > 1:
            np.maximum(vectors, released(index, Scope.CLUSTER), out=vectors)
        self._add(_place(batch, space, address, lanes, size), vectors)
        if len(self.released) > _MAX_PLACES:
            places = sorted(self.released)
            pair = min(pairwise(places), key=lambda pair: pair[1].end - pair[0].start)
            merged = np.maximum(*(self.released.pop(place) for place in pair))
            self._add(_Place(pair[0].start, max(place.end for place in pair)), merged)

    def observe(self, batch: Batch, space: str, address: Array, lanes: Mask, size: int) -> None:
        """The running step reads a flag."""
        if not self.released:
            return
        start, end = _place(batch, space, address, lanes, size)
        found = [each for place, each in self.released.items() if place.start < end and start < place.end]
        index, ranks = np.flatnonzero(lanes.any(axis=0)), batch.geometry.rank
        for rank, vector in enumerate(np.maximum.reduce(found) if found else ()):
            if len(readers := index[ranks[index] == rank]):
                batch.unit(Clocks).acquire(readers, vector)

    def _add(self, place: _Place, vectors: Array) -> None:
        self.released[place] = np.maximum(self.released.get(place, 0), vectors)


def _place(batch: Batch, space: str, address: Array, lanes: Mask, size: int) -> _Place:
    """Every way to name a byte gives one number: its offset in shared memory, or its host address."""
    rows = max(len(address), len(lanes))
    used = flatten(batch, address, threads_of(batch, lanes, rows), rows).astype(np.uint64)
    is_shared = in_window(used, "shared") | (space == "shared")
    used &= np.where(is_shared, np.uint64(OFFSET_MASK), np.uint64((1 << TAG_SHIFT) - 1))
    return _Place(int(used.min()), int(used.max()) + size)
