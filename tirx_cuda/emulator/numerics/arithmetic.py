"""Correctly rounded arithmetic in every format and rounding mode.

`compute` returns a value that `Format.encode` then rounds. For formats of up to 24 bits that value
is a wider float which is either exact or cannot round differently from the exact result. For f64 it
is already the final result.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.numerics.formats import F32, F64, Format

_PLAIN: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "fma": lambda a, b, c: a * b + c,
}


def compute(name: str, format: Format, rounding: str, *values: Array) -> Array:
    """`name` (add, sub, mul, div, rcp, sqrt or fma) of decoded `values`."""
    if rounding == "rm" and name in ("add", "sub", "fma"):
        # By symmetry, which also gives x - x its negative zero.
        negated = [value if name == "fma" and i == 0 else -value for i, value in enumerate(values)]
        return -compute(name, format, "rp", *negated)
    if rounding == "rn" and name != "fma":
        # float32 has more than twice the bits of f16 and bf16, so rounding twice does no harm.
        return np.asarray(_PLAIN[name](*values))
    if rounding == "rn" and format is F32 and (product := _short_product(*values[:2])) is not None:
        return np.asarray(product + values[2])
    if format is F64:
        return _double(name, rounding, np.broadcast_arrays(*values))
    wide = [value.astype(np.float64) for value in values]
    if name == "fma":
        return _sticky_sum(wide[0] * wide[1], wide[2])
    if name in ("add", "sub"):
        return _sticky_sum(wide[0], wide[1] if name == "add" else -wide[1])
    return np.asarray(_PLAIN[name](*wide))


def _short_product(a: Array, b: Array) -> Array | None:
    """`a * b` if float32 holds it exactly because each factor has 12 bits, as widened halves do."""
    words = [factor.view(np.uint32) for factor in (a, b)]
    if (words[0].item(0) | words[1].item(0)) & 0xFFF:
        return None
    if any(np.bitwise_or.reduce(each, axis=None) & 0xFFF for each in words):
        return None
    with np.errstate(over="raise", under="raise"), suppress(FloatingPointError):
        return np.asarray(a * b)
    return None


def from_integer(values: Array, format: Format, rounding: str) -> Array:
    """Integers as floats that are ready for `format.encode`."""
    if values.itemsize < 8:
        return values.astype(np.float64)
    low = values & 0xFFFFFFFF
    total, error = _two_sum((values - low).astype(np.float64), low.astype(np.float64))
    return _directed(total, error, rounding) if format is F64 else _to_odd(total, error)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _to_odd(rounded: Array, error: Array) -> Array:
    """Round to odd: the last bit records that something was lost, so a second rounding is right."""
    move = (np.abs(error) > 0) & ((rounded.view(np.uint64) & 1) == 0)
    return np.where(move, np.nextafter(rounded, np.copysign(np.inf, error)), rounded)


def _sticky_sum(a: Array, b: Array) -> Array:
    total: Array = a + b
    # Only a sum that landed exactly on a float32 number or tie can be rounded wrongly later.
    doubtful = (total.view(np.uint64) & (1 << 28) - 1) == 0
    doubtful &= (total - a != b) | (total - b != a)
    return _to_odd(*_two_sum(a, b)) if doubtful.any() else total


def _directed(nearest: Array, error: Array, rounding: str) -> Array:
    """From a result rounded to nearest and the sign of its error, the result in another mode."""
    if rounding == "rn":
        return nearest
    direction = np.copysign(np.inf, -nearest if rounding == "rz" else 1 if rounding == "rp" else -1)
    return np.where(np.sign(error) == np.sign(direction), np.nextafter(nearest, direction), nearest)


def _double(name: str, rounding: str, values: tuple[Array, ...]) -> Array:
    result = np.array(_PLAIN[name](*values))
    hard = np.logical_and.reduce([np.isfinite(value) for value in values])
    if name == "fma":
        a, b, c = values
        result = np.where(np.isfinite(a) & np.isfinite(b) & np.isinf(c), c, result)
        hard &= (a != 0) & (b != 0)
        if rounding == "rn":
            moderate = hard & np.logical_and.reduce([np.abs(np.frexp(value)[1]) < 400 for value in values])
            result = np.where(moderate, _moderate_fma(a, b, c), result)
            hard &= ~moderate
    elif name in ("div", "rcp", "sqrt"):
        hard &= values[-1] > 0 if name == "sqrt" else values[-1] != 0

    error = np.zeros_like(result)
    for at in zip(*np.nonzero(hard), strict=True):
        result[at], error[at] = _by_fractions(
            name, float(result[at]), [Fraction(value[at]) for value in values]
        )
    return _directed(result, error, rounding)


def _moderate_fma(a: Array, b: Array, c: Array) -> Array:
    """fma where nothing overflows or underflows (Boldo and Melquiond, 2008)."""

    def halves(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    product = a * b
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = _two_sum(c, product)
    return total + _to_odd(*_two_sum(total_error, product_error))


def _by_fractions(name: str, estimate: float, values: list[Fraction]) -> tuple[float, int]:
    """The result rounded to nearest, and the sign of what that lost."""
    if name == "sqrt":
        nearest, lost = estimate, values[0] - Fraction(estimate) ** 2
    elif (exact := _PLAIN[name](*values)) == 0:
        return (estimate if estimate == 0 else 0.0), 0
    else:
        try:
            nearest = float(exact)
        except OverflowError:
            return (math.inf, -1) if exact > 0 else (-math.inf, 1)
        lost = exact - Fraction(nearest)
    return nearest, (lost > 0) - (lost < 0)
