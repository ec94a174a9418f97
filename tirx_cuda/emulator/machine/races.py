"""Finds shared-memory races: accesses that overlap, conflict, and are not ordered by happens-before."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.clocks import INITIALIZED, SEEN, Clocks
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.numerics.arrays import Array

_PAGE_BYTES = 256
_MAX_CONVERGENCES = 2048
IN_FLIGHT = 2**31 - 1  # the time of an asynchronous access that nobody has waited for


class Strength(IntEnum):
    """Two accesses may conflict freely if one is ATOMIC and neither is PLAIN."""

    PLAIN = 0
    MBARRIER_INIT = 1  # plain too, but with a fence of its own
    VOLATILE = 2
    ATOMIC = 3  # atomics, relaxed, acquire and release accesses, and a volatile load in a spin loop


@dataclass(frozen=True, eq=False)
class Access:
    footprint: Footprint
    pc: int
    time: int
    writes: bool
    strength: Strength = Strength.PLAIN
    agent: int | None = None  # the asynchronous unit that makes it, if the threads do not
    what: str = ""  # such as "cp.async", if asynchronous

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def key(self) -> object:
        """A thread's access replaces its last one of the same kind: what follows it follows both."""
        return self if self.time == IN_FLIGHT else (self.footprint, self.pc, self.agent)


@dataclass(frozen=True)
class Race:
    earlier: Access
    earlier_lane: int
    lane: int
    offset: int


class _Log:
    """Small accesses are filed by page, so that a thread walking an array does not search them all."""

    def __init__(self) -> None:
        self.pages: dict[int | None, dict[object, Access]] = defaultdict(dict)  # None: those that span pages
        self.words = 0  # covers all of them

    def __iter__(self) -> Iterator[Access]:
        return (access for page in self.pages.values() for access in page.values())

    def add(self, access: Access) -> None:
        self.pages[_page(access.footprint)][access.key] = access
        self.words |= access.footprint.words

    def remove(self, access: Access) -> None:
        del self.pages[_page(access.footprint)][access.key]

    def near(self, footprint: Footprint) -> list[Access]:
        start = footprint.start
        end = footprint.end
        words = footprint.words
        page = _page(footprint)
        if not words & self.words:
            return []
        return [
            access
            for access in (self if page is None else (*self.pages[page].values(), *self.pages[None].values()))
            if (other := access.footprint).start < end and start < other.end and other.words & words
        ]


def _page(footprint: Footprint) -> int | None:
    page = footprint.start // _PAGE_BYTES
    return page if (footprint.end - 1) // _PAGE_BYTES == page else None


class Races(Unit):
    """Keeps every access that some thread may not yet be ordered after."""

    def __init__(self, batch: Batch) -> None:
        self.reads = _Log()
        self.writes = _Log()
        self.convergences: deque[tuple[int, Array]] = deque(maxlen=_MAX_CONVERGENCES)  # when, and which lanes

    def converge(self, clocks: Clocks, lanes: Mask) -> None:
        """Whole warps have run a shuffle, a vote or an ldmatrix together.

        That publishes no write. But their earlier reads are over, so one lane can then free the buffer.
        """
        if self.reads.words:
            self.convergences.append((clocks.tick(), lanes[0] if len(lanes) == 1 else lanes.min(axis=0)))
        if clocks.has_global_reads:
            clocks.converged[lanes.any(axis=0)] = clocks.tick()

    def _over_by_convergence(self, clocks: Clocks, time: int, readers: Array, writers: Array) -> Array:
        met = np.full(len(readers), IN_FLIGHT)  # when each reader's warp first converged after the read
        for when, lanes in self.convergences:
            if when > time:
                met = np.where(lanes[readers], np.minimum(met, when), met)
                if met.max() < IN_FLIGHT:
                    break
        warps = readers // WARP_SIZE
        witnesses = warps[:, None] * WARP_SIZE + np.arange(WARP_SIZE)
        heard = clocks.knows(writers[:, None], witnesses, met[:, None]).any(axis=1)
        return np.asarray(heard | (met < IN_FLIGHT) & (writers // WARP_SIZE == warps))

    def record(self, access: Access) -> None:
        (self.writes if access.writes else self.reads).add(access)

    def complete(
        self, access: Access, time: int, agent: int | None = None, part: Array | None = None
    ) -> Access:
        """An access in flight is over (only `part` of it, if given). Returns what is still in flight."""
        log = self.writes if access.writes else self.reads
        log.remove(access)
        done = access.footprint if part is None else access.footprint.subset(part)
        log.add(replace(access, footprint=done, time=time, agent=agent))
        if part is not None and not part.all():
            access = replace(access, footprint=access.footprint.subset(~part))
            log.add(access)
        return access

    def forget(self, vector: Array) -> None:
        """Every thread of the cluster has just learned `vector`, at a barrier."""
        logs, self.reads, self.writes = (self.reads, self.writes), _Log(), _Log()
        self.convergences.clear()
        for log in logs:
            for access in log:
                if access.time == IN_FLIGHT or (access.agent and vector[SEEN, access.agent] < access.time):
                    self.record(access)

    def find(self, clocks: Clocks, access: Access, changed: Callable[[], Array] | None = None) -> Race | None:
        """`changed()` tells, for each byte of each access of a write, whether it alters memory."""
        footprint = access.footprint
        candidates = self.writes.near(footprint) + (self.reads.near(footprint) if access.writes else [])
        views = clocks.views(footprint.lanes) if candidates else []
        for earlier in candidates:
            if earlier.strength + access.strength >= Strength.VOLATILE + Strength.ATOMIC:
                continue
            agents = earlier.footprint.lanes if earlier.agent is None else earlier.agent
            if all(clocks.vectors[view, SEEN, agents].min() >= earlier.time for view in views):
                continue
            if race := self._compare(clocks, earlier, access, changed):
                return race
        return None

    def _compare(
        self, clocks: Clocks, earlier: Access, access: Access, changed: Callable[[], Array] | None
    ) -> Race | None:
        now, before = access.footprint, earlier.footprint
        mine, theirs = now.overlaps(before)
        lanes, others = now.lanes[mine], before.lanes[theirs]
        offsets = np.maximum(now.offsets[mine], before.offsets[theirs])
        unordered = ~clocks.knows(lanes, others if earlier.agent is None else earlier.agent, earlier.time)
        if earlier.strength is Strength.MBARRIER_INIT:
            unordered &= ~clocks.knows(lanes, others, earlier.time, INITIALIZED)
        finished = earlier.time != IN_FLIGHT
        if finished and earlier.agent is None:
            unordered &= lanes != others
            if not earlier.writes and self.convergences and unordered.any():
                unordered &= ~self._over_by_convergence(clocks, earlier.time, others, lanes)
        if finished and earlier.writes and earlier.strength is not Strength.ATOMIC and unordered.any():
            if changed is not None:
                # Writing the value that is already there is no race.
                at = (offsets - now.offsets[mine])[:, None] + np.arange(min(now.size, before.size))
                unordered &= changed()[mine[:, None], at].any(axis=1)
            elif not access.writes and earlier.agent is None:
                # Nor is reading what several threads wrote alike, if the reader is ordered after one of them.
                place = mine * 32 + offsets % 32
                unordered &= ~np.isin(place, place[~unordered])
        if not unordered.any():
            return None
        first = int(unordered.argmax())
        return Race(earlier, int(others[first]), int(lanes[first]), int(offsets[first]))
