"""A matrix in shared memory, in the 128-byte swizzle that `ldmatrix`, TMA and wgmma all read well.

It is cut into panels, 128 bytes wide. In each row of a panel, chunk `c` of 16 bytes is stored at
`c ^ (row % 8)`, so the same chunk of eight neighbouring rows lies in eight different groups of banks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.intrinsics.copies import cp_async, tma_load
from tirx_cuda.intrinsics.mma import ldmatrix
from tirx_cuda.intrinsics.wgmma import wgmma_descriptor
from tirx_cuda.kernels.parts.language import Expr, assign, do, keep, unrolled, variable, wide
from tirx_cuda.kernels.parts.matrices import PANEL, Matrices
from tirx_cuda.plan.abilities import CHUNK

STEP = 32  # bytes of K in one tensor-core instruction
_CHUNKS = PANEL // CHUNK


@dataclass(frozen=True)
class SharedTile:
    """`k_major` says whether K runs along its rows. If not, tensor cores take only 16-bit elements."""

    rows: int
    panels: int
    k_major: bool = True
    base: Expr = 0

    @property
    def size(self) -> int:
        return self.rows * self.panels * PANEL

    def at(self, base: Expr) -> Self:
        return replace(self, base=base)

    def address(self, row: Expr, byte: Expr, more_rows: Expr = 0, more_bytes: Expr = 0) -> Expr:
        """Of a thread's own place, moved by amounts that are constants once loops are unrolled.

        `more_rows` is a multiple of 8 and `more_bytes` shares no bit with `byte`. Kept apart like this, the
        move costs at most one XOR, outside the main loop, and an instruction's immediate offset.
        """
        own = self._start(row, byte) + ((byte % PANEL) ^ (row % 8 * CHUNK))
        return self.base + (own ^ (more_bytes % PANEL)) + self._start(more_rows, more_bytes)

    def _start(self, row: Expr, byte: Expr) -> Expr:
        return (byte // PANEL * self.rows + row) * PANEL

    # Ampere

    def load_fragment(
        self, into: Sequence[Expr], role: Literal["a", "b"], lane: Expr, first: Expr, tile: Expr, step: Expr
    ) -> None:
        """One step of K for 16 rows of A or columns of B: those at `first + 16 * tile`."""
        low, high = lane // 8 % 2, lane // 16  # which of the four 8 x 8 matrices this lane points into
        outer, inner = (low, high) if role == "a" else (high, low)
        if self.k_major:
            address = self.address(first + outer * 8 + lane % 8, inner * CHUNK, tile * 16, step * STEP)
        else:
            address = self.address(inner * 8 + lane % 8, first * 2 + outer * CHUNK, step * 16, tile * 32)
        do(ldmatrix(into, address, not self.k_major))

    # Hopper

    def load_by_tma(
        self,
        tensor_map: Expr,
        corner: Sequence[Expr],
        itemsize: int,
        barrier: Expr,
        rank: Expr = 0,
        blocks: int = 1,
    ) -> None:
        """Start loading the tile at `corner`, innermost first. Each of `blocks` fetches its share for all."""
        column, row, *batch = corner
        rows, panels = self.box_rows(blocks), self.panels // blocks or 1
        first_row, first_panel = (rank * rows, 0) if rows < self.rows else (0, rank * panels)
        for panel in range(panels):
            byte = (first_panel + panel) * PANEL
            coordinates = [column + byte // itemsize, row + first_row, *batch]
            mask = (1 << blocks) - 1 if blocks > 1 else 0
            do(tma_load(self.base + self._start(first_row, byte), tensor_map, coordinates, barrier, mask))

    def box_rows(self, blocks: int = 1) -> int:
        """Blocks share a tile by panels if there are enough, and otherwise by rows."""
        return self.rows if self.panels >= blocks else self.rows // blocks

    def descriptor(self, first: Expr, step: int) -> Any:
        """For wgmma: one step of K, from row `first` of A or column `first` of B on."""
        start = self._start(first, 0) if self.k_major else self._start(0, first * 2)
        along = self._start(0, step * STEP) + step * STEP % PANEL if self.k_major else step * 16 * PANEL
        return wgmma_descriptor(self.base + start, self.rows * PANEL, 8 * PANEL) + T.uint64(along // CHUNK)


class Copier:
    """One thread's share of copying tile after tile by `cp.async`, from element `offset` of `source` on."""

    def __init__(self, source: Matrices, offset: Expr, thread: Expr, threads: int) -> None:
        self.source, self.rows_at_once = source, threads // _CHUNKS
        self.row, self.byte = thread // _CHUNKS, thread % _CHUNKS * CHUNK
        self.column = self.byte // source.itemsize
        self.offset = variable("offset", offset + wide(self.row) * source.strides[-2] + wide(self.column))

    def copy(self, tile: SharedTile, rows_left: Expr, columns_left: Expr = None) -> None:
        """Start copying the current tile. What lies past an edge becomes zero."""
        # One running offset and one limit: otherwise the compiler keeps each copy's own in registers.
        offset, rows_left = variable("offset", self.offset), keep("rows_left", rows_left - self.row)
        with unrolled(tile.rows // self.rows_at_once) as i:
            with unrolled(tile.panels) as panel:
                down, across = i * self.rows_at_once, panel * (PANEL // self.source.itemsize)
                outside = down >= rows_left
                if columns_left is not None:
                    outside = tirx.any(outside, self.column + across >= columns_left)
                pointer = T.address_of(self.source.at(offset + wide(across)))
                do(cp_async(tile.address(self.row, self.byte, down, panel * PANEL), pointer, outside))
            assign(offset, offset + self.source.strides[-2] * self.rows_at_once)

    def move(self, rows: int, columns: int = 0) -> None:
        assign(self.offset, self.offset + self.source.strides[-2] * rows + columns)
