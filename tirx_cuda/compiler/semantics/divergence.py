"""Where all the threads of a block are known to agree, so that a barrier may stand there."""

from typing import Any

from tvm import ir, tirx

from tirx_cuda.compiler.semantics.opaque import operator_of
from tirx_cuda.tvm_compat.nodes import calls_in, identity, nodes_in, op_name
from tirx_cuda.tvm_compat.pieces import is_local, type_of, variables_in


class Divergence:
    def __init__(self, body: tirx.Stmt) -> None:
        self._varying: set[int] = set()  # the variables, and the loops, in which threads may differ
        known = -1
        while known < len(self._varying):
            known = len(self._varying)
            self._visit(body, False, None)

    def is_uniform(self, *exprs: Any) -> bool:
        parts = nodes_in(list(exprs), ir.TensorLoad, ir.Call)
        is_private = all(operator_of(p) if isinstance(p, ir.Call) else is_local(p.source) for p in parts)
        return is_private and not variables_in(list(exprs)) & self._varying

    def has_uniform_trips(self, loop: Any) -> bool:
        return identity(loop) not in self._varying

    def _visit(self, stmt: Any, is_apart: bool, loop: Any) -> None:
        """`is_apart`: whether only some threads may get here."""
        if isinstance(stmt, tirx.SeqStmt):
            for part in stmt.seq:
                self._visit(part, is_apart, loop)
        elif isinstance(stmt, tirx.AttrStmt):
            if stmt.attr_key == "thread_extent" and not stmt.node.thread_tag.startswith("blockIdx"):
                self._varying.add(identity(stmt.node.var))
            self._visit(stmt.body, is_apart, loop)
        elif isinstance(stmt, tirx.IfThenElse):
            for case in (stmt.then_case, stmt.else_case):
                self._visit(case, is_apart or not self.is_uniform(stmt.condition), loop)
        elif isinstance(stmt, tirx.For | tirx.While):
            is_for = isinstance(stmt, tirx.For)
            if is_apart or not self.is_uniform(*([stmt.min, stmt.extent] if is_for else [stmt.condition])):
                self._varying |= {identity(stmt), identity(stmt.loop_var if is_for else stmt)}
            self._visit(stmt.body, not self.has_uniform_trips(stmt), stmt)
        elif isinstance(stmt, tirx.BufferStore) and (
            is_apart or not self.is_uniform(stmt.value, stmt.indices)
        ):
            self._varying.add(identity(stmt.buffer))
        elif isinstance(stmt, tirx.Bind) and not self.is_uniform(stmt.value):
            self._varying.add(identity(stmt.var))
        if isinstance(stmt, tirx.Evaluate) and is_apart and op_name(stmt.value).endswith("_loop"):
            self._varying.add(identity(loop))
        elif isinstance(stmt, tirx.Evaluate | tirx.BufferStore | tirx.Bind):
            # A call may write the registers that it is handed.
            handing = [c for c in calls_in(stmt.value) if not type_of(c).kind]
            self._varying |= {identity(v) for v in nodes_in(handing, tirx.Var) if tirx.is_buffer_var(v)}
