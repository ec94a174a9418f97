"""What happens to a tile of scores before the softmax: a soft cap, a user's function, and masks."""

import math
from contextlib import nullcontext

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.intrinsics.arithmetic import exp2_approx, rcp_approx
from tirx_cuda.kernels.flash.spec import Parameters
from tirx_cuda.kernels.flash.visits import Visits
from tirx_cuda.kernels.flash.work import Work
from tirx_cuda.tile.language import Expr, constant, divide, keep, when

LOG2_E = math.log2(math.e)


def is_rewritten(p: Parameters) -> bool:
    """Whether scores may become any float at all. They then get their true values, which take no factor."""
    return bool(p.spec.score_mod or p.spec.mask not in (None, "bool"))


def factor(p: Parameters) -> Expr:
    """From what `Scores.change` leaves to the true scores."""
    return T.float32(1) if is_rewritten(p) else p.softcap if p.spec.has_softcap else p.scale


class Scores:
    """For the tiles of one team's rows, of which `row` is the first."""

    def __init__(self, p: Parameters, work: Work, visits: Visits, row: Expr) -> None:
        self._p, self._work, self._visits, self._row = p, work, visits, row

    def change(self, scores: tile.Tile, step: Expr) -> None:
        p, spec, key = self._p, self._p.spec, self._visits.key(step)
        if spec.has_softcap:  # the approximate tanh would err by a two-thousandth of the cap
            inner = keep("inner", p.scale / p.softcap * (2 * LOG2_E))
            tile.apply(lambda x: 1 - 2 * rcp_approx(exp2_approx(x * inner) + 1), scores, into=scores)
        if is_rewritten(p):
            scores *= p.softcap if spec.has_softcap else p.scale
        if spec.score_mod:
            tile.apply(p.score_mod, scores, *self._indices(scores, key), into=scores)
        if spec.mask:
            tile.apply(self._masked, scores, *self._indices(scores, key), into=scores)
        with (
            nullcontext()
            if spec.mask_mod and not spec.has_lists
            else when(self._visits.is_partial(step, key))
        ):
            if spec.mask_mod:
                tile.apply(self._by_function, scores, *self._indices(scores, key), into=scores)
            self._by_position(scores, key)

    def _indices(self, scores: tile.Tile, key: Expr) -> tuple[Expr, tile.Tile, tile.Tile, tile.Tile]:
        """The batch, heads, queries and keys. Past an edge, those at the edge.

        Ragged queries are their sequence's last tokens, and are numbered as such.
        """
        p, work, group = self._p, self._work, self._p.spec.group
        rows = tile.minimum(scores.row_indices(self._row), work.queries * group - 1)
        keys = tile.apply(lambda k: T.max(T.min(k, work.keys - 1), 0), scores.column_indices(key))
        batch = T.min(T.max(work.batch, 0), p.batch - 1)
        queries = rows // group if p.spec.keys == "dense" else rows // group + T.max(work.shift, 0)
        return batch, rows % group + work.head * group, queries, keys

    def _masked(self, score: Expr, *place: Expr) -> Expr:
        given = self._p.mask[place]
        if self._p.spec.mask == "bool":
            return T.Select(given, score, constant(-math.inf, "float32"))
        return score + T.Cast("float32", given)

    def _by_function(self, score: Expr, *place: Expr) -> Expr:
        verdict = keep("verdict", self._p.mask_mod(T.float32(0), *place))
        return T.Select(verdict == 0, score, verdict)

    def _by_position(self, scores: tile.Tile, key: Expr) -> None:
        p, spec, hidden = self._p, self._p.spec, constant(-math.inf, "float32")
        if not spec.causal:
            scores.assign(scores.masked(self._visits.end - key, hidden))
            return
        own = tile.apply(
            lambda row: divide(row, spec.group)[0] + self._work.shift + 1 - key, scores.row_indices(self._row)
        )
        scores.assign(scores.masked(tile.minimum(own, self._visits.end - key), hidden))
        if spec.has_window:
            before = tile.apply(lambda end: end - p.window - scores.column(0), own)
            scores.set(
                lambda i, j: T.Select(
                    scores.columns.offset(j) < before.element(i, 0), hidden, scores.element(i, j)
                )
            )
