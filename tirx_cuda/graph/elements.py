"""Element types, by the name that torch, NumPy and TVM share, and how a value changes between them."""

from typing import Any

import ml_dtypes
import numpy as np

from tirx_cuda.dtypes import DTYPES

ELEMENTS = {dtype.tvm: dtype for dtype in DTYPES.values() if dtype.lanes == 1}
FLOATS = frozenset(name for name, dtype in ELEMENTS.items() if dtype.kind == "float")
INTEGERS = frozenset(name for name, dtype in ELEMENTS.items() if dtype.kind in ("int", "uint"))
NARROW = frozenset(name for name in FLOATS if ELEMENTS[name].bits < 32)

E8M0 = "float8_e8m0fnu"  # a power of two, with no sign and no zero

_NUMPY = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in ELEMENTS}


def itemsize(dtype: str) -> int:
    return ELEMENTS[dtype].itemsize


def numpy_type(dtype: str) -> np.dtype[Any]:
    return _NUMPY[dtype]


def computed_in(dtype: str) -> str:
    """Arithmetic on a narrow float is done in float32, and each op's result is rounded, as in torch."""
    return "float32" if dtype in NARROW else dtype


def limits(dtype: str) -> tuple[Any, Any]:
    """The lowest and highest value, which are infinite for a float."""
    if dtype in INTEGERS:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype == "bool" else (-np.inf, np.inf)


def convert(values: Any, dtype: str) -> np.ndarray[Any, Any]:
    """As torch converts: narrow floats go by way of float32, and float8_e4m3fn saturates."""
    array: np.ndarray[Any, Any] = np.asarray(values)
    if array.dtype == _NUMPY[dtype]:
        return array
    with np.errstate(all="ignore"):
        if dtype in NARROW or array.dtype.name in NARROW:
            array = array.astype(np.float32)
        if dtype == "float8_e4m3fn":
            array = np.asarray(np.clip(array, -448, 448))
        if dtype == E8M0:  # ml_dtypes makes NaN of zero and of negative numbers
            size = np.asarray(np.abs(array)).view(np.uint32)
            code = np.minimum((size + 0x3FFFFF + (size >= 0x800000)) >> 23, 255)
            return np.asarray(code, np.uint8).view(_NUMPY[dtype])
        if array.dtype.kind == "f" and dtype in INTEGERS and dtype != "uint64":
            array = array.astype(np.int64)
        return array.astype(_NUMPY[dtype])


def number(value: Any, dtype: str) -> bool | int | float:
    """The Python number that `value` becomes in `dtype`."""
    if dtype == "float64" or dtype == "bool":
        return float(value) if dtype == "float64" else bool(value)
    return convert(convert(value, dtype), computed_in(dtype)).item()  # type: ignore[no-any-return]
