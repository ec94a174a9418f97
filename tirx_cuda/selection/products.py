"""A float product as its factors, whatever their order and grouping."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from tvm import ir, tirx

from tirx_cuda.tvm_compat.nodes import op_name

_DIGITS = 1e-4  # constants are the same if they agree to four digits, as 0.7071 and 2**-0.5 do
_LEAST = 2.0**-14  # the least normal f16; a constant beyond this or its inverse is a factor like any other


class Factor(NamedTuple):
    expr: ir.Expr
    divides: bool = False


class Product(NamedTuple):
    scale: float = 1.0
    factors: tuple[Factor, ...] = ()

    @staticmethod
    def of(expr: ir.Expr) -> Product:
        scale, factors, waiting = 1.0, [], [Factor(expr)]
        while waiting:
            part, divides = factor = waiting.pop()
            if _LEAST <= abs(number := _constant(part)) <= 1 / _LEAST:
                scale *= 1 / number if divides else number
            elif isinstance(part, tirx.Mul | tirx.Div):
                waiting += [Factor(part.b, divides != isinstance(part, tirx.Div)), Factor(part.a, divides)]
            elif isinstance(part, tirx.Sub) and _constant(part.a) == 0:
                scale = -scale
                waiting.append(Factor(part.b, divides))
            elif op_name(part) == "tirx.pow" and (power := _constant(part.args[1])) in (2, 3):
                waiting += [Factor(part.args[0], divides)] * int(power)
            else:
                factors.append(factor)
        return Product(scale, tuple(factors))

    @property
    def is_moderate(self) -> bool:
        """Whether every float type holds its constant."""
        return _LEAST <= abs(self.scale) <= 1 / _LEAST

    @property
    def is_one(self) -> bool:
        return not self.factors and math.isclose(self.scale, 1, rel_tol=_DIGITS)

    def times(self, other: Product) -> Product:
        return Product(self.scale * other.scale, self.factors + other.factors)

    def inverse(self) -> Product:
        return Product(1 / self.scale, tuple(Factor(f.expr, not f.divides) for f in self.factors))

    def without(self, index: int) -> Product:
        return Product(self.scale, self.factors[:index] + self.factors[index + 1 :])

    def to_ir(self, dtype: str) -> ir.Expr:
        above = [factor.expr for factor in self.factors if not factor.divides]
        below = [factor.expr for factor in self.factors if factor.divides]
        if not (above and Product(self.scale).is_one):
            above.append(tirx.const(self.scale, dtype))
        return functools.reduce(operator.truediv, below, functools.reduce(operator.mul, above))


def _constant(expr: ir.Expr) -> float:
    return expr.value if isinstance(expr, tirx.FloatImm) else math.nan
