"""The slot between a GEMM's sums and its store, and the scales, which are the simplest thing to fill it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.kernels.parts.language import Expr
from tirx_cuda.kernels.parts.matrices import Matrices
from tirx_cuda.kernels.parts.sums import PANEL_COLUMNS
from tirx_cuda.kernels.parts.tile import Tile

Held = Callable[[Expr, Expr], Expr]  # a thread's value in a tile, by chunk and lane


class Strip(NamedTuple):
    """A thread's sums in one row, which may be past the last. `tile` gives their columns."""

    batch: Expr
    row: Expr
    tile: Tile
    sums: Held

    def column(self, chunk: Expr, lane: Expr) -> Expr:
        tile = self.tile
        return tile.start + (chunk * tile.layout.threads + tile.thread) * tile.layout.vector + lane


# Gives what the GEMM is to store for each strip, if anything. Unless K is split, a whole warp calls it, and
# the second half of the strips lie 8 rows below the first.
Finish = Callable[[Sequence[Strip]], list[Held]]


class Slot(Protocol):
    """Hashable, with a `repr` that describes it in full."""

    @property
    def grain(self) -> int:
        """A power of two: so many columns, from a multiple of it, need only one test against N."""

    def declare(self, m: Expr, n: Expr) -> Finish:
        """Declare the parameters that follow `out`."""


class Scale(NamedTuple):
    """A tensor is broadcast along the axes that it does not vary by. Its columns, if any, are contiguous."""

    dtype: str | None = None  # None for a Python number, which is passed as a float32
    by_row: bool = False
    by_column: bool = False


@dataclass(frozen=True)
class Scales:
    """Multiplies the sums, as float32. Unlike a plan's loop, it takes N and every stride at run time."""

    scales: tuple[Scale, ...]
    grain = PANEL_COLUMNS  # it tests each element itself

    def declare(self, m: Expr, n: Expr) -> Finish:
        parameters = [
            Matrices(f"scale{i}", scale.dtype, 3) if scale.dtype else T.arg(f"scale{i}", T.float32())
            for i, scale in enumerate(self.scales)
        ]

        def scaled(strip: Strip, chunk: Expr, lane: Expr) -> Expr:
            row, column = strip.row, strip.column(chunk, lane)

            def read(scale: Scale, parameter: Expr) -> Expr:
                if scale.dtype is None:
                    return parameter
                inside = tirx.all(not scale.by_row or row < m, not scale.by_column or column < n)
                element = parameter[strip.batch, row if scale.by_row else 0, column if scale.by_column else 0]
                return T.if_then_else(inside, T.Cast("float32", element), T.float32(0))

            return math.prod(
                map(read, self.scales, parameters), start=T.Cast("float32", strip.sums(chunk, lane))
            )

        return lambda strips: [functools.partial(scaled, strip) for strip in strips]
