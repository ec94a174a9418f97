"""The Python lines of statements, and showing them when TVMScript's parser fails."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.source_map import Stack
from tirx_cuda.tvm_compat.ffi import wrap_global
from tirx_cuda.tvm_compat.nodes import spans_of

_TVM = os.path.dirname(tvm.__file__) + os.sep
_FIELDS = {  # what each constructor takes before its span
    tirx.BufferStore: ("buffer", "value", "indices"),
    tirx.Evaluate: ("value",),
    tirx.Bind: ("var", "value"),
    tirx.IfThenElse: ("condition", "then_case", "else_case"),
    tirx.While: ("condition", "body"),
}

_expanding: ContextVar[list[Any] | None] = ContextVar("tirx_cuda_tile_primitive", default=None)


def stack_of(node: Any) -> Stack:
    """The lines that made an IR node, outermost first, without those in TVM's own `T.inline` bodies."""
    places = [(str(span.source_name.name), span.line) for span in spans_of(node) if span.source_name]
    return tuple(place for place in places if not place[0].startswith(_TVM))


def keep_lines_of_tile_primitives() -> None:
    """What a tile primitive expands to has the lines of TVM's Python. Put the call's line before those."""

    def dispatch(stock: Callable[..., Any], call: Any, context: Any) -> Any:
        if stack_of(call) or not call.span:  # any other is part of the expansion before it
            _expanding.set(spans_of(call))
        function, outer = stock(call, context), _expanding.get()
        if function is None or not outer:
            return function

        def located(statement: tirx.Stmt) -> tirx.Stmt:
            fields = [getattr(statement, name) for name in _FIELDS[type(statement)]]
            return type(statement)(*fields, ir.SequentialSpan([*outer, *spans_of(statement)]))

        return function.with_body(tvm_ffi.structural_map(function.body, (tuple(_FIELDS), located)))

    wrap_global("tirx.f_op_dispatcher", dispatch)


def show_parser_errors() -> None:
    """TVM's `sys.excepthook` prints nothing of a parser's error but a note on `TVM_BACKTRACE`."""
    stock = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, tvm.error.DiagnosticError) and not tvm._should_print_backtrace():
            sys.stderr.writelines(traceback.format_exception_only(error))
            kind = tvm.error.DiagnosticError  # ours are of subclasses, and as little helped by a traceback
        stock(kind, error, frames)

    sys.excepthook = hook
