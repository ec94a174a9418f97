"""A ring of shared buffers that one producer thread fills by TMA and consumer warps drain."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.intrinsics import barriers
from tirx_cuda.kernels.parts.language import Expr, assign, do, either, keep, unrolled, variable, when

GROUP_WARPS = 4  # in a warpgroup
GROUP_ROWS = 64  # of one wgmma
CONSUMERS = 2  # warpgroups; one more, the first, is the producer's
CONSUMER_WARPS = CONSUMERS * GROUP_WARPS
WARPS = CONSUMER_WARPS + GROUP_WARPS
BARRIER_BYTES = 16  # for each stage: one barrier that says it is full, and one that it is empty

# The block starts with 168 registers for each thread: 40 + 232 + 232 = 3 * 168.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


@dataclass(frozen=True)
class Pipeline:
    """With several `blocks` in the cluster, each writes into all their buffers."""

    buffers: Expr
    stage_bytes: int
    stages: int
    barriers: Expr
    blocks: int = 1

    def full(self, stage: Expr) -> Expr:
        return self.barriers + stage * BARRIER_BYTES

    def empty(self, stage: Expr) -> Expr:
        return self.full(stage) + BARRIER_BYTES // 2


def set_up(warp: Expr, lane: Expr, *pipelines: Pipeline) -> None:
    with when(tirx.all(warp == 0, lane == 0)):
        for pipeline in pipelines:
            with unrolled(pipeline.stages) as stage:
                do(barriers.mbarrier_init(pipeline.full(stage), 1))
                do(barriers.mbarrier_init(pipeline.empty(stage), CONSUMER_WARPS * pipeline.blocks))
    do(barriers.cluster_barrier() if pipelines[0].blocks > 1 else T.cuda.cta_sync())


@contextmanager
def roles(warp: Expr) -> Iterator[tuple[Any, Any]]:
    """Two `with` blocks: the producer thread's code, and the consumers', which get the spare registers."""

    @contextmanager
    def producer(branch: Any) -> Iterator[None]:
        with branch:
            do(barriers.setmaxnreg(_PRODUCER_REGISTERS))
            with when(warp == 0), when(T.cuda.elect_sync() != 0):
                yield

    @contextmanager
    def consumer(branch: Any) -> Iterator[Expr]:
        with branch:
            do(barriers.setmaxnreg(_CONSUMER_REGISTERS, grow=True))
            yield keep("consumer_warp", warp - GROUP_WARPS)

    with either(warp < GROUP_WARPS) as (first, others):
        yield producer(first), consumer(others)


class Cursor:
    """One thread's position in a pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.stage, self.parity = pipeline, variable("stage", 0), variable("parity", 0)

    def produce(self) -> tuple[Expr, Expr]:
        """Wait for the next buffer to be free. Returns it, and the barrier that its copies must name."""
        do(barriers.mbarrier_wait(self.pipeline.empty(self.stage), self.parity ^ 1))
        stage = self._advance()
        do(barriers.mbarrier_expect(self.pipeline.full(stage), self.pipeline.stage_bytes))
        return self.pipeline.buffers + stage * self.pipeline.stage_bytes, self.pipeline.full(stage)

    def consume(self) -> tuple[Expr, Expr]:
        """Wait for the next buffer to be full. Returns it, and the stage to release afterwards."""
        do(barriers.mbarrier_wait(self.pipeline.full(self.stage), self.parity))
        stage = self._advance()
        return self.pipeline.buffers + stage * self.pipeline.stage_bytes, stage

    def release(self, stage: Expr, lane: Expr) -> None:
        """This warp is done with a stage. Lane `n` tells the producer of block `n`."""
        empty, blocks = self.pipeline.empty(stage), self.pipeline.blocks
        with when(lane < blocks):
            do(barriers.mbarrier_arrive_in(empty, lane) if blocks > 1 else barriers.mbarrier_arrive(empty))

    def _advance(self) -> Expr:
        stage = keep("current", self.stage)
        wraps = stage == self.pipeline.stages - 1
        assign(self.stage, T.Select(wraps, 0, stage + 1))
        assign(self.parity, self.parity ^ T.Cast("int32", wraps))
        return stage
