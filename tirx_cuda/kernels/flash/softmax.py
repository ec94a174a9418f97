"""Softmax over scores that arrive a tile at a time (Milakov and Gimelshein's online normaliser)."""

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.intrinsics.arithmetic import exp2_approx, rcp_approx
from tirx_cuda.kernels.flash import scores as changes
from tirx_cuda.kernels.flash.scores import LOG2_E
from tirx_cuda.kernels.flash.spec import Parameters
from tirx_cuda.tile.language import Expr, keep
from tirx_cuda.tile.layouts import SINGLE, Axis

_LARGEST = 3.4028234663852886e38  # of float32
_SLACK = 8  # a weight may reach 2 to this power before its row is rescaled, as in FlashAttention-4


class RunningSoftmax:
    """A weight is `2 ** ((score * scale + offset) * unit)`. The offset is finite even with no keys."""

    def __init__(self, p: Parameters, rows: Axis) -> None:
        # One multiply-add is enough, unless a score may be so large that its product overflows.
        self._unit = LOG2_E if changes.is_rewritten(p) else 1.0
        self._scale = keep("scale", changes.factor(p) * (LOG2_E / self._unit))
        self.offset, self.shrink = (tile.Tile(rows, SINGLE, "float32") for _ in range(2))
        self.offset.assign(_LARGEST)
        self.row_sum = tile.Tile(rows, Axis.of(("lane", 4)), "float32")  # each thread's share, until the end
        self.row_sum.assign(0)

    def _power(self, exponent: Expr) -> Expr:
        return exp2_approx(exponent if self._unit == 1 else exponent * self._unit)

    def weigh(self, scores: tile.Tile) -> None:
        """Turn the scores into weights."""
        wanted = scores.max() * -self._scale
        offset = tile.where(wanted < self.offset - _SLACK / self._unit, wanted, self.offset)
        tile.apply(lambda new, old: self._power(new - old), offset, self.offset, into=self.shrink)
        self.offset.assign(offset)
        tile.apply(lambda score, shift: self._power(score * self._scale + shift), scores, offset, into=scores)
        self.row_sum.assign(self.row_sum * self.shrink + scores.sum(partial=True))

    def has_shrunk(self) -> Expr:
        """Whether the result so far must be multiplied by `shrink`, in any row of this warp."""
        changed = tirx.any(False, *(self.shrink.own[i, 0] != 1.0 for i in range(self.shrink.own_shape[0])))
        return T.cuda.any_sync(T.uint32(0xFFFFFFFF), changed) != 0

    def finish(self, sinks: tile.Tile | None) -> tuple[tile.Tile, tile.Tile, tile.Tile]:
        """What to multiply each row of the result by, or 0 if it saw no key; and its natural log-sum-exp.

        That is in two terms, since a mask's huge number in the first would swallow the second.
        """
        total, top = self.row_sum.sum(), self.offset * -(self._unit / LOG2_E)
        if sinks is None:
            return tile.where(total == 0, 0.0, rcp_approx(total)), top, tile.apply(T.log, total)
        higher = tile.maximum(top, sinks)
        own, other = (exp2_approx((x - higher) * LOG2_E) for x in (top, sinks))
        whole = total * own + other
        return tile.where(total == 0, 0.0, own * rcp_approx(whole)), higher, tile.apply(T.log, whole)
