"""Approximate floating-point instructions (PTX ISA 9.7.3, 9.7.4.9 and 9.7.4.10).

The hardware's bits are not published, so each result errs by nearly all that the ISA allows. A bit of the
true value decides the direction, so equal operands give equal results, and errors have no bias. The ISA's
tables of exact cases hold: zeros, infinities and NaN. So does an exact power of two, as on the hardware.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tirx_cuda.emulator.isa.floating import BFLOATS, HALVES, decoder, format_of
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Run
from tirx_cuda.emulator.numerics.arrays import Array, pack, unpack
from tirx_cuda.emulator.numerics.formats import F32, F64, Format

_F32_ULP = 1 << F64.mantissa_bits - F32.mantissa_bits  # in the bits of a float64


def _quotient(a: Array, b: Array) -> Any:
    """A GPU multiplies by a rounded reciprocal, so it misses some exact quotients, such as 41 / 41."""
    quotient = a / b
    fraction, exponent = np.frexp(b)
    product = np.ldexp(a * (1 / fraction).astype(np.float32), -exponent).astype(np.float32)
    return np.where(quotient == quotient.astype(np.float32), product, quotient)


def _fast_quotient(a: Array, b: Array) -> Any:
    """The reciprocal of a divisor above 2**126 is flushed to zero."""
    return np.where(np.abs(b) > 2.0**126, a * (0 / b), _quotient(a, b))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _angle_error(x: Array, y: Array) -> Any:
    """Past 100 pi the ISA promises nothing, and the error grows with the angle."""
    return np.where(x <= 2 * math.pi, 2**-20.5, 2**-14.7 * np.maximum(1, x / (100 * math.pi)))


# The ISA's bounds on the absolute error, from the magnitudes of the operand and of the true result.
_ERRORS: dict[str, Callable[[Array, Array], Any]] = {
    "sqrt.f32": lambda x, y: y * 2**-23,
    "rsqrt.f32": lambda x, y: y * 2**-22.9,
    "lg2.f32": lambda x, y: np.maximum(y, 1) * (y % 1 != 0) * 2**-22,
    "sin.f32": _angle_error,
    "cos.f32": _angle_error,
    "tanh.f32": lambda x, y: y * (x >= 2.0**-126) * 2**-11,  # a subnormal operand passes through
    "tanh.f16": lambda x, y: np.minimum(y * 2**-10, 2**-10.987),  # a small result keeps its leading digits
    "tanh.bf16": lambda x, y: np.minimum(y * 2**-7, 2**-8),
    "ex2.f16": lambda x, y: y * 2**-9.9,
    "ex2.bf16": lambda x, y: y * 2**-7,
}


def _off_by_ulps(true: Array, ulps: float) -> Array:
    """Bits of the farthest float32 within `ulps` of each float64, for at most 2 ulps.

    Only the low bits change, so no result leaves its binade. Attention spends its time here.
    """
    bits, reach = true.view(np.int64), int(ulps * _F32_ULP)
    moved = bits & 2 * _F32_ULP  # set in those that move towards zero
    moved >>= _F32_ULP.bit_length()
    moved *= _F32_ULP - 1 - 2 * reach
    moved += reach
    moved *= (bits & _F32_ULP - 1) != 0
    moved += bits
    moved &= -_F32_ULP
    return F32.encode(moved.view(np.float64))


def _off_by(true: Array, error: Array, format: Format, largest: float) -> Array:
    """Bits of the farthest number of the same sign within `error` of each float64, or else the nearest."""
    size, bits = np.abs(true), true.view(np.int64)
    error = np.where(bits << 12 == 0, 0, error)  # zeros, infinities and powers of two
    direction = 1 - (bits >> 21 & 2)  # this bit is below a float32's, and above those in which libms differ
    code = format.encode(np.clip(size + direction * error, 0, largest))
    code = np.where(np.abs(format.decode(code) - size) > error, (code - direction).astype(code.dtype), code)
    nearest = format.encode(true)
    return np.where(np.abs(format.decode(code) - size) <= error, code | nearest & format.sign, nearest)


def _lift(op: Op, compute: Callable[..., Array], arity: int = 1) -> Run:
    """`compute` takes float64 values and gives bits."""
    format, ftz = format_of(op.type), op.has("ftz")
    decode = format.decode if op.name == "ex2" else decoder(op, format)  # 2**subnormal is 1 either way

    def single(*inputs: Array) -> Array:
        bits = compute(*(decode(value).astype(np.float64) for value in inputs))
        return format.flush(bits) if ftz else bits

    def packed(pairs: Array) -> Array:
        return pack(list(map(single, unpack(pairs, format.storage))))

    return op.compute(packed if op.type.endswith("x2") else single, op.type, *[op.type] * arity)


@form("ex2|rcp approx [ftz] f32")
def _function_in_ulps(op: Op) -> Run:
    """With the whole of ex2's 2 ulps, `expf` would exceed the bound that NVIDIA has measured for it."""
    function, ulps = _FUNCTIONS[op.name], {"ex2": 1.75, "rcp": 1}[op.name]
    return _lift(op, lambda x: _off_by_ulps(function(x), ulps))


@form("div approx|full [ftz] f32")
def _divide(op: Op) -> Run:
    divide = _quotient if op.has("full") else _fast_quotient
    return _lift(op, lambda a, b: _off_by_ulps(divide(a, b), 2), arity=2)


@form("sqrt|rsqrt|lg2|sin|cos approx [ftz] f32", f"tanh approx f32|{HALVES}", f"ex2 approx {HALVES}")
@form(f"tanh approx {BFLOATS}", f"ex2 approx ftz {BFLOATS}", since="sm_90")
def _function(op: Op) -> Run:
    format, function = format_of(op.type), _FUNCTIONS[op.name]
    error, largest = _ERRORS[f"{op.name}.{format.name}"], 1 if op.name in ("sin", "cos", "tanh") else np.inf

    def compute(x: Array) -> Array:
        true = function(x)
        return _off_by(true, error(np.abs(x), np.abs(true)), format, largest)

    return _lift(op, compute)


@form("rsqrt approx f64")
def _double(op: Op) -> Run:
    """The ISA gives no bound. This rounds twice, and so errs by about the ulp that CUDA's `rsqrt` may."""
    return _lift(op, lambda x: F64.encode(_FUNCTIONS["rsqrt"](x)))


@form("rcp|rsqrt approx ftz f64")
def _rough_double(op: Op) -> Run:
    """These read and write only the upper 32 bits."""
    function, upper = _FUNCTIONS[op.name], np.uint64(0xFFFFFFFF << 32)

    def apply(bits: Array) -> Array:
        value = function(F64.decode(F64.flush(bits) & upper))
        return np.where(np.isnan(value), np.uint64(0x7FFFFFFF << 32), F64.flush(F64.encode(value)) & upper)

    return op.compute(apply, "f64", "f64")
