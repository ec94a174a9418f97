"""`T.cuda.printf` of narrow floats and of pointers, which TVM's codegen refuses."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx

from tirx_cuda.tvm_compat.nodes import dtype_of, split_lanes

NAME = "tirx.cuda.printf"


def promoting(stock: Callable[[Any], Any], args: Sequence[ir.Expr]) -> Any:
    """TVM's codegen, on arguments that are promoted as C promotes a `float`."""
    return stock([*args[:1], *map(_promoted, args[1:])])


def _promoted(value: ir.Expr) -> ir.Expr:
    if isinstance(value.ty, ir.PointerType) and not isinstance(value, ir.StringImm):
        return tirx.reinterpret("uint64", value)
    element, lanes = split_lanes(dtype_of(value))
    is_narrow = "float" in element and element not in ("float32", "float64")
    return tirx.Cast("float32", value) if is_narrow and lanes == 1 else value
