"""torch's rules for dtypes."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from tirx_cuda.devices.arrays import NAMES
from tirx_cuda.devices.device import TORCH_TYPES
from tirx_cuda.errors import GraphError
from tirx_cuda.graph.elements import FLOATS
from tirx_cuda.graph.node import Node

Number = bool | int | float
DTypeLike = torch.dtype | str


class Fixed(NamedTuple):
    """A number to compile in. Any other is given at run time."""

    value: Number


class Unknown(NamedTuple):
    """A Python number that a traced function is given: a `scalar` of bool, int64 or float64."""

    node: Node


def dtype_name(dtype: Any) -> str:
    name = NAMES.get(dtype) if isinstance(dtype, torch.dtype) else str(dtype).removeprefix("torch.")
    if name not in TORCH_TYPES:
        raise GraphError(f"tensors cannot hold {dtype}; the dtypes are {', '.join(TORCH_TYPES)}")
    return name


def category(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype != "bool")


def dtype_of(number: Number | Fixed | Unknown) -> str:
    if isinstance(number, Unknown):
        return "float32" if number.node.dtype in FLOATS else number.node.dtype
    value = number.value if isinstance(number, Fixed) else number
    return "bool" if isinstance(value, bool) else "int64" if isinstance(value, int) else "float32"


def result_type(operands: Iterable[Node | Number | Fixed | Unknown]) -> str:
    """Tensors decide before tensors with no dimensions, and those before numbers, within a category."""
    tiers: list[str | None] = [None, None, None]
    for x in operands:
        tier, dtype = (int(not x.shape), x.dtype) if isinstance(x, Node) else (2, dtype_of(x))
        tiers[tier] = promote(tiers[tier] or dtype, dtype)
    return max((dtype for dtype in tiers if dtype), key=category)


@functools.cache
def promote(a: str, b: str) -> str:
    try:
        return NAMES[torch.promote_types(TORCH_TYPES[a], TORCH_TYPES[b])]
    except RuntimeError:
        raise GraphError(f"{a} and {b} have no common dtype; cast one with .to()") from None
