"""Tensor-core sums, D = A @ B.T + C, over any leading axes.

The exact model is that of Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores". A group of
products and the accumulator are aligned to the largest exponent among them, cut to a fixed number
of bits, added exactly, and cut again. Only a float16 result is rounded to nearest.
"""

from dataclasses import dataclass

import numpy as np

from tirx_cuda.emulator.numerics import arithmetic
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.numerics.formats import F16, F32, F64, Format

_NO_EXPONENT = -1000  # a zero takes no part in the alignment


@dataclass(frozen=True)
class Adder:
    products: int  # summed in one step
    kept_bits: int  # below the largest exponent
    least_exponent: int  # the alignment goes no lower
    result: Format = F32
    result_bits: int = 23  # of a float32 result


def adder_for(capability: int, type_: str, result: str, warpgroup: bool) -> Adder | None:
    """The adder for inputs of `type_`, where the published measurements cover it."""
    generation = capability // 10
    if generation not in (8, 9):
        return None
    products, kept_bits, least, least_for_half = (
        (8, 24, -132, -20) if generation == 8 else (16, 25, -133, -21)
    )
    if type_ in ("e4m3", "e5m2"):
        # Hopper has no fp8 mma.sync in hardware: ptxas makes it out of other instructions.
        measured = result == "f32" and (warpgroup or generation == 8)
        return Adder(2 * products, 13, least, result_bits=13) if measured else None
    if result == "f16":
        return Adder(products, kept_bits, least_for_half, F16)
    return Adder(products // 2 if type_ == "tf32" else products, kept_bits, least)


def fast(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(a @ b.swapaxes(-1, -2) + c)


def integer(a: Array, b: Array, c: Array, saturate: bool) -> Array:
    # float32 holds every such sum exactly (32 * 255 * 255 < 2**24), and NumPy multiplies it faster.
    total = (a.astype(np.float32) @ b.astype(np.float32).swapaxes(-1, -2)).astype(np.int64) + c
    return np.asarray((np.clip(total, -(2**31), 2**31 - 1) if saturate else total).astype(np.int32))


def double(a: Array, b: Array, c: Array, rounding: str) -> Array:
    for k in range(a.shape[-1]):
        c = arithmetic.compute("fma", F64, rounding, a[..., :, None, k], b[..., None, :, k], c)
    return c


def _exponents(x: Array, format: Format) -> Array:
    return np.where(x == 0, _NO_EXPONENT, np.maximum(np.frexp(x)[1] - 1, format.min_exponent))


def exact(adder: Adder, a: Array, b: Array, c: Array, a_format: Format, b_format: Format) -> Array:
    a, b, total = a.astype(np.float64), b.astype(np.float64), c.astype(np.float64)
    a_exponents, b_exponents = _exponents(a, a_format), _exponents(b, b_format)
    for start in range(0, a.shape[-1], adder.products):
        group = range(start, min(start + adder.products, a.shape[-1]))
        # A product keeps the sum of its factors' exponents: it is not normalised first.
        top = _exponents(total, F32)
        for k in group:
            top = np.maximum(top, a_exponents[..., :, None, k] + b_exponents[..., None, :, k])
        scale = np.ldexp(1.0, adder.kept_bits - np.maximum(top, adder.least_exponent))
        units = np.trunc(total * scale)
        for k in group:
            units = units + np.trunc(a[..., :, None, k] * b[..., None, :, k] * scale)
        total = units / scale + 0.0  # a sum is never -0
        total = _truncate(total, adder.result_bits) if adder.result is F32 else F16.decode(F16.encode(total))
    return total.astype(np.float32)


def _truncate(x: Array, bits: int) -> Array:
    unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, F32.min_exponent) - bits)
    return np.asarray((np.trunc(x / unit) * unit).astype(np.float32).astype(np.float64))
