"""The attention kernel, whose blocks are persistent."""

import functools
import math

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.intrinsics.memory import store_floats
from tirx_cuda.kernels.flash.config import MOST_WIDTH
from tirx_cuda.kernels.flash.loading import Feed
from tirx_cuda.kernels.flash.products import ByConsumers, WithMultiplier
from tirx_cuda.kernels.flash.scores import Scores
from tirx_cuda.kernels.flash.softmax import RunningSoftmax
from tirx_cuda.kernels.flash.spec import AttentionSpec, Parameters
from tirx_cuda.kernels.flash.visits import of_block
from tirx_cuda.kernels.flash.work import Tiles, Work
from tirx_cuda.tile.language import (
    Expr,
    assign,
    constant,
    do,
    keep,
    template,
    unrolled,
    when,
)
from tirx_cuda.tile.layouts import fragment_rows
from tirx_cuda.tile.tensor_memory import TensorTile


def _loader_registers(spec: AttentionSpec, loaders: int) -> int:
    if spec.cache_dtype != spec.dtype:
        return 88 if loaders > 1 else 56
    # The widest sums need the rest.
    return 40 if spec.own_width == MOST_WIDTH and spec.keys != "paged" else 56


@template
def attention(spec: AttentionSpec) -> None:
    config, p = spec.config, Parameters(spec)
    tiles, feed, is_remote = Tiles(p), Feed(p), config.template == "tcgen05"
    tile.launch_early()

    T.device_entry()
    number = T.cta_id([tiles.blocks])
    block = tile.Block(
        config.warps,
        producer=is_remote,
        instruction=config.template,
        teams=config.teams,
        loaders=feed.loaders,
        loader_registers=_loader_registers(spec, feed.loaders),
        multiplier=is_remote,
    )
    feed.make_pipelines()
    remote = WithMultiplier(spec, feed) if is_remote else None
    block.await_previous_launch()

    with block.loaders():
        for work, visits in of_block(p, tiles, number):
            feed.load(work, visits)

    if remote:
        with block.producer():
            pass
        with block.multiplier():
            for _, visits in of_block(p, tiles, number):
                remote.multiply(visits.count)

    with block.consumers():
        products, height = remote or ByConsumers(spec, feed), config.block_m // config.teams
        for work, visits in of_block(p, tiles, number, functools.partial(_store_nothing, p, height)):
            row = work.row + block.team * height
            softmax = RunningSoftmax(p, fragment_rows(block, height))
            result = products.attend(visits.count, Scores(p, work, visits, row).change, softmax)
            _store(p, work, row, result, softmax)


def _store_nothing(p: Parameters, height: int, work: Work) -> None:
    """With a log-sum-exp of -inf, a split's result is not read."""
    block = tile.Block.current()
    row = keep("row", work.row + block.team * height + block.thread)
    with when(tirx.all(block.thread < height, row < work.queries * p.spec.group, work.part == 0)):
        batch, *rest = work.place(p, row)
        for term in range(2):
            assign(
                p.lse[(2 * (work.split * p.out.shape[0] + batch) + term, *rest)],
                constant(-math.inf, "float32"),
            )


def _store(
    p: Parameters, work: Work, first: Expr, result: tile.Tile | TensorTile, softmax: RunningSoftmax
) -> None:
    spec, rows = p.spec, softmax.offset.row_indices(first)
    sinks = None
    if spec.sinks:  # they join the first split
        sinks = tile.apply(lambda row: T.Cast("float32", p.sinks[work.place(p, row)[1],]), rows)
        sinks = tile.where(tirx.EQ(work.split, 0), sinks, -math.inf) if spec.is_split else sinks
    factor, top, rest = softmax.finish(sinks)
    factor *= p.v_scale

    def place(i: Expr) -> tuple[Expr, ...]:
        batch, *rest = work.place(p, rows.own[i, 0])
        return work.split * p.out.shape[0] + batch, *rest

    for part, start in result.parts() if isinstance(result, TensorTile) else [(result, 0)]:
        values = part.load() if isinstance(part, TensorTile) else part.read()
        with unrolled(values.rows.own) as i, when(rows.own[i, 0] < work.queries * spec.group):
            offset, scale = (
                keep("offset", p.out.offset(*place(i), work.part * spec.own_width + values.column(0))),
                factor.own[i, 0],
            )
            for j in range(0, min(values.columns.own, (spec.width - start) // 4), 2):
                pair = [T.Select(scale == 0, p.if_unseen, values.element(i, j + n) * scale) for n in range(2)]
                do(store_floats(T.address_of(p.out.memory()[offset + (start + 4 * j)]), pair))
    if spec.has_lse:
        is_own = tirx.all(top.block.lane % 4 == 0, work.part == 0)
        with unrolled(rows.rows.own) as i, when(tirx.all(is_own, rows.own[i, 0] < work.queries * spec.group)):
            batch, *others = place(i)
            for n, term in enumerate((top, rest) if spec.is_split else [(top + rest) * p.lse_scale]):
                assign(p.lse[(2 * batch + n if spec.is_split else batch, *others)], term.own[i, 0])
