"""Tensor cores' sums, a panel at a time: 16 of one warp's rows, and some of its columns."""

import math
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK
from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics.mma import load_shared_floats, store_in_block
from tirx_cuda.tile.language import Expr, assign, divide, do, keep, loop, registers, unrolled, when
from tirx_cuda.tile.layouts import SLAB, SLAB_ROWS, fragment_columns
from tirx_cuda.tile.registers import Tile
from tirx_cuda.tile.warp_products import sum_fragment

Corner = tuple[Expr, ...]


def own_width(tile: Tile) -> int:
    """The columns of one warp, if the tile is laid out as tensor cores' sums are."""
    return tile.columns.own * 4


def is_fragments(tile: Tile) -> bool:
    columns = fragment_columns(own_width(tile)).digits
    return (
        tile.rows.digits[:2] == SLAB.digits
        and tile.columns.digits[: len(columns)] == columns
        and bool(columns)
    )


def panel(
    tile: Tile, corner: Corner, slab: Expr, first: Expr, width: int
) -> tuple[Callable[[], Tile], Corner]:
    """A function that gives this warp's panel from its own column `first` on; and that panel's corner."""

    def values() -> Tile:
        part = Tile(SLAB, fragment_columns(width), tile.dtype)
        part.set(lambda i, j: tile.element(2 * slab + i, first // 4 + j))
        return part

    *batch, row, column = corner
    row += tile.rows.start(tile.block, "warp") + tile.rows.offset(2 * slab)
    return values, (*batch, row, column + tile.columns.start(tile.block, "warp") + first)


def _if_inside(at: Corner, shape: Sequence[Expr]) -> Expr:
    return when(tirx.all(at[-2] < shape[-2], at[-1] < shape[-1]))


def panels(
    tile: Tile, corner: Corner, shape: Sequence[Expr], most: int, first: int = 0
) -> Iterator[tuple[Tile, Corner]]:
    """Yields once, in loops over this warp's panels of up to `most` columns that are inside `shape`."""
    if not is_fragments(tile):
        raise OperandError(f"an epilogue takes tensor cores' sums, but {tile!r} is not laid out so")
    width = math.gcd(left := own_width(tile) - first, most)
    with unrolled(tile.rows.own // 2) as slab, unrolled(left // width) as across:
        values, at = panel(tile, corner, slab, first + across * width, width)
        with _if_inside(at, shape):
            yield values(), at


def summed_panels(
    tile: Tile, corner: Corner, shape: Sequence[Expr], most: int, blocks: int, scratch: Expr
) -> Iterator[tuple[Tile, Corner]]:
    """As `panels`, of the sum of the tiles of so many blocks, which lie evenly apart in the cluster.

    Each block gets its share of the panels, added in the order of the ranks.
    scratch: the shared address of `scratch_bytes`, which the block no longer needs for anything else.
    """
    block, width = tile.block, math.gcd(own_width(tile), most)
    apart, across, groups = block.cluster // blocks, own_width(tile) // width, width // 8
    own, count = keep("own", block.rank // apart), tile.rows.own // 2 * across

    def address(number: Expr, source: Expr, group: Expr) -> Expr:
        place = (divide(number, blocks)[0] * blocks + source) * groups + group
        return scratch + (place * block.threads + block.thread) * CHUNK

    def place(number: Expr) -> Corner:
        slab, first = divide(number, across)
        return panel(tile, corner, slab, first * width, width)[1]

    block.cluster_sync()
    with unrolled(count) as number, _if_inside(place(number), shape), unrolled(groups) as group:
        owner = divide(number + block.warp, blocks)[1] * apart + block.rank % apart
        words = sum_fragment(tile, number // across, number % across * groups + group)
        do(store_in_block(address(number, own, group), owner, words))
    block.cluster_sync()
    with loop((own - block.warp) % blocks, count, blocks) as number, _if_inside(at := place(number), shape):
        terms = registers("terms", (blocks, groups, 4), tile.dtype)
        with unrolled(blocks) as source, unrolled(groups) as group:
            do(
                load_shared_floats(
                    [terms[source, group, n] for n in range(4)], address(number, source, group)
                )
            )
        total = Tile(SLAB, fragment_columns(width), tile.dtype)
        total.set(lambda i, j: terms[0, j // 2, 2 * i + j % 2])
        with unrolled(blocks - 1) as source, total.each() as (i, j):
            assign(total.held[i, j], total.held[i, j] + terms[source + 1, j // 2, 2 * i + j % 2])
        yield total, at


def scratch_bytes(rows: int, columns: int, warps: int, most: int, blocks: int) -> int:
    """That `summed_panels` takes."""
    panel_size = warps * SLAB_ROWS * math.gcd(columns, most)
    return -(-rows * columns // panel_size // blocks) * blocks * panel_size * 4


def transposed(square: Tile) -> Tile:
    """Of a panel of 16 x 16 words, in the same layout. It takes one shuffle for each."""
    lane, result = square.block.lane, Tile(square.rows, square.columns, square.dtype)
    odd = lane // 4 % 2  # the parity of its row, which is also the place of that row in a pair of columns
    with unrolled(2) as down, unrolled(2) as across:
        own, taken = [square.held[down, 2 * across + n] for n in range(2)], []
        for turn in range(2):
            given = (
                T.uint32(0xFFFFFFFF),
                T.Select(odd == turn, *own),
                (lane % 4 * 2 + (odd ^ turn)) * 4 + lane // 8,
            )
            taken.append(keep("taken", T.call_extern(square.dtype, "__shfl_sync", *given)))
        for n in range(2):
            assign(result.held[across, 2 * down + n], T.Select(odd == n, *taken))
    return result
