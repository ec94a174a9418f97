"""TVMScript's builder, and the state of its parser while it calls us."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal, cast

import tvm
from tvm import ir, tirx
from tvm.script import tirx as script
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import doc
from tvm.script.parser.core.evaluator import ExprEvaluator
from tvm.script.parser.core.parser import Parser
from tvm.tirx.script.builder import frame as frames
from tvm.tirx.script.builder import ir as builder

from tirx_cuda.errors import Error, OperandError
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import calls_in, identity, nodes_in, op_name, side_effects_in

SCRIPT = script  # what kernels call `T`

_INTERMEDIATE = "__tvm_tmp_value_"  # starts the evaluator's name for each value that it has computed
_PENDING = "_tirx_cuda_pending_calls"


def set_script_attribute(name: str, value: Any) -> None:
    builder.register_script_namespace(name, value)


def open_frames() -> list[Any]:
    """The builder's frames in the function being built, outermost first."""
    return list(IRBuilder.current().frames) if IRBuilder.is_in_scope() else []


def at_end_of(scope: Any, emit: Callable[[], None]) -> None:
    """What `emit` emits ends the frame's body. Later ones run first."""
    scope.add_callback(crosses_ffi(emit))


def is_loop(scope: Any) -> bool:
    return isinstance(scope, frames.ForFrame | frames.WhileFrame)


def is_branch(scope: Any) -> bool:
    return isinstance(scope, frames.ThenFrame | frames.ElseFrame)


def is_function(scope: Any) -> bool:
    return isinstance(scope, frames.PrimFuncFrame)


def is_device_entry(scope: Any) -> bool:
    return isinstance(scope, frames.AttrFrame) and scope.attr_key == "tirx.device_entry"


def declare_dynamic_shared(size: int) -> None:
    builder.add_to_parent(
        tirx.AttrStmt(0, "tirx.dyn_smem_bytes", tirx.IntImm("int64", size), tirx.Evaluate(0))
    )


def declare_early_launch() -> None:
    """Let the kernel start before the previous one in its stream has ended."""
    builder.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})


def allocate_registers(dtype: str, length: int) -> Any:
    return builder.alloc_local((length,), dtype)


def emit(call: ir.Call) -> None:
    """Run a call that fills registers: inside the expression that picks one of them, or as a statement."""
    call, visits = IRBuilder.current()._set_current_source_span(call), list(_visits())
    if visits:
        evaluator = visits[0].f_locals["self"]
        if _is_subscripted(visits):
            vars(evaluator).setdefault(_PENDING, {})[visits[1].f_locals["node"]] = call
            return
        if _overtakes(
            call, [v for name, v in evaluator.value_table.items() if name.startswith(_INTERMEDIATE)]
        ):
            raise OperandError(
                "returns several values, so it would run before what is to its left; assign them first"
            )
    builder.evaluate(call)


def with_pending_call(stock: Callable[..., Any], evaluator: Any, node: Any) -> Any:
    """Wraps the evaluator's visit of a node, so that `f(p)[0]` runs `f` just where it stands."""
    result = stock(evaluator, node)
    if (
        isinstance(node, doc.Subscript)
        and (call := vars(evaluator).get(_PENDING, {}).pop(node, None)) is not None
    ):
        value = evaluator.value_table[result.id]
        if ir.is_prim_expr(value):
            evaluator.value_table[result.id] = tirx.Let(tirx.Var("filled", call.ty), call, value)
        else:
            builder.evaluate(call)
    return result


def _visits() -> Iterator[FrameType]:
    """The frames that visit the expression being evaluated, innermost first."""
    starts = (Parser.visit.__code__, as_own_statement.__code__)
    return filter(_is_visit, itertools.takewhile(lambda frame: frame.f_code not in starts, _frames()))


def as_own_statement(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function whose code is no part of the expression that the parser is evaluating."""
    return function(*args, **kwargs)


def _is_subscripted(visits: list[FrameType]) -> bool:
    """Whether the kernel's own text calls the intrinsic, and at once indexes its results."""
    if len(visits) < 2:
        return False
    state, parent = visits[0].f_locals, visits[1].f_locals["node"]
    if not (isinstance(parent, doc.Subscript) and parent.value is state["node"]):
        return False
    callee = state["self"].value_table.get(state["fields"]["func"].id) if "func" in state["fields"] else None
    return hasattr(callee, "_codegen")


def _overtakes(call: ir.Call, evaluated: list[Any]) -> bool:
    """Whether it matters that `call` runs before these expressions, of which its operands are some."""

    def reads(root: Any) -> list[Any]:
        named = {identity(c.args[0]) for c in calls_in(root) if op_name(c) == "tirx.address_of"}
        return [load for load in nodes_in(root, ir.TensorLoad) if identity(load) not in named]

    exprs = [value for value in evaluated if isinstance(value, ir.Expr)]
    own = set(map(identity, nodes_in(call, ir.Call, ir.TensorLoad)))
    if any(identity(effect) not in own for effect in side_effects_in(exprs)):
        return bool(reads([arg for arg in call.args if not isinstance(arg, ir.Tuple)]) or _has_pointer(call))
    loads = [load for load in reads(exprs) if identity(load) not in own]
    return _has_pointer(call) and any(load.source.ty.storage_scope != "local" for load in loads)


def _has_pointer(call: ir.Call) -> bool:
    return any(isinstance(arg.ty, ir.PointerType) for arg in call.args)


def expression_context() -> Literal["outside", "statement", "conditional", "loop test"]:
    """Whether the expression that TVMScript is evaluating runs exactly once, with its statement."""
    if not IRBuilder.is_in_scope():
        return "outside"
    if _is_subscripted(list(_visits())):
        return "statement"
    child, conditional = None, False
    for frame in _frames():
        if frame.f_code is as_own_statement.__code__:
            break
        if _is_visit(frame):
            node = frame.f_locals["node"]
            conditional |= child is not None and any(child is branch for branch in _branches(node))
            child = node
        elif child is not None and frame.f_code.co_name.startswith("visit_"):
            if frame.f_code.co_name == "visit_while":
                return "loop test"
            break
    return "conditional" if conditional else "statement"


def report_keeping_type(stock: Callable[..., Any], parser: Parser, node: Any, err: Any) -> None:
    """Wraps the parser's report, which adds the kernel's line to an error but would replace its type.

    TVM passes `err` by that name.
    """
    try:
        stock(parser, node, err)
    except tvm.error.DiagnosticError as diagnostic:
        if diagnostic is err or not isinstance(err, Error):
            raise
        message = str(diagnostic).removeprefix("error: ")
        raise _as_diagnostic(cast(Any, type(err)))(message) from err.__cause__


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
