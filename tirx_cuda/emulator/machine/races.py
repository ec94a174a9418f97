"""Finds shared-memory races: accesses that overlap, conflict, and are not ordered by happens-before."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.clocks import SEEN, Clocks
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.numerics.arrays import Array

IN_FLIGHT = 2**31 - 1  # the time of an asynchronous access that nobody has waited for


class Strength(IntEnum):
    """Two accesses may conflict freely if one is ATOMIC and neither is PLAIN."""

    PLAIN = 0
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
    def __init__(self) -> None:
        self.accesses: dict[object, Access] = {}
        self.words = 0  # covers all of them

    def add(self, access: Access) -> None:
        self.accesses[access.key] = access
        self.words |= access.footprint.words

    def near(self, footprint: Footprint) -> list[Access]:
        start, end, words = footprint.start, footprint.end, footprint.words
        if not words & self.words:
            return []
        return [
            access
            for access in self.accesses.values()
            if (other := access.footprint).start < end and start < other.end and other.words & words
        ]


class Races(Unit):
    """Keeps every access that some thread may not yet be ordered after."""

    def __init__(self, batch: Batch) -> None:
        self.reads = _Log()
        self.writes = _Log()

    def record(self, access: Access) -> None:
        (self.writes if access.writes else self.reads).add(access)

    def complete(
        self, access: Access, time: int, agent: int | None = None, part: Array | None = None
    ) -> Access:
        """An access in flight is over (only `part` of it, if given). Returns what is still in flight."""
        log = self.writes if access.writes else self.reads
        del log.accesses[access.key]
        done = access.footprint if part is None else access.footprint.subset(part)
        log.add(replace(access, footprint=done, time=time, agent=agent))
        if part is not None and not part.all():
            access = replace(access, footprint=access.footprint.subset(~part))
            log.add(access)
        return access

    def forget(self, vector: Array) -> None:
        """Every thread of the cluster has just learned `vector`, at a barrier."""
        logs, self.reads, self.writes = (self.reads, self.writes), _Log(), _Log()
        for log in logs:
            for access in log.accesses.values():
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
        finished = earlier.time != IN_FLIGHT
        if finished and earlier.agent is None:
            unordered &= lanes != others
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
