"""Happens-before within a cluster, as vector clocks.

An agent is a thread or an asynchronous unit. A vector says, for each agent, up to what time its
accesses are known to be over (row SEEN), and in a row for each kind of fence, up to what time they
have passed one. Threads that have just synchronised know the same things, so they share a vector.
"""

from collections.abc import Callable, Hashable

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.semantics import Scope
from tirx_cuda.emulator.numerics.arrays import Array

SEEN = 0
ASYNC_SHARED, ASYNC_GLOBAL, TENSOR_MAP = 1, 2, 3  # proxy fences
RELEASED, ACQUIRED = 4, 5  # the two halves of a memory fence of grid scope
INITIALIZED = 6  # fence.mbarrier_init
EXECUTED = 7  # known to have run through a relaxed arrival, which is enough to order tensor memory
_ROWS = 8
_UNITS = 256  # beyond this many, units share a clock, which can only hide a race


class Clocks(Unit):
    """Lanes are given as index arrays."""

    def __init__(self, batch: Batch) -> None:
        self.lanes = batch.geometry.lanes
        self.now = 0
        self.vectors = np.zeros((8, _ROWS, self.lanes + _UNITS), np.int32)
        self.used = 1
        self.view = np.zeros(self.lanes, np.intp)  # each thread's row of `vectors`
        self.fenced = np.zeros((_ROWS, self.lanes), np.int32)  # when each thread last ran each kind of fence
        self.fenced[SEEN] = np.iinfo(np.int32).max  # a thread follows all that it has done
        self.memory_fenced = np.zeros(
            (len(Scope), self.lanes), np.int32
        )  # and a memory fence, by least scope
        self.converged = np.zeros(self.lanes, np.int32)  # and a collective of its whole warp
        self.has_global_reads = False  # without which `converged` is not kept
        self.glimpsed: Array | None = None  # all that relaxed waits have seen, for a fence to acquire
        self.has_glimpsed = np.zeros(self.lanes, bool)
        self.has_fenced = False
        self.has_tensor_memory = False  # without which the row EXECUTED is not kept
        self.unit_agents: dict[Hashable, int] = {}

    def tick(self) -> int:
        self.now += 1
        return self.now

    def agent(self, unit: Hashable) -> int:
        return self.lanes + self.unit_agents.setdefault(unit, len(self.unit_agents) % _UNITS)

    def empty(self) -> Array:
        return np.zeros(self.vectors.shape[1:], np.int32)

    def views(self, lanes: Array) -> list[int]:
        return list(np.bincount(self.view[lanes]).nonzero()[0])

    def knowledge(self, lanes: Array) -> Array:
        """What any of `lanes` knows of other agents."""
        return np.asarray(self.vectors[self.views(lanes)].max(axis=0))

    def release(self, lanes: Array) -> Array:
        """All that `lanes` know and have done."""
        vector = self.knowledge(lanes)
        if self.has_fenced:
            chosen = np.zeros(self.lanes, bool)
            chosen[lanes] = True
            own = vector[SEEN + 1 :, : self.lanes]
            np.maximum(own, self.fenced[SEEN + 1 :] * chosen, out=own)
        vector[SEEN, lanes] = self.tick()
        return vector

    def release_fenced(self, lanes: Array, scope: Scope = Scope.BLOCK) -> Array:
        """What a relaxed operation of `lanes` releases: only what they did before a fence of `scope`."""
        fenced = lanes[self.memory_fenced[scope, lanes] > 0]
        vector = self.knowledge(fenced) if len(fenced) else self.empty()
        vector[SEEN, fenced] = np.maximum(vector[SEEN, fenced], self.memory_fenced[scope, fenced])
        if self.has_fenced and len(fenced := lanes[self.fenced[INITIALIZED, lanes] > 0]):
            np.maximum(vector[INITIALIZED], self.release(fenced)[INITIALIZED], out=vector[INITIALIZED])
        if self.has_tensor_memory:
            vector[EXECUTED] = self.release(lanes)[[SEEN, EXECUTED]].max(axis=0)
        return vector

    def acquire(self, lanes: Array, vector: Array) -> None:
        self._learn(lanes, lambda known: np.maximum(known, vector))

    def synchronize(self, lanes: Array, extra: Array | None = None) -> Array:
        """Each of `lanes` learns all that the others know, and `extra`."""
        vector = self.release(lanes)
        if extra is not None:
            np.maximum(vector, extra, out=vector)
        self._reserve(1)
        self.view[lanes] = self._add(vector)
        return vector

    def synchronize_groups(self, lanes: Array, keys: Array) -> None:
        """Lanes with equal keys synchronise."""
        for key in np.unique(keys):
            self.synchronize(lanes[keys == key])

    def acquire_relaxed(self, lanes: Array, vector: Array) -> None:
        """What a relaxed operation of `lanes` sees counts only after their next fence."""
        self.glimpsed = vector if self.glimpsed is None else np.maximum(self.glimpsed, vector)
        self.has_glimpsed[lanes] = True

    def memory_fence(self, lanes: Array, scope: Scope, acquires: bool, releases: bool) -> None:
        if acquires and self.glimpsed is not None and len(due := lanes[self.has_glimpsed[lanes]]):
            self.acquire(due, self.glimpsed)
            self.has_glimpsed[due] = False
        if releases:
            self.memory_fenced[: scope + 1, lanes] = self.tick()

    def fence(self, lanes: Array, rows: list[int]) -> None:
        """A fence covers the thread's own accesses, and those of others that it knows of."""
        self.has_fenced, time = True, self.tick()
        for row in rows:
            self.fenced[row, lanes] = time
        sources = [SEEN if row in rows else row for row in range(_ROWS)]
        self._learn(lanes, lambda known: known[sources])

    def knows(self, lanes: Array, agents: Array | int, times: Array | int, row: Array | int = SEEN) -> Array:
        """For each of `lanes`, whether the matching access of another agent is ordered before it."""
        return np.asarray(self.vectors[self.view[lanes], row, agents] >= times)

    def _learn(self, lanes: Array, update: Callable[[Array], Array]) -> None:
        self._reserve(len(self.views(lanes)))
        successor = np.arange(self.used)
        for view in self.views(lanes):
            learned = update(self.vectors[view])
            if (learned != self.vectors[view]).any():
                successor[view] = self._add(learned)
        self.view[lanes] = successor[self.view[lanes]]

    def _add(self, vector: Array) -> int:
        self.vectors[self.used] = vector
        self.used += 1
        return self.used - 1

    def _reserve(self, count: int) -> None:
        """Make room for `count` more vectors, dropping those that no thread has any more."""
        if self.used + count > len(self.vectors):
            kept, self.view = np.unique(self.view, return_inverse=True)
            vectors = np.empty((2 * (len(kept) + count) + 16, *self.vectors.shape[1:]), np.int32)
            vectors[: len(kept)] = self.vectors[kept]
            self.vectors, self.used = vectors, len(kept)
