"""The host function refuses a number or a size that does not fit its type, which TVM would cut down."""

from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.tvm_compat import packed
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import IF_THEN_ELSE, dtype_of, narrowed_size, nodes_in, op_name


def checked(host: ir.IRModule) -> ir.IRModule:
    integers = {packed.place_of(_uncast(bind.value), packed.VALUE) for bind in _integer_binds(host)}

    def check(bind: tirx.Bind) -> tirx.Stmt:
        read = _uncast(bind.value)
        if (place := packed.place_of(read, packed.TYPE)) is not None and place in integers:
            return tirx.Bind(bind.var, tirx.Select(read == packed.BIG_INT, packed.INT, read))
        if packed.place_of(read, packed.VALUE) is not None and dtype_of(read) == "int64":
            return _integer(bind, read)
        if isinstance(read, tirx.Select) and dtype_of(bind.var) == "float32":
            return _float(bind, _uncast(read.true_value))
        return _size(bind)

    return tvm_ffi.structural_map(
        host, [(tirx.Bind, crosses_ffi(check)), (tirx.AssertStmt, crosses_ffi(_in_full))]
    )


def _integer_binds(host: ir.IRModule) -> list[tirx.Bind]:
    return [bind for bind in nodes_in(host, tirx.Bind) if dtype_of(_uncast(bind.value)) == "int64"]


def _uncast(value: Any) -> Any:
    return value.value if isinstance(value, tirx.Cast) else value


def _unless(fits: ir.Expr, bind: tirx.Bind) -> tirx.Stmt:
    message = f"the value of {bind.var.name} does not fit in {dtype_of(bind.var)}"
    return tirx.SeqStmt([packed.require(fits, message), bind])


def _integer(bind: tirx.Bind, read: ir.Call) -> tirx.Stmt:
    dtype, is_small = (
        dtype_of(bind.var),
        packed.field_beside(read, packed.TYPE, "int32") != packed.BIG_INT,
    )
    if dtype != "uint64":
        return _unless(tirx.all(is_small, tirx.EQ(tirx.Cast("int64", bind.value), read)), bind)
    count, low, high = packed.big_int_words(read)
    fits = tirx.if_then_else(
        is_small, read >= 0, tirx.if_then_else(count == 2, tirx.EQ(high, tirx.const(0, "int64")), False)
    )
    return _unless(fits, tirx.Bind(bind.var, tirx.Cast(dtype, tirx.if_then_else(is_small, read, low))))


def _float(bind: tirx.Bind, read: ir.Expr) -> tirx.Stmt:
    """A finite number must not round to an infinity."""
    if packed.place_of(read, packed.VALUE) is None:
        return bind
    is_infinite = tirx.EQ(tirx.abs(bind.value), tirx.const(np.inf, "float32"))
    return _unless(tirx.Not(tirx.all(is_infinite, tirx.abs(read) < tirx.const(np.inf, "float64"))), bind)


def _size(bind: tirx.Bind) -> tirx.Stmt:
    """An entry of a shape; or one of the strides, if the tensor has any."""
    value, is_absent = bind.value, tirx.const(False)
    if op_name(value) == IF_THEN_ELSE:
        is_absent, _, value = value.args
    if (size := narrowed_size(value)) is None:
        return bind
    message = (
        f"the size {bind.var.name} does not fit in {dtype_of(bind.var)}; "
        'declare it as T.int64(), and give T.cta_id the number of blocks as T.Cast("int32", ...)'
    )
    fits = tirx.if_then_else(is_absent, True, tirx.EQ(tirx.Cast("int64", value), size))
    return tirx.SeqStmt([packed.require(fits, message), bind])


def _in_full(check: tirx.AssertStmt) -> tirx.Stmt:
    """TVM compares only the low bits of a size with what it must be."""
    if not isinstance(check.condition, tirx.EQ):
        return check
    sides = check.condition.a, check.condition.b
    for found, wanted in (sides, sides[::-1]):
        if (size := narrowed_size(found)) is not None and size.args[0].name.endswith("shape"):
            return tirx.AssertStmt(
                tirx.EQ(tirx.Cast("int64", wanted), size), check.error_kind, check.message_parts
            )
    return check
