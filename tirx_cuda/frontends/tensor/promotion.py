"""torch's rules for dtypes."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from tirx_cuda.devices.device import TORCH_TYPES
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.arguments import Number
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.sizes import hint_of

DTypeLike = torch.dtype | str


class Fixed(NamedTuple):
    """A number to compile in. Any other is given at run time."""

    value: Number


Value = Node | Number | Fixed  # an operand, once it is part of a graph


def dtype_name(dtype: Any) -> str:
    name = name_of(dtype)
    if name not in TORCH_TYPES:
        raise GraphError(f"tensors cannot hold {dtype}; the dtypes are {', '.join(TORCH_TYPES)}")
    return name


def category(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype != "bool")


def dtype_of(number: Number | Fixed) -> str:
    value = number.value if isinstance(number, Fixed) else hint_of(number)
    return "bool" if isinstance(value, bool) else "int64" if isinstance(value, int) else "float32"


def result_type(operands: Iterable[Value]) -> str:
    """Tensors decide before tensors with no dimensions, and those before numbers, within a category."""
    tiers: list[str | None] = [None, None, None]
    for x in operands:
        tier, dtype = (int(not x.shape), x.dtype) if isinstance(x, Node) else (2, dtype_of(x))
        tiers[tier] = promote(tiers[tier] or dtype, dtype)
    return max((dtype for dtype in tiers if dtype), key=category)


@functools.cache
def promote(a: str, b: str) -> str:
    try:
        return name_of(torch.promote_types(TORCH_TYPES[a], TORCH_TYPES[b]))
    except RuntimeError:
        raise GraphError(f"{a} and {b} have no common dtype; cast one with .to()") from None


def converted(value: Value, dtype: str) -> Node:
    if isinstance(value, Node):
        return build.cast(value, dtype)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise GraphError(f"{value} does not fit in 64 bits")
    return build.const(value.value, dtype) if isinstance(value, Fixed) else build.scalar(value, dtype)
