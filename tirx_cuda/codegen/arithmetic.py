"""A loop's elementwise steps in TIR. Operands may be scalars or vectors; a target adds its own functions."""

import abc
import functools
import math
import operator
from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import bitcast, cast, number, word_of
from tirx_cuda.graph.elements import ELEMENTS, FLOATS, NARROW, computed_in
from tirx_cuda.plan.loop import Step
from tirx_cuda.tile.language import Expr

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
# On LLVM, TVM's own NE is false of NaN.
_COMPARISONS = {"eq": tirx.EQ, "ne": lambda a, b: tirx.Not(tirx.EQ(a, b)), "lt": tirx.LT, "le": tirx.LE}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_LOGICAL = {"and": tirx.And, "or": tirx.Or, "xor": lambda a, b: tirx.NE(cast("uint8", a), cast("uint8", b))}


class Arithmetic(abc.ABC):
    """Operands must be variables, since an expression may use one several times."""

    @abc.abstractmethod
    def function(self, step: Step, operands: list[Expr]) -> Expr:
        """A float's `maximum`, `minimum`, `div` or `fmod`, or one of the functions of libm."""

    @abc.abstractmethod
    def encode(self, dtype: str, value: Expr) -> Expr:
        """The bits of a float32, rounded to a narrow float."""

    @abc.abstractmethod
    def decode(self, dtype: str, bits: Expr) -> Expr:
        """A narrow float's bits as a float32."""

    def round_to(self, dtype: str, value: Expr) -> Expr:
        return self.decode(dtype, self.encode(dtype, value))

    def widened(self, dtype: str, value: Expr) -> Expr:
        """An integer, in a type where a sum, difference or product of two has well-defined low bits."""
        return cast("uint64" if ELEMENTS[dtype].bits == 64 else "uint32", value)

    def to_bits(self, dtype: str, value: Expr) -> Expr:
        """As memory holds it."""
        if dtype in NARROW:
            return self.encode(dtype, value)
        return cast("uint8", value) if dtype == "bool" else bitcast(word_of(dtype), value)

    def from_bits(self, dtype: str, bits: Expr) -> Expr:
        if dtype in NARROW:
            return self.decode(dtype, bits)
        return tirx.NE(bits, number(0, bits)) if dtype == "bool" else bitcast(dtype, bits)

    def apply(self, step: Step, dtypes: list[str], operands: list[Expr]) -> Expr:
        """`dtypes` are those of the operands' steps."""
        op, a, kind = step.op, operands[0], computed_in(dtypes[-1])
        if op == "where":
            return T.Select(*operands)
        if op == "round_to":
            return self.round_to(step.dtype, a)
        if op == "bitcast":
            return self.from_bits(step.dtype, self.to_bits(dtypes[0], a))
        if op == "cast":
            return _converted(a, kind, step.dtype)
        if op in _COMPARISONS:
            return _COMPARISONS[op](*(cast("uint8", x) if kind == "bool" else x for x in operands))
        if kind == "bool":
            return tirx.Not(a) if op == "not" else _LOGICAL[op](*operands)
        if kind not in FLOATS:
            return _integer(op, kind, operands, functools.partial(self.widened, kind))
        if op in ("neg", "abs"):  # on the sign bit, since TVM would subtract from zero
            bits = bitcast(word_of(kind), a)
            sign = 1 << ELEMENTS[kind].bits - 1
            return bitcast(kind, bits ^ number(sign, bits) if op == "neg" else bits & number(sign - 1, bits))
        return _ARITHMETIC[op](*operands) if op in _ARITHMETIC else self.function(step, operands)


def encode_e8m0(value: Expr) -> Expr:
    """The exponent of the nearest power of two, as `elements.convert` finds it."""
    bits = bitcast("uint32", value)
    size = bits & number(0x7FFFFFFF, bits)
    half = T.Select(tirx.LT(size, number(0x800000, bits)), number(0x3FFFFF, bits), number(0x400000, bits))
    return cast("uint8", tirx.Min((size + half) >> number(23, bits), number(255, bits)))


def decode_e8m0(code: Expr) -> Expr:
    code = cast("uint32", code)
    value = bitcast("float32", tirx.Max(code << number(23, code), number(0x400000, code)))
    return T.Select(tirx.EQ(code, number(255, code)), number(math.nan, value), value)


def _converted(value: Expr, source: str, dtype: str) -> Expr:
    if dtype == "bool":
        return tirx.Not(tirx.EQ(value, number(0, value)))  # true of NaN
    if source in FLOATS and dtype not in (*FLOATS, "int32", "uint64"):
        value = cast("int64", value)  # so that it wraps, as in torch
    return cast(dtype, cast("uint8", value) if source == "bool" else value)


def _integer(op: str, dtype: str, operands: list[Expr], widened: Callable[[Expr], Expr]) -> Expr:
    """C++ and LLVM leave signed overflow and long shifts undefined, and x86 traps on INT_MIN / -1."""
    a, b = operands[0], operands[-1]
    word, bits = "uint64" if ELEMENTS[dtype].bits == 64 else "uint32", ELEMENTS[dtype].bits
    zero, is_signed = number(0, a), ELEMENTS[dtype].kind == "int"

    def wrapping(function: Callable[..., Expr], *values: Expr) -> Expr:
        return cast(dtype, function(*map(widened, values)))

    if op in _ARITHMETIC or op in _BITWISE:
        return wrapping((_ARITHMETIC | _BITWISE)[op], a, b)
    if op in ("maximum", "minimum"):
        return T.Select(tirx.LT(a, b), *((b, a) if op == "maximum" else (a, b)))
    if op == "not":
        return wrapping(operator.invert, a)
    negated = wrapping(operator.sub, zero, a)
    if op in ("neg", "abs"):
        return negated if op == "neg" else T.Select(tirx.LT(a, zero), negated, a)
    if op in ("quotient", "fmod"):
        divide = tirx.Div if op == "quotient" else tirx.Mod
        if not is_signed:
            return divide(a, b)
        is_minus_one = tirx.EQ(b, number(-1, b))
        result = divide(a, T.Select(is_minus_one, number(1, b), b))
        return T.Select(is_minus_one, negated, result) if op == "quotient" else result
    count, last = cast(word, b), number(bits - 1, cast(word, b))
    is_inside, count = tirx.LE(count, last), tirx.min(count, last)
    if op == "shift_right" and is_signed:
        return cast(dtype, cast(word[1:], a) >> cast(word[1:], count))
    shifted = cast(word, a) << count if op == "shift_left" else cast(word, a) >> count
    return T.Select(is_inside, cast(dtype, shifted), zero)
