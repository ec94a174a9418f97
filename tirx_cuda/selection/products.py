"""A float product as its factors, whatever their order and grouping."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from tvm import ir, tirx

from tirx_cuda.registry.compat import op_name

_DIGITS = 1e-4  # constants are the same if they agree to four digits, as 0.7071 and 2**-0.5 do


class Factor(NamedTuple):
    expr: ir.Expr
    divides: bool = False


class Product(NamedTuple):
    scale: float = 1.0
    factors: tuple[Factor, ...] = ()

    @staticmethod
    def of(expr: ir.Expr) -> Product:
        if isinstance(expr, tirx.FloatImm) and expr.value and math.isfinite(expr.value):
            return Product(expr.value)
        if isinstance(expr, tirx.Mul):
            return Product.of(expr.a).times(Product.of(expr.b))
        if isinstance(expr, tirx.Div):
            return Product.of(expr.a).times(Product.of(expr.b).inverse())
        if isinstance(expr, tirx.Sub) and _constant(expr.a) == 0:
            return Product(-1.0).times(Product.of(expr.b))
        if op_name(expr) == "tirx.pow" and (power := _constant(expr.args[1])) in (2, 3):
            return functools.reduce(Product.times, [Product.of(expr.args[0])] * int(power))
        return Product(1.0, (Factor(expr),))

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
