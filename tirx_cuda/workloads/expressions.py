"""Arithmetic on axes, such as `hidden_size // 2`. It is exact, and never runs as Python."""

import ast
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from tirx_cuda.workloads.models import MOST_SIZE, FieldError

MOST_CHARACTERS = 256

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, *_OPERATORS)


def names(text: str) -> set[str]:
    """The axes that an expression reads."""
    return {node.id for node in ast.walk(_parse(text)) if isinstance(node, ast.Name)}


def evaluate(text: str, axes: Mapping[str, int]) -> int:
    """A size. `text` may also be the bare name of an axis, which need not be an identifier."""
    if text in axes:
        return axes[text]
    try:
        value = _value(_parse(text), axes)
    except ZeroDivisionError:
        raise FieldError(f"{text!r} divides by zero") from None
    except OverflowError:
        raise FieldError(f"{text!r} is out of range: sizes are real numbers under 2**63") from None
    if value.denominator != 1 or value < 0:
        raise FieldError(f"{text!r} gives {float(value):g}, but a size is a whole number, 0 or more")
    return int(value)


def _parse(text: str) -> ast.expr:
    if len(text) > MOST_CHARACTERS:
        raise FieldError(f"an expression may have at most {MOST_CHARACTERS} characters")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        for node in ast.walk(tree):
            is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
            if not (is_number or isinstance(node, _SYNTAX)):
                raise SyntaxError
    except (SyntaxError, ValueError, MemoryError):
        raise FieldError(f"{text!r} may use only numbers, axes, parentheses and + - * / // % **") from None
    return tree


def _value(node: ast.expr, axes: Mapping[str, int]) -> Fraction:
    match node:
        case ast.Name(name):
            result: Any = axes[name]
        case ast.Constant(int() | float() as number):
            result = Fraction(str(number)) if number <= MOST_SIZE else number  # 0.1 means a tenth
        case ast.UnaryOp(op, operand):
            result = _OPERATORS[type(op)](_value(operand, axes))
        case ast.BinOp(left, op, right):
            a, b = _value(left, axes), _value(right, axes)
            if isinstance(op, ast.Pow) and abs(b) > 64:  # refuse before computing it
                raise OverflowError
            result = _OPERATORS[type(op)](a, b)
    if isinstance(result, complex) or abs(result) > MOST_SIZE or Fraction(result).denominator > MOST_SIZE:
        raise OverflowError
    return Fraction(result)
