"""Tiles in Blackwell's tensor memory, and their products by `tcgen05`.

Each 128 rows of a tile take its width in columns. A warp reaches its own rows, 16 at a time.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm.tirx.script import builder as T

from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics import barriers, tcgen05
from tirx_cuda.tile.block import Block
from tirx_cuda.tile.language import Expr, do, when
from tirx_cuda.tile.layouts import fragments
from tirx_cuda.tile.operands import KINDS, kinds_of
from tirx_cuda.tile.registers import HALVES, Tile
from tirx_cuda.tile.rings import Ring
from tirx_cuda.tile.shared import STEP, SharedTile
from tirx_cuda.tile.tracing import static_shape
from tirx_cuda.tile.warp_products import sum_fragment
from tirx_cuda.tvm_compat.parsing.objects import KernelObject

LANES = 128
SCALE_BYTES = 4 * LANES  # one copy of scales: a word for each of 128 rows

_MOST_AT_ONCE = 8  # groups of 8 columns


class TensorTile(KernelObject):
    """The place of a matrix of 32-bit sums, or of halves in pairs. Its uses wait for nothing."""

    def __init__(self, shape: Sequence[int], dtype: str = "float32", address: Expr = None) -> None:
        self.block, self.shape, self.dtype = Block.current(), static_shape(shape), dtype
        if self.block.instruction != "tcgen05":
            raise OperandError(f"tensor memory needs tcgen05, but this block has {self.block.instruction}")
        self.rows, self.columns = fragments(self.block, *self.shape)
        self.is_packed = dtype in HALVES
        self.width, self.height = self.shape[1] >> self.is_packed, min(self.shape[0], LANES)
        self.size = self.shape[0] // self.height * self.width  # in columns
        self.address = self.block.tensor_memory.reserve(self.size) if address is None else address

    def __repr__(self) -> str:
        return f"tensor memory for {self.dtype}{list(self.shape)}"

    def at(self, address: Expr) -> TensorTile:
        moved = copy.copy(self)
        moved.address = address
        return moved

    def parts(self, most: int = 64) -> Iterator[tuple[TensorTile, int]]:
        """Of at most 128 rows of sums: each few columns, and the first of them."""
        for first in range(0, self.width, most):
            shape = self.shape[0], min(most, self.width - first)
            yield TensorTile(shape, self.dtype, self.address + first), first

    def load(self) -> Tile:
        values = Tile(self.rows, self.columns, self.dtype)
        self._move(values, lambda address, words, shape: tcgen05.tmem_load(words, address, shape))
        return values

    def store(self, values: Tile) -> None:
        self._move(values, tcgen05.tmem_store)

    def _move(self, tile: Tile, instruction: Callable[[Expr, list[Expr], str], Any]) -> None:
        for address, words in self._pieces(tile):
            do(instruction(address, words, "16x128b" if self.is_packed else "16x256b"))

    def _pieces(self, tile: Tile) -> Iterator[tuple[Expr, list[Expr]]]:
        own = self.rows.start(self.block, "warp") * (
            LANES // self.height
        )  # 64 rows fill half of each quarter
        for slab in range(self.rows.own // 2):
            upper, lane = divmod(self.rows.offset(2 * slab), LANES)
            start, first, count = (
                self.address + (own + lane) * 2**16 + upper * self.width,
                0,
                self.shape[1] // 8,
            )
            while first < count:
                groups = range(first, first + min(_MOST_AT_ONCE, 1 << (count - first).bit_length() - 1))
                if self.is_packed:
                    yield start + first * 4, [tile.held[2 * slab + n, g] for g in groups for n in range(2)]
                else:
                    yield start + first * 8, [word for g in groups for word in sum_fragment(tile, slab, g)]
                first = groups.stop

    def mma(
        self, a: SharedTile | TensorTile, b: SharedTile, accumulate: Any = True, *, tf32: bool = False
    ) -> None:
        """In the thread that multiplies: start adding `a @ b`, or unless `accumulate`, storing it."""
        kinds, transposes_b, paired = kinds_of(self, a, b, tf32), not b.is_k_major("b"), self.block.is_paired
        if kinds[0] == "f32":
            raise OperandError("tcgen05 multiplies float32 only with tf32=True")
        for upper in range(self.shape[0] // self.height):
            for step in range(b.shape[0] * b.itemsize // STEP):
                sums, right = self.address + upper * self.width, b.descriptor("b", 0, step)
                rest = right, step > 0 or accumulate, self.height << paired, self.width
                if isinstance(a, TensorTile):
                    left = a.address + upper * a.width + step * STEP // 4
                    do(tcgen05.tcgen05_mma_from_tmem(sums, left, *rest, kinds[0], transposes_b))
                else:
                    left, transposes_a = a.descriptor("a", upper * LANES, step), not a.is_k_major("a")
                    do(tcgen05.tcgen05_mma(sums, left, *rest, *kinds, transposes_a, transposes_b, paired))

    def scaled_mma(
        self, a: SharedTile, b: SharedTile, scales: Expr, block: int, accumulate: Any = True
    ) -> None:
        """`mma` for 128 rows and 128 bytes of K, with a scale for each `block` elements. uint8 is e2m1 pairs.

        scales: their shared address. For each word of them in turn, there are A's and then B's, each as
            `tcgen05_copy_scales` takes them.
        """
        kinds = [KINDS.get(x.dtype, "e2m1") for x in (a, b)]
        each = STEP * (2 if kinds[0] == "e2m1" else 1) // block  # scales for one instruction, and so words
        parts = 1 + -(-self.width // LANES)
        held = self.block.tensor_memory.reserve(4 * each * parts, 4)
        for number in range(each * parts):
            source = tcgen05.tcgen05_descriptor(scales + number * SCALE_BYTES, 16, 128, 0)
            do(tcgen05.tcgen05_copy_scales(held + 4 * number, source))
        for step in range(4):
            word, first = divmod(step * each, 4)
            operands = a.descriptor("a", 0, step), b.descriptor("b", 0, step)
            own, rest = held + 4 * word * parts, (step > 0 or accumulate, self.width, *kinds, block, first)
            do(tcgen05.tcgen05_mma_scaled(self.address, *operands, own, own + 4, *rest))


class TensorRing(Ring):
    """Accumulators in tensor memory. The multiplier fills one while the consumers work on the last."""

    def __init__(self, shape: Sequence[int], dtype: str = "float32", stages: int = 2) -> None:
        block = Block.current()
        if not block.has_multiplier:
            raise OperandError("a TensorRing needs a block with multiplier=True")
        super().__init__(stages, 1, block.warps << block.is_paired)
        self._tile = TensorTile(shape, dtype, address=0)
        self._start = block.tensor_memory.reserve(self.stages * self._tile.size)

    @contextmanager
    def filling(self) -> Iterator[TensorTile]:
        """The next, once it is free. The consumers get it when the products started inside are done."""
        if self._block.role != "multiplier":
            raise OperandError("only the multiplier fills this; put it inside `with block.multiplier():`")
        stage = self.await_empty()
        do(tcgen05.tcgen05_fence("after"))
        yield self._stage(stage)
        self.commit(self.full(stage), 1 + self._block.is_paired)

    def take(self) -> Tile:
        """The next one's values, once it is full. That frees it."""
        block, stage = Block.computing(), self.await_full()
        do(tcgen05.tcgen05_fence("after"))
        values = self._stage(stage).load()
        do(tcgen05.tcgen05_fence("before"))
        do(T.cuda.warp_sync())
        if block.is_paired:
            with when(block.lane == 0):
                do(barriers.mbarrier_arrive_in(self.empty(stage), block.rank & -2))
        else:
            self.arrive(self.empty(stage))
        return values

    def _stage(self, stage: Expr) -> TensorTile:
        return self._tile.at(self._start + stage * self._tile.size)
