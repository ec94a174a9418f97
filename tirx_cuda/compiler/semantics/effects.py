"""Calls with side effects run exactly once, and a statement's parts run from left to right.

TVM's simplifier repeats or drops any subexpression: `f(x) // 3` calls twice and `f(x) * 0` never. C++ then
evaluates operands in any order. Both leave a statement alone, so each such call moves into a store of its
own, just before its statement, and so does each load to its left that it may change.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.registry.table import codegen_of
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import (
    IF_THEN_ELSE,
    calls_in,
    dtype_of,
    identity,
    nodes_in,
    op_name,
    rewrite,
    split_lanes,
)
from tirx_cuda.tvm_compat.pieces import (
    ADDRESS_OF,
    accesses_in,
    call_with,
    is_local,
    loop_with,
    registers,
    sequence,
    substitute,
    variables_in,
)

# The fields that a statement evaluates before anything else, in Python's order.
_OPERANDS = {
    tirx.BufferStore: ("value", "indices"),
    tirx.Evaluate: ("value",),
    tirx.Bind: ("value",),
    tirx.IfThenElse: ("condition",),
    tirx.While: ("condition",),
    tirx.AssertStmt: ("condition",),
    tirx.For: ("min", "extent", "step"),
}


def sequence_effects(body: tirx.Stmt, effectful: set[int]) -> tirx.Stmt:
    """`effectful` holds the identities of the calls that have side effects."""
    sequencer = _Sequencer(effectful)

    def one_call_a_trip(loop: tirx.For) -> tirx.For:
        is_vector = loop.kind == tirx.ForKind.VECTORIZED and sequencer.effects_in(loop.body)
        return loop_with(loop, kind=tirx.ForKind.UNROLLED) if is_vector else loop

    body = rewrite(body, tirx.TilePrimitiveCall, sequencer.tile_primitive)
    if effectful:
        body = rewrite(rewrite(body, tirx.For, one_call_a_trip), tuple(_OPERANDS), sequencer.statement)
    # Those that remain are pure. Inside one, TVM would use a common subexpression before computing it.
    return rewrite(body, tirx.Let, lambda let: substitute(let.body, let.var, let.value))


class _Sequencer:
    def __init__(self, effectful: set[int]) -> None:
        self.effectful = effectful
        self.span = None  # of the statement being rewritten
        self.before: list[tirx.Stmt] = []  # what must run before the expression being rewritten
        self.done: dict[int, ir.Expr] = {}  # calls that have run by then, and where their values are
        self.ahead: dict[int, ir.Call] = {}  # the statement's calls that have not been reached yet

    def effects_in(self, node: Any) -> list[ir.Call]:
        return [call for call in calls_in(node) if identity(call) in self.effectful]

    def statement(self, stmt: Any) -> tirx.Stmt:
        operands = [getattr(stmt, name) for name in _OPERANDS[type(stmt)]]
        calls = self.effects_in(operands)
        if not calls or self.may_stay(stmt, operands[0], calls):
            return stmt
        self.span, self.before, self.done = stmt.span, [], {}
        self.ahead = {identity(call): call for call in calls}
        callbacks: list[tuple[Any, Callable[..., Any]]] = [
            (ir.Call, self.call),
            (ir.TensorLoad, self.load),
            (tirx.Let, self.let),
            ((tirx.And, tirx.Or, tirx.Select), self.choice),
        ]
        first, *rest = tvm_ffi.structural_mutate(operands, [(k, crosses_ffi(f)) for k, f in callbacks])
        if isinstance(stmt, tirx.While):  # its test runs before each trip
            leave = tirx.IfThenElse(tirx.Not(first), tirx.Evaluate(tirx.break_loop()), None, stmt.span)
            return tirx.While(tirx.const(True), sequence([*self.before, leave, stmt.body]), stmt.span)
        return sequence([*self.before, _with_operands(stmt, first, *rest)])

    def tile_primitive(self, stmt: Any) -> tirx.Stmt:
        """Evaluates a tile primitive's scalar operands once, before it.

        It would evaluate them again for each element, perhaps after overwriting them.
        """
        written = variables_in(getattr(next(iter(stmt.args), None), "source", []))
        scalars = [arg for arg in stmt.args if isinstance(arg, ir.Expr) and ir.is_prim_expr(arg)]
        kept = [
            s for s in scalars if self.effects_in(s) or written & {identity(a.source) for a in accesses_in(s)}
        ]
        if not kept:
            return stmt
        names = {identity(scalar): tirx.Var("operand", scalar.ty) for scalar in kept}
        before = [tirx.Bind(names[identity(scalar)], scalar, stmt.span) for scalar in kept]
        return sequence([*before, rewrite(stmt, ir.Expr, lambda e: names.get(identity(e), e), "pre")])

    def may_stay(self, stmt: Any, first: Any, calls: list[ir.Call]) -> bool:
        """Whether the calls are the statement's whole value, each an operand of the next, with no load to
        race against."""
        if isinstance(stmt, tirx.For) or not isinstance(first, ir.Call) or not first.same_as(calls[-1]):
            return False
        if isinstance(stmt, tirx.BufferStore) and self.reads_what_changes(stmt.indices, calls):
            return False
        for inner, outer in itertools.pairwise(calls):
            others = [arg for arg in outer.args if not inner.same_as(arg)]
            if len(others) != len(outer.args) - 1 or self.reads_what_changes(others, [inner]):
                return False
        return True

    def reads_what_changes(self, exprs: Any, calls: list[ir.Call]) -> bool:
        return any(self.may_change(load.source, calls) for load in nodes_in(exprs, ir.TensorLoad))

    def may_change(self, buffer: Any, calls: list[ir.Call]) -> bool:
        """Another thread may write any shared buffer while a call waits. Registers must be handed over."""
        if not is_local(buffer):
            return bool(calls)
        for call in calls:
            if any(isinstance(var.ty, ir.PointerType) for var in nodes_in(call, tirx.Var)):
                return True  # a named pointer may lead anywhere
            codegen = codegen_of(call)
            handed = [c for c in calls_in(call) if isinstance(c.ty, ir.PointerType)]
            if identity(buffer) in variables_in(call if codegen and codegen.signature.writes else handed):
                return True
        return False

    @contextmanager
    def branch(self) -> Iterator[list[tirx.Stmt]]:
        outer = self.before, self.done
        self.before, self.done = [], dict(self.done)
        yield self.before
        self.before, self.done = outer

    def keep(self, value: ir.Expr) -> ir.Expr:
        """Evaluate `value` now."""
        if isinstance(value.ty, ir.PointerType):
            pointer = tirx.Var("effect", value.ty)
            self.before.append(tirx.Bind(pointer, value, self.span))
            return pointer
        if not dtype_of(value):
            self.before.append(tirx.Evaluate(value, self.span))
            return tirx.const(0)
        local = registers("effect", dtype_of(value), 1, self.before)
        self.before.append(tirx.BufferStore(local, value, [0], self.span))
        return local[0]

    def load(self, load: ir.TensorLoad, mutator: Any) -> ir.Expr:
        load = mutator.default_mutate(load)
        return self.keep(load) if self.may_change(load.source, list(self.ahead.values())) else load

    def place(self, operand: Any, mutator: Any) -> ir.Expr:
        """An operand that names an element rather than reading it."""
        if isinstance(operand, ir.Tuple):
            return ir.Tuple([self.place(field, mutator) for field in operand.fields])
        return (mutator.default_mutate if isinstance(operand, ir.TensorLoad) else mutator.mutate)(operand)

    def call(self, call: ir.Call, mutator: Any) -> ir.Expr:
        key, name = identity(call), op_name(call)
        if name == IF_THEN_ELSE:
            return self.choice(call, mutator)
        if name == ADDRESS_OF:
            return call_with(call, [self.place(call.args[0], mutator)])
        if key not in self.effectful:
            return mutator.default_mutate(call) if self.ahead or self.effects_in(call) else call
        if key not in self.done:
            # Its own operands are read when it runs, unless one of them has an effect too.
            later, self.ahead = self.ahead, {identity(c): c for c in self.effects_in(list(call.args))}
            for inner in [key, *self.ahead]:
                later.pop(inner, None)
            args = []
            for arg in call.args:  # a comprehension would add a frame to each level of nesting
                args.append(self.place(arg, mutator) if _may_be_result(call, arg) else mutator.mutate(arg))
            self.ahead = later
            self.done[key] = self.keep(call_with(call, args))
        return self.done[key]

    def choice(self, expr: ir.Expr, mutator: Any) -> ir.Expr:
        """An expression that evaluates only some of its operands becomes an `if` statement."""
        condition, *branches = _as_branches(expr)
        key = identity(expr)
        if key in self.done:
            return self.done[key]
        if not (self.ahead or self.effects_in(branches)) or not _is_scalar(condition):
            return mutator.default_mutate(expr)
        if not dtype_of(expr) or isinstance(expr.ty, ir.PointerType):
            return self.choice_without_value(expr, mutator)
        condition, stores = mutator.mutate(condition), []
        local = registers("effect", dtype_of(expr), 1, self.before)
        for branch in branches:
            with self.branch() as before:
                value = mutator.mutate(branch)
            stores.append(sequence([*before, tirx.BufferStore(local, value, [0], self.span)]))
        self.before.append(tirx.IfThenElse(condition, *stores, self.span))
        self.done[key] = local[0]
        return local[0]

    def choice_without_value(self, expr: ir.Call, mutator: Any) -> ir.Expr:
        """No register holds a pointer or nothing, so the choice runs whole: its calls stay guarded."""
        condition, *branches = expr.args
        condition = mutator.mutate(condition)
        for call in self.effects_in(branches):
            self.ahead.pop(identity(call), None)
        return self.keep(call_with(expr, [condition, *branches]))

    def let(self, expr: tirx.Let, mutator: Any) -> ir.Expr:
        if identity(expr) not in self.done:
            if not self.effects_in(expr):
                return self.keep(expr) if self.reads_what_changes(expr, list(self.ahead.values())) else expr
            value = mutator.mutate(expr.value)
            if dtype_of(expr.value):
                self.before.append(tirx.Bind(expr.var, value, self.span))
            self.done[identity(expr)] = mutator.mutate(expr.body)
        return self.done[identity(expr)]


def _is_scalar(expr: ir.Expr) -> bool:
    return split_lanes(dtype_of(expr))[1] == 1


def _may_be_result(call: ir.Call, operand: Any) -> bool:
    """An instruction with no value of its own may write the registers among its operands."""
    is_register = isinstance(operand, ir.TensorLoad) and is_local(operand.source)
    return isinstance(operand, ir.Tuple) or (is_register and not dtype_of(call) and not codegen_of(call))


def _with_operands(stmt: Any, first: Any, *rest: Any) -> tirx.Stmt:
    if isinstance(stmt, tirx.BufferStore):
        return tirx.BufferStore(stmt.buffer, first, *rest, stmt.span)
    if isinstance(stmt, tirx.Bind):
        return tirx.Bind(stmt.var, first, stmt.span)
    if isinstance(stmt, tirx.IfThenElse):
        return tirx.IfThenElse(first, stmt.then_case, stmt.else_case, stmt.span)
    if isinstance(stmt, tirx.AssertStmt):
        return tirx.AssertStmt(first, stmt.error_kind, stmt.message_parts, stmt.span)
    if isinstance(stmt, tirx.For):
        return loop_with(stmt, min=first, extent=rest[0], step=rest[1])
    return tirx.Evaluate(first, stmt.span)


def _as_branches(expr: ir.Expr) -> list[ir.Expr]:
    """A condition, the value if it holds, and the value if not."""
    if isinstance(expr, tirx.And):
        return [expr.a, expr.b, tirx.const(False)]
    if isinstance(expr, tirx.Or):
        return [expr.a, tirx.const(True), expr.b]
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    return list(expr.args)
