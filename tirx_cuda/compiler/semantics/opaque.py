"""Operators disguised as calls, which TVM's passes carry along and vectorise but cannot reason about."""

from typing import Any

from tvm import ir, tirx

from tirx_cuda.tvm_compat.nodes import op_name
from tirx_cuda.tvm_compat.ops import define_op

_PREFIX = "tirx.opaque."

OPERATORS = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.LShift, tirx.Min, tirx.Max, tirx.Cast),
    *(tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE),
)
_BY_NAME = {_PREFIX + operator.__name__: operator for operator in OPERATORS}

for _name in _BY_NAME:
    define_op(_name, effect="pure", vectorizable=True)


def opaque(operator: type, operands: list[Any], dtype: Any, span: Any = None) -> ir.Call:
    return ir.Call(_PREFIX + operator.__name__, operands, span=span, ret_ty=dtype)


def unknown(value: Any) -> ir.Call:
    """`value`, of which TVM then knows nothing."""
    return opaque(tirx.Cast, [value], value.ty)


def operator_of(call: ir.Call) -> Any:
    """The class of node that a call stands for, or None."""
    return _BY_NAME.get(op_name(call))
