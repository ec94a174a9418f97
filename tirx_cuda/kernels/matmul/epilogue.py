"""The slot between a GEMM's sums and its store: any elementwise function of them and of further operands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.kernels.parts.language import Expr
from tirx_cuda.kernels.parts.matrices import Matrices

Value = Callable[[Expr, Expr, Expr, Expr], Expr]  # what to store for a sum at (batch, row, column)


class Slot(Protocol):
    """Hashable, with a `repr` that describes it in full."""

    def declare(self, m: Expr, n: Expr) -> Value:
        """Declare the parameters that follow `out`. A TMA store asks for values past the edges too."""


@dataclass(frozen=True)
class Extra:
    """An operand of an epilogue. A tensor is broadcast along the axes that it does not vary by.

    If it varies by column, its columns are contiguous.
    """

    name: str
    dtype: str | None = None  # None for a Python number, which is passed as a float32
    by_row: bool = False
    by_column: bool = False


@dataclass(frozen=True)
class Epilogue:
    """`function(accum, **extras)` maps float32 expressions to one. `name` must identify it, for the cache."""

    name: str
    extras: tuple[Extra, ...]
    function: Callable[..., Expr] = field(repr=False, compare=False)

    def declare(self, m: Expr, n: Expr) -> Value:
        parameters: dict[Extra, Any] = {
            extra: Matrices(extra.name, extra.dtype, 3) if extra.dtype else T.arg(extra.name, T.float32())
            for extra in self.extras
        }

        def value(accum: Expr, batch: Expr, row: Expr, column: Expr) -> Expr:
            def read(extra: Extra) -> Expr:
                if extra.dtype is None:
                    return parameters[extra]
                inside = tirx.all(not extra.by_row or row < m, not extra.by_column or column < n)
                element = parameters[extra][
                    batch, row if extra.by_row else 0, column if extra.by_column else 0
                ]
                return T.if_then_else(inside, T.Cast("float32", element), T.float32(0))

            return self.function(
                T.Cast("float32", accum), **{extra.name: read(extra) for extra in parameters}
            )

        return value


def declare(slot: Slot | None, m: Expr, n: Expr) -> Value:
    return slot.declare(m, n) if slot else lambda accum, batch, row, column: accum
