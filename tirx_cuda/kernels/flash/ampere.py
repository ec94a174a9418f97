"""Attention for sm_80 and later. Values load while scores are computed, and the next keys during the rest."""

import math
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.intrinsics.arithmetic import exp2_approx
from tirx_cuda.intrinsics.copies import cp_async_commit, cp_async_wait
from tirx_cuda.intrinsics.mma import mma
from tirx_cuda.kernels.flash.softmax import RunningSoftmax
from tirx_cuda.kernels.flash.spec import AttentionSpec, Parameters
from tirx_cuda.kernels.parts.language import (
    Expr,
    assign,
    ceil_div,
    divide,
    do,
    integers,
    keep,
    launch,
    loop,
    registers,
    shared_memory,
    template,
    unrolled,
    variable,
    when,
)
from tirx_cuda.kernels.parts.matrices import Matrices
from tirx_cuda.kernels.parts.shared_tile import Copier, SharedTile
from tirx_cuda.kernels.parts.sums import Sums

_WARPS = 4


@template
def attention_mma(spec: AttentionSpec) -> None:
    """Each block takes `span` keys, a multiple of `block_n`. Split results come with their `log_totals`."""
    p, block_n, rows = Parameters(spec), spec.config.block_n, spec.config.block_m // _WARPS
    log_totals = Matrices("log_totals", "float32", 3) if spec.is_split else None
    (span,) = integers("span")
    block, warp, lane = launch(p.tiles * ceil_div(p.keys, span), _WARPS)
    shared = shared_memory(p.q_tile.size + p.k_tile.size + p.v_tile.size)
    q, k = p.q_tile.at(shared), p.k_tile.at(shared + p.q_tile.size)
    v = p.v_tile.at(k.base + k.size)

    split, tile = divide(block, p.tiles) if spec.is_split else (0, block)
    work = p.locate(tile)
    start, end = keep("start", split * span), keep("end", T.min(work.key_end, (split + 1) * span))
    first_query = work.first_query + warp * rows

    def copier(source: Matrices, head: Expr, first: Expr) -> Copier:
        offset = source.offset(work.batch, head, first, 0)
        return Copier(source, offset, warp * WARP_SIZE + lane, _WARPS * WARP_SIZE)

    def fetch(tile: SharedTile, source: Copier, rows_left: Expr) -> None:
        source.copy(tile, rows_left)
        source.move(tile.rows)
        do(cp_async_commit())

    def arrive() -> None:
        """The last copy has landed, and every warp is done with the other tile."""
        do(cp_async_wait())
        do(T.cuda.cta_sync())

    scores, result = Sums("scores", lane, rows, block_n), Sums("result", lane, rows, spec.head_dim)
    softmax = RunningSoftmax(scores, result, p.scale)
    a, b = registers("a", (rows // 16, 4), "uint32"), registers("b", (4,), "uint32")

    def multiply(sums: Sums, right: SharedTile, step: Expr) -> None:
        with unrolled(sums.columns // 16) as j:
            right.load_fragment(b, "b", lane, 0, j, step)
            with unrolled(rows // 16) as i, unrolled(2) as half:
                left = [a[i, n] for n in range(4)]
                do(
                    mma(
                        sums.tile(i, j * 2 + half), left, [b[half * 2], b[half * 2 + 1]], spec.kind, spec.kind
                    )
                )

    keys, values = copier(p.k, work.key_head, start), copier(p.v, work.key_head, start)
    fetch(q, copier(p.q, work.head, work.first_query), p.queries - work.first_query)
    fetch(k, keys, end - start)
    with loop(start, end, block_n) as key:
        arrive()
        fetch(v, values, end - key)
        scores.clear()
        with unrolled(spec.head_dim // 16) as step:
            with unrolled(rows // 16) as i:
                q.load_fragment([a[i, n] for n in range(4)], "a", lane, warp * rows, i, step)
            multiply(scores, k, step)
        arrive()
        fetch(k, keys, end - key - block_n)
        with when(p.visible_keys(first_query) - key < block_n):
            softmax.mask(lambda row: p.visible_keys(first_query + row) - key)
        softmax.weigh()
        softmax.rescale()
        with unrolled(block_n // 16) as step:
            with unrolled(rows // 16) as i:
                for n, word in enumerate(scores.as_fragment(softmax.weight, spec.dtype, i, step)):
                    assign(a[i, n], word)
            multiply(result, v, step)
    do(cp_async_wait())

    place, rows_left = (split * p.batches + work.batch, work.head), p.queries - first_query
    result.store(softmax.finish(), p.out, p.out.offset(*place, first_query, 0), rows_left, spec.head_dim, 2)
    if log_totals:
        with unrolled(result.own_rows) as i, when(tirx.all(lane % 4 == 0, result.row(i) < rows_left)):
            assign(log_totals[*place, first_query + result.row(i)], softmax.log_total(i))


@dataclass(frozen=True)
class MergeSpec:
    dtype: str
    head_dim: int


@template
def attention_merge(spec: MergeSpec) -> None:
    """Weigh each split's result by its share of the whole softmax. A block merges one query."""
    batches, heads, queries, splits = integers("batches", "heads", "queries", "splits")
    parts, log_totals = Matrices("parts", "float32", 4), Matrices("log_totals", "float32", 3)
    out = Matrices("out", spec.dtype, 4)
    block, warp, lane = launch(batches * heads * queries, spec.head_dim // WARP_SIZE)
    (sequence, query), column = divide(block, queries), warp * WARP_SIZE + lane
    batch, head = divide(sequence, heads)
    top, total, value = variable("top", -math.inf), variable("total", 0.0), variable("value", 0.0)
    with T.serial(splits, unroll=4) as split:
        assign(top, T.max(top, log_totals[split * batches + batch, head, query]))
    with T.serial(splits, unroll=4) as split:
        weight = keep("weight", exp2_approx(log_totals[split * batches + batch, head, query] - top))
        assign(total, total + weight)
        assign(value, value + weight * parts[split * batches + batch, head, query, column])
    assign(out[batch, head, query, column], T.Cast(spec.dtype, value / total))
