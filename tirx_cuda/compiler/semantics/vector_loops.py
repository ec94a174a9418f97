"""A vectorised loop gives what its trips would give, one after another.

TVM runs each statement for all lanes at once, whatever the trips read of each other, and gives all lanes
one copy of the body's variables. So each variable gets a register for each lane, and a loop whose trips may
depend on each other is unrolled instead. This runs on flat buffers, just before TVM's vectoriser.
"""

import itertools
from typing import Any

import tvm
from tvm import ir, tirx

from tirx_cuda.registry.table import codegen_of
from tirx_cuda.tvm_compat.nodes import dtype_of, effects_in, identity, nodes_in, op_name, rewrite
from tirx_cuda.tvm_compat.pieces import (
    ADDRESS_OF,
    accesses_in,
    buffer_of,
    is_local,
    loop_with,
    registers,
    sequence,
    substitute,
    type_of,
)
from tirx_cuda.tvm_compat.script import SCRIPT

_PLAIN = (tirx.BufferStore, tirx.SeqStmt, tirx.IfThenElse, tirx.Bind, tirx.AllocBuffer, tirx.Evaluate)


def legalise_vector_loops(function: tirx.PrimFunc) -> tirx.Stmt:
    storage: dict[int, int] = {}  # for each view, the buffer that it was made from

    def visit(node: Any) -> tirx.Stmt:
        if isinstance(node, tirx.DeclBuffer):
            viewed = [identity(var) for var in nodes_in(node.data, tirx.Var) if tirx.is_buffer_var(var)]
            if viewed and op_name(node.data) == "tirx.buffer_data":
                storage[identity(node.buffer)] = storage.get(viewed[0], viewed[0])
            return node
        if node.kind != tirx.ForKind.VECTORIZED:
            return node
        if node.extent.value > 1 and _is_plain(node.body):
            before: list[tirx.Stmt] = []
            loop = _with_registers_for_each_lane(node, before)
            if _trips_are_independent(loop, storage):
                return sequence([*before, loop])
        return loop_with(node, kind=tirx.ForKind.UNROLLED)

    return rewrite(function.body, (tirx.For, tirx.DeclBuffer), visit)


def _is_plain(body: tirx.Stmt) -> bool:
    """Whether it has only branches, variables, and stores of scalars that have no effects."""
    statements, exprs = nodes_in(body, tirx.Stmt), nodes_in(body, ir.Call, ir.TensorLoad)
    arrays = [stmt.buffer for stmt in statements if isinstance(stmt, tirx.AllocBuffer)]
    names = [stmt.var for stmt in statements if isinstance(stmt, tirx.Bind)]
    # An intrinsic's Op may claim effects that this call lacks. A loop with real ones is unrolled by now.
    if not all(isinstance(stmt, _PLAIN) for stmt in statements) or not all(map(codegen_of, effects_in(body))):
        return False
    if not all(map(is_local, arrays)) or not all(type_of(name).kind for name in names):
        return False
    if arrays and ADDRESS_OF in map(op_name, exprs):
        return False
    kinds = list(map(type_of, exprs))
    return all(kind.lanes == 1 for kind in kinds) or any(kind.bits == 4 for kind in kinds)  # TVM unpacks fp4


def _with_registers_for_each_lane(loop: tirx.For, before: list[tirx.Stmt]) -> tirx.For:
    for declaration in nodes_in(loop.body, tirx.Bind, tirx.AllocBuffer):
        loop = loop_with(loop, body=_expand(declaration, loop, before))
    return loop


def _expand(declaration: Any, loop: tirx.For, before: list[tirx.Stmt]) -> tirx.Stmt:
    """The loop's body, with a variable's elements in registers of each lane's own."""
    lane, lanes, is_let = loop.loop_var, loop.extent.value, isinstance(declaration, tirx.Bind)
    variable = declaration.var if is_let else declaration.buffer
    size, dtype = (1, dtype_of(variable)) if is_let else (int(variable.ty.shape[0]), str(variable.ty.dtype))
    values = [
        node.value for node in nodes_in(loop.body, tirx.Bind, tirx.BufferStore) if _names(node, variable)
    ]
    # An index that is named stays a sum, so that its accesses are still seen to be contiguous.
    is_formula = size == len(values) == 1 and not nodes_in(values, ir.TensorLoad, ir.Call)
    held = None if is_formula else registers(variable.name, dtype, size * lanes, before)

    def element(index: Any = 0) -> Any:
        return values[0] if held is None else held[SCRIPT.cast(index, dtype_of(lane)) * lanes + lane]

    def replace(node: Any) -> Any:
        if not _names(node, variable):
            return node
        if isinstance(node, ir.TensorLoad):
            return element(*node.indices)
        if isinstance(node, tirx.AllocBuffer) or held is None:
            return tirx.Evaluate(0)
        return tirx.BufferStore(held, node.value, element(*getattr(node, "indices", ())).indices, node.span)

    body = rewrite(loop.body, (tirx.Bind, tirx.AllocBuffer, tirx.BufferStore, ir.TensorLoad), replace)
    return substitute(body, variable, element()) if is_let else body


def _names(node: Any, variable: Any) -> bool:
    field = {tirx.Bind: "var", ir.TensorLoad: "source"}.get(type(node), "buffer")
    return bool(getattr(node, field).same_as(variable))


def _trips_are_independent(loop: tirx.For, storage: dict[int, int]) -> bool:
    def memory(access: Any) -> int:
        return storage.get(key := identity(buffer_of(access)), key)

    accesses = accesses_in(loop.body)
    return all(
        _meet_only_within_a_trip(first, second, loop)
        for first, second in itertools.combinations(accesses, 2)
        if tirx.BufferStore in (type(first), type(second)) and memory(first) == memory(second)
    )


def _meet_only_within_a_trip(first: Any, second: Any, loop: tirx.For) -> bool:
    if buffer_of(first).ty.dtype != buffer_of(second).ty.dtype:
        return False
    analyzer, lane, lanes = tvm.sym.Analyzer(), loop.loop_var, loop.extent.value
    a, b = (access.indices[0] for access in (first, second))
    if dtype_of(a) != dtype_of(b):
        return False
    places = [[substitute(index, lane, tirx.IntImm(lane.ty, i)) for i in range(lanes)] for index in (a, b)]
    starts = [row[0] for row in places]
    offsets = [[analyzer.simplify(place - row[0]) for place in row] for row in places]
    if not all(isinstance(offset, tirx.IntImm) for row in offsets for offset in row):
        return False
    # The distance between the two starts is `base` plus some multiple of `coeff`.
    distance = analyzer.modular_set(analyzer.simplify(starts[0] - starts[1]))
    for (i, x), (j, y) in itertools.product(*map(enumerate, offsets)):
        gap = distance.base + x.value - y.value
        if i != j and (gap % distance.coeff if distance.coeff else gap) == 0:
            return False
    return True
