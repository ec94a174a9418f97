"""Softmax over scores that arrive a tile at a time (Milakov and Gimelshein's online normaliser)."""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.intrinsics.arithmetic import exp2_approx, rcp_approx
from tirx_cuda.intrinsics.warp import warp_max, warp_sum
from tirx_cuda.kernels.parts.language import Expr, assign, keep, registers, unrolled, variable, when
from tirx_cuda.kernels.parts.sums import Sums, Value

_LANES_IN_A_ROW = 4


class RunningSoftmax:
    """Each row's first tile must have a visible key, so that its maximum is finite from then on."""

    def __init__(self, scores: Sums, result: Sums, scale: Expr) -> None:
        self.scores, self.result, self.scale, rows = scores, result, scale, scores.own_rows
        self.top, self.total, self.shrink = (
            registers(n, (rows,), "float32") for n in ("top", "total", "shrink")
        )
        with unrolled(rows) as i:
            assign(self.top[i], T.float32(-math.inf))
            assign(self.total[i], T.float32(0))

    def mask(self, visible_columns: Callable[[Expr], Expr]) -> None:
        """Hide all but the first columns of each row of the warp's tile."""
        scores = self.scores
        with unrolled(scores.own_rows) as i:
            limit = keep("limit", visible_columns(scores.row(i)) - scores.column(0))
            with unrolled(scores.own_columns) as j:
                is_visible = scores.column(j) - scores.column(0) < limit
                assign(scores[i, j], T.Select(is_visible, scores[i, j], T.float32(-math.inf)))

    def weigh(self) -> None:
        """Turn the scores into weights, relative to each row's largest score so far."""
        scores = self.scores
        with unrolled(scores.own_rows) as i:
            top = variable("new_top", self.top[i])
            with unrolled(scores.own_columns) as j:
                assign(top, T.max(top, scores[i, j]))
            assign(top, warp_max(top, _LANES_IN_A_ROW))
            assign(self.shrink[i], exp2_approx((self.top[i] - top) * self.scale))
            assign(self.top[i], top)
            assign(self.total[i], self.total[i] * self.shrink[i])  # only this thread's share, until the end
            offset = keep("offset", top * -self.scale)
            with unrolled(scores.own_columns) as j:
                assign(scores[i, j], exp2_approx(scores[i, j] * self.scale + offset))
                assign(self.total[i], self.total[i] + scores[i, j])

    def rescale(self) -> None:
        """Bring the result so far to the latest weights' scale, which late tiles seldom change."""
        changed = tirx.any(*(self.shrink[i] != 1.0 for i in range(self.scores.own_rows)))
        with when(T.cuda.any_sync(T.uint32(0xFFFFFFFF), changed) != 0), self.result.each() as (i, j):
            assign(self.result[i, j], self.result[i, j] * self.shrink[i])

    def weight(self, i: Expr, j: Expr) -> Expr:
        return self.scores[i, j]

    def finish(self) -> Value:
        with unrolled(self.scores.own_rows) as i:
            assign(self.total[i], warp_sum(self.total[i], _LANES_IN_A_ROW))
            assign(self.shrink[i], rcp_approx(self.total[i]))
        return lambda i, j: self.result[i, j] * self.shrink[i]

    def log_total(self, i: Expr) -> Expr:
        """After `finish`: log2 of the sum of a row's unshifted weights."""
        return self.top[i] * self.scale + T.log2(self.total[i])
