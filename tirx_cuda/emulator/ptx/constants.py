"""Constant expressions, and the bits that a constant stands for (PTX ISA 4.5)."""

import operator
import struct
from collections.abc import Callable
from typing import Any

from tirx_cuda.emulator.ptx.syntax import TYPE_BITS, Number
from tirx_cuda.emulator.ptx.tokens import Tokens


def _number(value: int | float, unsigned: bool = False) -> Number:
    """An integer wraps to a .u64 or an .s64."""
    if isinstance(value, float):
        return Number(value)
    least = 0 if unsigned else -(2**63)
    return Number((value - least) % 2**64 + least, unsigned=unsigned)


def _usual(meaning: Callable[[Any, Any], Any]) -> Callable[[Number, Number], Number]:
    """Both operands are unsigned if either is, and so is the result, unless it is a truth value."""

    def apply(a: Number, b: Number) -> Number:
        unsigned = a.unsigned or b.unsigned
        result = meaning(_number(a.value, unsigned).value, _number(b.value, unsigned).value)
        return _number(result, unsigned and not isinstance(result, bool))

    return apply


def _shift(meaning: Callable[[Any, Any], Any]) -> Callable[[Number, Number], Number]:
    return lambda a, b: _number(meaning(a.value, _as_unsigned(b) & 63), a.unsigned)


def _divide(a: Any, b: Any) -> Any:
    return a / b if isinstance(a + b, float) else abs(a) // abs(b) * (-1 if a * b < 0 else 1)


def _as_unsigned(number: Number) -> int:
    if not isinstance(number.value, int):
        raise TypeError("it needs an integer")
    return number.value % 2**64


# From the loosest binding to the tightest.
_LEVELS: list[dict[str, Callable[[Number, Number], Number]]] = [
    {"||": _usual(lambda a, b: bool(a or b))},
    {"&&": _usual(lambda a, b: bool(a and b))},
    {"|": _usual(operator.or_)},
    {"^": _usual(operator.xor)},
    {"&": _usual(operator.and_)},
    {"==": _usual(operator.eq), "!=": _usual(operator.ne)},
    {
        "<": _usual(operator.lt),
        ">": _usual(operator.gt),
        "<=": _usual(operator.le),
        ">=": _usual(operator.ge),
    },
    {"<<": _shift(operator.lshift), ">>": _shift(operator.rshift)},
    {"+": _usual(operator.add), "-": _usual(operator.sub)},
    {
        "*": _usual(operator.mul),
        "/": _usual(_divide),
        "%": lambda a, b: _number(_as_unsigned(a) % _as_unsigned(b)),
    },
]
_BINARY = {
    sign: (level, meaning) for level, signs in enumerate(_LEVELS, 1) for sign, meaning in signs.items()
}
_UNARY: dict[str, Callable[[Number], Number]] = {
    "+": lambda a: a,
    "-": lambda a: _number(-a.value, a.unsigned),
    "!": lambda a: _number(not a.value),
    "~": lambda a: _number(~_as_unsigned(a), unsigned=True),
}


def constant(tokens: Tokens) -> Number:
    """Take a constant expression."""
    value = _operation(tokens, 0)
    if not tokens.accept("?"):
        return value
    with tokens.nested():
        if_true = constant(tokens)
        tokens.expect(":")
        return _apply(tokens, _usual(lambda a, b: a if value.value else b), if_true, constant(tokens))


def _operation(tokens: Tokens, above: int) -> Number:
    left = _factor(tokens)
    while tokens.peek() in _BINARY and _BINARY[tokens.peek()][0] > above:
        level, meaning = _BINARY[tokens.take()]
        left = _apply(tokens, meaning, left, _operation(tokens, level))
    return left


def _factor(tokens: Tokens) -> Number:
    if tokens.peek() != "(" and tokens.peek() not in _UNARY:
        return tokens.literal()
    with tokens.nested():
        if (sign := tokens.take()) in _UNARY:
            number = _factor(tokens)
            if sign == "-" and number.float_bits:
                return Number(int(number.value) ^ 1 << number.float_bits - 1, number.float_bits)
            return _apply(tokens, _UNARY[sign], number)
        if tokens.peek() in (".s64", ".u64"):
            unsigned = tokens.take() == ".u64"
            tokens.expect(")")
            return _number(tokens.whole(_factor(tokens)), unsigned)
        inner = constant(tokens)
        tokens.expect(")")
        return inner


def _apply(tokens: Tokens, meaning: Callable[..., Number], *numbers: Number) -> Number:
    if any(number.float_bits for number in numbers):
        raise tokens.error("an exact floating-point constant cannot be part of an expression")
    try:
        return meaning(*numbers)
    except (ArithmeticError, TypeError) as error:
        raise tokens.error(f"bad constant expression ({error})") from None


def number_bits(number: Number, type_: str) -> int | None:
    """The bit pattern of a constant as an operand of `type_`, or None if it cannot be one."""
    bits, value = TYPE_BITS[type_], number.value
    if type_ == "pred":
        return int(value != 0)
    if number.float_bits == bits:
        return int(value)
    if isinstance(value, int) and not number.float_bits:
        return value % (1 << bits) if type_ not in ("f32", "f64") else _float_bits(value, bits)
    if type_ not in ("f32", "f64", "b32", "b64"):
        return None
    if number.float_bits:
        layout = "<f" if number.float_bits == 32 else "<d"
        (value,) = struct.unpack(layout, int(value).to_bytes(number.float_bits // 8, "little"))
    return _float_bits(value, bits)


def _float_bits(value: float, bits: int) -> int:
    try:
        return int.from_bytes(struct.pack("<f" if bits == 32 else "<d", value), "little")
    except (OverflowError, struct.error):
        return 0xFF800000 if value < 0 else 0x7F800000
