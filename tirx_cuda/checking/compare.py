"""A kernel's results against a reference's."""

from typing import Any

import ml_dtypes
import numpy as np

from tirx_cuda.checking.values import Array, is_float
from tirx_cuda.registry.reference import Reference


def widened(values: Array) -> Array:
    """A copy, as a reference sees it."""
    return values.astype(np.float64 if is_float(values.dtype) else values.dtype)


def ulp(exact: Array, dtype: np.dtype[Any]) -> Array:
    """The distance between neighbouring values of `dtype` around each number."""
    info = ml_dtypes.finfo(dtype)
    exponent = np.where(exact == 0, info.minexp, np.frexp(exact)[1] - 1)
    return np.asarray(np.ldexp(1.0, np.maximum(exponent, info.minexp) - info.nmant))


def rounded(exact: Array, dtype: np.dtype[Any]) -> Array:
    """Rounds to nearest even, once: a cast to one of ml_dtypes' types would round to float32 first."""
    if dtype in (np.float32, np.float64):
        return widened(exact.astype(dtype))
    unit = ulp(exact, dtype)
    return widened((np.rint(exact / unit) * unit).astype(dtype))


@np.errstate(all="ignore")
def allowed(expected: Array, dtype: np.dtype[Any], reference: Reference, atol: Any) -> tuple[Array, Array]:
    """The least and the greatest roundings of the numbers within the reference's error of `expected`."""
    exact = expected.astype(np.float64)
    error = atol + reference.rtol * np.abs(exact) + reference.ulps * ulp(exact, dtype)
    error = np.where(np.isfinite(exact), error, 0)
    return rounded(exact - error, dtype), rounded(exact + error, dtype)


def wrong(found: Array, expected: Array, reference: Reference, atol: Any) -> Array:
    """Where `found` is not the rounding of a number within the reference's error of `expected`."""
    if not is_float(found.dtype):
        return np.asarray(found != (expected if is_float(expected.dtype) else expected.astype(found.dtype)))
    is_wrong = widened(found) != expected  # of those that are left, as each test is dearer than the last
    exact, atol = expected[is_wrong].astype(np.float64), np.broadcast_to(atol, found.shape)[is_wrong]
    given, nearest = widened(found[is_wrong]), rounded(exact, found.dtype)
    is_off = (given != nearest) & ~(np.isnan(given) & np.isnan(nearest))
    least, greatest = allowed(exact[is_off], found.dtype, reference, atol[is_off])
    given = given[is_off]
    is_off[is_off] = ~((least <= given) & (given <= greatest))
    is_wrong[is_wrong] = is_off
    return np.asarray(is_wrong)


@np.errstate(all="ignore")
def errors_in_ulps(found: Array, expected: Array) -> Array:
    """From the unrounded reference. A result that rightly overflowed, saturated or is NaN has none."""
    exact, given = expected.astype(np.float64), widened(found)
    errors = np.abs(given - exact) / ulp(exact, found.dtype)
    is_beyond = ~(np.abs(exact) <= float(ml_dtypes.finfo(found.dtype).max))
    return np.where(is_beyond | ~np.isfinite(given), 0, errors)
