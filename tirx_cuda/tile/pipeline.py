"""A ring of shared buffers that a producer fills and consumers drain, with two mbarriers for each stage."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.errors import ArchError, OperandError
from tirx_cuda.intrinsics import barriers
from tirx_cuda.intrinsics.copies import cp_async_arrive, cp_async_wait, fence_async_proxy
from tirx_cuda.intrinsics.tcgen05 import tcgen05_commit
from tirx_cuda.tile import copies
from tirx_cuda.tile.block import GROUP_WARPS, SWIZZLE_ALIGNMENT, Block
from tirx_cuda.tile.language import Expr, assign, do, either, keep, unrolled, variable, when
from tirx_cuda.tile.products import InFlight
from tirx_cuda.tile.shared import Loan, SharedTile
from tirx_cuda.tile.tensors import Box, Boxes
from tirx_cuda.tile.tracing import scopes, static
from tirx_cuda.tvm_compat.parsing.objects import KernelObject

BARRIER_BYTES = 16  # for each stage: one barrier that says it is full, and one that it is empty


class _Position:
    """A thread's place in the ring."""

    def __init__(self, stages: int) -> None:
        self.stages, self.stage, self.parity = stages, variable("stage", 0), variable("parity", 0)

    def advance(self) -> Expr:
        """Returns the stage that it was at."""
        stage = keep("current", self.stage if self.stages > 1 else 0)
        wraps = stage == self.stages - 1
        assign(self.stage, T.Select(wraps, 0, stage + 1))
        assign(self.parity, self.parity ^ T.Cast("int32", wraps))
        return stage


class Pipeline(KernelObject):
    """Each stage holds one box of each of `boxes`. It stands after the `Block`, and before its roles."""

    def __init__(self, *boxes: Boxes, stages: int = 2) -> None:
        block = self._block = Block.current()
        if not boxes or not all(isinstance(each, Boxes) for each in boxes):
            raise OperandError(f"a pipeline takes one or more tile.Boxes, not {list(boxes)}")
        if block.has_begun or scopes():
            raise OperandError("make a pipeline before the block's roles, and in no loop or branch")
        if not block.arch.has("sm_80"):
            raise ArchError(f"a pipeline needs sm_80 or later, but the target is {block.arch}")
        self._boxes, self.stages = boxes, static("stages", stages)
        self._blocks = max(each.shared_by for each in boxes)  # that write into each other's buffers
        if stray := [each for each in boxes if each.shared_by not in (1, block.cluster)]:
            raise OperandError(f"{stray[0]} are shared by {stray[0].shared_by} blocks, not {block.cluster}")
        self._tiles = [SharedTile(each.shape, each.dtype, base=0) for each in boxes]
        *self._offsets, self._stage_bytes = itertools.accumulate((t.size for t in self._tiles), initial=0)
        self._buffers = block.reserve(self.stages * self._stage_bytes, SWIZZLE_ALIGNMENT)
        self._barriers = block.reserve(self.stages * BARRIER_BYTES)
        self._copiers = GROUP_WARPS * WARP_SIZE if block.has_producer else block.threads
        with when(tirx.all(block.warp == 0, block.lane == 0)), unrolled(self.stages) as stage:
            do(barriers.mbarrier_init(self._full(stage), 1 if block.has_tma else self._copiers))
            do(barriers.mbarrier_init(self._empty(stage), block.warps * self._blocks))
        if not block.has_producer:
            block.publish_barriers()
        if not block.has_tma:  # a thread must outlive its copies
            block.at_the_end(lambda: do(cp_async_wait()), "producer" if block.has_producer else None)
        self._writing, self._reading = _Position(self.stages), _Position(self.stages)
        self.late = variable("late", -1)  # a stage that a product of an earlier trip may still be reading

    def __repr__(self) -> str:
        return f"a pipeline of {' and '.join(each.tensor.name for each in self._boxes)}"

    def load(self, *boxes: Box) -> None:
        """Wait for the next stage to be free, and start filling it."""
        block = self._block
        if block.has_producer and block.role != "producer":
            raise OperandError("only the producer loads; put this inside `with block.producer():`")
        for box in boxes:
            copies.check_box(box)
        held = [(each.shape, each.dtype, each.shared_by) for each in self._boxes]
        if [(box.boxes.shape, box.boxes.dtype, box.boxes.shared_by) for box in boxes] != held:
            wanted = ", ".join(f"{dtype}{list(shape)}" for shape, dtype, _ in held)
            raise OperandError(f"a stage of {self!r} takes these boxes, in order: {wanted}")
        do(barriers.mbarrier_wait(self._empty(self._writing.stage), self._writing.parity ^ 1))
        stage = self._writing.advance()
        pairs = list(zip(self._stage(stage), boxes, strict=True))
        if not block.has_tma:
            for tile, box in pairs:
                copies.start_by_threads(tile, box, self._copiers)
            do(cp_async_arrive(self._full(stage)))
            return
        with nullcontext() if block.has_producer else block.elected():
            do(barriers.mbarrier_expect(self._full(stage), self._stage_bytes))
            for tile, box in pairs:
                copies.start_by_tma(tile, box, self._full(stage))

    @contextmanager
    def next(self) -> Iterator[Any]:
        """Waits for the next stage, and gives its tiles, or its one tile.

        The producer gets it back when the `with` has ended, and so have the products that read it.
        """
        block, loan = Block.computing(), Loan()
        do(barriers.mbarrier_wait(self._full(self._reading.stage), self._reading.parity))
        stage = self._reading.advance()
        tiles = self._stage(stage, loan)
        yield tuple(tiles) if len(tiles) > 1 else tiles[0]
        loan.is_over = True
        block.part(InFlight).release_after(self, stage, loan)

    def release(self, stage: Expr, loan: Loan) -> None:
        """This warp is done with a stage. Lane `n` tells the producer of block `n`."""
        block, empty, blocks = self._block, self._empty(stage), self._blocks

        def arrive() -> None:
            with when(block.lane < blocks):
                do(
                    barriers.mbarrier_arrive_in(empty, block.lane)
                    if blocks > 1
                    else barriers.mbarrier_arrive(empty)
                )

        if loan.is_written and block.has_tma:  # which will write there next
            do(fence_async_proxy())
        if loan.by_threads:
            do(T.cuda.warp_sync())
        if not loan.by_tcgen05:
            arrive()
            return
        with either(block.warp == 0) as (multiplying, others):
            with multiplying, when(T.cuda.elect_sync() != 0):
                do(tcgen05_commit(empty, (1 << blocks) - 1 if blocks > 1 else 0))
            with others:
                arrive()

    def _stage(self, stage: Expr, loan: Loan | None = None) -> list[SharedTile]:
        start = self._buffers + stage * self._stage_bytes
        return [
            tile.at(start + offset, loan) for tile, offset in zip(self._tiles, self._offsets, strict=True)
        ]

    def _full(self, stage: Expr) -> Expr:
        return self._barriers + stage * BARRIER_BYTES

    def _empty(self, stage: Expr) -> Expr:
        return self._full(stage) + BARRIER_BYTES // 2
