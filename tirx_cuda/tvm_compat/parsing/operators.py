"""TVM's operators fold while a kernel is parsed, before any pass could see what they lose.

They drop a call in `f(p) * 0`, repeat one in `T.abs(f(p))`, take `x * 0.0` for 0 and `x + 0.0` for `x`, and
compute on float literals in double. A loop subtracts its bounds in the same way.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.ir.prim import _ffi_api as operators
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import doc
from tvm.script.parser.core import evaluator as evaluation
from tvm.tirx import _ffi_api as functions
from tvm.tirx.script.builder import _ffi_api as builders

from tirx_cuda.tvm_compat.nodes import identity, rewrite, side_effects_in
from tirx_cuda.tvm_compat.parsing.values import expressions_in, is_computed, map_expressions, snapshot
from tirx_cuda.tvm_compat.pieces import accesses_in, rounded, type_of, wrapped

_DROPPED = "unused"  # names the result of a call that TVM would have dropped
_ARITHMETIC = {"_OpAdd": tirx.Add, "_OpSub": tirx.Sub, "_OpMul": tirx.Mul, "_OpDiv": tirx.Div}
_OVERFLOWING: dict[str, Callable[..., int]] = {
    "_OpSub": operator.sub,
    "left_shift": operator.lshift,
    "abs": abs,
    "_cast": int,
}
_DIVISIONS = ("IndexDiv", "IndexMod", "TruncDiv", "TruncMod", "FloorDiv", "FloorMod", "CeilDiv", "Mod")
_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_FOLDING = {
    operators: (
        *_ARITHMETIC,
        *(f"_Op{name}" for name in (*_DIVISIONS, *_COMPARISONS, "Min", "Max")),
        *("_cast", "ceil", "left_shift", "right_shift", "bitwise_and", "bitwise_or", "bitwise_xor"),
    ),
    functions: ("abs", "floor", "round", "trunc", "nearbyint", "isinf", "isfinite", "isnan", "_OpLogAddExp"),
    builders: ("min", "max", "Float16", "BFloat16", "Float32", "Float64", "UInt64"),
}


def install() -> None:
    def wrap(module: Any, name: str, wrapper: Callable[..., Any], *bound: Any) -> None:
        setattr(module, name, functools.partial(wrapper, getattr(module, name), *bound))

    for module, names in _FOLDING.items():
        for name in names:
            wrap(module, name, _operate, name)
    for name in ("_OpAnd", "_OpOr"):
        wrap(operators, name, _short_circuit)
    for name in ("Serial", "Parallel", "Vectorized", "Unroll"):
        wrap(builders, name, _loop)
    wrap(builders, "Grid", _grid)
    wrap(builders, "BufferStore", _store)


def _store(stock: Callable[..., Any], buffer: Any, value: Any, *rest: Any) -> Any:
    if value is None:  # TVM would crash
        raise TypeError("there is no value to store; a T.inline function gives none")
    return stock(buffer, _exact(value), *rest)


def _grid(stock: Callable[..., Any], extents: Any, dtype: Any) -> Any:
    """A grid is nested loops, whose inner bounds would be read again on each outer trip."""
    if accesses_in(expressions_in(extents[1:])) or side_effects_in(expressions_in(extents[1:])):
        extents = map_expressions(extents, lambda extent: snapshot(extent, "bound"))
    return stock(extents, dtype)


def _typed(operand: Any, name: str, args: tuple[Any, ...]) -> Any:
    """TVM refuses an int of 64 bits, cuts one to 32 in a bitwise operator, and adds bools as bools."""
    kinds = [type_of(arg) for arg in args if isinstance(arg, ir.Expr)]
    if name in ("_OpAdd", "_OpSub") and isinstance(operand, ir.Expr):
        is_count = [kind.kind for kind in kinds] == ["bool", "bool"]
        return tirx.Cast(type_of(operand).of("int32"), operand) if is_count else operand
    if not isinstance(operand, int) or -(2**31) <= operand < 2**31:
        return operand
    if name.startswith("bitwise") or name.endswith("shift"):
        fitting = [k.element for k in kinds if k.kind != "float" and wrapped(operand, k).value == operand]
        return tirx.IntImm(next(iter(fitting), "int64" if operand < 2**63 else "uint64"), operand)
    return tirx.IntImm("uint64", operand) if 2**63 <= operand < 2**64 else operand


def _exact(operand: Any) -> Any:
    return rounded(operand) if isinstance(operand, tirx.FloatImm) else operand


def _operate(stock: Callable[..., Any], name: str, *args: Any) -> Any:
    if not IRBuilder.is_in_scope():
        return stock(*args)
    # Under a builder, `a == b` is not yet an expression.
    args = tuple(arg.asobject() if isinstance(arg, tvm_ffi.ObjectConvertible) else arg for arg in args)
    if name in ("_OpAdd", "_OpSub") or any(isinstance(arg, int) and abs(arg) >= 2**31 for arg in args):
        args = tuple(_typed(arg, name, args) for arg in args)
    if name in _ARITHMETIC and (kept := _with_float_zero(stock, _ARITHMETIC[name], *args)) is not None:
        return kept
    if name in _OVERFLOWING and (constant := _wrapping(stock, name, args)) is not None:
        return constant
    result = stock(*args)
    if any(isinstance(arg, tirx.FloatImm) for arg in args) and not _holds(result, args):
        result = stock(*map(_exact, args))
    computed = list(filter(is_computed, args))
    calls = side_effects_in(computed) if computed and not _holds(result, computed) else []
    if calls and list(map(identity, calls)) != list(map(identity, side_effects_in(result))):
        return _with_names(stock, args)
    return result


def _wrapping(stock: Callable[..., Any], name: str, args: tuple[Any, ...]) -> Any:
    """The result for integer literals. TVM refuses one that wraps, or takes it for its unwrapped value."""
    operands = [arg for arg in args if not isinstance(arg, str | ir.Type | ir.Span | None)]
    if not all(isinstance(operand, tirx.IntImm | int) for operand in operands):
        return None
    kind = type_of(_unfolded(stock, args))
    is_defined = name != "left_shift" or 0 <= int(operands[1]) < kind.bits
    is_integer = kind.kind != "float" and kind.lanes == 1
    return wrapped(_OVERFLOWING[name](*map(int, operands)), kind) if is_defined and is_integer else None


def _unfolded(stock: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The operator on unknown operands of the same types."""
    exprs = [operators.convert(arg) if isinstance(arg, int | float) else arg for arg in args]
    return stock(*(tirx.Var("operand", e.ty) if isinstance(e, ir.Expr) else e for e in exprs))


def _holds(result: Any, operands: Any) -> bool:
    """Whether `result` is plainly one node over these operands, so that nothing was folded."""
    fields = (result.a, result.b) if hasattr(result, "b") else ()
    return bool(fields) and all(any(map(o.same_as, fields)) for o in operands if isinstance(o, ir.Expr))


def _with_float_zero(stock: Callable[..., Any], node: Any, a: Any, b: Any, span: Any = None) -> Any:
    """The node itself, if an operand is a zero and the result a float. TVM would fold it as an integer."""
    values = [x.value if isinstance(x, tirx.FloatImm | tirx.IntImm) else x for x in (a, b)]
    if not any(isinstance(value, int | float) and value == 0 for value in values):
        return None
    operands = [x if isinstance(x, ir.Expr) else operators.convert(x) for x in (_exact(a), _exact(b))]
    if not any(type_of(operand).kind == "float" for operand in operands):
        return None
    result = _unfolded(stock, (*operands, span)).ty
    a, b = (operators._cast(result.dtype, operand, None) for operand in operands)
    if node is tirx.Div and isinstance(b, tirx.FloatImm) and b.value == 0:  # TVM's analyses raise at it
        return tirx.Mul(a, tirx.FloatImm(b.ty, math.copysign(math.inf, b.value)), span)
    return node(a, b, span)


def _with_names(apply: Callable[..., Any], operands: Any) -> Any:
    """`apply(*operands)`, with each computed operand evaluated once before it."""
    names = [tirx.Var("operand", operand.ty) if is_computed(operand) else operand for operand in operands]
    body = apply(*names)
    is_dropped = isinstance(body, ir.Constant)
    for name, operand in reversed(list(zip(names, operands, strict=True))):
        if is_computed(operand):
            body = tirx.Let(tirx.Var(_DROPPED, name.ty) if is_dropped else name, operand, body)
    return body


def _short_circuit(stock: Callable[..., Any], left: Any, right: Any, span: Any) -> Any:
    result = stock(left, right, span)
    if isinstance(result, ir.Constant) and is_computed(left) and side_effects_in(left):
        return tirx.Let(tirx.Var(_DROPPED, left.ty), left, result)
    return result


def as_stock_parses(module: ir.IRModule) -> ir.IRModule:
    """Drops what stock TVM's parser would have folded away, in a module that does not use the plugin."""
    module = module.clone()
    for name, function in list(module.functions.items()):
        if isinstance(function, tirx.PrimFunc):
            body = rewrite(function.body, tirx.Let, lambda let: let.body if let.var.name == _DROPPED else let)
            module[name] = function.with_body(body, function.span)
    return module


def compare(stock: Callable[..., Any], evaluator: Any, fields: dict[str, Any]) -> Any:
    """`0 < f(p) < 8` holds its middle twice, which a printed script would call twice."""
    ops, nodes = list(fields["ops"]), (fields["left"], *fields["comparators"])
    values = [_value_of(evaluator, node) for node in nodes]

    def chain(left: Any, ops: list[Any], rest: list[Any]) -> Any:
        def both(a: Any, b: Any) -> Any:
            return evaluation._eval_op(doc.And(), [_comparison(ops[0], a, b), chain(b, ops[1:], rest[1:])])

        if len(ops) == 1:
            return _comparison(ops[0], left, rest[0])
        return (
            _with_names(both, [left, rest[0]])
            if side_effects_in(expressions_in(rest[0]))
            else both(left, rest[0])
        )

    is_of_values = any(ir.is_prim_expr(value) for value in values)
    return chain(values[0], ops, values[1:]) if is_of_values else stock(evaluator, fields)


def _value_of(evaluator: Any, node: Any) -> Any:
    """The value of a name or a constant, without compiling it."""
    is_known = isinstance(node, doc.Name) and node.id in evaluator.value_table
    return evaluator.value_table[node.id] if is_known else evaluator._eval_expr(node)


def _comparison(op: Any, a: Any, b: Any) -> Any:
    if isinstance(op, doc.In | doc.NotIn) and ir.is_prim_expr(a) and not isinstance(a, ir.Constant):
        return _is_among(a, b, isinstance(op, doc.In))
    result = evaluation._eval_op(op, [a, b])
    sides = [getattr(result, side, None) for side in "ab"] if isinstance(result, ir.Expr) else [None]
    if all(isinstance(side, tirx.IntImm) and type_of(side).kind == "uint" for side in sides):
        return tirx.const(
            evaluation._eval_op(op, [result.a.value, result.b.value])
        )  # TVM raises as it subtracts them
    return result


def _is_among(value: Any, choices: Any, is_wanted: bool) -> Any:
    """Python's `in` would compare the expressions rather than their values."""

    def test(named: Any) -> Any:
        matches = [evaluation._eval_op(doc.Eq(), [named, choice]) for choice in choices]
        found = functools.reduce(tirx.Or, matches) if matches else tirx.const(False)
        return found if is_wanted else tirx.Not(found)

    return _with_names(test, [value]) if side_effects_in(value) else test(value)


def _loop(stock: Callable[..., Any], start: Any, stop: Any, annotations: Any, step: Any, dtype: Any) -> Any:
    """A loop keeps `start` and the simplified `stop - start`. That is right unless an effect is near."""
    frame, bounds = stock(start, stop, annotations, step, dtype), [start, stop, step]
    compound = list(filter(is_computed, bounds))
    if not compound or not side_effects_in(compound):
        return frame
    if not is_computed(start) and tvm_ffi.structural_equal(frame.doms[0].extent, stop):
        return frame
    start, stop, step = (snapshot(bound, "bound") if is_computed(bound) else bound for bound in bounds)
    return stock(start, stop, annotations, step, dtype)
