"""A ring of shared buffers that a producer or loaders fill, and that consumers or a multiplier drain."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics import barriers
from tirx_cuda.intrinsics.copies import cp_async_arrive, cp_async_wait, fence_async_proxy, prefetch_tensor_map
from tirx_cuda.intrinsics.tcgen05 import tcgen05_fence
from tirx_cuda.tile import copies
from tirx_cuda.tile.block import GROUP_THREADS, SWIZZLE_ALIGNMENT, Block
from tirx_cuda.tile.language import Expr, do, either, variable, when
from tirx_cuda.tile.products import InFlight
from tirx_cuda.tile.rings import Ring
from tirx_cuda.tile.shared import Loan, SharedTile
from tirx_cuda.tile.tensors import Box, Boxes


class Slot(NamedTuple):
    """A shared tile in each stage of a pipeline, which loaders fill.

    by_threads: whether they write it themselves, by stores or `cp.async`; and not only by TMA.
    """

    shape: tuple[int, int]
    dtype: str
    by_threads: bool = True


class Pipeline(Ring):
    """Each stage holds one box of each `Boxes`, or else one tile of each `Slot`.

    It stands after the `Block`, and before its roles.
    """

    def __init__(self, *parts: Boxes | Slot, stages: int = 2) -> None:
        block, self._boxes = Block.current(), [each for each in parts if isinstance(each, Boxes)]
        slots = [each for each in parts if isinstance(each, Slot)]
        if not parts or len(parts) not in (len(self._boxes), len(slots)):
            raise OperandError(f"a pipeline takes one or more tile.Boxes, or else Slots; not {list(parts)}")
        if slots and (block.is_paired or not block.loader_groups):
            raise OperandError("slots need a block with loaders that is not paired")
        # Those that write into each other's buffers.
        self._blocks = max(1 + block.is_paired, *(each.shared_by * each.apart for each in self._boxes), 1)
        if stray := [each for each in self._boxes if block.cluster % (each.shared_by * each.apart)]:
            raise OperandError(f"{stray[0]} are shared by {stray[0].shared_by} blocks, not {block.cluster}")
        self._by_threads = any(x.by_threads for x in slots) if slots else not block.has_tma
        self._copiers = GROUP_THREADS if block.has_roles else block.threads
        super().__init__(
            stages,
            self._copiers if slots or not block.has_tma else 1,
            self._blocks >> block.is_paired if block.has_multiplier else self._blocks * block.warps,
        )
        self._tiles = [SharedTile(each.shape, each.dtype, base=0) for each in parts]
        *self._offsets, self._stage_bytes = itertools.accumulate((t.size for t in self._tiles), initial=0)
        self.buffers = block.reserve(self.stages * self._stage_bytes, SWIZZLE_ALIGNMENT)
        if self._by_threads:  # a thread must outlive its copies
            role = "loaders" if slots else "producer" if block.has_producer else None
            block.at_the_end(lambda: do(cp_async_wait()), role)
        for boxes in self._boxes if block.has_tma else ():
            with block.elected(min(2, block.warps - 1)):
                do(prefetch_tensor_map(boxes.map))
        self.late = variable("late", -1)  # a stage that a product of an earlier trip may still be reading

    def __repr__(self) -> str:
        return f"a pipeline of {' and '.join(each.tensor.name for each in self._boxes) or 'slots'}"

    def load(self, *boxes: Box) -> None:
        """Wait for the next stage to be free, and start filling it."""
        block = self._block
        if block.has_roles and block.role != "producer":
            raise OperandError("only the producer loads; put this inside `with block.producer():`")
        for box in boxes:
            copies.check_box(box)
        if [box.boxes.kind for box in boxes] != [each.kind for each in self._boxes]:
            wanted = ", ".join(f"{each.dtype}{list(each.shape)}" for each in self._boxes)
            raise OperandError(f"a stage of {self!r} takes these boxes, in order: {wanted}")
        stage = self.await_empty()
        pairs = list(zip(self._stage(stage), boxes, strict=True))
        if not block.has_tma:
            for tile, box in pairs:
                copies.start_by_threads(tile, box, self._copiers)
            do(cp_async_arrive(self.full(stage)))
            return
        with nullcontext() if block.has_roles else block.elected():
            with when(block.rank % 2 == 0) if block.is_paired else nullcontext():
                do(barriers.mbarrier_expect(self.full(stage), self._stage_bytes << block.is_paired))
            for tile, box in pairs:
                copies.start_by_tma(tile, box, self.full(stage))

    def acquire(self) -> tuple[Any, Expr]:
        """For a warpgroup of loaders: waits for the next stage to be free. Gives its tiles, and a barrier.

        Each of its threads must arrive there once, when it has filled its share.
        """
        if self._block.role != "loaders" or self._boxes:
            raise OperandError("only loaders fill, and only slots; put this inside `with block.loaders():`")
        tiles = self._stage(stage := self.await_empty())
        return tuple(tiles) if len(tiles) > 1 else tiles[0], self.full(stage)

    @contextmanager
    def filling(self, by_cp_async: bool = False) -> Iterator[Any]:
        """`acquire`, and then the arrival."""
        tiles, barrier = self.acquire()
        yield tiles
        do(cp_async_arrive(barrier) if by_cp_async else barriers.mbarrier_arrive(barrier))

    @contextmanager
    def next(self) -> Iterator[Any]:
        """Waits for the next stage, and gives its tiles, or its one tile.

        It can be filled again when the `with` has ended, and so have the products that read it.
        """
        block, loan = self._block, Loan()
        if not block.has_multiplier:
            Block.computing()
        elif block.role != "multiplier":
            raise OperandError("the multiplier drains pipelines; put this inside `with block.multiplier():`")
        stage = self.await_full()
        if self._by_threads and block.instruction != "mma":
            do(fence_async_proxy())
        if block.has_multiplier:
            do(tcgen05_fence("after"))
        tiles = self._stage(stage, loan)
        yield tuple(tiles) if len(tiles) > 1 else tiles[0]
        loan.is_over = True
        if block.has_multiplier:
            self.commit(self.empty(stage), self._blocks)
        else:
            block.part(InFlight).release_after(self, stage, loan)

    def release(self, stage: Expr, loan: Loan) -> None:
        """This warp is done with a stage."""
        block, empty = self._block, self.empty(stage)
        if loan.is_written and block.has_tma:  # which will write there next
            do(fence_async_proxy())
        if loan.by_threads:
            do(T.cuda.warp_sync())
        if not loan.by_tcgen05:
            self.arrive(empty, self._blocks)
            return
        with either(block.warp == 0) as (multiplying, others):
            with multiplying, when(T.cuda.elect_sync() != 0):
                self.commit(empty, self._blocks)
            with others:
                self.arrive(empty, self._blocks)

    def _stage(self, stage: Expr, loan: Loan | None = None) -> list[SharedTile]:
        start = self.buffers + stage * self._stage_bytes
        return [
            tile.at(start + offset, loan) for tile, offset in zip(self._tiles, self._offsets, strict=True)
        ]
