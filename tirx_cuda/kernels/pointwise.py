"""The elementwise template, for contiguous tensors of any size."""

from collections.abc import Iterator
from contextlib import nullcontext

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.kernels.parts.language import Expr, when
from tirx_cuda.kernels.parts.tile import Layout, Tile

_THREADS = 128
PER_THREAD = 16  # elements: enough to spread a block's set-up, few enough to keep small tensors parallel


def launch_elements(size: Expr, per_thread: int) -> tuple[Expr, Expr]:
    """Start the device code. Returns the block's first element, and the thread."""
    per_block = _THREADS * per_thread
    T.device_entry()
    block = T.cta_id([T.Cast("int32", (size + per_block - 1) // per_block)])
    return T.Cast(str(size.ty.dtype), block) * per_block, T.thread_id([_THREADS])


def element_tiles(left: Expr, thread: Expr, vector: int, per_thread: int, grain: int = 1) -> Iterator[Tile]:
    """The tiles of a block that has `left` elements from its first one on, in runs of `grain`."""
    layout = Layout(_THREADS, vector, per_thread // vector)
    has_whole = layout.chunks > 1  # with one vector for each thread, a copy without tests would gain little
    if has_whole:
        with when(left >= layout.elements):
            yield Tile(layout, thread, 0, layout.elements)
    with when(left < layout.elements) if has_whole else nullcontext():  # whole vectors, then what is left
        count = T.Cast("int32", tirx.min(left, layout.elements))
        yield Tile(layout, thread, 0, count - count % vector)
        if vector > grain:
            with when(count % vector > 0):
                yield Tile(Layout(_THREADS, grain, 1), thread, count - count % vector, count % vector)
