"""Filling a shared tile from global memory: by `cp.async`, which every thread issues, or by TMA."""

from contextlib import nullcontext
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK
from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics.copies import cp_async, cp_async_commit, cp_async_wait, tma_load
from tirx_cuda.tile.block import Block
from tirx_cuda.tile.language import Expr, assign, do, keep, unrolled, variable, when, wide
from tirx_cuda.tile.shared import SharedTile
from tirx_cuda.tile.tensors import PANEL, Box, GlobalTensor

_CHUNKS = PANEL // CHUNK


class Copier:
    """One thread's share of copying tile after tile by `cp.async`, from `corner` on."""

    def __init__(self, source: GlobalTensor, corner: tuple[Expr, ...], threads: int | None = None) -> None:
        block = Block.current()
        self.source, self.rows_at_once = source, (threads or block.threads) // _CHUNKS
        self.row, self.byte = block.thread // _CHUNKS, block.thread % _CHUNKS * CHUNK
        self.column = self.byte // source.itemsize
        self.offset = variable(
            "offset", source.offset(*corner) + wide(self.row) * source.strides[-2] + wide(self.column)
        )

    def copy(self, tile: SharedTile, rows_left: Expr, columns_left: Expr = None) -> None:
        """Start copying the current tile. What lies past an edge becomes zero."""
        # One running offset and one limit: otherwise the compiler keeps each copy's own in registers.
        offset, rows_left = variable("offset", self.offset), keep("rows_left", rows_left - self.row)
        memory, is_ragged = self.source.memory(), tile.rows % self.rows_at_once
        with unrolled(-(-tile.rows // self.rows_at_once)) as i:
            down = i * self.rows_at_once
            with (
                when(self.row + down < tile.rows) if is_ragged else nullcontext(),
                unrolled(tile.panels) as panel,
            ):
                across = panel * (PANEL // self.source.itemsize)
                outside = down >= rows_left
                if columns_left is not None:
                    outside = tirx.any(outside, self.column + across >= columns_left)
                pointer = T.address_of(memory[offset + wide(across)])
                # Only a multiple of 8 rows leaves the swizzle as it is.
                rows = (self.row, down) if self.rows_at_once % 8 == 0 else (self.row + down, 0)
                do(cp_async(tile.address(rows[0], self.byte, rows[1], panel * PANEL), pointer, outside))
            assign(offset, offset + self.source.strides[-2] * self.rows_at_once)

    def move(self, rows: int, columns: int = 0) -> None:
        assign(self.offset, self.offset + self.source.strides[-2] * rows + columns)


def commit_copies() -> None:
    """Makes one group of the copies since the last."""
    do(cp_async_commit())


def await_copies(pending: int = 0, is_barrier: bool = True) -> None:
    """Until all but the latest groups have landed: every thread's, or with no barrier its own."""
    do(cp_async_wait(pending))
    if is_barrier:
        Block.current().sync()


def start_by_threads(tile: SharedTile, box: Box, threads: int) -> None:
    tensor, (*_, row, column) = box.boxes.tensor, box.corner
    Copier(tensor, box.corner, threads).copy(tile, tensor.shape[-2] - row, tensor.shape[-1] - column)


def start_by_tma(tile: SharedTile, box: Box, barrier: Expr) -> None:
    """In one thread. The bytes count towards the barrier, in every block that shares the box."""
    boxes, (*batch, row, column) = box.boxes, box.corner
    block, rank, sharers = Block.current(), 0, (0, 0)
    if boxes.shared_by > 1:
        rank = block.rank // boxes.apart % boxes.shared_by
        mask = sum(1 << number * boxes.apart for number in range(boxes.shared_by))
        sharers = mask, block.rank - rank * boxes.apart if block.cluster > boxes.shared_by else 0
    panels = boxes.panels if boxes.by_rows else boxes.panels // boxes.shared_by
    first_row, first_panel = (rank * boxes.copy_rows, 0) if boxes.by_rows else (0, rank * panels)
    for panel in range(panels):
        byte = (first_panel + panel) * PANEL
        coordinates = [column + byte // tile.itemsize, row + first_row, *reversed(batch)]
        place = tile.base + tile.start(first_row, byte)
        do(tma_load(place, boxes.map, narrowed(coordinates), barrier, *sharers, block.is_paired))


def narrowed(coordinates: list[Expr]) -> list[Expr]:
    return [x if isinstance(x, int) else x.astype("int32") for x in coordinates]


def check_box(box: Any) -> None:
    if not isinstance(box, Box):
        raise OperandError(f"takes a box, such as tile.Boxes(A, shape)[row, column], not {box!r}")


def copy(box: Box, into: SharedTile | None = None) -> SharedTile:
    """A box in shared memory, which is new unless `into` gives it. All of the tile's warps wait for it."""
    check_box(box)
    block, boxes = Block.computing(), box.boxes
    tile = SharedTile(boxes.shape, boxes.dtype) if into is None else into
    if (
        not isinstance(tile, SharedTile)
        or tile.is_transposed
        or (tile.shape, tile.dtype) != (boxes.shape, boxes.dtype)
    ):
        raise OperandError(f"a box of {boxes.dtype}{list(boxes.shape)} does not fit {tile!r}")
    tile.begin_writing()
    start_by_threads(tile, box, block.threads)
    commit_copies()
    await_copies()
    return tile
