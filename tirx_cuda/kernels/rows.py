"""The row template: elementwise work, reductions along the last axis, and their broadcasts.

A row that fits in its threads' registers is read once, however many reductions it has. A longer one is
streamed, once for each reduction and once more for the result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, WARP_SIZE
from tirx_cuda.intrinsics.arithmetic import max_nan
from tirx_cuda.intrinsics.warp import warp_max, warp_sum
from tirx_cuda.kernels.parts.language import Expr, when
from tirx_cuda.kernels.parts.tile import Argument, Layout, Tile, Values, declare, flat_views

_BLOCK = 128  # threads in a block of short rows
_BYTES_PER_THREAD = 64  # four 16-byte loads in flight
_MOST_PER_THREAD = 32  # values; more would not fit the 64 registers that half occupancy allows


@dataclass(frozen=True)
class RowSpec:
    """One specialisation. The number of rows is a run-time value."""

    arguments: tuple[Argument, ...]
    dtype: str  # of the output
    width: int
    vector: int  # elements in one access; divides the width, and suits every pointer and stride
    rank: int = 2
    strided: bool = False  # rank 2, with a run-time distance between rows

    @property
    def layout(self) -> Layout:
        vectors = self.width // self.vector
        per_thread = _BYTES_PER_THREAD // (4 if self.dtype == "float32" else 2)
        threads = -(-self.width // min(per_thread, 16 * self.vector))
        if threads <= WARP_SIZE:  # a short row: spread it, so that a warp's access stays contiguous
            threads = min(WARP_SIZE, 1 << (vectors - 1).bit_length())
        else:
            threads = min(MAX_THREADS_PER_BLOCK, -(-threads // WARP_SIZE) * WARP_SIZE)
        if self.width > threads * min(_MOST_PER_THREAD, 16 * self.vector):
            return Layout(threads, self.vector, 16 // self.vector)
        return Layout(threads, self.vector, -(-vectors // threads))


class Row:
    """The row that a group of threads works on. Each reduction gives its result to all of them."""

    def __init__(self, spec: RowSpec, thread: Expr, tile: Callable[[Expr, int], Tile]) -> None:
        self.width, self.dtype = spec.width, spec.dtype
        self._layout, self._thread, self._tile = spec.layout, thread, tile
        self._resident = tile(0, spec.width) if spec.width <= spec.layout.elements else None

    def sum(self, values: Values) -> Expr:
        return self._reduce(values, 0.0, operator.add, warp_sum)

    def max(self, values: Values) -> Expr:
        return self._reduce(values, -math.inf, max_nan, warp_max)

    def keep(self, value: Expr) -> Expr:
        """Compute a scalar once, here."""
        kept = T.alloc_local((1,), "float32")
        T.buffer_store(kept, value, [0])
        return kept[0]

    def tiles(self) -> Iterator[Tile]:
        if self._resident:
            yield self._resident
            return
        size = self._layout.elements
        with T.serial(self.width // size, unroll=False) as step:
            yield self._tile(step * size, size)
        if self.width % size:
            yield self._tile(self.width // size * size, self.width % size)

    def _reduce(
        self, values: Values, identity: float, combine: Callable[..., Expr], across_warp: Any
    ) -> Expr:
        total = self.keep(T.float32(identity)).source
        for tile in self.tiles():
            tile.fold(total, combine, values)
        threads = self._layout.threads
        T.buffer_store(total, across_warp(total[0], min(threads, WARP_SIZE)), [0])
        if threads > WARP_SIZE:
            warps = threads // WARP_SIZE
            lanes = 1 << (warps - 1).bit_length()
            partials = T.alloc_shared((warps,), "float32")  # its own, so that one barrier is enough
            with when(self._thread % WARP_SIZE == 0):
                T.buffer_store(partials, total[0], [self._thread // WARP_SIZE])
            T.evaluate(T.cuda.cta_sync())
            warp = self._thread % lanes
            partial = T.if_then_else(warp < warps, partials[warp], T.float32(identity))
            T.buffer_store(total, across_warp(partial, lanes), [0])
        return total[0]


def row_kernel(name: str, spec: RowSpec, compute: Callable[..., Values]) -> tirx.PrimFunc:
    """`compute(row, **inputs)` gives the output's values."""
    layout = spec.layout
    rows_per_block = _BLOCK // layout.threads if layout.threads <= WARP_SIZE else 1
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        leading = [tirx.Var(f"size{axis}", "int64") for axis in range(spec.rank - 1)]
        buffers, inputs = declare(spec.arguments, spec.dtype, [*leading, spec.width], spec.strided)
        rows = T.Bind(math.prod(leading, start=T.int64(1)), var=tirx.Var("rows", "int64"))
        for stride in (buffer.ty.strides[0] for buffer in buffers.values() if buffer.ty.strides):
            with T.Assert(stride % spec.vector == 0, "the rows are not aligned", "ValueError"):
                pass
        T.device_entry()
        block = T.cta_id([T.Cast("int32", (rows + rows_per_block - 1) // rows_per_block)])
        thread = T.thread_id([layout.threads * rows_per_block])
        index = T.Cast("int64", block) * rows_per_block + T.Cast("int64", thread // layout.threads)
        flat, shared_rows = flat_views(buffers), {a.name for a in spec.arguments if a.kind == "row"}

        def address(tensor: str, column: Expr) -> Expr:
            stride = 0 if tensor in shared_rows else (*buffers[tensor].ty.strides, spec.width)[0]
            return T.address_of(flat[tensor][index * stride + T.Cast("int64", column)])

        lane, active = thread % layout.threads, index < rows if rows_per_block > 1 else None
        row = Row(spec, lane, lambda start, count: Tile(layout, lane, address, start, count, active))
        result = compute(row, **inputs)
        for tile in row.tiles():
            tile.store("out", spec.dtype, result)
    return builder.get()
