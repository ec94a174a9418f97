"""TVMScript's builder, and the state of its parser while it calls us."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal, cast

import tvm
from tvm import ir
from tvm.ir.prim import _ffi_api as operators
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import doc
from tvm.script.parser.core.evaluator import ExprEvaluator
from tvm.tirx.script.builder import ir as builder

from tirx_cuda.errors import Error


def set_script_attribute(name: str, value: Any) -> None:
    builder.register_script_namespace(name, value)


def allocate_registers(dtype: str, length: int) -> Any:
    return builder.alloc_local((length,), dtype)


def emit(call: ir.Call) -> None:
    builder.evaluate(IRBuilder.current()._set_current_source_span(call))


def wrap_folding_operators(wrapper: Callable[..., ir.Expr]) -> None:
    """Route the operators that can fold an operand away (`x * 0`, `x % 1`) through `wrapper`."""
    divisions = ("Div", "IndexDiv", "IndexMod", "TruncDiv", "TruncMod", "FloorDiv", "FloorMod")
    for name in ("Mul", "And", "Or", *divisions):
        original = getattr(operators, f"_Op{name}")
        setattr(operators, f"_Op{name}", functools.partial(wrapper, original, name in ("And", "Or")))


def expression_context() -> Literal["outside", "statement", "conditional", "loop test"]:
    """Whether the expression that TVMScript is evaluating runs exactly once, with its statement."""
    if not IRBuilder.is_in_scope():
        return "outside"
    child, conditional = None, False
    for frame in _frames():
        if _is_visit(frame):
            node = frame.f_locals["node"]
            conditional |= child is not None and any(child is branch for branch in _branches(node))
            child = node
        elif child is not None and frame.f_code.co_name.startswith("visit_"):
            if frame.f_code.co_name == "visit_while":
                return "loop test"
            break
    return "conditional" if conditional else "statement"


@contextlib.contextmanager
def errors_at_kernel_line() -> Iterator[None]:
    """Add the kernel's line to our errors, and keep TVMScript's parser from replacing their type."""
    try:
        yield
    except Error as error:
        visit = next(filter(_is_visit, _frames()), None)
        parser = visit and visit.f_locals["self"].parser
        if visit is None or parser is None or isinstance(error, tvm.error.DiagnosticError):
            raise
        try:
            parser.diag.error(visit.f_locals["node"], str(error))
        except tvm.error.DiagnosticError as diagnostic:
            message = str(diagnostic).removeprefix("error: ")
        raise _as_diagnostic(cast(Any, type(error)))(message) from error.__cause__


def _frames() -> Iterator[FrameType]:
    """The frames of the Python stack, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_visit(frame: FrameType) -> bool:
    return frame.f_code is ExprEvaluator._visit_node.__code__


def _branches(node: Any) -> Sequence[Any]:
    if isinstance(node, doc.BoolOp):
        return list(node.values[1:])
    if isinstance(node, doc.IfExp):
        return [node.body, node.orelse]
    is_choice = isinstance(node, doc.Call) and getattr(node.func, "attr", "") in ("if_then_else", "Select")
    return list(node.args[1:]) if is_choice else []


@functools.cache
def _as_diagnostic(kind: Any) -> type[Error]:
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (kind, self.args)}
    return type(kind.__name__, (kind, tvm.error.DiagnosticError), members)
