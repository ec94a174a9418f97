"""Floating-point formats (PTX ISA 5.2.3): from bits to values, and back with any rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tirx_cuda.emulator.numerics.arrays import Array, DType


def _away_from_zero(x: Array) -> Array:
    return np.asarray(np.trunc(x + np.copysign(0.5, x)))


TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": _away_from_zero,
}


def has_nan(x: Array) -> bool:
    top = np.maximum.reduce(x, axis=None)  # one pass, with no temporary
    return bool(top != top)


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    exponent_bits: int
    mantissa_bits: int
    storage: DType
    specials: int  # how many of the highest codes are not finite numbers
    padding: int = 0  # unused low bits

    @property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def min_exponent(self) -> int:
        return 2 - (1 << self.exponent_bits - 1)

    @property
    def max_code(self) -> int:
        return self.sign - 1 - self.specials

    @property
    def has_infinity(self) -> bool:
        return self.specials > 1

    @cached_property
    def _values(self) -> Array:
        """The value of every code of a small format."""
        code = np.arange(1 << 8 * self.storage.itemsize)
        magnitude = code % self.sign
        exponent, fraction = np.divmod(magnitude, 1 << self.mantissa_bits)
        significand = fraction + np.where(exponent > 0, 1 << self.mantissa_bits, 0)
        value = np.ldexp(significand, np.maximum(exponent, 1) - 1 + self.min_exponent - self.mantissa_bits)
        value = np.where(magnitude > self.max_code, np.nan, value)
        if self.has_infinity:
            value[magnitude == self.max_code + 1] = np.inf
        return np.where(code & self.sign, -value, value).astype(np.float32)

    def decode(self, bits: Array) -> Array:
        """The exact values, as float32 (float64 for f64)."""
        if self is F32:
            return bits.view(np.float32)
        if self is F64:
            return bits.view(np.float64)
        if self is BF16:
            return (bits.astype(np.uint32) << 16).view(np.float32)
        if self is TF32:
            return (bits.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return self._values.take(bits)

    def encode(self, x: Array, rounding: str = "rn", finite: bool = False) -> Array:
        """Round `x` once. `finite` clamps to the largest number; NaN becomes the GPU's canonical NaN."""
        if self is F64:
            return x.astype(np.float64, copy=False).view(np.uint64)
        if rounding != "rn" or finite or self not in (F32, F16, BF16):
            return self._round(x.astype(np.float64), rounding, finite)
        bits = _nearest_bf16(x) if self is BF16 else x.astype(f"f{self.storage.itemsize}", copy=False)
        bits = bits.view(self.storage)
        if has_nan(x):
            bits = bits.copy()
            bits[np.isnan(x)] = self.sign - 1
        return bits

    def encode_stochastically(self, x: Array, noise: Array, finite: bool) -> Array:
        """`.rs`: add `noise`, a fraction of the last place, to the magnitude, and truncate."""
        x, noise = np.broadcast_arrays(x.astype(np.float64), noise)
        return self._round(x, "rs", finite, noise)

    def _round(self, x: Array, rounding: str, finite: bool, noise: Array | None = None) -> Array:
        ordinary = np.where(np.isfinite(x), x, 0)
        exponent = np.maximum(np.frexp(ordinary)[1] - 1, self.min_exponent).astype(np.int64)
        exponent[ordinary == 0] = self.min_exponent
        scaled = np.ldexp(ordinary, self.mantissa_bits - exponent)
        steps = np.abs(TO_INTEGER[rounding](scaled)) if noise is None else np.floor(np.abs(scaled) + noise)
        # A significand that rounds up to the next power of two carries into the exponent by itself.
        code = ((exponent - self.min_exponent) << self.mantissa_bits) + steps.astype(np.int64)

        negative = np.signbit(x)
        beyond = self.max_code if finite else self.max_code + 1
        towards_zero = {"rm": ~negative, "rp": negative}.get(rounding, rounding == "rz")
        code = np.minimum(code, np.where(towards_zero, self.max_code, beyond))
        code = np.where(np.isinf(x), beyond, code) | negative * self.sign

        return (np.where(np.isnan(x), self.sign - 1, code) << self.padding).astype(self.storage)

    def flush(self, bits: Array) -> Array:
        """`.ftz`: subnormal numbers become zeros of the same sign."""
        bits = bits.view(self.storage)
        subnormal = (bits & self.sign - (1 << self.mantissa_bits)) == 0
        return np.where(subnormal, bits & self.sign, bits) if subnormal.any() else bits


def _nearest_bf16(x: Array) -> Array:
    single = x.astype(np.float32, copy=False)
    bits = single.view(np.uint32)
    if x.dtype != np.float32:
        # Rounding to float32 may have made a tie of what was none: step back towards the true value.
        false_tie = ((bits & 0xFFFF) == 0x8000) & (single != x)
        if false_tie.any():
            bits = np.where(false_tie, np.where(np.abs(x) > np.abs(single), bits + 1, bits - 1), bits)
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    return rounded.astype(np.uint16)


F64 = Format("f64", 11, 52, np.dtype("u8"), 1 << 52)
F32 = Format("f32", 8, 23, np.dtype("u4"), 1 << 23)
TF32 = Format("tf32", 8, 10, np.dtype("u4"), 1 << 10, padding=13)
F16 = Format("f16", 5, 10, np.dtype("u2"), 1 << 10)
BF16 = Format("bf16", 8, 7, np.dtype("u2"), 1 << 7)
FORMATS = {
    format.name: format
    for format in (
        *(F64, F32, TF32, F16, BF16),
        Format("e5m2", 5, 2, np.dtype("u1"), 1 << 2),
        Format("e4m3", 4, 3, np.dtype("u1"), 1),
        Format("e3m2", 3, 2, np.dtype("u1"), 0),
        Format("e2m3", 2, 3, np.dtype("u1"), 0),
        Format("e2m1", 2, 1, np.dtype("u1"), 0),
    )
}
# The value of each byte as a block's scale. ue8m0 is a bare exponent, and ue4m3 has no sign.
SCALES = {
    "ue8m0": np.append(np.exp2(np.arange(255.0) - 127), np.nan),
    "ue4m3": FORMATS["e4m3"].decode(np.arange(256) & 0x7F).astype(np.float64),
}
