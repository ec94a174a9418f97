"""A kernel's results against a reference's."""

from typing import Any

import ml_dtypes
import numpy as np

from tirx_cuda.checking.samples import Array
from tirx_cuda.registry.reference import Reference


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "biu"


def widened(values: Array) -> Array:
    """A copy, as a reference sees it."""
    return values.astype(np.float64 if is_float(values.dtype) else values.dtype)


def ulp(exact: Array, dtype: np.dtype[Any]) -> Array:
    """The distance between neighbouring values of `dtype` around each number."""
    info = ml_dtypes.finfo(dtype)
    exponent = np.where(exact == 0, info.minexp, np.frexp(exact)[1] - 1)
    return np.asarray(np.ldexp(1.0, np.maximum(exponent, info.minexp) - info.nmant))


def rounded(exact: Array, dtype: np.dtype[Any]) -> Array:
    """To nearest even, once: a cast to one of ml_dtypes' types would round to float32 first."""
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
    least, greatest = allowed(expected, found.dtype, reference, atol)
    nearest, found = rounded(expected.astype(np.float64), found.dtype), widened(found)
    is_near = (least <= found) & (found <= greatest)
    return np.asarray(~(is_near | (found == nearest) | (np.isnan(found) & np.isnan(nearest))))
