"""mbarrier objects, and the asynchronous work that completes on them (PTX ISA 9.7.13.15).

Work completes as late as it can: only when a thread tests the barrier, or when the phase must end
to make room for the next.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tirx_cuda.emulator.machine import shared_addresses
from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.clocks import SEEN, Clocks
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.numerics.arrays import Array

SIZE = 8
MAX_COUNT = (1 << 20) - 1
STAMP = 0x6D62_6172_7269_6572  # what a live barrier holds in memory, so that a store over it shows


class Work(Protocol):
    """Something in flight, which delivers bytes or arrivals to a barrier when it lands."""

    @property
    def bytes(self) -> int: ...

    @property
    def arrivals(self) -> int: ...

    def land(self, batch: Batch, time: int, agent: int) -> None: ...


@dataclass
class Mbarrier:
    offset: int
    expected: int
    pending: int
    releasing: Array  # what those who arrive in this phase have released
    released: Array  # the same for all finished phases
    phase: int = 0
    bytes: int = 0  # expected and not yet delivered
    in_flight: deque[Work] = field(default_factory=deque)

    def release(self, vector: Array) -> None:
        self.releasing = np.maximum(self.releasing, vector)

    def expect(self, batch: Batch, count: int) -> None:
        self.make_room(batch)
        self.bytes += count
        self._advance(batch)

    def arrive(self, batch: Batch, count: int, lane: int) -> None:
        if count > self.pending:
            problem = f"{batch.who(lane)} arrives {count} time(s) at {self.describe(batch, lane)}"
            raise batch.fault("race", f"{problem}: more arrivals than the phase takes")
        self.pending -= count
        self._advance(batch)

    def make_room(self, batch: Batch) -> None:
        if self.pending == 0:
            self.settle(batch)

    def settle(self, batch: Batch) -> None:
        """Land just enough work to end the phase, if work is all that it lacks."""
        clocks, phase = batch.unit(Clocks), self.phase
        if self.pending > sum(work.arrivals for work in self.in_flight):
            return
        while self.in_flight and self.phase == phase:
            work = self.in_flight.popleft()
            agent = clocks.agent(self.offset)
            time = clocks.tick()
            work.land(batch, time, agent)
            self.releasing = self.releasing.copy()
            self.releasing[SEEN, agent] = time
            self.bytes -= work.bytes
            self.pending -= work.arrivals
            self._advance(batch)

    def _advance(self, batch: Batch) -> None:
        batch.launch.changes += 1
        if self.pending <= 0 and self.bytes == 0:
            self.phase += 1
            self.pending += self.expected
            self.released = self.releasing

    def describe(self, batch: Batch, lane: int) -> str:
        state = f"phase {self.phase} lacks {self.pending} of {self.expected} arrivals and {self.bytes} bytes"
        return f"the mbarrier at {shared_addresses.describe(batch, self.offset, lane)}, whose {state}"


def locate(batch: Batch, lanes: Array, address: Array, remote: bool = False) -> Footprint:
    """Where the lanes' mbarriers are.

    Only a `remote` operation, which returns nothing, may name another block's.
    """
    footprint = shared_addresses.footprint_of(batch, lanes, batch.common(address, lanes), SIZE)
    if not remote and batch.geometry.ranks > 1:
        foreign = footprint.offsets // batch.launch.shared_stride != batch.geometry.rank[lanes]
        if foreign.any():
            lane = lanes[foreign.argmax()]
            place = shared_addresses.describe(batch, footprint.offsets[foreign.argmax()], lane)
            problem = f"{batch.who(lane)} uses {place}, but another block's mbarrier can only be signalled"
            raise batch.fault("out-of-bounds", problem)
    return footprint


class Mbarriers(Unit):
    def __init__(self, batch: Batch) -> None:
        self.at: dict[int, Mbarrier] = {}  # by offset in the row

    def find(
        self, batch: Batch, lanes: Array, address: Array, remote: bool = False
    ) -> Iterator[tuple[Mbarrier, Array]]:
        """Each barrier at `address`, with the positions among `lanes` of those that name it. May fork."""
        footprint = locate(batch, lanes, address, remote)
        offsets = (
            [footprint.start]
            if footprint.end - footprint.start == SIZE
            else np.unique(footprint.offsets).tolist()
        )
        groups = [(offset, np.flatnonzero(footprint.offsets == offset)) for offset in offsets]
        for offset, positions in groups:
            if offset not in self.at:
                problem = "with no mbarrier.init before"
            elif batch.checks and batch.shared[0, offset : offset + SIZE].view(np.uint64)[0] != STAMP:
                problem = "as an mbarrier, but it has been overwritten since its mbarrier.init"
            else:
                continue
            lane = lanes[positions[0]]
            place = shared_addresses.describe(batch, offset, lane)
            raise batch.fault("uninitialized", f"{batch.who(lane)} uses {place} {problem}")
        if batch.checks:
            batch.unit(Sanitizer).read(batch, footprint, Strength.ATOMIC)
        return ((self.at[offset], positions) for offset, positions in groups)
