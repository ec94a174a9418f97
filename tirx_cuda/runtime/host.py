"""A program's host function, compiled by LLVM on its first call."""

from collections.abc import Callable
from typing import Any

from tvm import ir, tirx
from tvm.target import Target

from tirx_cuda.registry import compat


def compile_host(host: ir.IRModule, redirect: Callable[[ir.IRModule], ir.IRModule] | None = None) -> Any:
    """`redirect` may rewrite the lowered calls into TVM's runtime."""
    _, finalise, _ = tirx.get_tir_pipeline("tirx")
    host = finalise()(host)
    return compat.codegen_build(finalise()(redirect(host)) if redirect else host, Target("llvm"))
