"""From a warp's sums to global memory, through the slot.

The slot takes a panel of 16 rows and up to 128 bytes of the result at a time: enough for many of its
loads to be in flight together, and few enough for their registers.
"""

from typing import NamedTuple

from tvm import tirx

from tirx_cuda.kernels.matmul.slot import Slot, Strip
from tirx_cuda.kernels.parts.language import Expr, assign, unrolled, when
from tirx_cuda.kernels.parts.matrices import PANEL, Matrices
from tirx_cuda.kernels.parts.sums import PANEL_COLUMNS, Sums, Value
from tirx_cuda.kernels.parts.tile import Layout, Tile


class Corner(NamedTuple):
    batch: Expr
    row: Expr
    column: Expr


class Results:
    """Declares `out`, unless `dtype` is None and the slot stores everything itself, and then the slot."""

    def __init__(self, dtype: str | None, vector: int, slot: Slot | None, m: Expr, n: Expr) -> None:
        self.m, self.n, self._vector = m, n, min(vector, 2)
        self.out = Matrices("out", dtype, 3) if dtype else None
        self.finish = slot.declare(m, n) if slot else None
        self._grain = slot.grain if slot else 1

    def store(self, sums: Sums, corner: Corner) -> None:
        """Straight from registers."""
        if not self.finish:
            self._store(sums, corner)
            return
        width = min(sums.columns, PANEL // self.out.itemsize if self.out else PANEL_COLUMNS)
        with unrolled(sums.rows // 16) as down, unrolled(sums.columns // width) as across:
            own = Corner(corner.batch, corner.row + down * 16, corner.column + across * width)
            with when(tirx.all(own.row < self.m, own.column < self.n)):
                self._store(self._panel(sums, down, across, width, own), own)

    def store_by_tma(self, sums: Sums, corner: Corner, staging: Expr, tensor_map: Expr) -> None:
        def values(across: int) -> Value:
            first = across * PANEL_COLUMNS
            panel = self._panel(sums, 0, across, PANEL_COLUMNS, corner._replace(column=corner.column + first))
            return lambda i, j: panel[i, j - first // 4]

        assert self.out
        sums.store_by_tma(
            values if self.finish else lambda _: lambda i, j: sums[i, j],
            self.out.dtype,
            staging,
            tensor_map,
            corner[::-1],
            self.n,
        )

    def _store(self, sums: Sums, corner: Corner) -> None:
        if out := self.out:
            left = self.m - corner.row, self.n - corner.column
            sums.store(lambda i, j: sums[i, j], out, out.offset(*corner), *left, self._vector)

    def _panel(self, sums: Sums, down: Expr, across: Expr, width: int, corner: Corner) -> Sums:
        """What the slot makes of one panel. With a grain of 1, a row is two strips: even and odd columns."""
        assert self.finish
        dtype = "int32" if self.out and self.out.dtype == "int32" else "float32"
        panel = Sums("panel", sums.lane, 16, width, dtype)
        lanes = min(self._grain, 2)
        layout = Layout(8 // lanes, lanes, width // 8)
        count = width if self._grain >= width else self.n - corner.column
        places = [(i, odd) for i in range(2) for odd in range(2 // lanes)]

        def strip(i: int, odd: int) -> Strip:
            row, first = corner.row + sums.row(i), across * panel.own_columns + odd
            tile = Tile(layout, sums.lane % 4 * (2 // lanes) + odd, corner.column, count)
            return Strip(
                corner.batch, row, tile, lambda chunk, lane: sums[down * 2 + i, first + chunk * 2 + lane]
            )

        for (i, odd), value in zip(places, self.finish([strip(*place) for place in places]), strict=False):
            with unrolled(layout.chunks) as chunk, unrolled(layout.vector) as lane:
                assign(panel[i, odd + chunk * 2 + lane], value(chunk, lane))
        return panel
