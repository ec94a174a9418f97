"""Softmax over scores that arrive a tile at a time (Milakov and Gimelshein's online normaliser)."""

import math

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.intrinsics.arithmetic import exp2_approx, rcp_approx
from tirx_cuda.tile.language import Expr, when


class RunningSoftmax:
    """Each row's first tile must have a visible key, so that its maximum is finite from then on.

    `scale` includes log2(e).
    """

    def __init__(self, scores: tile.Tile, scale: Expr) -> None:
        self.scale, rows = scale, (scores.shape[0], 1)
        self.offset = tile.full(rows, math.inf)  # each row's largest score so far, scaled and negated
        self.shrink = tile.zeros(rows)
        self.row_sum = tile.zeros(scores).sum(partial=True)  # each thread's share, until the end

    def weigh(self, scores: tile.Tile) -> None:
        """Turn the scores into weights, relative to each row's largest score so far."""
        offset = tile.minimum(self.offset, scores.max() * -self.scale)
        self.shrink.assign(exp2_approx(offset - self.offset))
        self.offset.assign(offset)
        tile.apply(lambda score, shift: exp2_approx(score * self.scale + shift), scores, offset, into=scores)
        self.row_sum.assign(self.row_sum * self.shrink + scores.sum(partial=True))

    def rescale(self, result: tile.Tile) -> None:
        """Bring the result so far to the latest weights' scale, which late tiles seldom change."""
        changed = tirx.any(*(self.shrink.own[i, 0] != 1.0 for i in range(self.shrink.own_shape[0])))
        with when(T.cuda.any_sync(T.uint32(0xFFFFFFFF), changed) != 0):
            result *= self.shrink

    def finish(self, result: tile.Tile) -> tuple[tile.Tile, tile.Tile]:
        """The normalised result, and log2 of the sum of each row's unshifted weights."""
        row_sum = self.row_sum.sum()
        log_sum = tile.apply(T.log2, row_sum) - self.offset
        return result * rcp_approx(row_sum), log_sum
