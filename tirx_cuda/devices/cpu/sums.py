"""Sums of float32 whose error grows with neither their length nor the host's vector width.

A lane adds up a short run of terms in float32, which is fast, and then moves that into a float64 total.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import cast, number
from tirx_cuda.devices.cpu.lanes import folded, let
from tirx_cuda.tile.language import Expr, assign, ceil_div
from tirx_cuda.tvm_compat.nodes import dtype_of

MOST_TERMS = 32  # in one float32 lane, which then errs by at most about 1e-6 of the terms' magnitudes


class Carry(NamedTuple):
    """A vector that a loop adds to, and the float64 that takes over its sums."""

    part: Expr
    total: Expr

    @staticmethod
    def of(part: Expr) -> "Carry":
        return Carry(part, let(T.float64(0)))


@contextlib.contextmanager
def carrying(count: Expr, carries: Sequence[Carry]) -> Iterator[Expr]:
    """A loop over `count` vectors that empties each part into its total after every `MOST_TERMS` of them."""
    with T.serial(ceil_div(count, MOST_TERMS)) as run:
        first = let(cast(dtype_of(count), run) * MOST_TERMS)
        with T.serial(let(tirx.min(count - first, MOST_TERMS))) as term:
            yield let(first + term)
        for part, total in carries:
            assign(total, total + cast("float64", folded(part, operator.add)))
            assign(part, number(0, part))
