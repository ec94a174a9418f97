"""Shadow memory for global buffers: a few planes of numbers, with an entry in each for every grain."""

from enum import Enum, auto

import numpy as np

from tirx_cuda.emulator.numerics.arrays import Array, DType

_PAGE_SHIFT = 14
_PAGE = 1 << _PAGE_SHIFT
_OPEN_ENTRIES = 1 << 18


class Plane(Enum):
    WRITE = auto()  # the last weak write
    READ = auto()  # the last read since then
    FAR_READ = auto()  # and the one by the most distant other thread
    STRONG_WRITE = auto()  # the same two for atomics and strong stores
    FAR_STRONG_WRITE = auto()
    SIGNAL = auto()  # the last signal that was sent through the place


class Ledger:
    """The accesses to one buffer so far.

    Only pages that are accessed get entries, and the grain is that of the smallest access so far.
    """

    def __init__(self, start: int, end: int) -> None:
        self.origin = start - start % _PAGE
        self.is_observed = False  # some instruction may read a flag here
        self.grain = 16
        self.planes: dict[Plane, Array] = {}
        self._dtype: DType = np.dtype(np.uint32)
        self._slots = np.zeros((end - self.origin >> _PAGE_SHIFT) + 1, np.int32)  # by page; 0: not open
        self._open = self._capacity = 0  # pages
        # For each page that is put away: each plane's first entry, and the others' differences from it.
        self._archive: dict[int, list[tuple[Plane, np.generic, bytes]]] = {}
        self._patterns: dict[bytes, bytes] = {}
        self._archive_at = _OPEN_ENTRIES
        self._reopened = 0  # pages; a kernel that keeps coming back to them gets to keep more open

    def plane(self, name: Plane) -> Array:
        if name not in self.planes:
            self.planes[name] = np.zeros(self._capacity * _PAGE // self.grain, self._dtype)
        return self.planes[name]

    def widen(self, dtype: DType) -> None:
        if dtype.itemsize > self._dtype.itemsize:
            self._dtype = dtype
            self.planes = {name: plane.astype(dtype) for name, plane in self.planes.items()}

    def entries(self, places: Array, size: int) -> Array:
        """Indices into the planes for each grain of each access in turn, valid until the next call.

        `places` count bytes from `origin`.
        """
        if size < self.grain:
            self.planes = {name: plane.repeat(self.grain // size) for name, plane in self.planes.items()}
            self.grain = size
        if self._open * _PAGE // self.grain > self._archive_at:
            self._archive_even_pages()
        if size > self.grain:
            places = (places[:, None] + np.arange(0, size, self.grain)).reshape(-1)
        pages = places >> _PAGE_SHIFT
        slots = self._slots.take(pages)
        if not slots.all():
            missing = pages[slots == 0]
            self._open_pages(np.unique(missing[np.diff(missing, prepend=-1) != 0]))
            slots = self._slots.take(pages)
        return np.asarray(places + (slots - 1 - pages << _PAGE_SHIFT) >> self.grain.bit_length() - 1)

    def _open_pages(self, pages: Array) -> None:
        per_page, first = _PAGE // self.grain, self._open
        self._slots[pages] = first + 1 + np.arange(len(pages))
        self._open += len(pages)
        if self._open > self._capacity:
            self._capacity = min(2 * self._open, len(self._slots))
            for name, plane in list(self.planes.items()):
                del self.planes[name]
                self.plane(name)[: len(plane)] = plane
        for slot, page in enumerate(pages.tolist(), first) if self._archive else ():
            self._reopened += page in self._archive
            for name, base, pattern in self._archive.pop(page, ()):
                entries = np.frombuffer(pattern, base.dtype) + base
                self.planes[name][slot * per_page :][:per_page] = entries.repeat(per_page // len(entries))

    def _archive_even_pages(self) -> None:
        """A page whose planes are each full or empty is seldom used again, and shares its pattern."""
        pages, per_page = np.flatnonzero(self._slots), _PAGE // self.grain
        held = {
            name: plane.reshape(-1, per_page)[self._slots[pages] - 1] for name, plane in self.planes.items()
        }
        full = {name: entries.min(axis=1) > 0 for name, entries in held.items()}
        even = np.ones(len(pages), bool)
        for name, entries in held.items():
            even &= full[name] | (entries.max(axis=1) == 0)
        self._slots[pages] = np.where(even, 0, (~even).cumsum())
        self._open = int((~even).sum())
        for name, entries in held.items():
            chosen = even & full[name]
            for page, row in zip(pages[chosen].tolist(), entries[chosen], strict=True):
                pattern = (row - row[0]).tobytes()
                kept = (name, row[0], self._patterns.setdefault(pattern, pattern))
                self._archive.setdefault(page, []).append(kept)
            plane = self.planes[name].reshape(-1, per_page)
            plane[: self._open], plane[self._open : len(pages)] = entries[~even], 0
        self._archive_at = max(_OPEN_ENTRIES, 2 * (self._open + self._reopened) * per_page)
