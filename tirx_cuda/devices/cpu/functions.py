"""Functions of float32 vectors, since LLVM would call libm for each lane. Each is within about 3 ulp.

The rough ones are for results that are rounded to a narrow float, and have relative errors below 1e-5.
The polynomials are weighted minimax fits, lowest power first. An argument must be a variable.
"""

import math
import operator
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import bitcast, cast, number
from tirx_cuda.devices.cpu.lanes import let, llvm
from tirx_cuda.tile.language import Expr

# exp(r), for |r| <= ln(2) / 2
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.041668277, 0.008368687, 0.0013819825)
# (2**r - 1) / r, for |r| <= 1 / 2
_EXP2M1 = (0.6931472, 0.24022649, 0.055503674, 0.009618309, 0.0013387388, 0.0001538284)
# log2(erfc(x)) / x, for 0 <= x <= 4, weighted by its effect on erf
_LOG_ERFC = (
    -1.627907, -0.9184471, -0.14828506, 0.02767164, 0.00014088482, -0.0022978885, 0.00084552815,
    -0.0001483765, 1.0698933e-05,
)  # fmt: skip
# (log(1 + f) - f) / f**2, for |f| <= 1 / 3
_LOG = (
    -0.5, 0.33333215, -0.24999802, 0.20010445, -0.16680317, 0.1400534, -0.12186468, 0.13986707, -0.12882605,
)  # fmt: skip
# 2**r, for |r| <= 1 / 2
_ROUGH_EXP2 = (1.0, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406)
# erfc(x)**(-1 / 16), for x >= 0: the form of Abramowitz and Stegun's 7.1.28, fitted to favour the tail
_ROOT_OF_ERFC = (1.0, 0.07051772, 0.042325456, 0.009158743, 0.0002745223, 0.00021712352, 5.3527874e-05)

_LN2, _LOG2E = math.log(2), math.log2(math.e)
_LN2_HIGH = 0.693359375  # 9 bits, so that its product with an exponent is exact
_FRACTION_BITS, _BIAS = 23, 127
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # adding it leaves the nearest integer in the low bits
_HEADROOM = 32  # powers of two below the least normal number
_TWO_THIRDS = 0x3F2AAAAB


def _fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return llvm("fmuladd", a, *(number(x, a) if isinstance(x, float) else x for x in (b, c)))


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = number(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(x, total, coefficient)
    return total


def at_most(x: Expr, limit: float) -> Expr:
    """NaN stays NaN."""
    return let(T.Select(tirx.LT(number(limit, x), x), number(limit, x), x))


def _at_least(x: Expr, limit: float) -> Expr:
    return let(T.Select(tirx.LT(x, number(limit, x)), number(limit, x), x))


def _nearest(x: Expr, factor: float, offset: int) -> tuple[Expr, Expr]:
    """The integer n nearest to `x * factor`; and a word whose low bits are `n + offset`."""
    shifted = let(_fma(x, factor, _ROUNDER + offset))
    return let(shifted - number(_ROUNDER + offset, x)), bitcast("uint32", shifted)


def _power_of_two(biased: Expr) -> Expr:
    return bitcast("float32", biased << number(_FRACTION_BITS, biased))


def _scaled(x: Expr, twice_biased: Expr) -> Expr:
    """By two factors, so that it overflows and underflows as it should. The lowest exponent gives 0."""
    half = let(twice_biased >> number(1, twice_biased))
    return x * _power_of_two(half) * _power_of_two(twice_biased - half)


def _exp2m1(x: Expr) -> Expr:
    """2**x - 1, for -126 <= x <= 0."""
    whole, biased = _nearest(x, 1.0, _BIAS)
    rest, scale = let(x - whole), let(_power_of_two(biased))
    return let(_fma(scale, rest * _polynomial(_EXP2M1, rest), scale - number(1.0, x)))


def _reduced(x: Expr, whole: Expr) -> Expr:
    """x - whole * ln(2)"""
    return let(_fma(whole, _LN2_HIGH - _LN2, _fma(whole, -_LN2_HIGH, x)))


def exp(x: Expr) -> Expr:
    x = at_most(_at_least(x, -2 * _BIAS * _LN2), 89.0)
    whole, exponent = _nearest(x, _LOG2E, 2 * _BIAS)
    return _scaled(_polynomial(_EXP, _reduced(x, whole)), exponent)


def exp_up_to_one(x: Expr) -> Expr:
    """For x <= 0. The polynomial carries a part of the scale, so that one factor reaches the subnormals."""
    x = _at_least(x, -(_BIAS + _HEADROOM) * _LN2)
    whole, exponent = _nearest(x, _LOG2E, _BIAS + _HEADROOM)
    return _polynomial([c * 2.0**-_HEADROOM for c in _EXP], _reduced(x, whole)) * _power_of_two(exponent)


def exp2(x: Expr) -> Expr:
    x = at_most(_at_least(x, -2.0 * _BIAS), 129.0)
    whole, exponent = _nearest(x, 1.0, 2 * _BIAS)
    return _scaled(_polynomial((1.0, *_EXP2M1), let(x - whole)), exponent)


def sigmoid(x: Expr) -> Expr:
    one, power = number(1.0, x), let(exp_up_to_one(let(llvm("copysign", x, number(-1.0, x)))))
    return tirx.Div(T.Select(tirx.LT(x, number(0.0, x)), power, one), one + power)


def tanh(x: Expr) -> Expr:
    less_one = _exp2m1(let(at_most(let(llvm("fabs", x)), 10.0) * number(-2 * _LOG2E, x)))
    return llvm("copysign", tirx.Div(less_one, less_one + number(2.0, x)), x)


def erf(x: Expr) -> Expr:
    size = at_most(let(llvm("fabs", x)), 4.0)
    return llvm("copysign", _exp2m1(let(size * _polynomial(_LOG_ERFC, size))), x)


def _logarithm(x: Expr, join: Callable[[Expr, Expr], Expr]) -> Expr:
    """`join` takes e and log(m), where x = m * 2**e."""
    zero, is_tiny = number(0.0, x), tirx.LT(x, number(2.0 ** (1 - _BIAS), x))
    bits = let(bitcast("int32", T.Select(is_tiny, x * number(2.0**_FRACTION_BITS, x), x)))
    shift = number(_FRACTION_BITS, bits)
    exponent = let(bits - number(_TWO_THIRDS, bits) >> shift)
    rest = let(bitcast("float32", bits - (exponent << shift)) - number(1.0, x))
    whole = let(cast("float32", exponent) - T.Select(is_tiny, number(float(_FRACTION_BITS), x), zero))
    usual = join(whole, _fma(rest, rest * _polynomial(_LOG, rest), rest))
    unusual = T.Select(tirx.EQ(x, zero), number(-math.inf, x), number(math.nan, x))
    return T.Select(tirx.LT(zero, x), T.Select(tirx.LT(x, number(math.inf, x)), usual, x), unusual)


def log(x: Expr) -> Expr:
    return _logarithm(x, lambda whole, rest: _fma(whole, _LN2, rest))


def log2(x: Expr) -> Expr:
    return _logarithm(x, lambda whole, rest: _fma(let(rest), _LOG2E, whole))


def _rough_exp(x: Expr, headroom: int) -> tuple[Expr, Expr]:
    """Two factors of it."""
    whole, exponent = _nearest(x, _LOG2E, _BIAS + headroom)
    rest = let(_fma(x, _LOG2E, whole * number(-1.0, x)))
    return _polynomial([c * 2.0**-headroom for c in _ROUGH_EXP2], rest), _power_of_two(exponent)


def rough_exp_up_to_one(x: Expr) -> Expr:
    return operator.mul(*_rough_exp(_at_least(x, -(_BIAS + _HEADROOM) * _LN2), _HEADROOM))


def rough_sigmoid(x: Expr) -> Expr:
    """The exponent's limits make a factor of 0 and of infinity."""
    x = at_most(_at_least(let(x * number(-1.0, x)), -_BIAS * _LN2), (_BIAS + 1) * _LN2)
    return tirx.Div(number(1.0, x), _fma(*_rough_exp(x, 0), 1.0))


def rough_erf(x: Expr) -> Expr:
    """Only its absolute error is small, so it must be added to 1."""
    one, inverse = number(1.0, x), let(_polynomial(_ROOT_OF_ERFC, let(llvm("fabs", x))))
    for _ in range(4):
        inverse = let(inverse * inverse)
    return llvm("copysign", one - tirx.Div(one, inverse), x)


FUNCTIONS = {function.__name__: function for function in (exp, exp2, sigmoid, tanh, erf, log, log2)}
ROUGH_FUNCTIONS = FUNCTIONS | {"sigmoid": rough_sigmoid, "erf": rough_erf}
