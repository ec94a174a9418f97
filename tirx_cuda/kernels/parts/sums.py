"""A warp's accumulators, laid out as `mma` and wgmma both leave them, and their ways to global memory.

In each 8 x 8 block, lane `l` holds columns `2 * (l % 4)` and the next of row `l // 4`. A thread's own
rows are numbered `i`, and its own columns `j`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.intrinsics.copies import fence_async_proxy, tma_store, tma_store_wait
from tirx_cuda.intrinsics.memory import store_floats
from tirx_cuda.intrinsics.mma import pack_fragment, stmatrix
from tirx_cuda.intrinsics.wgmma import pin
from tirx_cuda.kernels.parts.language import (
    Expr,
    assign,
    do,
    keep,
    pointing_to,
    registers,
    unrolled,
    when,
    wide,
)
from tirx_cuda.kernels.parts.matrices import PANEL, Matrices
from tirx_cuda.kernels.parts.shared_tile import STEP, SharedTile
from tirx_cuda.plan.abilities import CHUNK

Value = Callable[[Expr, Expr], Expr]  # what to store for the thread's own row and column

STORED_DTYPES = ("float16", "bfloat16", "float32", "int32")
PANEL_COLUMNS = PANEL // 2  # of halves

STAGING = SharedTile(rows=16, panels=1)
STAGING_BYTES = 2 * STAGING.size  # for each warp: it fills one panel while TMA drains the other


class Sums:
    def __init__(self, name: str, lane: Expr, rows: int, columns: int, dtype: str = "float32") -> None:
        self.lane, self.rows, self.columns, self.dtype = lane, rows, columns, dtype
        self.own_rows, self.own_columns = rows // 8, columns // 4
        self._held = registers(name, (rows // 16, columns // 2), dtype)
        self.clear()

    def __getitem__(self, place: tuple[Expr, Expr]) -> Expr:
        i, j = place
        return self._held[i // 2, j // 2 * 4 + i % 2 * 2 + j % 2]

    def row(self, i: Expr) -> Expr:
        return i * 8 + self.lane // 4

    def column(self, j: Expr) -> Expr:
        return j // 2 * 8 + self.lane % 4 * 2 + j % 2

    def tile(self, down: Expr, across: Expr) -> list[Expr]:
        """The registers of one 16 x 8 tile, for `mma`."""
        return [self._held[down, across * 4 + n] for n in range(4)]

    @property
    def all(self) -> Any:
        """Every register, for wgmma."""
        return self._held

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, Expr]]:
        with unrolled(self.own_rows) as i, unrolled(self.own_columns) as j:
            yield i, j

    def clear(self) -> None:
        with self.each() as place:
            assign(self[place], tirx.const(0, self.dtype))

    def add(self, other: "Sums") -> None:
        with self.each() as place:
            assign(self[place], self[place] + other[place])

    def pin(self) -> None:
        with self.each() as place:
            do(pin(self[place]))

    def as_fragment(self, value: Value, dtype: str, down: Expr, step: Expr) -> list[Expr]:
        """The 16 x 16 tile at (`down`, `step`) as halves, in the registers of an A operand."""
        places = [(down * 2 + n % 2, step * 4 + n // 2 * 2) for n in range(4)]
        return [pack_fragment(value(i, j), value(i, j + 1), BY_TVM_NAME[dtype].name) for i, j in places]

    def store(
        self, value: Value, out: Matrices, offset: Expr, rows_left: Expr, columns_left: Expr, vector: int
    ) -> None:
        """Straight from registers, 1 or 2 neighbours at a time. `offset` is the first element's."""
        with unrolled(self.own_rows) as i, when(self.row(i) < rows_left):
            start = keep("start", offset + wide(self.row(i)) * out.strides[-2])
            with (
                unrolled(self.own_columns // vector) as group,
                when(self.column(group * vector) < columns_left),
            ):
                values = [value(i, group * vector + n) for n in range(vector)]
                pointer = T.address_of(out.at(start + wide(self.column(group * vector))))
                if out.dtype == "int32":  # the same store, of the same bits
                    values = [T.reinterpret("float32", v) for v in values]
                    pointer = pointing_to("float32", pointer)
                do(store_floats(pointer, values))

    def store_by_tma(
        self,
        values: Callable[[int], Value],
        dtype: str,
        staging: Expr,
        tensor_map: Expr,
        corner: Sequence[Expr],
        width: Expr,
    ) -> None:
        """16 rows of halves, a panel at a time, through this warp's `STAGING_BYTES`.

        `values` is called for each panel that is inside the matrix, and may compute that panel first.
        """
        lane, steps = self.lane, PANEL // STEP
        panels = self.columns // PANEL_COLUMNS
        for panel in range(panels):
            buffer = STAGING.at(staging + panel % 2 * STAGING.size)
            with when(lane == 0):
                do(tma_store_wait(1 if panels % 2 == 0 else 0))  # the store that last read this buffer
            do(T.cuda.warp_sync())
            # Skipping a panel past the edge also keeps ptxas from loading all panels' operands at once.
            with when(corner[0] + panel * PANEL_COLUMNS < width):
                value = values(panel)
                with unrolled(steps) as step:
                    address = buffer.address(lane % 16, lane // 16 * CHUNK, 0, step * STEP)
                    do(stmatrix(address, self.as_fragment(value, dtype, 0, panel * steps + step)))
            do(fence_async_proxy())
            do(T.cuda.warp_sync())
            with when(lane == 0):
                do(tma_store(tensor_map, [corner[0] + panel * PANEL_COLUMNS, *corner[1:]], buffer.base))


def finish_stores(lane: Expr) -> None:
    """Shared memory must outlive the TMA stores that read it."""
    with when(lane == 0):
        do(tma_store_wait())
