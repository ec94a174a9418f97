"""Scalars that TVM prints wrongly, or as C++ that does not compile, in forms that it prints rightly."""

import math
import struct
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.compiler.semantics.loops import with_named_bounds
from tirx_cuda.tvm_compat.nodes import IF_THEN_ELSE, dtype_of, nodes_in, op_name, rewrite
from tirx_cuda.tvm_compat.pieces import accesses_in, call_with, cast, is_local, type_of
from tirx_cuda.tvm_compat.script import SCRIPT

_PRINTED_AS_STATEMENTS = ("tirx.reinterpret", IF_THEN_ELSE)
_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh copysign cos cosh erf exp exp10 exp2 fabs floor fmod hypot log
    log10 log1p nearbyint pow rsqrt sin sinh sqrt tan tanh trunc
"""
_LIBM = {f"tirx.{name}" for name in _FUNCTIONS.split()} | {"prim.ceil", "prim.log2"}
_KINDS = (
    tirx.FloatImm,
    tirx.Cast,
    tirx.And,
    tirx.Or,
    tirx.Select,
    tirx.Min,
    tirx.Max,
    ir.Call,
    tirx.For,
    tirx.AssertStmt,
)


def make_printable(function: tirx.PrimFunc) -> tirx.Stmt:
    return rewrite(function.body, _KINDS, _printable)


def _printable(node: Any) -> Any:
    if isinstance(node, ir.Call):
        name = op_name(node)
        return (
            _shuffle(node)
            if name.startswith("tirx.cuda.__shfl")
            else _in_float(node)
            if name in _LIBM
            else node
        )
    if isinstance(node, tirx.AssertStmt):  # it would be printed as the host's
        return tirx.Evaluate(SCRIPT.cuda.trap_when_assert_failed(node.condition), node.span)
    if isinstance(node, tirx.For):
        return _loop(node)
    if isinstance(node, tirx.FloatImm):
        return _literal(node)
    if type_of(node).lanes > 1:
        return node
    if isinstance(node, tirx.Cast):
        return _conversion(node)
    return _extremum(node) if isinstance(node, tirx.Min | tirx.Max) else _guard(node)


def _loop(loop: tirx.For) -> tirx.Stmt:
    """The printer simplifies a loop's end, which may undo a cast that wraps, or bind a name twice."""
    if isinstance(loop.min, tirx.IntImm) and loop.min.value == 0:
        return loop
    return with_named_bounds(loop, lambda bound: bool(nodes_in(bound, tirx.Cast, tirx.Let)))


def _literal(literal: tirx.FloatImm) -> Any:
    """A double gets 15 decimals, a half does not ask for its header, and few types have an infinity."""
    value, dtype = literal.value, dtype_of(literal)
    if dtype == "float64" and math.isfinite(value) and float(f"{value:.15f}") != value:
        (bits,) = struct.unpack("q", struct.pack("d", value))
        return tirx.call_pure_extern(dtype, "__longlong_as_double", tirx.IntImm("int64", bits))
    if dtype in ("float16", "bfloat16") or (not math.isfinite(value) and type_of(literal).bits < 16):
        return tirx.Cast(dtype, tirx.FloatImm("float32", value))
    return literal


def _conversion(node: tirx.Cast) -> Any:
    """CUDA's narrow floats convert to few types directly. Each of them is exactly a float32."""
    source, target = type_of(node.value), type_of(node)
    is_direct = target.element == "float32" or (target.kind in ("int", "uint") and target.bits >= 32)
    if source.kind == "float" and source.bits < 32 and not (is_direct and source.bits == 16):
        is_packed_pair = target.element in ("float16", "float32") and source.bits < 16
        is_quantised = target.kind == "float" and target.bits < 16 and source.bits == 16
        if not (is_packed_pair or is_quantised):
            return cast(target.element, cast("float32", node.value))
    if (
        source.kind in ("bool", "int", "uint")
        and source.bits == 8
        and target.kind == "float"
        and target.bits < 32
    ):
        return tirx.Cast(target.element, tirx.Cast("int32", node.value))
    return node


def _extremum(node: Any) -> Any:
    """C++ reads -2147483648 as a long, and then finds no `max` for it."""

    def typed(operand: Any) -> Any:
        is_long = any(literal.value == -(2**31) for literal in nodes_in(operand, tirx.IntImm))
        return tirx.Cast(operand.ty, tirx.Cast("int64", operand)) if is_long else operand

    return type(node)(typed(node.a), typed(node.b)) if dtype_of(node) == "int32" else node


def _guard(node: Any) -> Any:
    """Parts of an expression may be printed as statements, ahead of the `&&` or `?` that guards them."""
    if isinstance(node, tirx.Select):
        condition, branches = node.condition, [node.true_value, node.false_value]
    else:
        condition = node.a
        branches = [node.b, tirx.const(False)] if isinstance(node, tirx.And) else [tirx.const(True), node.b]
    parts = nodes_in(branches, ir.Call, tirx.Let)
    hoisted = [p for p in parts if isinstance(p, tirx.Let) or op_name(p) in _PRINTED_AS_STATEMENTS]
    if hoisted and (any(map(_may_fault, accesses_in(hoisted))) or _divisors(hoisted) - _divisors(condition)):
        return ir.Call(IF_THEN_ELSE, [condition, *branches], ret_ty=node.ty)
    return node


def _may_fault(load: Any) -> bool:
    return not (is_local(load.source) and isinstance(load.indices[0], tirx.IntImm))


def _divisors(root: Any) -> set[int]:
    """Their hashes. C++ may assume that a divisor is not zero, and drop the test that says so."""
    divisors = [node.b for node in nodes_in(root, tirx.Div, tirx.Mod)]
    return {tvm_ffi.structural_hash(divisor) for divisor in divisors if not isinstance(divisor, ir.Constant)}


def _in_float(call: ir.Call) -> Any:
    """A function that TVM has left as it is, since CUDA lacks it for a narrow float."""
    kind = type_of(call)
    if kind.kind != "float" or kind.bits >= 32 or kind.lanes > 1:
        return call
    operands = [cast("float32", operand) for operand in call.args]
    return tirx.Cast(
        kind.element, tirx.call_pure_extern("float32", f"{call.op.name.partition('.')[2]}f", *operands)
    )


def _shuffle(call: ir.Call) -> Any:
    """CUDA shuffles nothing narrower than a word, apart from halves."""
    mask, value, *rest = call.args
    kind = type_of(value)
    if kind.bits >= 32 or kind.element in ("float16", "bfloat16") or kind.lanes > 1:
        return call
    bits = tirx.reinterpret("uint8", value) if kind.kind == "float" else value
    moved = tirx.Cast(bits.ty, call_with(call, [mask, tirx.Cast("int32", bits), *rest], "int32"))
    return tirx.reinterpret(kind.element, moved) if kind.kind == "float" else moved
