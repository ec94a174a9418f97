"""Checks of the arguments that are not tensors."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tirx_cuda.errors import GraphError
from tirx_cuda.graph.elements import FLOATS
from tirx_cuda.graph.node import Shape
from tirx_cuda.graph.sizes import Size, Symbolic, hint_of

Number = bool | int | float
Sizes = int | Sequence[int]


def as_number(value: Any) -> Number | None:
    """Python's own form of any real number, such as one of NumPy's."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Number | Symbolic):
        return value  # type: ignore[return-value]
    return float(value) if isinstance(value, numbers.Real) else None


def number(name: str, value: Any) -> Number:
    if (found := as_number(value)) is None:
        raise GraphError(f"{name} must be a number, not {value!r}")
    return found


def factor(name: str, value: Any, dtype: str) -> Number:
    """One that scales values of this dtype, and does not promote them."""
    if isinstance(hint_of(found := number(name, value)), float) and dtype not in FLOATS:
        raise GraphError(f"{name} must be a whole number for {dtype} operands, not {found}")
    return found


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_):
        raise GraphError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integer(value: Any, least: int | None = None) -> int:
    return integers([value], least=least)[0]


def integers(*values: Any, least: int | None = None) -> Shape:
    """Given one by one, or as one sequence."""
    given = values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values
    try:
        found: tuple[Any, ...] = tuple([x if isinstance(x, Size) else operator.index(x) for x in given])
    except TypeError:
        raise GraphError(f"expected whole numbers, not {list(given)}") from None
    if least is not None and any(x < least for x in found):
        raise GraphError(f"expected numbers of at least {least}, not {list(found)}")
    return found
