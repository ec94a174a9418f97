"""The elementwise template, for contiguous tensors of any size."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.kernels.parts.language import Expr, when
from tirx_cuda.kernels.parts.tile import Argument, Layout, Tile, Values, declare, flat_views

_THREADS = 128
PER_THREAD = 16  # elements: enough to spread a block's set-up, few enough to keep small tensors parallel


@dataclass(frozen=True)
class PointwiseSpec:
    """One specialisation. Every size is a run-time value."""

    arguments: tuple[Argument, ...]
    dtype: str  # of the output
    vector: int  # elements in one access; suits every pointer
    rank: int = 1


def pointwise_kernel(name: str, spec: PointwiseSpec, compute: Callable[..., Values]) -> tirx.PrimFunc:
    """`compute(spec, **inputs)` gives the output's values."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        shape = [tirx.Var(f"size{axis}", "int64") for axis in range(spec.rank)]
        buffers, inputs = declare(spec.arguments, spec.dtype, shape)
        size = T.Bind(math.prod(shape, start=T.int64(1)), var=tirx.Var("size", "int64"))
        first, thread = launch_elements(size, PER_THREAD)
        flat, result = flat_views(buffers), compute(spec, **inputs)

        def address(tensor: str, index: Expr) -> Expr:
            return T.address_of(flat[tensor][first + T.Cast("int64", index)])

        for tile in element_tiles(size - first, thread, spec.vector, PER_THREAD, address):
            tile.store("out", spec.dtype, result)
    return builder.get()


def launch_elements(size: Expr, per_thread: int) -> tuple[Expr, Expr]:
    """Start the device code. Returns the block's first element, and the thread."""
    per_block = _THREADS * per_thread
    T.device_entry()
    block = T.cta_id([T.Cast("int32", (size + per_block - 1) // per_block)])
    return T.Cast(str(size.ty.dtype), block) * per_block, T.thread_id([_THREADS])


def element_tiles(
    left: Expr, thread: Expr, vector: int, per_thread: int, address: Any = None
) -> Iterator[Tile]:
    """The tiles of a block that has `left` elements from its first one on."""
    layout = Layout(_THREADS, vector, per_thread // vector)
    has_whole = layout.chunks > 1  # with one vector for each thread, a copy without tests would gain little
    if has_whole:
        with when(left >= layout.elements):
            yield Tile(layout, thread, address, 0, layout.elements)
    with when(left < layout.elements) if has_whole else nullcontext():  # whole vectors, then what is left
        count = T.Cast("int32", tirx.min(left, layout.elements))
        yield Tile(layout, thread, address, 0, count - count % vector)
        if vector > 1:
            with when(count % vector > 0):
                yield Tile(Layout(_THREADS, 1, 1), thread, address, count - count % vector, count % vector)
