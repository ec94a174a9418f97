"""`T.cuda.func_call`: the one thing that TVM's codegen accepts from an intrinsic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.errors import BuildError
from tirx_cuda.tvm_compat.backend import HEADER_TAGS
from tirx_cuda.tvm_compat.nodes import dtype_of_type, op_name

_OP = "tirx.cuda.func_call"


@dataclass(frozen=True, eq=False)
class FuncCall:
    name: str
    args: tuple[ir.Expr, ...]
    sources: tuple[str, ...]
    type: ir.Type
    tags: tuple[str, ...] = ()
    attrs: Any = None

    @staticmethod
    def parse(returned: Any) -> FuncCall:
        """Check what a codegen returned. TVM itself would crash on anything but a `func_call`."""
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        call, tags = returned if is_pair else (returned, ())
        args = list(call.args) if op_name(call) == _OP else []
        if len(args) < 2 or not (isinstance(args[0], ir.StringImm) and isinstance(args[-1], ir.StringImm)):
            raise BuildError(
                f"its codegen returned {call!s:.200}; it must return tc.asm(...), tc.cpp(...), "
                "T.cuda.func_call(...), or such a call and a list of header tags"
            )
        valid = sorted(HEADER_TAGS)
        is_list = isinstance(tags, list | tuple | set | frozenset | tvm_ffi.Array)
        if not is_list or any(tag not in valid for tag in tags):
            raise BuildError(f"its codegen returned the header tags {tags!r}; valid tags are {valid}")
        return FuncCall(args[0].value, tuple(args[1:-1]), (args[-1].value,), call.ty, tuple(tags), call.attrs)

    @property
    def dtype(self) -> str:
        return dtype_of_type(self.type)

    def substitute(self, old: Sequence[ir.Expr], new: Sequence[ir.Expr]) -> FuncCall:
        """The same call with each variable in `old` replaced by its expression in `new`."""
        pairs = [(a, b) for a, b in zip(old, new, strict=True) if isinstance(a, tirx.Var)]

        def swap(var: tirx.Var) -> ir.Expr:
            return next((b for a, b in pairs if a.same_as(var)), var)

        return replace(self, args=tuple(tvm_ffi.structural_map(a, (tirx.Var, swap)) for a in self.args))

    def to_ir(self, source: str) -> ir.Call:
        return ir.Call(_OP, [self.name, *self.args, source], attrs=self.attrs, ret_ty=self.type)
