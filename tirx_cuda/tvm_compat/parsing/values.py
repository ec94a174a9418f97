"""The expressions that the parser holds between evaluating them and using them."""

from collections.abc import Callable
from typing import Any

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.tvm_compat.nodes import dtype_of, identity
from tirx_cuda.tvm_compat.pieces import accesses_in, buffer_of, is_local, variables_in


def is_computed(value: Any) -> bool:
    """Whether `value` is a number or a pointer that the kernel computes at the place where it is used."""
    if not isinstance(value, ir.Expr) or isinstance(value, ir.Constant | tirx.Var):
        return False
    return isinstance(value.ty, ir.PointerType) or (
        isinstance(value.ty, ir.PrimType) and bool(dtype_of(value))
    )


def map_expressions(value: Any, apply: Callable[[Any], Any]) -> Any:
    """`value` with `apply` done to each computed expression in it, from left to right."""
    if type(value) in (tuple, list):
        parts = [map_expressions(part, apply) for part in value]
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else type(value)(parts)
    return apply(value) if is_computed(value) else value


def expressions_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_expressions(value, found.append)
    return found


def may_change(exprs: list[Any], calls: list[Any]) -> bool:
    """Whether calls with side effects may write what `exprs` read."""
    buffers = map(buffer_of, accesses_in(exprs))
    return any(not is_local(buffer) or identity(buffer) in variables_in(calls) for buffer in buffers)


def snapshot(value: Any, name: str = "operand") -> Any:
    """Evaluate `value` here and now, in the kernel being built."""
    held = T.Bind(value)
    IRBuilder.name(name, held)
    return held
