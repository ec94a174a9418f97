"""The way of queries, keys and values into shared memory.

TMA takes a tile of keys that lies in one piece. Otherwise the loaders gather its rows, with zeros for
those past a sequence's end, where memory may hold anything.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.intrinsics import barriers
from tirx_cuda.intrinsics.copies import cp_async_arrive, prefetch_tensor_map
from tirx_cuda.kernels.flash.config import FEW_ROWS, padded, stages
from tirx_cuda.kernels.flash.spec import Parameters
from tirx_cuda.kernels.flash.visits import Visits
from tirx_cuda.kernels.flash.work import Work
from tirx_cuda.tile import copies
from tirx_cuda.tile.gathering import Gather
from tirx_cuda.tile.language import Expr, do, either, keep, loop, when
from tirx_cuda.tile.tensors import GlobalTensor

Place = tuple[Expr, Expr, Expr]  # a row's batch or page, its head, and its place there


class Feed:
    """Made on the host. It has a pipeline for each of the three."""

    def __init__(self, p: Parameters) -> None:
        self._p, spec = p, p.spec
        self._widens = spec.cache_dtype != spec.dtype
        # Widening waits for each load, so with little else to do, keys and values each get a warpgroup.
        self.loaders = 2 if self._widens and spec.config.block_m <= FEW_ROWS else 1
        by_tma = tile.target().has("sm_90") and spec.keys != "paged" and not self._widens
        self._boxes = {
            x: tile.Boxes(
                x, (spec.config.block_n, padded(min(x.shape[-1], spec.own_width if x is p.v else spec.depth)))
            )
            for x in (*p.k, p.v)
            if by_tma
        }

    def make_pipelines(self) -> None:
        spec, block = self._p.spec, tile.Block.current()
        (m, n), counts = (
            (spec.config.block_m, spec.config.block_n),
            stages(spec.config, spec.depth, spec.own_width, block.arch),
        )
        is_gathered = not (self._boxes and spec.keys == "dense")
        shapes = (
            ((m, spec.depth), True),
            ((n, spec.depth), is_gathered),
            ((n, padded(spec.own_width)), is_gathered),
        )
        self.queries, self.keys, self.values = (
            tile.Pipeline(tile.Slot(shape, spec.dtype, by_threads), stages=count)
            for (shape, by_threads), count in zip(shapes, counts or (), strict=True)
        )
        for boxes in self._boxes.values():
            with block.elected(2):
                do(prefetch_tensor_map(boxes.map))

    def load(self, work: Work, visits: Visits) -> None:
        p, team = self._p, tile.Block.current().team
        with when(team == 0) if self.loaders > 1 else nullcontext():
            queries = Gather(
                p.spec.config.block_m,
                lambda row: (*work.place(p, work.row + row), work.row + row < work.queries * p.spec.group),
            )
            self._gather(self.queries, queries, p.q)
        with loop(0, visits.count) as step:
            key = visits.key(step)
            sides = [(self.keys, p.k, 0), (self.values, [p.v], work.part * p.spec.own_width)]
            for is_whole in self._ways(key, visits):
                rows = (
                    None if is_whole else Gather(p.spec.config.block_n, self._locator(work, key, visits.end))
                )
                for number, (ring, tensors, column) in enumerate(sides):
                    with when(team == number) if self.loaders > 1 else nullcontext():
                        if rows:
                            self._gather(ring, rows, tensors, column)
                        else:
                            self._by_tma(ring, tensors, (*self._place(work, key), column))

    def _ways(self, key: Expr, visits: Visits) -> Iterator[bool]:
        """Yields whether TMA takes the tile: once, or in each branch of a test."""
        spec = self._p.spec
        if not self._boxes or spec.keys == "dense":
            yield bool(self._boxes)
            return
        with either(key + spec.config.block_n <= visits.end) as branches:
            for is_whole, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield is_whole

    def _place(self, work: Work, key: Expr) -> Place:
        return work.batch if self._p.spec.keys == "dense" else 0, work.head, work.first_key + key

    def _locator(self, work: Work, first: Expr, end: Expr) -> Callable[[Expr], tuple[Expr, ...]]:
        p = self._p

        def locate(row: Expr) -> tuple[Expr, ...]:
            exists = first + row < end
            if p.spec.keys != "paged":
                return *self._place(work, first + row), exists
            number, slot = p.by_page_size.divide(first + row)
            page = keep("page", T.if_then_else(exists, p.kv_indices[work.first_key + number], 0))
            return page, work.head, slot, exists

        return locate

    def _by_tma(self, ring: tile.Pipeline, tensors: Sequence[GlobalTensor], corner: tuple[Expr, ...]) -> None:
        shared, barrier = ring.acquire()
        with either(tile.Block.current().thread == 0) as (first, others):
            with first:
                do(barriers.mbarrier_expect(barrier, shared.size))
                for tensor, part in _parts(shared, tensors):
                    copies.start_by_tma(part, self._boxes[tensor][corner], barrier)
            with others:
                do(barriers.mbarrier_arrive(barrier))

    def _gather(
        self, ring: tile.Pipeline, rows: Gather, tensors: Sequence[GlobalTensor], column: Expr = 0
    ) -> None:
        shared, barrier = ring.acquire()
        with self._unless_bad(rows, shared, barrier) if ring is not self.queries else nullcontext():
            for tensor, part in _parts(shared, tensors):
                rows.copy(tensor, part, column)
            do(
                cp_async_arrive(barrier)
                if tensors[0].dtype == shared.dtype
                else barriers.mbarrier_arrive(barrier)
            )

    @contextmanager
    def _unless_bad(self, rows: Gather, shared: tile.SharedTile, barrier: Expr) -> Iterator[None]:
        """A page that is not in the cache gives NaN."""
        if self._p.spec.keys != "paged":
            yield
            return
        bad = (
            tirx.all(exists, tirx.any(page < 0, page >= self._p.pages)) for page, *_, exists in rows.places
        )
        with either(T.cuda.any_sync(T.uint32(0xFFFFFFFF), tirx.any(False, *bad)) != 0) as (spoiling, copying):
            with spoiling:
                rows.fill(shared, 0x7FFF7FFF)
                do(barriers.mbarrier_arrive(barrier))
            with copying:
                yield


def _parts(
    shared: tile.SharedTile, tensors: Sequence[GlobalTensor]
) -> Iterator[tuple[GlobalTensor, tile.SharedTile]]:
    first = 0
    for tensor in tensors:
        count = min(padded(tensor.shape[-1]), shared.columns)
        yield tensor, shared.part(1, first, count)
        first += count
