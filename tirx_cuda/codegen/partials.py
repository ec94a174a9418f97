"""A `partial` in a GEMM's epilogue: a warp stores one partial result for every 16 rows or columns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.graph.rules import PART
from tirx_cuda.tile.language import Expr, assign, ceil_div, keep, unrolled, when, wide
from tirx_cuda.tile.reduction import Reduction
from tirx_cuda.tile.strips import Strip

Held = Callable[[Expr, Expr], Expr]  # a thread's value in a strip, by chunk and lane

_QUAD = 4  # lanes that share a row


class Line(NamedTuple):
    """A thread's sums in one row, which may be past the last. `strip` gives their columns."""

    batch: Expr
    row: Expr
    strip: Strip
    sums: Held

    def column(self, chunk: Expr, lane: Expr) -> Expr:
        strip = self.strip
        return strip.start + (chunk * strip.spread.threads + strip.thread) * strip.spread.vector + lane


def store_partial(
    memory: Any, reduction: Reduction, axis: int, lines: Sequence[Line], m: Expr, n: Expr
) -> None:
    """Each line's `sums` are the terms."""
    upper, lower = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    spread = lines[0].strip.spread

    def total(places: list[tuple[Line, Expr, Expr]], masks: Sequence[int]) -> Expr:
        terms = [
            T.Select(s.row < m if axis == 1 else s.column(*at) < n, s.sums(*at), reduction.identity)
            for s, *at in places
        ]
        return reduction.with_lanes(keep("partial", functools.reduce(reduction.combine, terms)), masks)

    def put(row: Expr, column: Expr, batch: Expr, value: Expr) -> None:
        """From the one lane that holds the part's first element."""
        with when(tirx.all(row < m, column < n, (row if axis == 1 else column) % PART == 0)):
            if axis == 1:
                assign(memory[(wide(batch) * ceil_div(m, PART) + row // PART) * n + column], value)
            else:
                assign(memory[(wide(batch) * m + row) * ceil_div(n, PART) + column // PART], value)

    if axis == 1:
        for top, bottom in zip(upper, lower, strict=True):
            with unrolled(spread.chunks) as chunk, unrolled(spread.vector) as lane:
                value = total([(top, chunk, lane), (bottom, chunk, lane)], (_QUAD, 2 * _QUAD, 4 * _QUAD))
                put(top.row, top.column(chunk, lane), top.batch, value)
        return
    for row in (upper, lower):
        with unrolled(spread.chunks // 2) as part:
            places = [(s, 2 * part + i, lane) for s in row for i in range(2) for lane in range(spread.vector)]
            put(row[0].row, row[0].column(2 * part, 0), row[0].batch, total(places, (1, 2)))
