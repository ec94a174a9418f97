"""An expression with variables, and what it matches.

Operands of a commutative operator match in either order. A loose pattern, which is for fast math, also
takes a float product with its factors in any order and grouping.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.selection.products import Factor, Product
from tirx_cuda.tvm_compat.nodes import dtype_of, effects_in, identity, op_name

Bound = dict[int, ir.Expr]  # by the identity of a pattern's variable

_COMMUTATIVE = (
    *(tirx.Add, tirx.Mul, tirx.Min, tirx.Max, tirx.EQ, tirx.NE),
    *(tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor),
)
_OPERAND_FIELDS = ("a", "b", "condition", "true_value", "false_value")


@dataclass(frozen=True)
class Match:
    operands: list[ir.Expr]  # one for each variable
    rest: ir.Expr | None  # what else a product holds, by which the replacement is to be multiplied


class Pattern:
    def __init__(self, expr: ir.Expr, variables: Sequence[tirx.Var], is_loose: bool) -> None:
        self.expr, self.dtype = expr, dtype_of(expr)
        self._variables = {identity(variable): variable for variable in variables}
        self._is_loose = is_loose

    @property
    def roots(self) -> tuple[type, ...]:
        """The classes of node that it can match."""
        return (tirx.Mul, tirx.Div) if self._is_product(self.expr) else (type(self.expr),)

    def match(self, node: ir.Expr) -> Match | None:
        if dtype_of(node) != self.dtype:
            return None
        if self._is_product(self.expr):
            found = self._divide(Product.of(node), Product.of(self.expr), {})
        else:
            found = ((bound, Product()) for bound in self._match(self.expr, node, {}))
        if (first := next(found, None)) is None:
            return None
        bound, rest = first
        operands = [bound[key] for key in self._variables]
        return Match(operands, None if rest.is_one else rest.to_ir(self.dtype))

    def _is_product(self, expr: ir.Expr) -> bool:
        return self._is_loose and isinstance(expr, tirx.Mul | tirx.Div) and "float" in dtype_of(expr)

    def _match(self, pattern: ir.Expr, node: ir.Expr, bound: Bound) -> Iterator[Bound]:
        """Each way to extend `bound` so that `pattern` is `node`."""
        key = identity(pattern)
        if not tvm_ffi.structural_equal(pattern.ty, node.ty):
            return
        if key in self._variables and key not in bound:
            yield {**bound, key: node}
        elif self._is_product(bound.get(key, pattern)):
            for extended, rest in self._divide(Product.of(node), Product.of(pattern), bound):
                if rest.is_one:
                    yield extended
        elif key in self._variables:
            if _is_same_value(bound[key], node):
                yield bound
        elif not (operands := _operands(pattern)):
            if tvm_ffi.structural_equal(pattern, node):
                yield bound
        elif type(pattern) is type(node) and op_name(pattern) == op_name(node):
            others = _operands(node)
            for order in (others, others[::-1]) if isinstance(node, _COMMUTATIVE) else (others,):
                yield from self._match_each(operands, order, bound)

    def _match_each(self, patterns: list[ir.Expr], nodes: list[ir.Expr], bound: Bound) -> Iterator[Bound]:
        if patterns and nodes:
            for extended in self._match(patterns[0], nodes[0], bound):
                yield from self._match_each(patterns[1:], nodes[1:], extended)
        elif len(patterns) == len(nodes):
            yield bound

    def _divide(self, product: Product, pattern: Product, bound: Bound) -> Iterator[tuple[Bound, Product]]:
        """Each way to find the factors of `pattern` in `product`, and what is then left."""
        product = product.times(Product(1 / pattern.scale))
        if not product.is_moderate:
            return
        if not pattern.factors:
            yield bound, product
            return

        def is_open(index: int) -> tuple[bool, bool]:
            key = identity(pattern.factors[index].expr)
            return key in self._variables, key not in bound

        # A bare variable matches anything, so it goes last, when the others may have bound it.
        index = min(range(len(pattern.factors)), key=is_open)
        (wanted, divides), others = pattern.factors[index], Product(1.0, pattern.without(index).factors)
        key = identity(wanted)
        if key in bound:  # perhaps to a product, whose factors are among the others here
            value = Product.of(bound[key])
            if (rest := _cancel(product, value.inverse() if divides else value)) is not None:
                yield from self._divide(rest, others, bound)
        elif key in self._variables and not others.factors:
            if product.factors:
                value = product.inverse() if divides else product
                yield {**bound, key: value.to_ir(dtype_of(wanted))}, Product()
        else:
            for place, factor in enumerate(product.factors):
                if factor.divides == divides:
                    for extended in self._match(wanted, factor.expr, bound):
                        yield from self._divide(product.without(place), others, extended)


def _cancel(product: Product, part: Product) -> Product | None:
    def is_same(a: Factor, b: Factor) -> bool:
        return a.divides == b.divides and _is_same_value(a.expr, b.expr)

    for wanted in part.factors:
        place = next((i for i, factor in enumerate(product.factors) if is_same(wanted, factor)), None)
        if place is None:
            return None
        product = product.without(place)
    return product.times(Product(1 / part.scale))


def _is_same_value(a: ir.Expr, b: ir.Expr) -> bool:
    return bool(tvm_ffi.structural_equal(a, b)) and not effects_in(a)


def _operands(expr: ir.Expr) -> list[ir.Expr]:
    if isinstance(expr, ir.Call):
        return list(expr.args)
    if isinstance(expr, tirx.Cast):
        return [expr.value]
    return [getattr(expr, name) for name in _OPERAND_FIELDS if hasattr(type(expr), name)]
