"""A host function after `MakePackedAPI`: how it reads its arguments, launches, and makes tensor maps."""

from __future__ import annotations

from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.tvm_compat.nodes import op_name, rewrite

DATA, _RANK, TYPE, VALUE, _INT64_ELEMENT = 1, 4, 13, 15, 17  # in TVMStructFieldKind
INT, BIG_INT = 1, 78  # in TVMFFITypeIndex
ENCODE = "runtime.cuTensorMapEncodeTiled"

# Marks a function whose tensors are all declared flat, with sizes that it never uses.
TAKES_ADDRESSES = "tirx_cuda.takes_addresses"

_HEADER_WORDS = 3  # of a TVMFFIObject


def field_of(node: Any) -> int | None:
    """Which field of a struct an expression reads."""
    return int(node.args[2]) if op_name(node) == "tirx.tvm_struct_get" else None


def place_of(node: Any, field: int) -> int | None:
    """If an expression reads this field of one of the function's arguments, that argument's place."""
    is_argument = field_of(node) == field and getattr(node.args[0], "name", None) == "args"
    return int(node.args[1]) if is_argument else None


def field_beside(read: ir.Call, field: int, ty: Any) -> ir.Call:
    """Another field of the same argument."""
    return ir.Call(read.op, [*read.args[:2], tirx.const(field)], ret_ty=ty)


def big_int_words(read: ir.Call) -> list[ir.Call]:
    """Reads an argument that is an integer beyond int64: how many words it has, and the lowest two."""
    number = field_beside(read, VALUE, ir.PointerType(ir.PrimType("void")))
    return [tirx.tvm_struct_get(number, _HEADER_WORDS + n, _INT64_ELEMENT, "int64") for n in range(3)]


def for_any_layout(host: ir.IRModule) -> ir.IRModule:
    """A function that takes only addresses sees every tensor as flat, so its caller need make no views."""

    def read(call: ir.Call) -> ir.Expr:
        if field_of(call) not in (_RANK, _INT64_ELEMENT):
            return call
        return tirx.const(int(not call.args[0].name.endswith("shape")), call.ty.dtype)  # a length of 0

    host = host.clone()
    for name, function in list(host.functions.items()):
        if function.attrs.get(TAKES_ADDRESSES):
            host[name] = function.with_body(rewrite(function.body, ir.Call, read))
    return host


def require(condition: ir.Expr, message: str) -> tirx.Stmt:
    return tirx.AssertStmt(condition, ir.StringImm("ValueError"), [ir.StringImm(message)])


def callee_of(node: Any) -> str:
    """The name of the kernel or the global function that an expression calls; otherwise empty."""
    is_named = op_name(node) in ("tirx.call_ffi_kernel", "tirx.tvm_call_packed")
    return str(node.args[0].value) if is_named else ""


class TensorMap(NamedTuple):
    where: ir.Expr
    data: ir.Expr
    sizes: list[ir.Expr]  # innermost first
    strides: list[ir.Expr]  # of each axis, in bytes


def tensor_map_of(node: Any) -> TensorMap | None:
    """What a call asks the driver to encode, in either of TVM's spellings."""
    if op_name(node) == "tirx.tensormap_encode_tiled":
        (where, data, *rest), dtype, rank = node.args, node.attrs.descriptor_dtype, node.attrs.rank
    elif callee_of(node) == ENCODE and isinstance(node.args[2], ir.StringImm):
        _, where, name, rank, data, *rest = node.args
        dtype = name.value
    else:
        return None
    rank, itemsize = int(rank), tirx.const(tvm_ffi.dtype(str(dtype)).itemsize)
    return TensorMap(where, data, rest[:rank], [itemsize, *rest[rank : 2 * rank - 1]])
