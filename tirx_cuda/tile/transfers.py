"""Loads and stores between a tile's registers and memory. Each minds a tensor's edges."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK, WARP_SIZE
from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics.copies import fence_async_proxy, tma_store, tma_store_wait
from tirx_cuda.intrinsics.memory import load_vector, store_floats, store_vector
from tirx_cuda.intrinsics.mma import stmatrix
from tirx_cuda.tile.block import SWIZZLE_ALIGNMENT, Block
from tirx_cuda.tile.copies import narrowed
from tirx_cuda.tile.language import (
    Expr,
    assign,
    do,
    keep,
    pointing_to,
    registers,
    repeated,
    unrolled,
    when,
    wide,
)
from tirx_cuda.tile.layouts import SINGLE, SLAB_ROWS, Axis, layout_for
from tirx_cuda.tile.panels import Corner, is_fragments, own_width, panel, panels
from tirx_cuda.tile.registers import HALVES, Tile, converted
from tirx_cuda.tile.shared import STEP, SharedTile
from tirx_cuda.tile.tensors import PANEL, GlobalTensor
from tirx_cuda.tile.tracing import static_shape
from tirx_cuda.tile.warp_products import a_fragment

# Takes one warp's panel of a tile and that panel's corner, and gives what to store there.
Epilogue = Callable[[Tile, Corner], Tile]

PANEL_COLUMNS = PANEL // 2  # of halves
STAGING_BYTES = 2 * SLAB_ROWS * PANEL  # for each warp: it fills one panel while TMA drains the other


@contextmanager
def _accesses(
    tensor: GlobalTensor, corner: Corner, tile: Tile, is_own: Expr = True
) -> Iterator[tuple[Expr, list[Expr], Expr]]:
    """Loops over a thread's vectors that are inside the tensor: the own row and columns, and the element."""
    count = math.gcd(tile.columns.vector, tensor.vector, CHUNK // tensor.itemsize)
    if isinstance(corner[-1], int):
        count = math.gcd(count, corner[-1])
    (*batch, row, column), block, rows, columns = corner, tile.block, tile.rows, tile.columns
    corner = *batch, row + rows.start(block, "warp"), column + columns.start(block, "warp")
    memory, offset = tensor.memory(), tensor.offset(*corner)
    rows_left, columns_left = tensor.shape[-2] - corner[-2], tensor.shape[-1] - corner[-1]
    with repeated(rows.own) as i:
        down = rows.offset(i) + rows.start(block, "lane")
        with when(tirx.all(is_own, down < rows_left)):
            start = keep("start", offset + wide(down) * tensor.strides[-2])
            with repeated(columns.own // count) as group:
                across = columns.offset(group * count) + columns.start(block, "lane")
                with when(across < columns_left):
                    element = memory[start + wide(across) * tensor.strides[-1]]
                    yield i, [group * count + n for n in range(count)], element


def load(
    source: Any,
    corner: Any = None,
    shape: Sequence[int] | None = None,
    *,
    like: Tile | None = None,
    other: Any = 0,
) -> Tile:
    """The tile of a buffer with this first element, or all of a shared tile. Past an edge it has `other`.

    like: it is laid out as this tile is, and has its shape, except where `shape` or the buffer has one row
        or one column.
    """
    if isinstance(source, SharedTile):
        result = Tile(*_axes(source.shape, like), source.dtype)
        result.set(lambda i, j: source[result.row(i), result.column(j)])
        return result
    tensor = GlobalTensor.of(source)
    if shape is None and isinstance(like, Tile):
        shape = [
            1 if isinstance(n, int | tirx.IntImm) and n == 1 else m
            for n, m in zip(tensor.shape[-2:], like.shape, strict=True)
        ]
    axes, (tensor, corner) = _axes(static_shape(shape), like), tensor.place(corner, static_shape(shape))
    result, held = Tile(*axes, tensor.dtype), registers("loaded", (axes[0].own, axes[1].own), tensor.dtype)
    with result.each() as place:
        assign(
            held[place], T.Cast(tensor.dtype, tirx.const(other) if isinstance(other, int | float) else other)
        )
    with _accesses(tensor, corner, result) as (i, columns, element):
        if len(columns) > 1 and tensor.itemsize > 1 and "x" not in tensor.dtype:
            do(load_vector([held[i, j] for j in columns], T.address_of(element)))
        else:
            for n, j in enumerate(columns):
                assign(held[i, j], element.source[element.indices[0] + n])
    result.set(lambda *place: held[place])
    return result


def _axes(shape: tuple[int, int], like: Tile | None) -> tuple[Axis, Axis]:
    if like is None:
        return layout_for(Block.computing(), *shape)
    if not isinstance(like, Tile) or any(n not in (1, m) for n, m in zip(shape, like.shape, strict=True)):
        raise OperandError(f"a tile of shape {list(shape)} cannot be laid out like {like!r}")
    return like.rows if shape[0] > 1 else SINGLE, like.columns if shape[1] > 1 else SINGLE


def store(target: Any, corner: Any, value: Tile | None = None, *, epilogue: Epilogue | None = None) -> None:
    """`store(buffer, corner, tile)` or `store(shared_tile, tile)`. It rounds to the target's type.

    epilogue: for tensor cores' sums. It sees a few at a time, so that its own loads take few registers.
    """
    corner, value = (None, corner) if isinstance(target, SharedTile) and value is None else (corner, value)
    if not isinstance(value, Tile):
        raise OperandError(f"stores a tile in registers, not {value!r}")
    if isinstance(target, SharedTile):
        if corner is not None or epilogue or target.shape != value.shape:
            raise OperandError(f"{target!r} takes one whole tile of its own shape, not {value!r}")
        return _store_shared(target, value.read())
    (tensor, corner), value = GlobalTensor.of(target).place(corner, value.shape), value.read()
    is_staged = tensor.store_map is not None and is_fragments(value)
    if by_tma := own_width(value) // PANEL_COLUMNS * PANEL_COLUMNS * is_staged:
        _store_by_tma(tensor, corner, value, epilogue)
    elif not epilogue:
        return store_directly(tensor, corner, value, _is_first_copy(value))
    if by_tma < own_width(value):
        for part, at in panels(value, corner, tensor.shape, PANEL // tensor.itemsize, by_tma):
            store_directly(tensor, at, epilogue(part, at) if epilogue else part)
    return None


def _is_first_copy(tile: Tile) -> Expr:
    """Whether this thread is the first of those that hold the same elements."""
    block, tests = tile.block, []
    for source, number, limit in ("lane", block.lane, WARP_SIZE), ("warp", block.warp, block.warps):
        digits = [*tile.rows.select(source), *tile.columns.select(source)]  # type: ignore[arg-type]
        if math.prod(digit.count for digit in digits) < limit:
            tests.append(number == sum(digit.of(block) * digit.divisor for digit in digits))
    return tirx.all(True, *tests) if tests else True


def store_directly(tensor: GlobalTensor, corner: Corner, tile: Tile, is_own: Expr = True) -> None:
    with _accesses(tensor, corner, tile, is_own) as (i, columns, element):
        values, pointer = [tile.element(i, j) for j in columns], T.address_of(element)
        if tile.dtype == "float32" and tensor.dtype in ("float32", *HALVES):
            do(store_floats(pointer, values))
        elif tile.is_packed and tile.dtype == tensor.dtype and len(columns) > 1:
            do(store_vector(pointing_to("uint32", pointer), [tile.held[i, j // 2] for j in columns[::2]]))
        elif len(columns) > 1 and tensor.itemsize > 1 and "x" not in tensor.dtype:
            do(store_vector(pointer, [converted(tensor.dtype, value) for value in values]))
        else:
            for n, value in enumerate(values):
                assign(element.source[element.indices[0] + n], converted(tensor.dtype, value))


def _store_shared(target: SharedTile, tile: Tile) -> None:
    target.begin_writing()
    with when(_is_first_copy(tile)), tile.each() as (i, j):
        assign(target[tile.row(i), tile.column(j)], converted(target.dtype, tile.element(i, j)))
    tile.block.sync()


class _Staging:
    """Two panels of shared memory for each warp."""

    def __init__(self, block: Block) -> None:
        self.block, self.base = (
            block,
            block.reserve(block.teams * block.warps * STAGING_BYTES, SWIZZLE_ALIGNMENT),
        )
        block.at_the_end(lambda: self.wait(0))  # shared memory must outlive the stores that read it

    def wait(self, pending: int) -> None:
        with when(self.block.lane == 0):
            do(tma_store_wait(pending))


def _store_by_tma(tensor: GlobalTensor, corner: Corner, tile: Tile, epilogue: Epilogue | None) -> None:
    block, places = (
        tile.block,
        [(s, n) for s in range(tile.rows.own // 2) for n in range(own_width(tile) // PANEL_COLUMNS)],
    )
    staging, lane = block.part(_Staging), block.lane
    # Every store ends in the second buffer. One of an odd number of panels begins there too.
    for number, (slab, across) in enumerate(places):
        half = (number + len(places)) % 2
        start = (
            staging.base + (block.team * block.warps + block.warp) * STAGING_BYTES + half * STAGING_BYTES // 2
        )
        buffer = SharedTile((SLAB_ROWS, PANEL_COLUMNS), tensor.dtype, start)
        staging.wait(0 if number == 0 and half else 1)  # for the store that last read this buffer
        do(T.cuda.warp_sync())
        values, at = panel(tile, corner, slab, across * PANEL_COLUMNS, PANEL_COLUMNS)
        # Skipping a panel past the edge also keeps ptxas from loading all panels' operands at once.
        with when(at[-1] < tensor.shape[-1]):
            halves = (epilogue(values(), at) if epilogue else values()).to(tensor.dtype)
            with unrolled(PANEL // STEP) as step:
                address = buffer.address(lane % 16, lane // 16 * CHUNK, 0, step * STEP)
                do(stmatrix(address, a_fragment(halves, 0, step)))
        do(fence_async_proxy())
        do(T.cuda.warp_sync())
        with when(lane == 0):
            do(tma_store(tensor.store_map, narrowed([*reversed(at)]), buffer.base))
