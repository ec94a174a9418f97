"""One cluster's accesses to global memory, counted many at a time."""

from typing import NamedTuple

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.machine.batch import Launch
from tirx_cuda.emulator.machine.buffers import TAG_SHIFT, Buffer
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.sampling.sample import SECTOR, Extent, Hot, Trace

L1_BYTES = 96 << 10  # a load hits if its block asked for the sector among the last so many bytes


class Access(NamedTuple):
    pc: int
    lanes: Array
    addresses: Array
    size: int
    writes: bool
    is_cached: bool  # in L1
    is_atomic: bool


def buffer_at(launch: Launch, address: int) -> Buffer | None:
    tag = address >> TAG_SHIFT
    return launch.memory.buffers.get(tag) if tag else launch.memory.holding(address)


def extent_of(buffer: Buffer) -> Extent:
    return buffer.host, len(buffer.data)


class Traffic:
    def __init__(self, launch: Launch, trace: Trace) -> None:
        self._launch, self._trace = launch, trace
        self._pending: list[Access] = []
        self._pending_bytes = 0
        self._sectors: tuple[list[Array], list[Array]] = [], []  # read, and written
        self._atomics: list[Access] = []
        self._boxes: set[object] = set()

    def add(self, access: Access) -> None:
        self._pending.append(access)
        self._atomics += [access] * access.is_atomic
        self._pending_bytes += len(access.lanes) * access.size
        if self._pending_bytes > L1_BYTES * self._launch.geometry.ranks:
            self._count()

    def add_bulk(self, pc: int, base: int, corner: object, size: int, writes: bool) -> None:
        """Two copies count as the same bytes if they have the same base and corner."""
        self._trace.l2_bytes[pc] += size
        if (key := (base, corner, writes)) not in self._boxes and (buffer := buffer_at(self._launch, base)):
            self._boxes.add(key)
            (self._trace.written if writes else self._trace.read)[extent_of(buffer)] += size

    def finish(self) -> None:
        self._count()
        for parts, totals in zip(self._sectors, (self._trace.read, self._trace.written), strict=True):
            addresses = np.unique(np.concatenate(parts or [np.zeros(0, np.int64)])) * SECTOR
            for extent, span in self._by_buffer(addresses):
                totals[extent] += (span.stop - span.start) * SECTOR
        if self._atomics:
            pcs = np.repeat([each.pc for each in self._atomics], [len(each.lanes) for each in self._atomics])
            every = np.concatenate([each.addresses for each in self._atomics])
            addresses, first, counts = np.unique(every, return_index=True, return_counts=True)
            for extent, span in self._by_buffer(addresses):
                worst = span.start + counts[span].argmax()
                self._trace.hottest[extent] = Hot(
                    int(counts[worst]), int(pcs[first[worst]]), int(addresses[worst])
                )

    def _by_buffer(self, addresses: Array) -> list[tuple[Extent, slice]]:
        """Splits sorted addresses by buffer. A sector may start before its buffer does."""
        found, start = [], 0
        while start < len(addresses):
            first = int(addresses[start])
            buffer = buffer_at(self._launch, first) or buffer_at(self._launch, first + SECTOR - 1)
            tag = first >> TAG_SHIFT
            limit = tag + 1 << TAG_SHIFT if tag or not buffer else buffer.host + len(buffer.data)
            end = max(int(np.searchsorted(addresses, limit)), start + 1)
            found += [(extent_of(buffer), slice(start, end))] if buffer and buffer.counted else []
            start = end
        return found

    def _count(self) -> None:
        accesses, self._pending, self._pending_bytes = self._pending, [], 0
        if not accesses:
            return
        geometry = self._launch.geometry
        pcs, lanes, addresses, sizes, writes, is_cached, _ = zip(*accesses, strict=True)
        which = np.arange(len(accesses)).repeat([len(each) for each in lanes])
        lane, address = np.concatenate(lanes), np.concatenate(addresses)
        request = which * (geometry.lanes // WARP_SIZE) + lane // WARP_SIZE
        order = np.lexsort((address, request))
        which, lane, address, request = which[order], lane[order], address[order], request[order]
        sector = address // SECTOR

        is_new = np.r_[True, request[1:] != request[:-1]]
        is_distinct = is_new | np.r_[True, address[1:] != address[:-1]]
        opens = is_new | np.r_[True, sector[1:] != sector[:-1]]
        cached = np.flatnonzero(opens & np.take(is_cached, which))
        _, first = np.unique(sector[cached] * geometry.ranks + geometry.rank[lane[cached]], return_index=True)
        misses = opens.copy()
        misses[cached] = False
        misses[cached[first]] = True

        trace = self._trace
        counted = [(trace.requests, is_new, 1), (trace.bytes, is_distinct, sizes)]
        for totals, chosen, scale in (*counted, (trace.sectors, opens, 1), (trace.l2_bytes, misses, SECTOR)):
            counts = np.bincount(which[chosen], minlength=len(accesses)) * np.asarray(scale)
            for pc, count in zip(pcs, counts.tolist(), strict=True):
                totals[pc] += count
        is_write = np.take(writes, which)
        self._sectors[0].append(sector[misses & ~is_write])
        self._sectors[1].append(sector[misses & is_write])
