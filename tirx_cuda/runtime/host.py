"""A program's host function, compiled by LLVM on its first call."""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.target import Target

from tirx_cuda.registry import compat


def compile_host(host: ir.IRModule, redirect: Callable[[ir.IRModule], ir.IRModule] | None = None) -> Any:
    """`redirect` may rewrite the lowered calls into TVM's runtime."""
    _, finalise, _ = tirx.get_tir_pipeline("tirx")
    host = finalise()(tvm_ffi.structural_map(host, (tirx.Bind, compat.crosses_ffi(_unless_too_large))))
    return compat.codegen_build(finalise()(redirect(host)) if redirect else host, Target("llvm"))


def _unless_too_large(bind: tirx.Bind) -> tirx.Stmt:
    """TVM would cut a tensor's size down to an int32 in silence, and so skip most of the tensor."""
    size = compat.narrowed_size(bind.value)
    if size is None:
        return bind
    message = f"the size {bind.var.name} does not fit in {compat.dtype_of(bind.var)}; declare it as T.int64()"
    fits = tirx.Cast("int64", bind.value) == size
    return tirx.SeqStmt([tirx.AssertStmt(fits, ir.StringImm("ValueError"), [ir.StringImm(message)]), bind])
