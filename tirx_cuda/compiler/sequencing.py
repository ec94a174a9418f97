"""Calls with side effects run exactly once, and in the order written.

TVM's simplifier repeats or drops any subexpression: `f(x) // 3` calls twice and `f(x) * 0` never. It
leaves a store alone, so each such call moves into a store of its own, just before its statement.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.registry import compat
from tirx_cuda.registry.compat import calls_in, dtype_of, identity
from tirx_cuda.registry.effects import Effect
from tirx_cuda.registry.table import codegen_of


def sequence_effects(body: tirx.Stmt, effectful: set[int]) -> tirx.Stmt:
    """`effectful` holds the identities of the calls that have side effects."""
    sequencer = _Sequencer(effectful)
    callbacks: list[tuple[Any, Callable[..., Any]]] = [
        (tirx.While, sequencer.while_loop),
        (tirx.Stmt, sequencer.statement),
        (ir.Call, sequencer.call),
        ((tirx.And, tirx.Or, tirx.Select), sequencer.choice),
        (tirx.Let, sequencer.let),
    ]
    return tvm_ffi.structural_mutate(body, [(kind, compat.crosses_ffi(visit)) for kind, visit in callbacks])


def fold_keeping_effects(operator: Callable[..., ir.Expr], short_circuits: bool, *args: Any) -> ir.Expr:
    """Apply one of TVM's operators, which folds `f(x) * 0` to `0` before any pass can see the call."""
    result = operator(*args)
    if isinstance(result, tirx.IntImm | tirx.FloatImm):
        for operand in args[: 1 if short_circuits else 2]:
            is_constant = isinstance(operand, tirx.IntImm | tirx.FloatImm) or not ir.is_prim_expr(operand)
            if not is_constant and any(map(_may_have_effect, calls_in(operand))):
                return tirx.Let(tirx.Var("unused", operand.ty), operand, result)
    return result


def _may_have_effect(call: ir.Call) -> bool:
    codegen = codegen_of(call)
    return codegen is not None and (codegen.effect > Effect.PURE or codegen.signature.writes)


def _sequence(statements: list[tirx.Stmt]) -> tirx.Stmt:
    flat = [s for part in statements for s in (part.seq if isinstance(part, tirx.SeqStmt) else [part])]
    return flat[0] if len(flat) == 1 else tirx.SeqStmt(flat)


class _Sequencer:
    def __init__(self, effectful: set[int]) -> None:
        self.effectful = effectful
        self.before: list[tirx.Stmt] = []  # what must run before the expression being rewritten
        self.done: dict[int, ir.Expr] = {}  # calls that have run by then, and where their values are
        self.indices: list[ir.Call] = []  # the calls in the index of the store being rewritten

    def effects_in(self, node: Any) -> list[ir.Call]:
        return [call for call in calls_in(node) if identity(call) in self.effectful]

    @contextmanager
    def region(self, done: dict[int, ir.Expr]) -> Iterator[list[tirx.Stmt]]:
        outer = self.before, self.done
        self.before, self.done = [], dict(done)
        yield self.before
        self.before, self.done = outer

    # Statements

    def statement(self, stmt: tirx.Stmt, mutator: Any) -> tirx.Stmt:
        if isinstance(stmt, tirx.SeqStmt):
            return mutator.default_mutate(stmt)
        calls = self.effects_in(stmt)
        if not calls or (len(calls) == 1 and _is_own_statement(stmt, calls[0])):
            return stmt
        self.indices = self.effects_in(stmt.indices) if isinstance(stmt, tirx.BufferStore) else []
        with self.region({}) as before:
            stmt = mutator.default_mutate(stmt)
        if isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.VECTORIZED:  # one call for each trip
            kind = tirx.ForKind.UNROLLED
            stmt = tirx.For(
                stmt.loop_var, stmt.min, stmt.extent, kind, stmt.body, None, stmt.annotations, stmt.step
            )
        return _sequence([*before, stmt])

    def while_loop(self, loop: tirx.While, mutator: Any) -> tirx.Stmt:
        if not self.effects_in(loop.condition):
            return mutator.default_mutate(loop)
        with self.region({}) as before:
            condition = mutator.mutate(loop.condition)
        leave = tirx.IfThenElse(tirx.Not(condition), tirx.Evaluate(tirx.break_loop()), None)
        return tirx.While(tirx.const(True), _sequence([*before, leave, mutator.mutate(loop.body)]), loop.span)

    # Expressions

    def call(self, call: ir.Call, mutator: Any) -> ir.Expr:
        if compat.op_name(call) == compat.IF_THEN_ELSE:
            return self.choice(call, mutator)
        if identity(call) not in self.effectful:
            return mutator.default_mutate(call) if self.effects_in(call) else call
        # The parser evaluates the index of `A[f(x)] += 1` twice, from the same text.
        key = identity(next((other for other in self.indices if _is_same_text(call, other)), call))
        if key not in self.done:
            self.done[key] = self.keep(mutator.default_mutate(call))
        return self.done[key]

    def keep(self, call: ir.Call) -> ir.Expr:
        if isinstance(call.ty, ir.PointerType):
            pointer = tirx.Var("effect", call.ty)
            self.before.append(tirx.Bind(pointer, call))
            return pointer
        if not dtype_of(call):
            self.before.append(tirx.Evaluate(call))
            return tirx.const(0)
        local = self.allocate(dtype_of(call))
        self.before.append(tirx.BufferStore(local, call, [0]))
        return local[0]

    def choice(self, expr: ir.Expr, mutator: Any) -> ir.Expr:
        """An expression that evaluates only some of its operands becomes an `if` statement."""
        condition, *branches = _as_branches(expr)
        if not self.effects_in(branches) or not dtype_of(expr):
            return mutator.default_mutate(expr)
        if identity(expr) not in self.done:
            condition, local, stores = mutator.mutate(condition), self.allocate(dtype_of(expr)), []
            for branch in branches:
                with self.region(self.done) as before:
                    value = mutator.mutate(branch)
                stores.append(_sequence([*before, tirx.BufferStore(local, value, [0])]))
            self.before.append(tirx.IfThenElse(condition, *stores))
            self.done[identity(expr)] = local[0]
        return self.done[identity(expr)]

    def let(self, expr: tirx.Let, mutator: Any) -> ir.Expr:
        if not self.effects_in(expr):
            return expr
        if identity(expr) not in self.done:
            value = mutator.mutate(expr.value)
            self.before.append(tirx.Bind(expr.var, value))
            self.done[identity(expr)] = mutator.mutate(expr.body)
        return self.done[identity(expr)]

    def allocate(self, dtype: str) -> Any:
        local = tirx.decl_buffer((1,), dtype, "effect", scope="local", layout=None)
        self.before.append(tirx.AllocBuffer(local))
        return local


def _is_own_statement(stmt: tirx.Stmt, call: ir.Call) -> bool:
    return isinstance(stmt, tirx.Evaluate | tirx.BufferStore) and stmt.value.same_as(call)


def _is_same_text(call: ir.Call, other: ir.Call) -> bool:
    return bool(call.span and tvm_ffi.structural_equal(call, other) and _position(call) == _position(other))


def _position(call: ir.Call) -> list[tuple[int, int]]:
    return [(span.line, span.column) for span in compat.spans_of(call)]


def _as_branches(expr: ir.Expr) -> list[ir.Expr]:
    """A condition, the value if it holds, and the value if not."""
    if isinstance(expr, tirx.And):
        return [expr.a, expr.b, tirx.const(False)]
    if isinstance(expr, tirx.Or):
        return [expr.a, tirx.const(True), expr.b]
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    return list(expr.args)
