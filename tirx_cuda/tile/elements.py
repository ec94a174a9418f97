"""Elementwise work on any number of contiguous elements, in strips."""

from collections.abc import Iterator
from contextlib import nullcontext

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.tile.language import Expr, leave_room_for, when
from tirx_cuda.tile.strips import Spread, Strip

_THREADS = 128
PER_THREAD = 16  # elements: enough to spread a block's set-up, few enough to keep small tensors parallel


def launch_elements(size: Expr, per_thread: int, is_deep: bool = False) -> tuple[Expr, Expr]:
    """Start the device code. Returns the block's first element, and the thread.

    is_deep: each thread runs a loop of loads. Unless told, ptxas makes those wait, to save registers.
    """
    per_block = _THREADS * per_thread
    T.device_entry()
    if is_deep:
        leave_room_for(blocks=4)
    block = T.cta_id([T.Cast("int32", (size + per_block - 1) // per_block)])
    return T.Cast(str(size.ty.dtype), block) * per_block, T.thread_id([_THREADS])


def element_strips(left: Expr, thread: Expr, vector: int, per_thread: int, grain: int = 1) -> Iterator[Strip]:
    """The strips of a block that has `left` elements from its first one on, in runs of `grain`."""
    spread = Spread(_THREADS, vector, per_thread // vector)
    has_whole = spread.chunks > 1  # with one vector for each thread, a copy without tests would gain little
    if has_whole:
        with when(left >= spread.elements):
            yield Strip(spread, thread, 0, spread.elements)
    with when(left < spread.elements) if has_whole else nullcontext():  # whole vectors, then what is left
        count = T.Cast("int32", tirx.min(left, spread.elements))
        yield Strip(spread, thread, 0, count - count % vector)
        if vector > grain:
            with when(count % vector > 0):
                yield Strip(Spread(_THREADS, grain, 1), thread, count - count % vector, count % vector)
