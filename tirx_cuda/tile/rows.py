"""Rows of any length, in strips, and reductions along them.

A row that fits in the registers of a block or a cluster is read once, however many reductions it has.
A longer one is streamed, once for each reduction and once more for the result.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, MOST_IN_CLUSTER, WARP_SIZE
from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.intrinsics.barriers import cluster_barrier
from tirx_cuda.intrinsics.mma import shared_address, store_in_block
from tirx_cuda.tile.language import Expr, assign, do, keep, leave_room_for, loop, variable, when
from tirx_cuda.tile.reduction import Reduction
from tirx_cuda.tile.registers import converted
from tirx_cuda.tile.strips import Spread, Strip
from tirx_cuda.tile.tracing import target

_LOWEST = -3.4028234663852886e38  # of float32
_BLOCK = 128  # threads in a block of short rows
_BYTES_PER_THREAD = 64  # four 16-byte loads in flight
_IN_BLOCK = 8192  # elements of a row that a cluster shares
_LARGE_CLUSTER = 16  # which the GPUs of data centres have
_MOST_PER_THREAD = 32  # values; more would not fit the 64 registers that half occupancy allows


def blocks_for(width: int) -> int:
    """In a row's cluster. They stay small, so that an SM has some loading while others store."""
    arch = target()
    most = (
        1
        if not arch.has("sm_90")
        else _LARGE_CLUSTER
        if arch.capability in (90, 100, 103)
        else MOST_IN_CLUSTER
    )
    return min(1 << (-(-width // _IN_BLOCK) - 1).bit_length(), most)


def row_spread(width: int, vector: int, itemsize: int, blocks: int = 1) -> Spread:
    """Over all the threads of so many blocks."""
    vectors = width // vector
    threads = -(-width // blocks // min(_BYTES_PER_THREAD // itemsize, _MOST_PER_THREAD, 16 * vector))
    if threads <= WARP_SIZE:  # a short row: spread it, so that a warp's access stays contiguous
        threads = min(WARP_SIZE, 1 << (vectors - 1).bit_length())
    else:
        threads = min(MAX_THREADS_PER_BLOCK, -(-threads // WARP_SIZE) * WARP_SIZE) * blocks
    if width > threads * min(_MOST_PER_THREAD * 4 // max(itemsize, 4), 16 * vector):
        return Spread(threads, vector, 16 // vector)
    return Spread(threads, vector, -(-vectors // threads))


class Row:
    """The row that a group of threads works on. Each reduction gives its result to all of them.

    Its width may be a run-time value, which `spread.vector` need not divide.
    """

    def __init__(self, spread: Spread, width: Expr, thread: Expr, active: Expr, blocks: int = 1) -> None:
        self.width, self._spread, self._thread, self._blocks = width, spread, thread, blocks
        self._has_met = False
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
        threads = self._spread.threads // self._blocks
        total = keep("total", reduction.across_warp(own, min(threads, WARP_SIZE)))
        if threads <= WARP_SIZE:
            return total
        warps = threads // WARP_SIZE
        lanes = 1 << (warps - 1).bit_length()
        partials = T.alloc_shared((warps,), str(own.ty.dtype))  # its own, so that one barrier is enough
        with when(self._thread % WARP_SIZE == 0):
            assign(partials[self._thread % threads // WARP_SIZE], total)
        do(T.cuda.cta_sync())
        warp = self._thread % lanes
        partial = T.if_then_else(warp < warps, partials[warp], reduction.identity)
        total = keep("total", reduction.across_warp(partial, lanes))
        return self._across_blocks(reduction, total, threads) if self._blocks > 1 else total

    def _across_blocks(self, reduction: Reduction, own: Expr, threads: int) -> Expr:
        """Each block gives its total to all. The one barrier also keeps them alive for that."""
        bits, totals = BY_TVM_NAME[reduction.dtype].bits, T.alloc_shared((self._blocks,), "uint64")
        kind, word = (reduction.dtype, f"uint{bits}") if bits >= 32 else ("int32", "uint32")
        wide = keep("wide", T.Cast("uint64", T.reinterpret(word, converted(kind, own))))
        if not self._has_met:  # the others must have started
            self._has_met = True
            do(cluster_barrier(relaxed=True))
        place, halves = shared_address(totals) + self._thread // threads * 8, (wide, wide >> T.uint64(32))
        for first in range(0, self._blocks, threads // WARP_SIZE):
            rank = first + self._thread % threads // WARP_SIZE
            with when(tirx.all(self._thread % WARP_SIZE == 0, rank < self._blocks)):
                do(store_in_block(place, rank, [T.Cast("uint32", half) for half in halves]))
        do(cluster_barrier())
        total = T.reinterpret(kind, T.Cast(word, totals[self._thread % self._blocks]))
        return keep("total", reduction.across_warp(converted(reduction.dtype, total), self._blocks))


def launch_rows(spread: Spread, rows: Expr, blocks: int = 1) -> tuple[Expr, Expr, Expr]:
    """Start the device code. Returns a thread's row, its place in that row, and whether the row exists."""
    rows_per_block, dtype = _BLOCK // spread.threads if spread.threads <= WARP_SIZE else 1, str(rows.ty.dtype)
    T.device_entry()
    if spread.threads // blocks > MAX_THREADS_PER_BLOCK // 2:
        leave_room_for(blocks=1)
    if blocks > 1:
        block, rank = T.cta_id([T.Cast("int32", rows * blocks)]), T.cta_id_in_cluster([blocks])
        thread = T.thread_id([spread.threads // blocks])
        return T.Cast(dtype, block // blocks), rank * (spread.threads // blocks) + thread, None
    block = T.cta_id([T.Cast("int32", (rows + rows_per_block - 1) // rows_per_block)])
    thread = T.thread_id([spread.threads * rows_per_block])
    index = T.Cast(dtype, block) * rows_per_block + T.Cast(dtype, thread // spread.threads)
    return index, thread % spread.threads, index < rows if rows_per_block > 1 else None
