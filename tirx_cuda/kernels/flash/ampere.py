"""Attention for sm_80 and later. Values load while scores are computed, and the next keys during the rest."""

import math
from dataclasses import dataclass

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.intrinsics.arithmetic import exp2_approx
from tirx_cuda.intrinsics.wgmma import pin
from tirx_cuda.kernels.flash.softmax import RunningSoftmax
from tirx_cuda.kernels.flash.spec import AttentionSpec, Parameters
from tirx_cuda.tile.copies import Copier, await_copies, commit_copies
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    divide,
    do,
    integers,
    keep,
    launch,
    loop,
    template,
    variable,
    when,
)
from tirx_cuda.tile.tensors import GlobalTensor


@template
def attention_mma(spec: AttentionSpec) -> None:
    """Each block takes `span` keys, a multiple of `block_n`. Split results come with their `log_totals`."""
    p, block_m, block_n = Parameters(spec), spec.config.block_m, spec.config.block_n
    log_totals = (
        GlobalTensor.parameter("log_totals", "float32", (*p.out.shape[:3], 1)) if spec.is_split else None
    )
    (span,) = integers("span")

    T.device_entry()
    number = T.cta_id([p.tiles * ceil_div(p.keys, span)])
    tile.Block(warps=4)
    q, k, v = (tile.SharedTile((rows, spec.head_dim), spec.dtype) for rows in (block_m, block_n, block_n))
    split, number = divide(number, p.tiles) if spec.is_split else (0, number)
    work = p.locate(number)
    start = keep("start", split * span)
    end = keep("end", T.min(work.key_end, start + span)) if spec.is_split else work.key_end

    def fetch(shared: tile.SharedTile, source: Copier, rows_left: Expr) -> None:
        source.copy(shared, rows_left)
        source.move(shared.rows)
        commit_copies()

    scores, result = tile.Accumulator((block_m, block_n)), tile.Accumulator((block_m, spec.head_dim))
    softmax = RunningSoftmax(scores, p.scale)
    keys, values = (Copier(tensor, (work.batch, work.key_head, start, 0)) for tensor in (p.k, p.v))
    fetch(q, Copier(p.q, (work.batch, work.head, work.first_query, 0)), p.queries - work.first_query)
    fetch(k, keys, end - start)
    with loop(start, end, block_n) as key:
        await_copies()  # after which every warp is also done with the other tile
        fetch(v, values, end - key)
        scores.mma(q, k.T, accumulate=False)
        await_copies()
        fetch(k, keys, end - key - block_n)
        with when(p.visible_keys(work.first_query) - key < block_n):
            visible = p.visible_keys(scores.row_indices(first=work.first_query)) - key
            scores.assign(scores.masked(visible, -math.inf))
        softmax.weigh(scores)
        softmax.rescale(result)
        result.mma(scores.to(spec.dtype), v)
    await_copies(is_barrier=False)

    do(
        pin(again := keep("number", number))
    )  # its place is worked out again, as no register is free to hold it
    work = p.locate(again)
    corner = split * p.batches + work.batch, work.head, work.first_query, 0
    normalised, log_sum = softmax.finish(result)
    tile.store(p.out, corner, normalised)
    if log_totals:
        tile.store(log_totals, corner, log_sum)


@dataclass(frozen=True)
class MergeSpec:
    dtype: str
    head_dim: int


@template
def attention_merge(spec: MergeSpec) -> None:
    """Weigh each split's result by its share of the whole softmax. A block merges one query."""
    batches, heads, queries, splits = integers("batches", "heads", "queries", "splits")
    parts = GlobalTensor.parameter("parts", "float32", (splits * batches, heads, queries, spec.head_dim))
    log_totals = GlobalTensor.parameter("log_totals", "float32", (*parts.shape[:3], 1))
    out = GlobalTensor.parameter("out", spec.dtype, (batches, *parts.shape[1:]))
    block, warp, lane = launch(batches * heads * queries, spec.head_dim // WARP_SIZE)
    (sequence, query), column = divide(block, queries), warp * WARP_SIZE + lane
    batch, head = divide(sequence, heads)
    row_max, total, value = variable("row_max", -math.inf), variable("total", 0.0), variable("value", 0.0)
    with T.serial(splits, unroll=4) as split:
        assign(row_max, T.max(row_max, log_totals[split * batches + batch, head, query, 0]))
    with T.serial(splits, unroll=4) as split:
        weight = keep("weight", exp2_approx(log_totals[split * batches + batch, head, query, 0] - row_max))
        assign(total, total + weight)
        assign(value, value + weight * parts[split * batches + batch, head, query, column])
    assign(out[batch, head, query, column], T.Cast(spec.dtype, value / total))
