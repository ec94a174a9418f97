"""Reading and rebuilding nodes of the IR."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.errors import OperandError
from tirx_cuda.tvm_compat.ops import BUILTIN_OPS, EFFECT_KINDS

IF_THEN_ELSE = "prim.if_then_else"

# Conversions, and the calls whose place in an expression TVM's passes rely on.
_OPAQUE_BUT_REPEATABLE = re.compile(
    r"tirx\.(selector|tvm_stack_\w+|cuda\.(elect_sync|cvta_generic_to_shared|get_tmem_addr|smem_addr_from_uint64"
    r"|sm100_2sm_leader_smem_addr|float_as_uint|uint_as_float|half2float|bfloat162float|make_float2|float2_[xy]"
    r"|f(add|mul)2_rn|hm(ax|in)2|ffs_u32|float22bfloat162_rn\w*|fp8x4_e4m3_from_float4))"
)
_INT64_ARRAY_ELEMENT = 17  # in TVMStructFieldKind
_STAMP = ir.SourceName("<tirx-cuda definition>")
_SPAN = next(field for field in ir.Expr.__tvm_ffi_type_info__.fields if field.name == "span")


def dtype_of(expr: ir.Expr) -> str:
    """The dtype of a value, or of what a pointer points to; empty for void and for anything else."""
    return dtype_of_type(expr.ty)


def dtype_of_type(ty: ir.Type) -> str:
    if isinstance(ty, ir.PointerType):
        ty = ty.element_type
    return str(ty.dtype).replace("void", "") if isinstance(ty, ir.PrimType) else ""


@functools.cache
def split_lanes(dtype: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)x(\d+)", dtype)
    return (match[1], int(match[2])) if match else (dtype, 1)


def identity(node: tvm_ffi.Object) -> int:
    """Equal for two Python handles of one living IR node."""
    return int(node.__chandle__())


def nodes_in(root: Any, *kinds: type) -> list[Any]:
    """The nodes of these classes under `root`, which may be a list, operands first."""
    nodes: list[Any] = []
    tvm_ffi.structural_walk(root, (kinds, nodes.append))
    return nodes


def calls_in(root: Any) -> list[ir.Call]:
    return nodes_in(root, ir.Call)


def rewrite(root: Any, kinds: Any, replace: Callable[[Any], Any], order: str = "post") -> Any:
    """`root` with each node of these classes replaced. TVM does the walk, so depth is no limit."""
    errors: list[BaseException] = []  # tvm-ffi frees a rebuilt node twice if its callback raises

    def visit(node: Any) -> Any:
        try:
            return node if errors else replace(node)
        except BaseException as error:
            errors.append(error)
            return node

    rewritten = tvm_ffi.structural_map(root, (kinds, visit), order=order)
    if errors:
        raise errors[0]
    return rewritten


def op_name(node: Any) -> str:
    """The name of the Op that a node calls; empty for any other node, and for a call of a function."""
    return str(node.op.name) if isinstance(node, ir.Call) and isinstance(node.op, ir.Op) else ""


def effects_in(node: Any) -> list[ir.Call]:
    """The calls that TVM does not know to be pure, operands first."""

    def is_pure(call: ir.Call) -> bool:
        kind = call.op.get_attr("TCallEffectKind") if isinstance(call.op, ir.Op) else None
        return kind is not None and kind <= EFFECT_KINDS["pure"]

    return [call for call in calls_in(node) if not is_pure(call)]


def has_side_effect(call: ir.Call) -> bool:
    """Whether it matters how often and when a call runs."""
    if not isinstance(call.op, ir.Op):
        return True
    kind, name = call.op.get_attr("TCallEffectKind"), call.op.name
    if name in BUILTIN_OPS:
        return kind == EFFECT_KINDS["opaque"] and not _OPAQUE_BUT_REPEATABLE.fullmatch(name)
    return kind is None or kind > EFFECT_KINDS["pure"]


def side_effects_in(node: Any) -> list[ir.Call]:
    return list(filter(has_side_effect, calls_in(node)))


def starts_threads(node: Any) -> bool:
    """Whether a statement's body runs on the device, while its extent is the host's to compute."""
    if isinstance(node, tirx.For):
        return bool(node.kind == tirx.ForKind.THREAD_BINDING)
    return isinstance(node, tirx.AttrStmt) and node.attr_key in ("tirx.device_entry", "thread_extent")


def with_body(node: tirx.Stmt, body: tirx.Stmt) -> tirx.Stmt:
    """A loop or an attribute around another body."""
    if isinstance(node, tirx.AttrStmt):
        return tirx.AttrStmt(node.node, node.attr_key, node.value, body, node.span)
    head = node.loop_var, node.min, node.extent, node.kind
    return tirx.For(*head, body, node.thread_binding, node.annotations, node.step, node.span)


def narrowed_size(value: ir.Expr) -> ir.Call | None:
    """If a host function's `value` is a cast of an entry of a tensor's shape, that int64 entry."""
    read: Any = value.value if isinstance(value, tirx.Cast) else None
    is_size = op_name(read) == "tirx.tvm_struct_get" and int(read.args[2]) == _INT64_ARRAY_ELEMENT
    return read if is_size else None


def is_row_major(buffer: Any) -> bool:
    """Whether a buffer has no layout but the one that it gets by default."""
    usual = tirx.decl_buffer(buffer.ty.shape, buffer.ty.dtype).ty.layout
    return buffer.ty.layout is None or bool(tvm_ffi.structural_equal(buffer.ty.layout, usual))


def to_expressions(values: Sequence[Any]) -> list[ir.Expr]:
    """Python numbers and strings as the constants that `T.call_intrin` would make of them."""
    try:
        return list(tirx.call_intrin("void", "tirx.cuda.func_call", *values).args)
    except (TypeError, ValueError):
        raise OperandError(f"takes expressions, numbers and strings, not {list(values)}") from None


def string_attrs(call: ir.Call | None) -> dict[str, str]:
    attrs = None if call is None else call.attrs
    return {str(key): str(value) for key, value in attrs.items()} if isinstance(attrs, ir.DictAttrs) else {}


def spans_of(node: Any) -> list[Any]:
    """Where TVMScript made an IR node. One from an inlined function has several places, innermost last."""
    return [span for span in _all_spans(node) if not _is_stamp(span)]


def stamp_of(call: ir.Call) -> int | None:
    return next((int(span.line) for span in _all_spans(call) if _is_stamp(span)), None)


def set_stamp(call: ir.Call, number: int) -> None:
    """Put a number among a call's spans, in place. Passes keep it, but it is neither printed nor compared."""
    _SPAN.setter(call, ir.SequentialSpan([ir.Span(_STAMP, number, number, 0, 0), *spans_of(call)]))


def _all_spans(node: Any) -> list[Any]:
    return [span for span in getattr(node.span, "spans", [node.span]) if span]


def _is_stamp(span: Any) -> bool:
    return bool(_STAMP.same_as(span.source_name))


def location(node: Any) -> str | None:
    """`file:line` of the TVMScript that made an IR node."""
    spans = [] if node is None else spans_of(node)
    return f"{spans[-1].source_name.name}:{spans[-1].line}" if spans and spans[-1].source_name else None
