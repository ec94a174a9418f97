"""Operand values. Some blocks get special values, some any bits, and the rest ordinary numbers."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tirx_cuda.dtypes import DType

BLOCKS = 16
THREADS = 384  # whole warpgroups, and not a power of two

Array = NDArray[Any]


def numpy_type(dtype: DType) -> np.dtype[Any]:
    """Of one lane."""
    name = dtype.tvm.removesuffix("x2")
    return np.dtype(getattr(ml_dtypes, name, name))


def draw(dtype: DType, tail: tuple[int, ...], random: np.random.Generator) -> Array:
    """Values of shape (BLOCKS, THREADS, *tail)."""
    element, shape = numpy_type(dtype), (BLOCKS // 4, THREADS, *tail)
    if dtype.kind == "bool":
        # Each block has its own odds, so that some warps agree throughout.
        odds = np.linspace(0, 1, BLOCKS).reshape(-1, *[1] * (len(shape) - 1))
        return random.random((BLOCKS, *shape[1:])) < odds
    any_bits = np.frombuffer(random.bytes(int(np.prod(shape)) * element.itemsize), element).reshape(shape)
    others = _floats(element, shape, random) if dtype.kind == "float" else _integers(element, shape, random)
    return np.concatenate([*(part.astype(element) for part in others), any_bits])


def _floats(element: np.dtype[Any], shape: tuple[int, ...], random: np.random.Generator) -> list[Array]:
    info = ml_dtypes.finfo(element)
    limits = [info.smallest_subnormal, info.tiny, info.eps, info.max]
    special = np.array([0, 0.5, 1, 2, 3, 100, np.inf, np.nan, *map(float, limits)])
    # Numbers of a few digits are the ties of narrower formats.
    digits = random.integers(1, 14, shape)
    short = np.ldexp(random.integers(2 ** (digits - 1), 2**digits), random.integers(-20, 18, shape) - digits)
    signs = random.choice([-1.0, 1.0], shape)
    return [random.standard_normal(shape) * 3, random.choice(special, shape) * signs, short * signs]


def _integers(element: np.dtype[Any], shape: tuple[int, ...], random: np.random.Generator) -> list[Array]:
    info = np.iinfo(element)
    special = np.array(
        [0, 1, 31, 32, 33, info.min, info.min + 1, info.max // 2, info.max - 1, info.max], element
    )
    return [random.integers(0, 40, shape), random.choice(special, shape), random.integers(-100, 100, shape)]
