"""Arithmetic is each type's own.

TVM's simplifier treats every number as an integer that cannot overflow: it folds `x - x` for an infinity,
turns `x / 3.0` into a product, and proves that a byte's sum is large. C++ then keeps bytes promoted between
operators, and leaves signed overflow undefined. So `conceal` makes such operators opaque before lowering, and
`reveal` writes them out afterwards, with their wrapping spelled out.

Signed arithmetic on addresses, sizes and counters stays visible, since lowering depends on analysing it.
"""

import functools
import math
import operator
import re
from typing import Any

import tvm
from tvm import ir, tirx

from tirx_cuda.compiler.semantics.opaque import OPERATORS, opaque, operator_of, unknown
from tirx_cuda.tvm_compat.nodes import calls_in, dtype_of, identity, nodes_in, op_name, rewrite
from tirx_cuda.tvm_compat.pieces import (
    ADDRESS_OF,
    IN_RANGE,
    Type,
    call_with,
    cast,
    is_local,
    rounded,
    type_of,
    variables_in,
    wrapped,
)

_WRAPPING = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.LShift: operator.lshift,
}
_WITHOUT_SIGNS = {tirx.FloorDiv: tirx.Div, tirx.FloorMod: tirx.Mod}
_COMPARISONS = {
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
}
_BITWISE = (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
_OTHERS = (tirx.FloorDiv, tirx.FloorMod, tirx.RShift, tirx.BitwiseNot, *_BITWISE)
_LEAVES = (ir.Constant, tirx.Var, ir.TensorLoad, ir.Call)
_DECLARATIONS = (tirx.AllocBuffer, tirx.DeclBuffer)
# Calls that give one of their operands, a thread's index, or an address in shared memory.
_BOUNDED_CALLS = re.compile(
    r"prim\.if_then_else|tirx\.(tvm_warp_shuffle\w*|address_of|buffer_data"
    r"|cuda\.(__shfl\w+|mov_sreg|thread_rank|cvta_generic_to_shared|tc\.shared_address))"
)
_LARGE_FACTOR = 2**16  # from which a product is taken for a hash rather than for an offset


def conceal(function: tirx.PrimFunc) -> tirx.Stmt:
    return rewrite(
        function.body, (*OPERATORS, *_OTHERS, tirx.FloatImm, tirx.IntImm), _Concealer(function).visit, "pre"
    )


def conceal_literals_in_tests(function: tirx.PrimFunc) -> tirx.Stmt:
    """The dispatch of tile primitives simplifies every condition, and raises where a literal would wrap."""

    def literal(node: Any) -> Any:
        if isinstance(node, tirx.Cast):
            return _conceal_cast(node) if isinstance(node.value, tirx.IntImm) else node
        is_plain = dtype_of(node) in ("bool", "int32", "int64") and not _is_extreme(node)
        return node if is_plain else unknown(node)

    def visit(branch: tirx.IfThenElse) -> tirx.Stmt:
        condition = rewrite(branch.condition, (tirx.IntImm, tirx.Cast), literal)
        if condition.same_as(branch.condition) or nodes_in(branch, tirx.TilePrimitiveCall):
            return branch
        return tirx.IfThenElse(condition, branch.then_case, branch.else_case, branch.span)

    return rewrite(function.body, tirx.IfThenElse, visit)


class _Concealer:
    def __init__(self, function: tirx.PrimFunc) -> None:
        self.function = function
        self.visible: dict[int, Any] = {}  # holds each node, so that its identity stays its own
        self.sizes: list[Any] = [p.ty for p in function.params]
        kinds = (ir.TensorLoad, tirx.BufferStore, tirx.For, tirx.AttrStmt, *_DECLARATIONS)
        self.is_in_range = bool(function.attrs.get(IN_RANGE))
        for node in [] if self.is_in_range else nodes_in(function.body, *kinds):
            if isinstance(node, _DECLARATIONS):  # TVM interprets these itself
                self.visible |= {identity(expr): expr for expr in nodes_in(node, ir.Expr)}
                self.sizes.append(node)
            elif isinstance(node, tirx.For):
                self.mark_address([node.min, node.extent, *([] if node.step is None else [node.step])])
            else:
                self.mark_address([node.value] if isinstance(node, tirx.AttrStmt) else list(node.indices))

    def mark_address(self, parts: list[Any]) -> None:
        """An index or a bound is a sum of products, which must not overflow in any case."""
        self.sizes += parts
        while parts:
            part = parts.pop()
            if isinstance(part, tirx.IntImm):
                self.visible[identity(part)] = part
            elif isinstance(part, tirx.FloorDiv) and type_of(part).kind == "int" and _is_lane_count(part.b):
                parts.append(part.a)  # in elements, for a view of wider ones
            elif isinstance(part, tirx.Add | tirx.Sub | tirx.Mul | tirx.Cast) and _is_wide_integer(part):
                operands = [part.value] if isinstance(part, tirx.Cast) else [part.a, part.b]
                if type_of(operands[0]).kind != "float":
                    self.visible[identity(part)] = part
                    parts += operands

    @functools.cached_property
    def data(self) -> set[int]:
        """The variables whose values may come from memory, a call, or an argument that is no size."""
        body = self.function.body
        buffers = [var for var in nodes_in(body, tirx.Var) if tirx.is_buffer_var(var)]
        data = {identity(buffer) for buffer in buffers if not is_local(buffer)}
        definitions = []
        for node in nodes_in(body, tirx.BufferStore, tirx.Bind, tirx.Let, tirx.Evaluate, tirx.DeclBuffer):
            if isinstance(node, tirx.BufferStore | tirx.Bind | tirx.Let):
                target = node.buffer if isinstance(node, tirx.BufferStore) else node.var
                if type_of(node.value).kind != "float":
                    definitions.append((identity(target), node.value))
            else:
                data |= set(map(identity, _written_by(node)))
        addressed = [call.args[0] for call in calls_in(body) if op_name(call) == ADDRESS_OF]
        data |= {identity(place.source) for place in addressed if isinstance(place, ir.TensorLoad)}
        sources = [(target, _is_arbitrary(value), variables_in(value)) for target, value in definitions]
        sizes = variables_in(self.sizes)
        while found := {v for target, _, read in sources if target in sizes for v in read} - sizes:
            sizes |= found
        data |= set(map(identity, self.function.params)) - sizes
        while found := {t for t, is_data, read in sources if t not in data and (is_data or read & data)}:
            data |= found
        return data

    def visit(self, node: Any) -> Any:
        if identity(node) in self.visible:
            return node
        if self.is_in_range and _is_wide_integer(
            node.value if isinstance(node, tirx.Cast) else getattr(node, "a", node)
        ):
            return node if _is_wide_integer(node) or not isinstance(node, tirx.Cast) else _conceal_cast(node)
        if isinstance(node, tirx.FloatImm | tirx.IntImm):
            return self.literal(node)
        if isinstance(node, tirx.Cast):
            return _conceal_cast(node)
        kind = type(node)
        operands = [node.a] if kind is tirx.BitwiseNot else [node.a, node.b]
        operand = type_of(operands[0])
        if operand.kind != "float" and operand.bits < 32:
            return (
                node if kind in _BITWISE and operand.kind == "bool" else _in_a_word(kind, operands, operand)
            )
        if operand.kind == "uint":
            kind = _WITHOUT_SIGNS.get(kind, kind)
        elif operand.kind == "int" and not (kind in _WRAPPING and self.may_overflow(node)):
            return node
        return opaque(kind, operands, node.ty, node.span) if kind in OPERATORS else node

    def may_overflow(self, node: Any) -> bool:
        is_short = isinstance(node.b, tirx.IntImm) and node.b.value < _LARGE_FACTOR.bit_length()
        is_far_shift = isinstance(node, tirx.LShift) and not is_short
        return is_far_shift or _is_arbitrary(node) or bool(variables_in(node) & self.data)

    def literal(self, literal: Any) -> Any:
        """TVM takes -0.0 for 0.0, and compares integers by their difference, which a large one overflows."""
        if isinstance(literal, tirx.FloatImm):
            literal = rounded(literal)
            if literal.value != 0 or math.copysign(1, literal.value) > 0:
                return literal
        elif not _is_extreme(literal):
            return literal
        literal = type(literal)(literal.ty, literal.value)
        self.visible[identity(literal)] = literal
        return unknown(literal)


def _written_by(statement: Any) -> list[Any]:
    """The buffers that a view or a call may fill with anything."""
    if not isinstance(statement, tirx.Evaluate):
        return [var for var in nodes_in(statement, tirx.Var) if tirx.is_buffer_var(var)]
    args = getattr(statement.value, "args", [])
    parts = [part for arg in args for part in (arg.fields if isinstance(arg, ir.Tuple) else [arg])]
    return [part.source for part in parts if isinstance(part, ir.TensorLoad)]


def _is_arbitrary(value: Any) -> bool:
    """Whether a value has a call's result, a converted float or a hash's constant in it."""

    def is_source(node: Any) -> bool:
        if isinstance(node, ir.Call):
            return not _BOUNDED_CALLS.fullmatch(op_name(node))
        if isinstance(node, tirx.Cast):
            return type_of(node.value).kind == "float"
        if isinstance(node, tirx.IntImm):
            return bool(abs(node.value) >= _LARGE_FACTOR**2 // 4)
        factors = [abs(side.value) for side in (node.a, node.b) if isinstance(side, tirx.IntImm)]
        return any(factor >= _LARGE_FACTOR and factor % 16 for factor in factors)

    return any(map(is_source, nodes_in(value, ir.Call, tirx.IntImm, tirx.Cast, tirx.Mul)))


def _is_extreme(literal: tirx.IntImm) -> bool:
    return bool(abs(literal.value) >= 2**30 and abs(literal.value) >= 2 ** (type_of(literal).bits - 2))


def _is_lane_count(expr: Any) -> bool:
    return isinstance(expr, tirx.IntImm) and expr.value in (2, 4, 8, 16)


def _is_wide_integer(expr: Any) -> bool:
    kind = type_of(expr)
    return kind.kind in ("int", "uint") and kind.bits >= 32


def _conceal_cast(node: tirx.Cast) -> Any:
    source, target = type_of(node.value), type_of(node)
    if isinstance(node.value, tirx.IntImm) and target.kind != "float":
        constant = wrapped(node.value.value, target)
        return constant if abs(constant.value) < 2**30 else unknown(constant)
    is_wider = target.bits > source.bits and target.kind in ("int", source.kind)
    keeps_value = source.kind in ("int", "uint") and is_wider
    return node if keeps_value else opaque(tirx.Cast, [node.value], node.ty, node.span)


def _in_a_word(kind: Any, operands: list[Any], narrow: Type) -> Any:
    """An operator on bytes, shorts or bools, as one on int32 whose result is cut down again."""
    if kind is tirx.BitwiseNot and narrow.kind == "bool":
        return tirx.Not(*operands)
    word = narrow.of("int32")
    widened = [tirx.Cast(word, operand) for operand in operands]
    result = opaque(kind, widened, word) if kind in _WRAPPING else kind(*widened)
    return result if kind in _COMPARISONS else opaque(tirx.Cast, [result], narrow.of(narrow.element))


def reveal(function: tirx.PrimFunc) -> tirx.Stmt:
    """Nothing may simplify the result."""
    return rewrite(function.body, ir.Call, _Revealer().visit)


class _Revealer:
    def __init__(self) -> None:
        self.has_folded = False

    def visit(self, call: ir.Call) -> Any:
        kind = operator_of(call)
        operands = [self.folded(arg) for arg in call.args] if self.has_folded else call.args
        if kind is None:  # a codegen may need an operand as a constant
            return call_with(call, operands) if self.has_folded else call
        result = type_of(call)
        if (value := _evaluate(kind, operands, result)) is not None:
            self.has_folded = True
            return wrapped(value, result)
        if kind is tirx.Cast:
            return cast(dtype_of(call), operands[0])
        computed = _computed_in(type_of(operands[0]))
        value = kind(*(cast(computed, operand) for operand in operands))
        return cast(dtype_of(call), value)

    @staticmethod
    def folded(operand: Any) -> Any:
        """Unrolling has made constants of some opaque operators, and so of what stands around them."""
        if isinstance(operand, _LEAVES) or not _is_wide_integer(operand):
            return operand
        parts = nodes_in(operand, tirx.Var, ir.Call, tirx.Cast)
        is_plain = all(isinstance(part, tirx.Cast) and dtype_of(part) == "int64" for part in parts)
        return tvm.sym.Analyzer().simplify(operand) if is_plain else operand


def _evaluate(kind: Any, operands: list[Any], result: Type) -> int | None:
    """An opaque operator on integer literals. None if it has others, or if C++ leaves it undefined."""
    if result.kind == "float" or not all(isinstance(operand, tirx.IntImm) for operand in operands):
        return None
    values = [operand.value for operand in operands]
    if (kind in (tirx.Div, tirx.Mod) and values[1] == 0) or (
        kind is tirx.LShift and not 0 <= values[1] < result.bits
    ):
        return None
    unsigned = {tirx.Div: operator.floordiv, tirx.Mod: operator.mod, tirx.Min: min, tirx.Max: max}
    functions: dict[Any, Any] = {tirx.Cast: int, **unsigned, **_WRAPPING, **_COMPARISONS}
    return int(functions[kind](*values))


def _computed_in(operand: Type) -> str:
    """The type in which C++ computes an operator rightly."""
    if operand.kind == "int":
        return operand.of(f"u{operand.element}")
    is_storage_only = operand.kind == "float" and operand.bits < 16
    return operand.of("float32" if is_storage_only else operand.element)
