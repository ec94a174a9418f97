"""Elementwise maths."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar

from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.arguments import as_number, factor, integer, number
from tirx_cuda.frontends.tensor.elementwise import Elementwise, Operand
from tirx_cuda.frontends.tensor.promotion import Fixed, converted
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, NARROW, computed_in
from tirx_cuda.graph.node import Node

M = TypeVar("M", bound="Maths")

ZERO, ONE = Fixed(0), Fixed(1)

_COMPILED_EXPONENTS = (2, 3, -1, -2, 0.5, -0.5)
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}


def _function(op: str) -> Callable[[M], M]:
    return lambda self: self._apply(op, self, kind="float")


def _rounding(op: str) -> Callable[[M], M]:
    return lambda self: self._apply(op, self) if self.is_floating_point() else self._new(self._node)


def _binary(op: str, kind: Any = "exact", swaps: builtins.bool = False) -> Callable[[M, Operand], M]:
    def method(self: M, other: Operand) -> M:
        is_bool = self._dtype == "bool" and self._common(other) == "bool"
        name = _ON_BOOLS.get(op, op) if is_bool else op
        return self._apply(name, *((other, self) if swaps else (self, other)), kind=kind)

    return method


def _scaling(method: Callable[[M, Operand], M]) -> Callable[[M, Operand], M]:
    """For an op that takes a number in float32, and must take a tensor with no dimensions so too."""

    def scaling(self: M, other: Operand) -> M:
        other = other if isinstance(other, Fixed) or as_number(other) is not None else self._lift(other)
        is_wider = isinstance(other, Maths) and other._dtype != self._dtype
        return (
            self._in_float32(method, other) if is_wider and self._is_scaled_by(other) else method(self, other)
        )

    return scaling


def _logical(op: str) -> Callable[[M, Operand], M]:
    return lambda self, other: self._new(
        build.elementwise(op, self._as(self, "bool"), self._as(other, "bool"))
    )


def _swapped(name: str) -> Callable[[M, Operand], M]:
    return lambda self, other: getattr(self._beside(other), name)(self)


class Maths(Elementwise):
    __slots__ = ()

    exp, exp2, expm1 = _function("exp"), _function("exp2"), _function("expm1")
    log, log2, log10, log1p = _function("log"), _function("log2"), _function("log10"), _function("log1p")
    sin, cos, tan = _function("sin"), _function("cos"), _function("tan")
    asin, acos, atan = _function("asin"), _function("acos"), _function("atan")
    sinh, cosh, tanh = _function("sinh"), _function("cosh"), _function("tanh")
    sqrt, rsqrt, erf, sigmoid = _function("sqrt"), _function("rsqrt"), _function("erf"), _function("sigmoid")
    floor, ceil, trunc = _rounding("floor"), _rounding("ceil"), _rounding("trunc")

    __add__ = __radd__ = _binary("add", "arithmetic")
    __sub__ = _binary("sub", "arithmetic")
    mul = __mul__ = _scaling(_binary("mul", "arithmetic"))
    __rmul__ = _binary("mul", "arithmetic")
    true_divide = __truediv__ = _scaling(_binary("div", "float"))
    __rsub__, __rtruediv__ = _binary("sub", "arithmetic", swaps=True), _binary("div", "float", swaps=True)
    maximum, minimum, atan2 = _binary("maximum"), _binary("minimum"), _binary("atan2", "float")

    eq = __eq__ = _binary("eq")  # type: ignore[assignment]
    ne = __ne__ = _binary("ne")  # type: ignore[assignment]
    lt = __lt__ = _binary("lt")
    le = __le__ = _binary("le")
    gt = __gt__ = _binary("lt", swaps=True)
    ge = __ge__ = _binary("le", swaps=True)
    __hash__ = Elementwise.__hash__

    bitwise_and = __and__ = __rand__ = _binary("and")
    bitwise_or = __or__ = __ror__ = _binary("or")
    bitwise_xor = __xor__ = __rxor__ = _binary("xor")
    bitwise_left_shift = __lshift__ = _binary("shift_left")
    bitwise_right_shift = __rshift__ = _binary("shift_right")
    __rlshift__, __rrshift__ = _binary("shift_left", swaps=True), _binary("shift_right", swaps=True)
    logical_and, logical_or, logical_xor = _logical("and"), _logical("or"), _logical("xor")
    __rfloordiv__, __rmod__, __rpow__ = _swapped("floor_divide"), _swapped("remainder"), _swapped("pow")

    def add(self, other: Operand, *, alpha: float = 1) -> Self:
        return self + other if number("alpha", alpha) == 1 else self._scaled("add", other, alpha)

    def sub(self, other: Operand, *, alpha: float = 1) -> Self:
        return self - other if number("alpha", alpha) == 1 else self._scaled("sub", other, alpha)

    def _scaled(self, op: str, other: Operand, alpha: float) -> Self:
        """Adds or subtracts `alpha * other`, and rounds a narrow float once."""
        dtype = self._common(other)
        operands = (self, other, factor("alpha", alpha, dtype))
        held = [
            computed_in(dtype) if as_number(x) is not None and not self._is_on_host else dtype
            for x in operands
        ]
        a, b, scale = (
            self._holding(self._as(*pair)).to(computed_in(dtype)) for pair in zip(operands, held, strict=True)
        )
        return (a + b * scale if op == "add" else a - b * scale).to(dtype)

    def round(self, *, decimals: int = 0) -> Self:
        """Halves go to the even neighbour."""
        if not integer(decimals):
            return _rounding("round")(self)
        if not self.is_floating_point():
            raise GraphError(f"rounding to decimals needs floats, not {self._dtype}")
        wide, scale = self._widened(), 10.0 ** abs(decimals)
        rounded = (wide * scale).round() / scale if decimals > 0 else (wide / scale).round() * scale
        return rounded.to(self._dtype)

    def neg(self) -> Self:
        return self._apply("neg", self)

    def abs(self) -> Self:
        return self._apply("abs", self)

    def bitwise_not(self) -> Self:
        return self._apply("not", self)

    __neg__, __abs__, __invert__ = neg, abs, bitwise_not

    def __pos__(self) -> Self:
        return self

    def logical_not(self) -> Self:
        return ~self.to("bool")

    def reciprocal(self) -> Self:
        return self._apply("div", ONE, self, kind="float")

    def square(self) -> Self:
        return self.pow(2)

    def sign(self) -> Self:
        """Of NaN it is 0, as in torch."""
        above, below = (self > ZERO).to(self._dtype), (self < ZERO).to(self._dtype)
        return above if self._dtype == "bool" else above - below

    def isnan(self) -> Self:
        return self.ne(self)

    def isinf(self) -> Self:
        return self._widened().abs().eq(Fixed(math.inf))

    def isfinite(self) -> Self:
        return self._widened().abs() < Fixed(math.inf)

    def where(self, condition: Operand, other: Operand) -> Self:
        """This where `condition` holds, and `other` elsewhere."""
        return self._lift(condition)._select(self, other)

    def masked_fill(self, mask: Operand, value: Operand) -> Self:
        return self._new(
            build.elementwise("where", self._lift(mask)._node, self._as(value, self._dtype), self._node)
        )

    def clamp(self, min: Operand = None, max: Operand = None) -> Self:
        if min is None and max is None:
            raise GraphError("clamp needs a min or a max")
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    clip = clamp

    def clamp_min(self, min: Operand) -> Self:
        return self.maximum(min)

    def clamp_max(self, max: Operand) -> Self:
        return self.minimum(max)

    def pow(self, exponent: Operand) -> Self:
        """A few small exponents are compiled in, as products and roots."""
        dtype, value = self._common(exponent), self._operand(exponent)
        known = None if isinstance(value, Node) else value.value if isinstance(value, Fixed) else value
        if dtype not in FLOATS and (known is None or known < 0):
            raise GraphError(
                "an integer's exponent must be a number that is not negative; cast it to a float"
            )
        if known in (0, 1):
            ones = build.full(self._layout.shape, build.const(1, dtype))
            return self._new(self._as(self, dtype) if known else ones)
        x = self.to(dtype) if known == 2 else self.to(dtype).to(computed_in(dtype))
        if known is None or (dtype in FLOATS and known not in _COMPILED_EXPONENTS):
            wide = self._new(self._as(exponent, dtype))
            return self._apply("pow", x, wide.to(x._dtype)).to(dtype)
        if known in (0.5, -0.5):
            return (x.sqrt() if known > 0 else x.rsqrt()).to(dtype)
        power = x
        for bit in f"{int(builtins.abs(known)):b}"[1:]:  # by repeated squaring
            power = power * power * x if bit == "1" else power * power
        return (power.reciprocal() if known < 0 else power).to(dtype)

    __pow__ = pow

    def div(self, other: Operand, *, rounding_mode: Literal["trunc", "floor"] | None = None) -> Self:
        if rounding_mode not in (None, "trunc", "floor"):
            raise GraphError(f"rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}")
        if rounding_mode != "trunc":
            return self.floor_divide(other) if rounding_mode else self / other
        if self._is_scaled_by(other):
            return self._in_float32(lambda a, b: (a / b).trunc(), other)
        is_float = self._common(other) in FLOATS
        return (self / other).trunc() if is_float else self._apply("quotient", *self._division(other))

    def fmod(self, other: Operand) -> Self:
        return self._apply("fmod", *self._division(other))

    def remainder(self, other: Operand) -> Self:
        """It has the divisor's sign."""
        a, b = self._division(other)
        rest = a._apply("fmod", a, b)
        return _signs_differ(rest, b)._select(rest + b, rest)

    def floor_divide(self, other: Operand) -> Self:
        if self._is_scaled_by(other):
            return self._in_float32(Maths.floor_divide, other)
        a, b = self._division(other)
        if not a.is_floating_point():
            return a._apply("quotient", a, b) - _signs_differ(a._apply("fmod", a, b), b).to(a._dtype)
        dtype, a, b = a._dtype, a._widened(), b._widened()
        rest = a._apply("fmod", a, b)  # exact, so the quotient below is within rounding of a whole number
        quotient = ((a - rest) / b - _signs_differ(rest, b).to(a._dtype)).round()
        return b.eq(ZERO)._select(a / b, quotient).to(dtype)

    __mod__, __floordiv__ = remainder, floor_divide

    def _is_scaled_by(self, other: Operand) -> builtins.bool:
        """Whether this is a narrow float and that a scalar, which eager does not round to scale by."""
        is_scalar = isinstance(other, Fixed) or not getattr(other, "shape", isinstance(other, list | tuple))
        return self._dtype in NARROW and is_scalar and self._common(other) == self._dtype

    def _in_float32(self, method: Callable[[Any, Any], Any], other: Operand) -> Self:
        return method(self._widened(), self._holding(self._as(other, "float32"))).to(self._dtype)  # type: ignore[no-any-return]

    def _division(self, other: Operand) -> tuple[Self, Self]:
        """Both in their common dtype, with an integer divisor checked."""
        b = self._beside(other)
        a = self.to(b._dtype)
        if a.is_floating_point():
            return a, b
        if isinstance(other, int) and converted(other, a._dtype).data == 0:
            raise GraphError("integer division by zero")
        return a, b._checked(b.ne(ZERO), 1, "integer division by zero")


def _signs_differ(rest: M, divisor: M) -> M:
    return rest.ne(ZERO) & (rest < ZERO).ne(divisor < ZERO)
