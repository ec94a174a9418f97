"""Causal flash attention in tiles. One source runs on Ampere, Hopper and Blackwell."""

import math

import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tirx_cuda import tile

QUERIES, KEYS, SIZE = 128, 64, 128  # a block's queries; the keys of one step; the size of a head
SCALE = SIZE**-0.5 * math.log2(math.e)


@T.prim_func
def attention(queries: T.handle, keys: T.handle, values: T.handle, results: T.handle):
    heads, length = T.int32(), T.int32()
    Q, K, V, Out = [
        T.match_buffer(x, (heads, length, SIZE), "bfloat16") for x in (queries, keys, values, results)
    ]
    q, k, v = tile.Boxes(Q, (QUERIES, SIZE)), tile.Boxes(K, (KEYS, SIZE)), tile.Boxes(V, (KEYS, SIZE))
    out = tile.staged(Out)

    T.device_entry()
    part, head = T.cta_id([T.ceildiv(length, QUERIES), heads])
    first = part * QUERIES
    end = T.min(first + QUERIES, length)  # no query of this block sees a later key
    block = tile.Block(warps=8, producer=True)
    ring = tile.Pipeline(k, v, stages=3)

    with block.producer():
        for key in range(0, end, KEYS):
            ring.load(k[head, key, 0], v[head, key, 0])

    with block.consumers():
        query = tile.copy(q[head, first, 0])
        result = tile.Accumulator((QUERIES, SIZE))
        row_max, row_sum = tile.full((QUERIES, 1), -math.inf), tile.zeros((QUERIES, 1))
        for key in range(0, end, KEYS):
            with ring.next() as (key_tile, value_tile):
                scores = tile.dot(query, key_tile.T) * SCALE
                if key + KEYS > first:
                    scores = scores.masked(scores.row_indices(first) + 1 - key, -math.inf)
                new_max = tile.maximum(row_max, scores.max())
                weights, shrink = tc.ops.exp2_approx(scores - new_max), tc.ops.exp2_approx(row_max - new_max)
                row_max, row_sum = new_max, row_sum * shrink + weights.sum()
                result = result * shrink
                result.mma(weights.to("bfloat16"), value_tile)
        tile.store(out, (head, first, 0), result * (1 / row_sum))


if __name__ == "__main__":
    q, k, v = torch.randn(3, 2, 300, SIZE, generator=torch.manual_seed(0)).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True
    )
    for arch in ("sm_80", "sm_90a", "sm_100a"):
        kernel, found = tc.build(attention, arch), torch.empty_like(q)
        kernel(q, k, v, found)
        torch.testing.assert_close(found.float(), expected, rtol=2e-2, atol=1e-2)
        print(kernel, kernel.resources)
