"""The row template: elementwise work, reductions along the last axis, and their broadcasts.

A row that fits in its threads' registers is read once, however many reductions it has. A longer one is
streamed, once for each reduction and once more for the result.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from tvm.tirx.script import builder as T

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, WARP_SIZE
from tirx_cuda.kernels.parts.language import Expr, assign, do, keep, leave_room_for, loop, variable, when
from tirx_cuda.kernels.parts.reduction import Reduction
from tirx_cuda.kernels.parts.tile import Layout, Tile

_BLOCK = 128  # threads in a block of short rows
_BYTES_PER_THREAD = 64  # four 16-byte loads in flight
_MOST_PER_THREAD = 32  # values; more would not fit the 64 registers that half occupancy allows


def row_layout(width: int, vector: int, itemsize: int) -> Layout:
    vectors = width // vector
    threads = -(-width // min(_BYTES_PER_THREAD // itemsize, _MOST_PER_THREAD, 16 * vector))
    if threads <= WARP_SIZE:  # a short row: spread it, so that a warp's access stays contiguous
        threads = min(WARP_SIZE, 1 << (vectors - 1).bit_length())
    else:
        threads = min(MAX_THREADS_PER_BLOCK, -(-threads // WARP_SIZE) * WARP_SIZE)
    if width > threads * min(_MOST_PER_THREAD * 4 // max(itemsize, 4), 16 * vector):
        return Layout(threads, vector, 16 // vector)
    return Layout(threads, vector, -(-vectors // threads))


class Row:
    """The row that a group of threads works on. Each reduction gives its result to all of them.

    Its width may be a run-time value, which `layout.vector` need not divide.
    """

    def __init__(self, layout: Layout, width: Expr, thread: Expr, active: Expr) -> None:
        self.width, self._layout, self._thread = width, layout, thread
        self._tile = functools.partial(Tile, thread=thread, active=active)
        fits = isinstance(width, int) and width <= layout.elements
        self.resident = self._tile(layout, start=0, count=width) if fits else None

    def reduce(self, reduction: Reduction, registers: Callable[[Tile], Any]) -> Expr:
        """`registers` gives a tile's terms."""
        total = variable("own", reduction.identity)
        for tile in self.tiles():
            tile.fold(total, reduction.combine, registers(tile))
        return self.across_threads(reduction, total)

    def tiles(self) -> Iterator[Tile]:
        if self.resident:
            yield self.resident
            return
        layout, size = self._layout, self._layout.elements
        with loop(0, self.width // size) as step:
            yield self._tile(layout, start=step * size, count=size)
        is_known, rest = isinstance(self.width, int), self.width % size
        if not is_known or rest:
            yield self._tile(
                layout, start=self.width // size * size, count=rest // layout.vector * layout.vector
            )
        if not is_known and layout.vector > 1:
            odd = self.width % layout.vector
            yield self._tile(Layout(layout.threads, 1, 1), start=self.width - odd, count=odd)

    def across_threads(self, reduction: Reduction, own: Expr) -> Expr:
        threads = self._layout.threads
        total = keep("total", reduction.across_warp(own, min(threads, WARP_SIZE)))
        if threads <= WARP_SIZE:
            return total
        warps = threads // WARP_SIZE
        lanes = 1 << (warps - 1).bit_length()
        partials = T.alloc_shared((warps,), str(own.ty.dtype))  # its own, so that one barrier is enough
        with when(self._thread % WARP_SIZE == 0):
            assign(partials[self._thread // WARP_SIZE], total)
        do(T.cuda.cta_sync())
        warp = self._thread % lanes
        partial = T.if_then_else(warp < warps, partials[warp], reduction.identity)
        return keep("total", reduction.across_warp(partial, lanes))


def launch_rows(layout: Layout, rows: Expr) -> tuple[Expr, Expr, Expr]:
    """Start the device code. Returns a thread's row, its place in that row, and whether the row exists."""
    rows_per_block, dtype = _BLOCK // layout.threads if layout.threads <= WARP_SIZE else 1, str(rows.ty.dtype)
    T.device_entry()
    if layout.threads > MAX_THREADS_PER_BLOCK // 2:
        leave_room_for(blocks=1)
    block = T.cta_id([T.Cast("int32", (rows + rows_per_block - 1) // rows_per_block)])
    thread = T.thread_id([layout.threads * rows_per_block])
    index = T.Cast(dtype, block) * rows_per_block + T.Cast(dtype, thread // layout.threads)
    return index, thread % layout.threads, index < rows if rows_per_block > 1 else None
