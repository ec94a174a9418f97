"""Finds conflicting global writes, by remembering which thread last wrote each place."""

from typing import TYPE_CHECKING

import numpy as np

from tirx_cuda.emulator.faults import KernelFault
from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, differs, split

if TYPE_CHECKING:
    from tirx_cuda.emulator.machine.global_memory import Buffer

_PAGE_SHIFT = 14
_PAGE = 1 << _PAGE_SHIFT


class Ledger:
    """Only pages that are written get an entry, and its grain is that of the smallest write so far."""

    def __init__(self, start: int, end: int) -> None:
        self.origin = start - start % _PAGE
        self.page_slots = np.zeros((end - self.origin >> _PAGE_SHIFT) + 1, np.int32)  # 0: never written
        self.pages = 0
        self.grain = 16
        self.writers = np.zeros(0, np.uint32)  # 1 + the thread's number in the grid; 0: nobody

    def write(self, batch: Batch, buffer: "Buffer", offsets: Array, threads: Array, values: Array) -> None:
        size, geometry = values.itemsize, batch.geometry
        cells, index = buffer.cells(size), offsets >> size.bit_length() - 1
        entries = self._entries(
            offsets + (buffer.host - self.origin), size, geometry.clusters * geometry.lanes
        )
        rows = threads // geometry.lanes
        mine = (threads + ((batch.clusters - np.arange(batch.rows)) * geometry.lanes + 1)[rows])[:, None]
        mine = mine.astype(self.writers.dtype)

        def conflict(bad: Array, writers: Array) -> KernelFault:
            position, part = np.argwhere(bad)[0]
            other = geometry.thread_name(*divmod(int(writers[position, part]) - 1, geometry.lanes))
            place = batch.launch.memory.describe(buffer.base + int(offsets[position]))
            problem = f"{batch.who(threads[position])} and {other} write different values to {place}"
            return batch.fault("race", f"{problem}, with nothing to order them")

        def changes(old: Array) -> Array:
            return differs(split(old, CELLS[self.grain]), split(values, CELLS[self.grain]))

        earlier = self.writers.take(entries)
        if earlier.any():
            # Blocks that have met at a cluster barrier, or used an atomic's result, may be in order.
            span = geometry.lanes if batch.unit(Clocks).spans_blocks else geometry.block_lanes
            foreign = (
                (earlier != 0) & ((earlier - 1) // span != (mine - 1) // span) & ~batch.acquired[rows, None]
            )
            if foreign.any() and (bad := foreign & changes(cells[index])).any():
                raise conflict(bad, earlier)

        cells[index] = values
        self.writers[entries] = mine
        if (offsets[1:] <= offsets[:-1]).any():
            winners = self.writers.take(entries)
            if (winners != mine).any() and (bad := changes(cells[index])).any():
                raise conflict(bad, winners)

    def _entries(self, places: Array, size: int, grid_threads: int) -> Array:
        """Indices into `writers`, of shape (accesses, grains in one access)."""
        if grid_threads > np.iinfo(self.writers.dtype).max:
            self.writers = self.writers.astype(np.uint64)
        if size < self.grain:
            self.writers, self.grain = self.writers.repeat(self.grain // size), size
        pages = places >> _PAGE_SHIFT
        slots = self.page_slots.take(pages)
        if not slots.all():
            self._allocate(np.unique(pages[slots == 0]))
            slots = self.page_slots.take(pages)
        first = places + (slots - 1 - pages << _PAGE_SHIFT) >> self.grain.bit_length() - 1
        if size > 16:  # may straddle two pages, as the host address need only be 16-byte aligned
            return np.hstack([self._entries(places + half, 16, grid_threads) for half in (0, 16)])
        return np.asarray(first[:, None] + np.arange(size // self.grain))

    def _allocate(self, pages: Array) -> None:
        self.page_slots[pages] = self.pages + 1 + np.arange(len(pages))
        self.pages += len(pages)
        needed = self.pages * _PAGE // self.grain
        if needed > len(self.writers):
            most = len(self.page_slots) * _PAGE // self.grain
            grown = np.zeros(min(2 * needed, most), self.writers.dtype)
            grown[: len(self.writers)] = self.writers
            self.writers = grown
