"""Attention for sm_90a. One thread feeds two wgmma warpgroups by TMA.

Softmax would leave the tensor cores idle, so it is hidden twice, as in FlashAttention-3: a warpgroup weighs
one tile's scores while its product with the last tile's values runs, and the two warpgroups take turns.
"""

import math

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.kernels.flash.softmax import RunningSoftmax
from tirx_cuda.kernels.flash.spec import AttentionSpec, Parameters
from tirx_cuda.tile.language import ceil_div, loop, template


@template
def attention_wgmma(spec: AttentionSpec) -> None:
    p, block_m, block_n = Parameters(spec), spec.config.block_m, spec.config.block_n
    q, out = tile.Boxes(p.q, (block_m, spec.head_dim)), tile.staged(p.out)
    k, v = (tile.Boxes(tensor, (block_n, spec.head_dim)) for tensor in (p.k, p.v))

    T.device_entry()
    number, block = T.cta_id([p.tiles]), tile.Block(warps=8, producer=True)
    queries, keys, values = tile.Pipeline(q, stages=1), tile.Pipeline(k, stages=2), tile.Pipeline(v, stages=2)
    work = p.locate(number)
    corner = work.batch, work.head, work.first_query, 0
    # Tiles go from the last to the first. With square tiles only the last needs a mask.
    count = ceil_div(work.key_end, block_n)

    with block.producer():
        queries.load(q[corner])
        with loop(0, count) as done:
            first_key = work.batch, work.key_head, (count - 1 - done) * block_n, 0
            keys.load(k[first_key])
            values.load(v[first_key])

    with block.consumers(), queries.next() as query:
        scores, result = tile.Accumulator((block_m, block_n)), tile.Accumulator((block_m, spec.head_dim))
        softmax, turns = RunningSoftmax(scores, p.scale), tile.Turns()

        def start_scores() -> None:
            with keys.next() as key:
                scores.start_mma(query, key.T, accumulate=False)

        def start_result() -> None:
            with values.next() as value:
                result.start_mma(weights, value)

        start_scores()
        scores.wait()
        visible = p.visible_keys(scores.row_indices(first=work.first_query)) - (count - 1) * block_n
        scores.assign(scores.masked(visible, -math.inf))
        softmax.weigh(scores)
        weights = scores.to(spec.dtype)
        with loop(1, count):
            with turns.take():
                start_scores()
                start_result()
            scores.wait()
            softmax.weigh(scores)
            result.wait()
            softmax.rescale(result)
            weights.assign(scores)
        start_result()
        result.wait()
        tile.store(out, corner, softmax.finish(result)[0])
