"""The warp-specialised GEMM. A producer copies operands, loaders compute them, and consumers finish tiles.

Consumers also multiply, except on Blackwell, where one thread does that into a ring in tensor memory.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.kernels.matmul import scales
from tirx_cuda.kernels.matmul.config import accumulators
from tirx_cuda.kernels.matmul.spec import GemmSpec, Parameters
from tirx_cuda.kernels.matmul.work import Tiles, Work
from tirx_cuda.tile.language import Expr, assign, either, loop, template, variable, when


@template
def gemm_specialised(spec: GemmSpec) -> None:
    config, p = spec.config, Parameters(spec)
    tiles, feed, is_remote = Tiles(spec, p), _Feed(spec, p), config.template == "tcgen05"
    if spec.out_vector == 8:
        p.results.out = tile.staged(p.results.out)

    tile.launch_early()
    T.device_entry()
    number = T.cta_id([tiles.clusters * config.blocks])
    block = tile.Block(
        config.warps,
        producer=True,
        cluster=config.blocks,
        instruction=config.template,
        across=4,
        teams=1 + config.pingpong,
        loaders=feed.loaders,
        multiplier=is_remote,
        paired=spec.is_paired,
    )
    feed.make_pipelines()
    shape = config.block_m, config.block_n
    ring = (
        tile.TensorRing(shape, spec.sum_dtype, accumulators(config, feed.has_scales)) if is_remote else None
    )
    block.await_previous_launch()
    tiles.start(number)

    with block.producer():
        for work in tiles if feed.copied else ():
            with loop(work.first, work.end) as step:
                feed.load(work, step)

    if ring:
        with block.multiplier():
            for work in tiles:
                _multiply_into_ring(spec, feed, ring, work)

    if feed.loaders:
        with block.loaders():
            feed.fill(tiles)

    with block.consumers():
        products = None if ring else _Products(spec, p, feed)
        late = _LateStore(spec, p) if products and spec.stores_late else None
        for work in tiles:
            sums = products.of(work, late) if products else _from_ring(spec, p, ring, work)
            if late:
                late.hold(work, sums)
                continue
            with when(work.exists) if config.pingpong else nullcontext():
                _store(spec, p, work, sums, feed.buffers)
        if late:
            late.store()


class _Feed:
    """The operands' way into shared memory: one pipeline for those that are copied, and one for the rest."""

    def __init__(self, spec: GemmSpec, p: Parameters) -> None:
        self._spec, self._p, config = spec, p, spec.config
        self.has_scales = bool(spec.a.scales) and not spec.promotes
        pair = 1 + spec.is_paired
        sharing = {p.left: (config.cluster_n, config.cluster), p.right: (config.cluster // pair, pair)}
        self.copied = {
            x: tile.Boxes(x.tensor, x.box, *by) for x, by in sharing.items() if not x.side.prologue
        }
        self._computed = [x for x in sharing if x.side.prologue]
        # Warpgroups take the stages in turn, which hides their loads. Small sums leave registers for more.
        sums = config.own_sums * (1 + spec.promotes)
        room = 1 + (sums <= 32) + (sums <= 64 and config.template != "mma")
        self.loaders = min(room, config.stages) if self._computed else int(self.has_scales)

    def make_pipelines(self) -> None:
        slots = [tile.Slot(x.box, x.side.dtype) for x in self._computed]
        slots += [scales.slot_for_scales(self._spec)] if self.has_scales else []
        kinds: list[Any] = [[*self.copied.values()], slots]
        self.pipelines = [tile.Pipeline(*parts, stages=self._spec.config.stages) for parts in kinds if parts]
        self.buffers = self.pipelines[0].buffers

    def _corner(self, operand: Any, work: Work, step: Expr) -> tuple[Expr, ...]:
        first = work.corner[1 if operand is self._p.left else 2]
        if self._spec.is_paired and operand is self._p.right:
            first += tile.Block.current().rank % 2 * operand.block
        return operand.corner(work.batch, first, step * self._spec.block_k)  # type: ignore[no-any-return]

    def load(self, work: Work, step: Expr) -> None:
        self.pipelines[0].load(*(boxes[self._corner(x, work, step)] for x, boxes in self.copied.items()))

    def fill(self, tiles: Tiles) -> None:
        ring, wait = self.pipelines[-1], variable("wait", tile.Block.current().team)
        for work in tiles:
            with loop(work.first, work.end) as step:
                with either(wait == 0) as (own, others):
                    with own, ring.filling(by_cp_async=self.has_scales) as stage:
                        for x, shared in zip(self._computed, _several(stage), strict=False):
                            x.tensor.fill(shared, self._corner(x, work, step))
                        if self.has_scales:
                            scales.copy_scales(self._spec, self._p, work, step, stage)
                    with others:
                        ring.skip()
                assign(wait, T.Select(wait == 0, self.loaders, wait) - 1)

    @contextmanager
    def next(self) -> Iterator[tuple[Any, ...]]:
        """A step's factors, and then any scales for tensor cores."""
        with ExitStack() as stack:
            tiles = [x for ring in self.pipelines for x in _several(stack.enter_context(ring.next()))]
            held = dict(zip([*self.copied, *self._computed], tiles, strict=False))
            yield *self._p.factors(held[self._p.left], held[self._p.right]), *tiles[2:]


def _several(stage: Any) -> tuple[tile.SharedTile, ...]:
    return stage if isinstance(stage, tuple) else (stage,)


class _LateStore:
    """A tile's result, rounded to halves. It waits in registers until the next tile's products run."""

    def __init__(self, spec: GemmSpec, p: Parameters) -> None:
        self._out, self._corner = p.results.out, [variable("held", -1) for _ in range(3)]
        self._halves = tile.zeros((spec.config.block_m, spec.config.block_n), str(spec.out_dtype))

    def hold(self, work: Work, sums: tile.Tile) -> None:
        self._halves.assign(sums)
        for held, coordinate in zip(self._corner, work.corner, strict=True):
            assign(held, coordinate)

    def store(self, is_due: Expr = True) -> None:
        with when(tirx.all(is_due, self._corner[0] >= 0)):
            tile.store(self._out, self._corner, self._halves)


class _Products:
    """The consumers' own, by `wgmma` or `mma.sync`."""

    def __init__(self, spec: GemmSpec, p: Parameters, feed: _Feed) -> None:
        self._spec, self._p, self._feed, config = spec, p, feed, spec.config
        self._width = scales.Promotion.width(spec) if spec.promotes else config.block_n
        self._sums = tile.Accumulator((config.block_m, self._width), spec.sum_dtype)
        self._turns = tile.Turns() if config.pingpong or spec.promotes else None

    def of(self, work: Work, late: _LateStore | None) -> tile.Tile:
        if self._spec.promotes:
            return self._promoted(work)
        sums, end = self._sums, T.Select(work.exists, work.end, 0) if self._turns else work.end
        with self._in_turn(work), loop(work.first, end) as step:
            with self._feed.next() as (a, b):
                sums.start_mma(a, b, step > work.first, tf32=self._spec.a.kind == "tf32")
            if late:
                late.store(step == T.min(1, end - 1))
        sums.wait()
        return sums

    @contextmanager
    def _in_turn(self, work: Work) -> Iterator[None]:
        """Each team passes over the other's stages. Every tile has as many."""
        if not self._turns:
            yield
            return
        ring, team = self._feed.pipelines[0], tile.Block.current().team
        ring.skip(team * work.end)
        with self._turns.take():
            yield
        ring.skip((1 - team) * work.end)

    def _promoted(self, work: Work) -> tile.Tile:
        """One warpgroup keeps the tensor cores busy while the other adds."""
        assert self._turns
        promotion = scales.Promotion(self._spec, self._p, work, self._width)
        with loop(work.first, work.end) as step, ExitStack() as stage:
            a, b = stage.enter_context(self._feed.next())
            for part in range(promotion.parts):
                with self._turns.take():
                    self._sums.start_mma(a, b.part(1, part * self._width, self._width), False)
                if not part:
                    promotion.begin(step)
                self._sums.wait()
                if part == promotion.parts - 1:
                    stage.close()
                promotion.add(part, self._sums)
        return promotion.sums


def _multiply_into_ring(spec: GemmSpec, feed: _Feed, ring: tile.TensorRing, work: Work) -> None:
    if spec.promotes:
        with loop(work.first, work.end), ring.filling() as sums, feed.next() as (a, b):
            sums.mma(a, b, False)
        return
    with ring.filling() as sums, loop(work.first, work.end) as step, feed.next() as (a, b, *held):
        if spec.a.scales:
            sums.scaled_mma(a, b, held[0].base, spec.a.scales.depth, step > work.first)
        else:
            sums.mma(a, b, step > work.first, tf32=True)


def _from_ring(spec: GemmSpec, p: Parameters, ring: Any, work: Work) -> tile.Tile:
    if not spec.promotes:
        return ring.take()  # type: ignore[no-any-return]
    promotion = scales.Promotion(spec, p, work, spec.config.block_n)
    with loop(work.first, work.end) as step:
        promotion.begin(step)
        promotion.add(0, ring.take())
    return promotion.sums


def _store(spec: GemmSpec, p: Parameters, work: Work, sums: tile.Tile, scratch: Expr) -> None:
    if spec.most_groups:  # rows past the group's end are another tile's
        assert p.results.out
        p.results.out = replace(p.results.out, shape=(1, work.rows, p.n))
    if spec.zeroes_rest:
        with when(work.batch == p.b.tensor.shape[0]):
            sums.assign(0)
    p.results.store(work.corner, sums, spec.config, scratch)
