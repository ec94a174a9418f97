"""Array types, and the packing of values into the cells that one access moves."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

# An opaque element of each access size. NumPy moves complex128 much faster than 16 raw bytes.
CELLS: dict[int, DType] = {
    size: np.dtype(name) for size, name in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16", 32: "V32"}.items()
}


class Table:
    """A 2-D array that grows by rows."""

    def __init__(self, columns: int, dtype: npt.DTypeLike) -> None:
        self.rows = self._storage = np.zeros((0, columns), dtype)

    def __len__(self) -> int:
        return len(self.rows)

    def extend(self, rows: Array) -> None:
        old, new = len(self.rows), len(self.rows) + len(rows)
        if new > len(self._storage):
            self._storage = np.empty((2 * new, self.rows.shape[1]), self.rows.dtype)
            self._storage[:old] = self.rows
        self._storage[old:new] = rows
        self.rows = self._storage[:new]


def unsigned(values: Array) -> Array:
    """The same bits as unsigned integers."""
    return values.view(CELLS[values.itemsize])


def pack(parts: Sequence[Array]) -> Array:
    """One cell for each position, holding `parts` from the lowest address up."""
    if len(parts) == 1:
        return unsigned(parts[0])
    size = parts[0].itemsize
    packed = np.empty((*np.broadcast_shapes(*(part.shape for part in parts)), len(parts)), CELLS[size])
    for position, part in enumerate(parts):
        packed[..., position] = unsigned(part)
    return packed.view(CELLS[size * len(parts)])[..., 0]


def split(cells: Array, dtype: npt.DTypeLike) -> Array:
    """`cells` with a new last axis over the `dtype` values that each holds."""
    return cells[..., None].view(dtype)


def unpack(cells: Array, dtype: npt.DTypeLike) -> list[Array]:
    parts = split(cells, dtype)
    return [parts[..., position] for position in range(parts.shape[-1])]


def differs(a: Array, b: Array) -> Array:
    """Where two arrays of cells hold different bits."""
    word = CELLS[min(a.itemsize, 8)]
    return np.asarray(np.any(split(a, word) != split(b, word), axis=-1))
