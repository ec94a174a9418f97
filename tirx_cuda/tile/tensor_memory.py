"""Tiles in Blackwell's tensor memory, and their products by `tcgen05`.

Each 128 rows of a tile take its width in columns. A warp reaches its own rows, 16 at a time.
"""

from collections.abc import Callable, Iterator
from typing import Any

from tirx_cuda.intrinsics import tcgen05
from tirx_cuda.tile.block import Block
from tirx_cuda.tile.language import Expr, do
from tirx_cuda.tile.layouts import Axis
from tirx_cuda.tile.registers import Tile
from tirx_cuda.tile.shared import STEP, SharedTile
from tirx_cuda.tile.warp_products import sum_fragment

LANES = 128

_MOST_AT_ONCE = 8  # groups of 8 columns


class TensorTile:
    """The place of a matrix of 32-bit sums, or of halves in pairs. Every consumer takes part in each use."""

    def __init__(self, block: Block, rows: Axis, columns: int, is_packed: bool = False) -> None:
        self.block, self.rows, self.groups, self.is_packed = block, rows, columns // 8, is_packed
        self.width = columns >> is_packed
        self.address = block.tensor_memory.reserve(rows.size // LANES * self.width)

    def load(self, into: Tile) -> None:
        self._move(into, lambda address, words, shape: tcgen05.tmem_load(words, address, shape))

    def store(self, values: Tile) -> None:
        self._move(values, tcgen05.tmem_store)

    def _move(self, tile: Tile, instruction: Callable[[Expr, list[Expr], str], Any]) -> None:
        self.block.tensor_memory.drain()
        for address, words in self._pieces(tile):
            do(instruction(address, words, "16x128b" if self.is_packed else "16x256b"))
        self.block.barrier()

    def _pieces(self, tile: Tile) -> Iterator[tuple[Expr, list[Expr]]]:
        for slab in range(self.rows.own // 2):
            upper, lane = divmod(self.rows.offset(2 * slab), LANES)
            start = self.address + (self.rows.start(self.block, "warp") + lane) * 2**16 + upper * self.width
            first = 0
            while first < self.groups:
                groups = range(first, first + min(_MOST_AT_ONCE, 1 << (self.groups - first).bit_length() - 1))
                if self.is_packed:
                    yield start + first * 4, [tile.held[2 * slab + n, g] for g in groups for n in range(2)]
                else:
                    yield start + first * 8, [word for g in groups for word in sum_fragment(tile, slab, g)]
                first = groups.stop

    def multiply(self, a: SharedTile | Tile, b: SharedTile, kinds: tuple[str, str], accumulate: Any) -> None:
        block, transposes_b = self.block, not b.is_k_major("b")
        if isinstance(a, Tile):
            held = TensorTile(block, a.rows, a.shape[1], is_packed=True)
            held.store(a)
        with block.elected():
            do(tcgen05.tcgen05_fence("after"))
            for upper in range(self.rows.size // LANES):
                for step in range(b.shape[0] * b.itemsize // STEP):
                    sums = self.address + upper * self.width
                    rest = b.descriptor("b", 0, step), step > 0 or accumulate, LANES, self.width
                    if isinstance(a, Tile):
                        left = held.address + upper * held.width + step * STEP // 4
                        do(tcgen05.tcgen05_mma_from_tmem(sums, left, *rest, kinds[0], transposes_b))
                    else:
                        left = a.descriptor("a", upper * LANES, step)
                        do(
                            tcgen05.tcgen05_mma(
                                sums, left, *rest, *kinds, not a.is_k_major("a"), transposes_b
                            )
                        )
