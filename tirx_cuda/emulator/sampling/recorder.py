"""The trace of the running cluster, and the state of its barriers as a trace numbers their phases."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.buffers import Buffer
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.mbarriers import Mbarrier, Mbarriers
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.sampling.sample import Event, Kind, Trace
from tirx_cuda.emulator.sampling.traffic import Traffic


class Guardian(Protocol):
    """Stands between a sample and the caller's memory."""

    def before_steering(self, batch: Batch, buffer: Buffer) -> None: ...

    def before_writing(self, buffer: Buffer) -> None: ...


class Recorder(Unit):
    """A batch of one row never forks."""

    guardian: Guardian
    peers = 0  # other clusters that take work from the same counters

    def __init__(self, batch: Batch) -> None:
        self.trace = Trace(int(batch.clusters[0]))
        self.traffic = Traffic(batch.launch, self.trace)
        self.mbarriers = batch.units[Mbarriers] = _NotedMbarriers(batch)
        self.warps_per_block = batch.geometry.block_lanes // WARP_SIZE
        self.phases: Counter[Any] = Counter()  # of each named barrier, by rank and number
        self.arrived: Counter[Any] = Counter()  # threads, in that phase
        self.waiting: dict[int, Any] = {}  # the phase that each warp at a named barrier waits for
        self.cluster_phases = np.zeros((2, batch.geometry.lanes // WARP_SIZE), int)  # arrivals, and waits
        self.measured: dict[Any, list[int]] = {}  # bank conflicts of an instruction's first few runs
        self.forced: set[int] = set()  # branches that go the other way, once
        self._last: tuple[Mask | None, bytes] = None, b""

    def warps(self, lanes: Mask) -> bytes:
        if lanes is not self._last[0]:
            self._last = lanes, (np.packbits(lanes).view(np.uint32) != 0).tobytes()
        return self._last[1]

    def warps_of(self, numbers: Any) -> bytes:
        chosen = np.zeros(self.cluster_phases.shape[1], bool)
        chosen[numbers] = True
        return chosen.tobytes()

    def busiest(self, warps: bytes) -> int:
        """The most of them in one block."""
        size = self.warps_per_block
        return max(warps.count(1, start, start + size) for start in range(0, len(warps), size))

    def add(self, kind: Kind, pc: int, warps: bytes, **more: Any) -> None:
        self.trace.events.append(Event(kind, pc, warps, **more))

    def touched(self) -> list[tuple[Mbarrier, int, Array]]:
        """The mbarriers named since the last call, each with its phase then and the lanes that named it."""
        noted, self.mbarriers.noted = self.mbarriers.noted, []
        return noted


class _NotedMbarriers(Mbarriers):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.noted: list[tuple[Mbarrier, int, Array]] = []

    def find(
        self, batch: Batch, lanes: Array, address: Array, remote: bool = False
    ) -> Iterator[tuple[Mbarrier, Array]]:
        found = list(super().find(batch, lanes, address, remote))
        self.noted += [(barrier, barrier.phase, lanes[positions]) for barrier, positions in found]
        return iter(found)
