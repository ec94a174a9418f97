"""The row template: elementwise work, reductions along the last axis, and their broadcasts.

A row that fits in its threads' registers is read once, however many reductions it has. A longer one is
streamed, once for each reduction and once more for the result.
"""

from __future__ import annotations

import functools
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
from tirx_cuda.kernels.parts.language import Expr, assign, do, keep, leave_room_for, loop, variable, when
from tirx_cuda.kernels.parts.reduction import Reduction
from tirx_cuda.kernels.parts.tile import Argument, Layout, Tile, Values, apply, declare, flat_views

_BLOCK = 128  # threads in a block of short rows
_BYTES_PER_THREAD = 64  # four 16-byte loads in flight
_MOST_PER_THREAD = 32  # values; more would not fit the 64 registers that half occupancy allows
_LOWEST = -3.4028234663852886e38  # of float32
_SUM, _MAX = Reduction("sum", "float32"), Reduction("max", "float32")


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
        return row_layout(self.width, self.vector, 4 if self.dtype == "float32" else 2)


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

    def __init__(
        self,
        layout: Layout,
        width: Expr,
        thread: Expr,
        active: Expr,
        address: Any = None,
        dtype: str = "float32",
    ) -> None:
        self.width, self.dtype = width, dtype
        self._layout, self._thread = layout, thread
        self._tile = functools.partial(Tile, thread=thread, address=address, active=active)
        fits = isinstance(width, int) and width <= layout.elements
        self._resident = self._tile(layout, start=0, count=width) if fits else None

    def reduce(self, reduction: Reduction, registers: Callable[[Tile], Any]) -> Expr:
        """`registers` gives a tile's terms."""
        total = variable("own", reduction.identity)
        for tile in self.tiles():
            tile.fold(total, reduction.combine, registers(tile))
        return self._across_threads(reduction, total)

    def sum(self, values: Values) -> Expr:
        return self.reduce(_SUM, lambda tile: tile.registers(values))

    def max(self, values: Values) -> Expr:
        return self.reduce(_MAX, lambda tile: tile.registers(values))

    def exponentials(self, values: Values, exp: Callable[[Expr], Expr]) -> tuple[Values, Expr]:
        """`exp(values - max(values))` and its sum. A streamed row finds both in one pass."""

        def shifted(top: Expr) -> Values:
            return apply(lambda value: exp(value - top), values)

        if self._resident:
            weights = shifted(self.max(values))
            return weights, self.sum(weights)
        own_top, own_total = variable("top", _LOWEST), variable("total", 0.0)  # finite: -inf - -inf is NaN
        for tile in self.tiles():
            previous = keep("previous", own_top)
            tile.fold(own_top, max_nan, tile.registers(values))
            assign(own_total, own_total * exp(previous - own_top))
            tile.fold(own_total, operator.add, tile.registers(shifted(own_top)))
        top = self._across_threads(_MAX, own_top)
        return shifted(top), self._across_threads(_SUM, own_total * exp(own_top - top))

    def tiles(self) -> Iterator[Tile]:
        if self._resident:
            yield self._resident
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

    def _across_threads(self, reduction: Reduction, own: Expr) -> Expr:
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


def row_kernel(name: str, spec: RowSpec, compute: Callable[..., Values]) -> tirx.PrimFunc:
    """`compute(row, **inputs)` gives the output's values."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        leading = [tirx.Var(f"size{axis}", "int64") for axis in range(spec.rank - 1)]
        buffers, inputs = declare(spec.arguments, spec.dtype, [*leading, spec.width], spec.strided)
        rows = T.Bind(math.prod(leading, start=T.int64(1)), var=tirx.Var("rows", "int64"))
        for stride in (buffer.ty.strides[0] for buffer in buffers.values() if buffer.ty.strides):
            with T.Assert(stride % spec.vector == 0, "the rows are not aligned", "ValueError"):
                pass
        if spec.strided:
            apart = tirx.any(rows == 1, buffers["out"].ty.strides[0] >= spec.width)
            with T.Assert(apart, "the output's rows overlap", "ValueError"):
                pass
        index, lane, active = launch_rows(spec.layout, rows)
        flat, shared_rows = flat_views(buffers), {a.name for a in spec.arguments if a.kind == "row"}

        def address(tensor: str, column: Expr) -> Expr:
            stride = 0 if tensor in shared_rows else (*buffers[tensor].ty.strides, spec.width)[0]
            return T.address_of(flat[tensor][index * stride + T.Cast("int64", column)])

        row = Row(spec.layout, spec.width, lane, active, address, spec.dtype)
        result = compute(row, **inputs)
        for tile in row.tiles():
            tile.store("out", spec.dtype, result)
    return builder.get()
