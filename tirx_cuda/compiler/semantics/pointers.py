"""In a scheduled function, TVM sees what an intrinsic may do through a pointer.

It shrinks buffers, shares their memory and places barriers by the loads and stores that it sees, and
`S.ptr_to(...)` is neither. So a statement that hands a pointer over is preceded by a mark, which reads, or
reads and writes, the whole buffer. The marks are removed before printing.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.compiler.semantics.divergence import Divergence
from tirx_cuda.compiler.semantics.opaque import unknown
from tirx_cuda.registry.table import codegen_of
from tirx_cuda.tvm_compat.nodes import (
    calls_in,
    identity,
    nodes_in,
    op_name,
    rewrite,
    side_effects_in,
    with_body,
)
from tirx_cuda.tvm_compat.ops import EFFECT_KINDS, define_op
from tirx_cuda.tvm_compat.pieces import (
    ADDRESS_OF,
    accesses_in,
    buffer_of,
    exists_in_cuda,
    loop_with,
    sequence,
    substitute,
    type_of,
)

_MARK = "tirx.opaque.uses"
_READ, _WRITE = 1, 2  # as in `tvm_access_ptr`
_WORD = 4  # bytes

define_op(_MARK, effect="opaque", vectorizable=False)

Uses = dict[int, tuple[Any, int]]  # by a buffer's identity: the buffer, and how it is used


def _mark(operand: Any) -> tirx.Stmt:
    return tirx.Evaluate(ir.Call(_MARK, [operand], ret_ty="void"))


def keep_whole(function: tirx.PrimFunc) -> tirx.Stmt:
    """Keeps a buffer whole where TVM would shrink it to one element.

    TVM does so if it sees that element's address taken, or a variable picks it.
    """
    named = [call.args[0] for call in calls_in(function.body) if op_name(call) == ADDRESS_OF]
    addressed = {identity(place.source) for place in named if isinstance(place, ir.TensorLoad)}
    accesses = accesses_in(function.body)
    addressed |= {identity(buffer_of(a)) for a in accesses if nodes_in(list(a.indices), ir.TensorLoad)}

    def visit(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        is_addressed = identity(allocation.buffer) in addressed
        return sequence([allocation, _mark(allocation.buffer.data)]) if is_addressed else allocation

    return rewrite(function.body, tirx.AllocBuffer, visit) if addressed else function.body


def mark_uses(function: tirx.PrimFunc) -> tirx.Stmt:
    """Marks the uses of pointers into flat buffers, so that TVM places barriers for them.

    Where threads may diverge no barrier can stand, so the marks go around that code.
    """
    if not function.attrs.get("s_tir"):
        return function.body
    return _Marker(Divergence(function.body)).statement(function.body)


class _Marker:
    def __init__(self, divergence: Divergence) -> None:
        self.divergence = divergence
        self.targets: dict[int, list[Any]] = {}  # the buffers that each named pointer may lead to

    def buffers_behind(self, root: Any) -> list[Any]:
        found: list[Any] = []

        def visit(node: Any) -> Any:
            name = op_name(node)
            if name == ADDRESS_OF and isinstance(node.args[0], ir.TensorLoad):
                found.append(node.args[0].source)
            elif name == "tirx.buffer_data":
                found.append(node.args[0])
            elif isinstance(node, tirx.Var):
                found.extend(self.targets.get(identity(node), ()))
            return tvm_ffi.WalkResult.SKIP if name in ("tirx.tvm_access_ptr", _MARK) else None

        tvm_ffi.structural_walk(root, ((ir.Call, tirx.Var), visit), order="pre")
        return [buffer for buffer in found if buffer.ty.storage_scope in ("shared", "shared.dyn", "local")]

    def uses(self, stmt: Any) -> Uses:
        uses: Uses = {}
        for bind in nodes_in(stmt, tirx.Bind):
            if isinstance(bind.var.ty, ir.PointerType):
                self.targets[identity(bind.var)] = self.buffers_behind(bind.value)
        inner = {identity(node.buffer) for node in nodes_in(stmt, tirx.AllocBuffer, tirx.DeclBuffer)}
        for call in side_effects_in(stmt):
            for operand, mode in zip(call.args, _modes(call), strict=True):
                for buffer in self.buffers_behind(operand):
                    if identity(buffer) not in inner:
                        uses[identity(buffer)] = buffer, uses.get(identity(buffer), (None, 0))[1] | mode
        return uses

    def statement(self, stmt: Any) -> tirx.Stmt:
        if isinstance(stmt, tirx.SeqStmt):
            return sequence(map(self.statement, stmt.seq))
        if isinstance(stmt, tirx.AttrStmt):
            return with_body(stmt, self.statement(stmt.body))
        if isinstance(stmt, tirx.For) and self.divergence.has_uniform_trips(stmt):
            return loop_with(stmt, body=self.statement(stmt.body))
        is_uniform_while = isinstance(stmt, tirx.While) and self.divergence.has_uniform_trips(stmt)
        if is_uniform_while and (self.uses(stmt) or _touches_shared(stmt)):
            return _as_for(stmt, self.statement(stmt.body))
        if (
            isinstance(stmt, tirx.IfThenElse)
            and self.divergence.is_uniform(stmt.condition)
            and self.uses(stmt)
        ):
            condition = ir.Call("tirx.tvm_thread_invariant", [stmt.condition], ret_ty="bool")
            cases = [case and self.statement(case) for case in (stmt.then_case, stmt.else_case)]
            return tirx.IfThenElse(condition, *cases, stmt.span)
        return self.marked(stmt)

    def marked(self, stmt: Any) -> tirx.Stmt:
        def marks() -> list[tirx.Stmt]:
            return [_mark(buffer.access_ptr(mode)) for buffer, mode in uses.values()]

        uses = self.uses(stmt)
        # The statement's own loads and stores may bring a barrier between it and the marks before it.
        is_split = bool(uses) and _touches_shared(stmt)
        return sequence([*marks(), stmt, *(marks() if is_split else [])])


def _modes(call: ir.Call) -> list[int]:
    """What a call may do through each of its arguments."""
    if isinstance(call.op, ir.Op) and call.op.get_attr("TCallEffectKind") == EFFECT_KINDS["reads"]:
        return [_READ] * len(call.args)
    codegen = codegen_of(call)
    types = [p.type for p in codegen.signature.in_ir] if codegen else []
    readonly = {place for place, declared in enumerate(types) if getattr(declared, "readonly", False)}
    return [_READ if place in readonly else _READ | _WRITE for place in range(len(call.args))]


def _touches_shared(stmt: Any) -> bool:
    return any("shared" in buffer_of(access).ty.storage_scope for access in accesses_in(stmt))


def _as_for(loop: tirx.While, body: tirx.Stmt) -> tirx.Stmt:
    """TVM puts no barrier in a `while`, nor between its trips."""
    leave = tirx.IfThenElse(tirx.Not(loop.condition), tirx.Evaluate(tirx.break_loop()), None, loop.span)
    trip, start, endless = (
        tirx.Var("trip", "int64"),
        tirx.const(0, "int64"),
        unknown(tirx.const(2**62, "int64")),
    )
    body, hints = sequence([leave, body]), {"disable_unroll": True}
    return tirx.For(trip, start, endless, tirx.ForKind.SERIAL, body, annotations=hints, span=loop.span)


def keep_scalar(function: tirx.PrimFunc) -> tirx.Stmt:
    """TVM retypes an array that is used only in vectors, even to one that CUDA lacks. A mark stops it."""
    if not function.attrs.get("s_tir"):
        return function.body
    kinds = ((access, type_of(getattr(access, "value", access))) for access in accesses_in(function.body))
    odd = {identity(buffer_of(access)) for access, kind in kinds if not exists_in_cuda(kind)}

    def visit(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        is_odd = identity(allocation.buffer) in odd
        return sequence([allocation, _mark(allocation.buffer.access_ptr(0))]) if is_odd else allocation

    return rewrite(function.body, tirx.AllocBuffer, visit)


def make_mergeable(function: tirx.PrimFunc) -> tirx.Stmt:
    """TVM's merging of dynamic shared buffers loses one of a word or less, and trips on a `T.let`."""
    body = function.body
    buffers = [
        n.buffer for n in nodes_in(body, tirx.AllocBuffer) if n.buffer.ty.storage_scope == "shared.dyn"
    ]
    if len(buffers) < 2:
        return body
    for buffer in buffers:
        (size,), dtype = buffer.ty.shape, buffer.ty.dtype
        if isinstance(size, tirx.IntImm) and size.value * dtype.dtype.itemsize <= _WORD:
            options = {"scope": "shared.dyn", "data_alignment": buffer.ty.data_alignment, "layout": None}
            body = substitute(body, buffer, tirx.decl_buffer((2 * _WORD,), dtype, buffer.name, **options))

    def visit(bind: tirx.Bind) -> tirx.Stmt:
        is_shared = any(
            tirx.is_buffer_var(v) and "dyn" in v.ty.storage_scope for v in nodes_in(bind, tirx.Var)
        )
        return tirx.AttrStmt(0, "extern_scope", 1, bind, bind.span) if is_shared else bind

    return rewrite(body, tirx.Bind, visit)


def remove_marks(function: tirx.PrimFunc) -> tirx.Stmt:
    def visit(stmt: tirx.Evaluate) -> tirx.Stmt:
        return tirx.Evaluate(0) if op_name(stmt.value) == _MARK else stmt

    return rewrite(function.body, tirx.Evaluate, visit)
