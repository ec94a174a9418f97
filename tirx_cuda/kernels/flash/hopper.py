"""Attention for sm_90a. One thread feeds two wgmma warpgroups by TMA.

Softmax would leave the tensor cores idle, so it is hidden twice, as in FlashAttention-3: a warpgroup weighs
one tile's scores while its product with the last tile's values runs, and the two warpgroups take turns.
"""

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.intrinsics.barriers import named_barrier
from tirx_cuda.intrinsics.wgmma import pin, wgmma, wgmma_commit, wgmma_fence, wgmma_from_registers, wgmma_wait
from tirx_cuda.kernels.flash.softmax import RunningSoftmax
from tirx_cuda.kernels.flash.spec import AttentionSpec, Parameters, Work
from tirx_cuda.kernels.parts import pipeline
from tirx_cuda.kernels.parts.language import (
    SWIZZLE_ALIGNMENT,
    Expr,
    assign,
    ceil_div,
    do,
    launch,
    loop,
    registers,
    shared_memory,
    template,
    unrolled,
    when,
)
from tirx_cuda.kernels.parts.pipeline import (
    BARRIER_BYTES,
    CONSUMER_WARPS,
    GROUP_ROWS,
    GROUP_WARPS,
    Cursor,
    Pipeline,
)
from tirx_cuda.kernels.parts.sums import STAGING, STAGING_BYTES, Sums, finish_stores

_STAGES = 2


@template
def attention_wgmma(spec: AttentionSpec) -> None:
    p, block_n = Parameters(spec), spec.config.block_n
    q_shape, k_shape = (
        (p.batches, p.heads, p.queries, spec.head_dim),
        (p.batches, p.key_heads, p.keys, spec.head_dim),
    )
    q_map, out_map = p.q.tensor_map(q_shape, p.q_tile.rows), p.out.tensor_map(q_shape, STAGING.rows)
    k_map, v_map = p.k.tensor_map(k_shape, block_n), p.v.tensor_map(k_shape, block_n)

    block, warp, lane = launch(p.tiles, pipeline.WARPS)
    ring_bytes, staging_bytes = _STAGES * p.k_tile.size, CONSUMER_WARPS * STAGING_BYTES
    buffer_bytes = p.q_tile.size + 2 * ring_bytes + staging_bytes
    shared = shared_memory(buffer_bytes + (1 + 2 * _STAGES) * BARRIER_BYTES, SWIZZLE_ALIGNMENT)
    barriers, staging = shared + buffer_bytes, shared + buffer_bytes - staging_bytes
    keys = Pipeline(shared, p.k_tile.size, _STAGES, barriers)
    values = Pipeline(shared + ring_bytes, p.v_tile.size, _STAGES, barriers + _STAGES * BARRIER_BYTES)
    queries = Pipeline(shared + 2 * ring_bytes, p.q_tile.size, 1, barriers + 2 * _STAGES * BARRIER_BYTES)
    pipeline.set_up(warp, lane, queries, keys, values)

    # Tiles go from the last to the first. With square tiles only the last needs a mask.
    work = p.locate(block)
    tiles = ceil_div(work.key_end, block_n)
    with pipeline.roles(warp) as (producer, consumer):
        with producer:
            buffer, full = Cursor(queries).produce()
            p.q_tile.at(buffer).load_by_tma(q_map, (0, work.first_query, work.head, work.batch), 2, full)
            rings = [(Cursor(keys), p.k_tile, k_map), (Cursor(values), p.v_tile, v_map)]
            with loop(0, tiles) as done:
                for cursor, tile, tensor_map in rings:
                    buffer, full = cursor.produce()
                    corner = (0, (tiles - 1 - done) * block_n, work.key_head, work.batch)
                    tile.at(buffer).load_by_tma(tensor_map, corner, 2, full)
        with consumer as own:
            softmax = _attend(p, work, tiles, own, lane, Cursor(queries), Cursor(keys), Cursor(values))
            corner = (0, work.first_query + own * 16, work.head, work.batch)
            value = softmax.finish()
            softmax.result.store_by_tma(
                lambda _: value, spec.dtype, staging + own * STAGING_BYTES, out_map, corner, spec.head_dim
            )
            finish_stores(lane)


def _attend(
    p: Parameters,
    work: Work,
    tiles: Expr,
    warp: Expr,
    lane: Expr,
    queries: Cursor,
    keys: Cursor,
    values: Cursor,
) -> RunningSoftmax:
    spec, block_n, group = p.spec, p.spec.config.block_n, warp // GROUP_WARPS
    scores, result = Sums("scores", lane, 16, block_n), Sums("result", lane, 16, spec.head_dim)
    softmax, weights = (
        RunningSoftmax(scores, result, p.scale),
        registers("weights", (block_n // 16, 4), "uint32"),
    )
    q = p.q_tile.at(queries.consume()[0])

    def start_scores() -> Expr:
        buffer, stage = keys.consume()
        scores.pin()
        do(wgmma_fence())
        for step in range(spec.head_dim // 16):
            operands = (q.descriptor(group * GROUP_ROWS, step), p.k_tile.at(buffer).descriptor(0, step))
            do(wgmma(scores.all, *operands, step > 0, spec.kind, spec.kind))
        do(wgmma_commit())
        return stage

    def start_result() -> Expr:
        buffer, stage = values.consume()
        result.pin()
        do(wgmma_fence())
        for step in range(block_n // 16):
            operands = ([weights[step, n] for n in range(4)], p.v_tile.at(buffer).descriptor(0, step))
            do(wgmma_from_registers(result.all, *operands, True, spec.kind, transpose_b=True))
        do(wgmma_commit())
        return stage

    def finish(sums: Sums, cursor: Cursor, stage: Expr, pending: int = 0) -> None:
        do(wgmma_wait(pending))
        sums.pin()
        cursor.release(stage, lane)

    def pack_weights() -> None:
        with unrolled(block_n // 16) as step:
            for n, word in enumerate(scores.as_fragment(softmax.weight, spec.dtype, 0, step)):
                assign(weights[step, n], word)
                do(pin(weights[step, n]))

    def turn_of(which: Expr, wait: bool) -> None:
        do(named_barrier(1 + which, CONSUMER_WARPS * WARP_SIZE, wait))

    finish(scores, keys, start_scores())
    first_query, first_key = work.first_query + warp * 16, (tiles - 1) * block_n
    softmax.mask(lambda row: p.visible_keys(first_query + row) - first_key)
    softmax.weigh()
    pack_weights()
    with when(group == 1):
        turn_of(0, wait=False)
    with loop(1, tiles):
        turn_of(group, wait=True)
        key_stage, value_stage = start_scores(), start_result()
        turn_of(1 - group, wait=False)
        finish(scores, keys, key_stage, pending=1)
        softmax.weigh()
        finish(result, values, value_stage)
        softmax.rescale()
        pack_weights()
    with when(group == 0):  # takes the turn that was handed over last
        turn_of(0, wait=True)
    finish(result, values, start_result())
    return softmax
