"""Finds conflicting global writes, by remembering which thread last wrote each place."""

import zlib

import numpy as np

from tirx_cuda.emulator.faults import KernelFault
from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.buffers import Buffer
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, differs, split

_PAGE_SHIFT = 14
_PAGE = 1 << _PAGE_SHIFT
_OPEN_ENTRIES = 1 << 18


class Ledger:
    """Only pages that are written get an entry, and its grain is that of the smallest write so far."""

    def __init__(self, start: int, end: int, threads: int) -> None:
        self.origin = start - start % _PAGE
        self.page_slots = np.zeros((end - self.origin >> _PAGE_SHIFT) + 1, np.int32)  # 0: not in `writers`
        self.pages = 0
        self.grain = 16
        # 1 + the thread's number in the grid, or 0 for nobody
        self.writers: Array = np.zeros(0, np.uint32 if threads < 2**32 else np.uint64)
        self.archive: dict[int, bytes] = {}  # by page
        self.archive_at = _OPEN_ENTRIES
        self.reopened = 0  # pages; a kernel that keeps coming back to them gets to keep more open

    def write(self, batch: Batch, buffer: Buffer, offsets: Array, threads: Array, values: Array) -> None:
        size, geometry = values.itemsize, batch.geometry
        cells, index = buffer.cells(size), offsets >> size.bit_length() - 1
        if self.pages * _PAGE // self.grain > self.archive_at:
            self._archive_full_pages()
        entries = self._entries(offsets + (buffer.host - self.origin), size)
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

    def _entries(self, places: Array, size: int) -> Array:
        """Indices into `writers`, of shape (accesses, grains in one access)."""
        if size < self.grain:
            self.writers, self.grain = self.writers.repeat(self.grain // size), size
        pages = places >> _PAGE_SHIFT
        slots = self.page_slots.take(pages)
        if not slots.all():
            self._allocate(np.unique(pages[slots == 0]))
            slots = self.page_slots.take(pages)
        first = places + (slots - 1 - pages << _PAGE_SHIFT) >> self.grain.bit_length() - 1
        if size > 16:  # may straddle two pages, as the host address need only be 16-byte aligned
            return np.hstack([self._entries(places + half, 16) for half in (0, 16)])
        return np.asarray(first[:, None] + np.arange(size // self.grain))

    def _allocate(self, pages: Array) -> None:
        per_page, first = _PAGE // self.grain, self.pages
        self.page_slots[pages] = first + 1 + np.arange(len(pages))
        self.pages += len(pages)
        if self.pages * per_page > len(self.writers):
            grown = np.zeros(min(2 * self.pages, len(self.page_slots)) * per_page, self.writers.dtype)
            grown[: len(self.writers)] = self.writers
            self.writers = grown
        for slot, page in enumerate(pages.tolist(), first) if self.archive else ():
            if page in self.archive:
                self.reopened += 1
                steps = np.frombuffer(zlib.decompress(self.archive.pop(page)), self.writers.dtype)
                writers = steps.cumsum(dtype=steps.dtype).repeat(per_page // len(steps))
                self.writers[slot * per_page : (slot + 1) * per_page] = writers

    def _archive_full_pages(self) -> None:
        """A full page is seldom written again, and its writers form a pattern that compresses to little."""
        pages = np.flatnonzero(self.page_slots)
        entries = self.writers.reshape(-1, _PAGE // self.grain)
        held = entries[self.page_slots[pages] - 1]
        full = held.min(axis=1) > 0
        for page, writers in zip(pages[full].tolist(), held[full], strict=True):
            self.archive[page] = zlib.compress(np.diff(writers, prepend=writers.dtype.type(0)).tobytes(), 1)
        self.page_slots[pages] = np.where(full, 0, (~full).cumsum())
        self.pages = int((~full).sum())
        entries[: self.pages], entries[self.pages :] = held[~full], 0
        self.archive_at = max(_OPEN_ENTRIES, 2 * (self.pages + self.reopened) * entries.shape[1])
