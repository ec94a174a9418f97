"""Rows of any length, in strips, and reductions along them.

A row that fits in its threads' registers is read once, however many reductions it has. A longer one is
streamed, once for each reduction and once more for the result.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tvm.tirx.script import builder as T

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, WARP_SIZE
from tirx_cuda.tile.language import Expr, assign, do, keep, leave_room_for, loop, variable, when
from tirx_cuda.tile.reduction import Reduction
from tirx_cuda.tile.strips import Spread, Strip

_LOWEST = -3.4028234663852886e38  # of float32
_BLOCK = 128  # threads in a block of short rows
_BYTES_PER_THREAD = 64  # four 16-byte loads in flight
_MOST_PER_THREAD = 32  # values; more would not fit the 64 registers that half occupancy allows


def row_spread(width: int, vector: int, itemsize: int) -> Spread:
    vectors = width // vector
    threads = -(-width // min(_BYTES_PER_THREAD // itemsize, _MOST_PER_THREAD, 16 * vector))
    if threads <= WARP_SIZE:  # a short row: spread it, so that a warp's access stays contiguous
        threads = min(WARP_SIZE, 1 << (vectors - 1).bit_length())
    else:
        threads = min(MAX_THREADS_PER_BLOCK, -(-threads // WARP_SIZE) * WARP_SIZE)
    if width > threads * min(_MOST_PER_THREAD * 4 // max(itemsize, 4), 16 * vector):
        return Spread(threads, vector, 16 // vector)
    return Spread(threads, vector, -(-vectors // threads))


class Row:
    """The row that a group of threads works on. Each reduction gives its result to all of them.

    Its width may be a run-time value, which `spread.vector` need not divide.
    """

    def __init__(self, spread: Spread, width: Expr, thread: Expr, active: Expr) -> None:
        self.width, self._spread, self._thread = width, spread, thread
        self._strip = functools.partial(Strip, thread=thread, active=active)
        fits = isinstance(width, int) and width <= spread.elements
        self.resident = self._strip(spread, start=0, count=width) if fits else None

    def reduce(self, reduction: Reduction, registers: Callable[[Strip], Any]) -> Expr:
        """`registers` gives a strip's terms."""
        total = variable("own", reduction.identity)
        for strip in self.strips():
            strip.fold(total, reduction.combine, registers(strip))
        return self.across_threads(reduction, total)

    def softmax(self, registers: Callable[[Strip], Any], exp: Callable[[Expr], Expr]) -> tuple[Expr, Expr]:
        """The maximum of float32 terms and the sum of `exp(term - maximum)`, in one pass.

        This is Milakov and Gimelshein's online normaliser.
        """
        largest, add = Reduction("max", "float32"), Reduction("sum", "float32")
        own_max, own_sum = variable("row_max", -math.inf), variable("row_sum", 0.0)
        shift = variable("shift", _LOWEST)  # that maximum, but finite: -inf - -inf is NaN
        for strip in self.strips():
            terms, previous = registers(strip), keep("previous", shift)
            strip.fold(own_max, largest.combine, terms)
            assign(shift, T.max(own_max, T.float32(_LOWEST)))
            assign(own_sum, own_sum * exp(previous - shift))
            strip.fold(own_sum, lambda total, term: total + exp(term - shift), terms)
        row_max = self.across_threads(largest, own_max)
        return row_max, self.across_threads(add, own_sum * exp(shift - row_max))

    def strips(self) -> Iterator[Strip]:
        if self.resident:
            yield self.resident
            return
        spread, size = self._spread, self._spread.elements
        with loop(0, self.width // size) as step:
            yield self._strip(spread, start=step * size, count=size)
        is_known, rest = isinstance(self.width, int), self.width % size
        if not is_known or rest:
            last = replace(spread, chunks=-(-rest * spread.chunks // size)) if is_known else spread
            yield self._strip(
                last, start=self.width // size * size, count=rest // spread.vector * spread.vector
            )
        if not is_known and spread.vector > 1:
            odd = self.width % spread.vector
            yield self._strip(Spread(spread.threads, 1, 1), start=self.width - odd, count=odd)

    def across_threads(self, reduction: Reduction, own: Expr) -> Expr:
        threads = self._spread.threads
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


def launch_rows(spread: Spread, rows: Expr) -> tuple[Expr, Expr, Expr]:
    """Start the device code. Returns a thread's row, its place in that row, and whether the row exists."""
    rows_per_block, dtype = _BLOCK // spread.threads if spread.threads <= WARP_SIZE else 1, str(rows.ty.dtype)
    T.device_entry()
    if spread.threads > MAX_THREADS_PER_BLOCK // 2:
        leave_room_for(blocks=1)
    block = T.cta_id([T.Cast("int32", (rows + rows_per_block - 1) // rows_per_block)])
    thread = T.thread_id([spread.threads * rows_per_block])
    index = T.Cast(dtype, block) * rows_per_block + T.Cast(dtype, thread // spread.threads)
    return index, thread % spread.threads, index < rows if rows_per_block > 1 else None
