"""The values of each element type at which code tends to be wrong, from the fewest to the most."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Element = np.dtype[Any]

_MINIFLOATS = (
    *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_HALVES = ("float16", "bfloat16")
_SMALL_INTEGERS = 1024


def element_named(name: str) -> Element:
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(element: Element) -> bool:
    return element.kind not in "biu"


def bits_of(element: Element) -> int:
    if is_float(element):
        return int(ml_dtypes.finfo(element).bits)
    return 1 if element.kind == "b" else 8 * element.itemsize


def every(element: Element) -> Array:
    """Each bit pattern of a type of at most 16 bits."""
    return np.arange(1 << bits_of(element), dtype=f"u{element.itemsize}").view(element)


@cache
@np.errstate(all="ignore")
def corners(element: Element) -> Array:
    """A type's corner values: so few that several operands can take every combination of them."""
    if element.kind == "b":
        return every(element)
    if is_float(element):
        info = ml_dtypes.finfo(element)
        limits = [info.smallest_subnormal, info.tiny, info.eps, info.max]
        sizes = np.array([0, 0.5, 1, 2, 3, 100, np.inf, np.nan, *map(float, limits)])
        return _distinct(np.concatenate([sizes, -sizes]).astype(element))
    bits = bits_of(element)
    around = [(1 << power) + step for power in (0, 3, 4, 5, 6, bits - 1) for step in (-1, 0, 1)]
    return _distinct(_wrapped([*around, 255, 256, -2, -1], element))


@cache
@np.errstate(all="ignore")
def notable(element: Element) -> Array:
    """Powers of two, small integers, and the values and ties of fp4, fp6 and fp8, with their neighbours."""
    if bits_of(element) <= 8:
        return every(element)
    return _distinct((_notable_floats if is_float(element) else _notable_integers)(element))


@cache
@np.errstate(all="ignore")
def of_halves(element: Element) -> Array:
    """The values and ties of f16 and bf16 that this type holds; and for integers, all of 16 bits too."""
    if bits_of(element) <= 16:
        return every(element)
    sizes = np.concatenate([_values_and_ties(name) for name in _HALVES])
    if is_float(element):
        return np.concatenate([sizes, -sizes]).astype(element)
    whole = np.append(np.arange(2**16), sizes[(sizes >= 2**16) & (sizes <= np.iinfo(element).max)])
    whole = whole.astype(element)
    return np.concatenate([whole, -whole])


def _values_and_ties(name: str) -> Array:
    """A narrow format's values with no sign, and their ties. The last tie is where it overflows."""
    values = every(element_named(name)).astype(np.float64)
    values = values[np.isfinite(values) & ~np.signbit(values)]
    ties = (values[:-1] + values[1:]) / 2
    return np.concatenate([values, ties, [2 * values[-1] - ties[-1]]])


def _notable_floats(element: Element) -> Array:
    info = ml_dtypes.finfo(element)
    powers = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp))
    # The first two ties and the last of every precision, at the ends of the ranges of f16 and f32.
    step = np.ldexp(1.0, -np.arange(1, info.nmant + 1))
    ties = np.ldexp(
        np.stack([1 + step, 1 + 3 * step, 2 - step])[..., None], [-127, -126, -15, -14, 0, 15, 127]
    )
    sizes = np.concatenate([powers, ties.ravel(), *map(_values_and_ties, _MINIFLOATS), [np.inf, np.nan]])
    codes = sizes.astype(element).view(f"u{element.itemsize}")
    halves = (np.arange(_SMALL_INTEGERS + 1) / 2).astype(element).view(codes.dtype)
    codes = np.concatenate(
        [codes - 1, codes, codes + 1, halves]
    )  # NaNs of the least and greatest payload too
    return np.concatenate([codes, codes ^ 1 << info.bits - 1]).view(element)


def _notable_integers(element: Element) -> Array:
    bits = bits_of(element)
    powers = [1 << power for power in range(bits + 1)]
    # Pairs of bits are ties of a conversion to floats, and their differences are masks.
    sizes = [high + sign * low for high in powers for low in powers if low < high for sign in (1, -1)]
    ties = [
        power + (odd * power >> digits) for power in powers for digits in (8, 11, 24, 53) for odd in (1, 3)
    ]
    sizes += [tie + step for tie in ties for step in (-1, 0, 1)]  # a neighbour shows a second rounding
    sizes += range(_SMALL_INTEGERS + 1)
    each_byte = [byte * (2**bits // 255) for byte in range(256)]
    as_floats = (notable if bits < 64 else corners)(np.dtype(f"f{element.itemsize}")).view(element)
    return np.append(_wrapped([*sizes, *(-size for size in sizes), *each_byte], element), as_floats)


def _wrapped(integers: list[int], element: Element) -> Array:
    return np.array([integer % 2**64 for integer in integers], np.uint64).astype(element)


def _distinct(values: Array) -> Array:
    return np.unique(values.view(f"u{values.itemsize}")).view(values.dtype)
