"""Constants and changes of type, for TIR values that may be scalars or vectors."""

import math

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.graph.elements import ELEMENTS
from tirx_cuda.tile.language import Expr, constant
from tirx_cuda.tvm_compat.nodes import dtype_of, split_lanes


def _like(value: Expr, dtype: str) -> str:
    """`dtype`, with as many lanes as `value`."""
    lanes = split_lanes(dtype_of(value))[1]
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def cast(dtype: str, value: Expr) -> Expr:
    return value if dtype_of(value) == _like(value, dtype) else T.Cast(_like(value, dtype), value)


def bitcast(dtype: str, value: Expr) -> Expr:
    return value if dtype_of(value) == _like(value, dtype) else T.reinterpret(_like(value, dtype), value)


def scalar(value: bool | int | float, dtype: str) -> Expr:
    """As `constant`. TVM's LLVM target takes a reinterpreted 0 for a null pointer."""
    return tirx.const(0, dtype) if value == 0 and math.copysign(1, value) > 0 else constant(value, dtype)


def number(value: bool | int | float, beside: Expr) -> Expr:
    """A constant of the type and lanes of `beside`."""
    dtype, lanes = split_lanes(dtype_of(beside))
    return scalar(value, dtype) if lanes == 1 else tirx.Broadcast(scalar(value, dtype), lanes)


def word_of(dtype: str) -> str:
    """The unsigned integer of the same width."""
    return f"uint{ELEMENTS[dtype].bits}"
