"""The arguments of a `T.inline` function are evaluated once, at the call.

TVM pastes an argument's expression wherever the parameter stands, so its calls run for each use, and its
loads see what the body has written since. Such an argument gets a copy. A variable that the body assigns to,
or hands on, stays the caller's: that is how an inline function returns a result.
"""

import ast
import inspect
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import doc

from tirx_cuda.tvm_compat.nodes import calls_in, identity, nodes_in, op_name, side_effects_in
from tirx_cuda.tvm_compat.parsing.attempts import attempt_of, current_parser
from tirx_cuda.tvm_compat.parsing.values import expressions_in, map_expressions, may_change, snapshot
from tirx_cuda.tvm_compat.pieces import ADDRESS_OF, accesses_in, is_local, variables_in


def call_inline(stock: Callable[..., Any], inline: Any, /, *args: Any, **kwargs: Any) -> Any:
    parser, given = current_parser(), [*args, *kwargs.values()]
    exprs = expressions_in(given)
    if parser is None or not exprs:
        return stock(inline, *args, **kwargs)
    attempt = attempt_of(parser)
    key = attempt.open_statements[-1].place, attempt.count("inline"), "copies"
    copied = set(attempt.notes.get(key, ()))
    for i, expr in enumerate(exprs):
        later = side_effects_in(exprs[i + 1 :])
        if side_effects_in(expr) or (later and may_change([expr], later)):
            copied.add(i)
    numbers = iter(range(len(exprs)))
    given = map_expressions(
        given, lambda expr: snapshot(expr, "argument") if next(numbers) in copied else expr
    )
    args, kwargs = tuple(given[: len(args)]), dict(zip(kwargs, given[len(args) :], strict=True))

    frames = IRBuilder.current().frames
    depth, start = len(frames), len(frames[-1].stmts)
    result = stock(inline, *args, **kwargs)
    frames = list(IRBuilder.current().frames)[depth - 1 :]  # the body may have left scopes open
    body = [stmt for frame in frames for stmt in frame.stmts][start:]
    stale = [i for i, expr in enumerate(exprs) if i not in copied and _is_used_after_a_write(expr, body)]
    if stale := [i for i in stale if not _is_reference(exprs[i], inline, args, kwargs, body)]:
        attempt.notes[key] = sorted({*attempt.notes.get(key, ()), *stale})
    return result


def _is_used_after_a_write(argument: Any, body: list[Any]) -> bool:
    loads = accesses_in(argument)
    read, uses = {identity(load.source) for load in loads}, set(map(identity, loads))
    is_shared = any(load.source.ty.storage_scope.startswith("shared") for load in loads)

    def writes(node: Any) -> bool:
        if any(identity(store.buffer) in read for store in nodes_in(node, tirx.BufferStore)):
            return True
        calls = side_effects_in(node)  # one of them may wait for another thread's write
        pointers = [c for c in calls_in(calls) if isinstance(c.ty, ir.PointerType)]
        handed = {identity(c.args[0].source) for c in pointers if isinstance(c.args[0], ir.TensorLoad)}
        return bool(
            calls and (is_shared or read & (handed | variables_in(list(filter(_is_buffer_data, pointers)))))
        )

    is_written = is_stale = False

    def visit(stmt: Any) -> Any:
        nonlocal is_written, is_stale
        is_loop = isinstance(stmt, tirx.For | tirx.While)
        own = stmt.condition if isinstance(stmt, tirx.IfThenElse) else stmt
        is_used = any(identity(load) in uses for load in nodes_in(own, ir.TensorLoad))
        is_changed = writes(own)
        is_racing = is_loop or bool(side_effects_in(own))
        is_stale |= is_used and (is_written or (is_changed and is_racing))
        is_written |= is_changed
        return None if isinstance(stmt, tirx.IfThenElse) else tvm_ffi.WalkResult.SKIP

    if loads and writes(body):
        kinds = (
            tirx.For,
            tirx.While,
            tirx.IfThenElse,
            tirx.BufferStore,
            tirx.Evaluate,
            tirx.Bind,
            tirx.TilePrimitiveCall,
        )
        tvm_ffi.structural_walk(body, (kinds, visit), order="pre")
    return is_stale


def _is_buffer_data(call: ir.Call) -> bool:
    return op_name(call) == "tirx.buffer_data"


def _is_reference(argument: Any, inline: Any, args: Any, kwargs: Any, body: list[Any]) -> bool:
    """Whether the body treats an element as a place, and not only as a value."""
    if not isinstance(argument, ir.TensorLoad):
        return False
    if any(op_name(call) == ADDRESS_OF and argument.same_as(call.args[0]) for call in calls_in(body)):
        return True
    bound = inspect.signature(inline.func).bind(*args, **kwargs).arguments
    names = {name for name, value in bound.items() if any(map(argument.same_as, expressions_in(value)))}
    for node in ast.walk(doc.from_doc(inline.get_macro_def())):
        if isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Store):
            if all(isinstance(size, tirx.IntImm) and size.value == 1 for size in argument.source.ty.shape):
                return True
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and is_local(argument.source):
            operands = [*node.value.args, *(keyword.value for keyword in node.value.keywords)]
            if any(getattr(getattr(part, "value", part), "id", None) in names for part in operands):
                return True
    return False
