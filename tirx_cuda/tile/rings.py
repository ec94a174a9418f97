"""The order in which roles use what they share: a `Ring` of stages, and `Turns`."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from tirx_cuda.errors import ArchError, OperandError
from tirx_cuda.intrinsics import barriers
from tirx_cuda.intrinsics.tcgen05 import tcgen05_commit
from tirx_cuda.tile.block import GROUP_THREADS, GROUP_WARPS, MBARRIER_BYTES, Block
from tirx_cuda.tile.language import Expr, assign, divide, do, keep, variable, when
from tirx_cuda.tile.tracing import scopes, static
from tirx_cuda.tvm_compat.parsing.objects import KernelObject


class _Position:
    """A thread's place in a ring."""

    def __init__(self, stages: int) -> None:
        self.stages, self.stage, self.parity = stages, variable("stage", 0), variable("parity", 0)

    def advance(self) -> Expr:
        """Returns the stage that it was at."""
        stage = keep("current", self.stage if self.stages > 1 else 0)
        wraps = stage == self.stages - 1
        assign(self.stage, T.Select(wraps, 0, stage + 1))
        assign(self.parity, self.parity ^ T.Cast("int32", wraps))
        return stage

    def skip(self, count: Expr) -> None:
        laps, stage = divide(keep("ahead", self.stage + count), self.stages)
        assign(self.parity, self.parity ^ laps & 1)
        assign(self.stage, stage)


class Ring(KernelObject):
    """Each stage has an mbarrier that says it is full, and one that says it is empty.

    fillers, drainers: the arrivals at those.
    """

    def __init__(self, stages: int, fillers: int, drainers: int) -> None:
        block = self._block = Block.current()
        if not block.arch.has("sm_80"):
            raise ArchError(f"a pipeline needs sm_80 or later, but the target is {block.arch}")
        self.stages = static("stages", stages)
        self._full, self._empty = (block.mbarriers(count, self.stages) for count in (fillers, drainers))
        if not block.has_roles:
            block.publish_barriers()
        self._writing, self._reading = _Position(self.stages), _Position(self.stages)

    def skip(self, count: Expr = 1) -> None:
        """Pass over stages that are another team's. No team may get a whole lap ahead of the others."""
        (self._reading if self._block.role in (None, "consumers") else self._writing).skip(count)

    def await_empty(self) -> Expr:
        """The next stage to fill, once it is free."""
        do(barriers.mbarrier_wait(self.empty(self._writing.stage), self._writing.parity ^ 1))
        return self._writing.advance()

    def await_full(self) -> Expr:
        do(barriers.mbarrier_wait(self.full(self._reading.stage), self._reading.parity))
        return self._reading.advance()

    def await_again(self) -> None:
        """For the stage that it last waited for, which it still holds. It returns at once."""
        reading = self._reading
        stage = T.Select(reading.stage == 0, self.stages, reading.stage) - 1
        do(barriers.mbarrier_wait(self.full(stage), reading.parity ^ T.Cast("int32", reading.stage == 0)))

    def full(self, stage: Expr) -> Expr:
        return self._full + stage * MBARRIER_BYTES

    def empty(self, stage: Expr) -> Expr:
        return self._empty + stage * MBARRIER_BYTES

    def arrive(self, barrier: Expr, blocks: int = 1) -> None:
        """Once for this warp, in each of the so many neighbouring blocks among which its own is."""
        block = self._block
        with when(block.lane < blocks):
            rank = self._first_rank(blocks) + block.lane
            do(
                barriers.mbarrier_arrive_in(barrier, rank)
                if blocks > 1
                else barriers.mbarrier_arrive(barrier)
            )

    def commit(self, barrier: Expr, blocks: int = 1) -> None:
        """As `arrive`, from the thread that multiplies by `tcgen05`, once its products so far are done."""
        mask = (1 << blocks) - 1 if blocks > 1 else 0
        do(tcgen05_commit(barrier, mask, self._first_rank(blocks), self._block.is_paired))

    def _first_rank(self, blocks: int) -> Expr:
        return 0 if blocks in (1, self._block.cluster) else self._block.rank // blocks * blocks


class Turns(KernelObject):
    """The consumers' warpgroups take turns, so that one's products run during another's arithmetic.

    Every warpgroup must take as many. It is for `wgmma`; with other instructions a turn is free at once.
    """

    def __init__(self) -> None:
        block = Block.computing()
        self._count = block.groups * block.teams if block.instruction == "wgmma" else 1
        if len(scopes()) > len(block.role_scopes):
            raise OperandError("make tile.Turns in no loop or branch")
        if self._count > 1:
            self._first = block.new_barriers(self._count)
            self._group = block.team * block.groups + block.warp // GROUP_WARPS * (block.groups > 1)
            with when(self._group == self._count - 1):
                self._meet(0, wait=False)
            block.at_the_end(self._take_last)

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._count > 1:
            self._meet(self._group, wait=True)
        yield
        if self._count > 1:
            self._meet(1 - self._group if self._count == 2 else (self._group + 1) % self._count, wait=False)

    def _take_last(self) -> None:
        """No barrier may be left half way."""
        with when(self._group == 0):
            self._meet(0, wait=True)

    def _meet(self, group: Expr, wait: bool) -> None:
        do(barriers.named_barrier(self._first + group, 2 * GROUP_THREADS, wait))
