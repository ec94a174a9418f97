"""Variables that are assigned before the threads start, such as `blocks = (n + 127) // 128`.

TVM would keep one in the GPU's memory, where the host cannot write it and all threads share it. Instead a
launch's size takes the variable's formula, a variable that is assigned once is passed by value, and any other
moves into the threads.
"""

from typing import Any

from tvm import ir, s_tir, tirx

from tirx_cuda.tvm_compat.nodes import (
    calls_in,
    dtype_of,
    identity,
    nodes_in,
    rewrite,
    side_effects_in,
    starts_threads,
    with_body,
)
from tirx_cuda.tvm_compat.pieces import (
    accesses_in,
    buffer_of,
    is_local,
    loop_with,
    refusal,
    sequence,
    variables_in,
)


def spell_out_launch_sizes(function: tirx.PrimFunc) -> tirx.Stmt:
    def formula(load: Any, launch: Any, seen: frozenset[int]) -> Any:
        key, name = identity(load.source), load.source.name
        values = [s.value for s in nodes_in(function.body, tirx.BufferStore) if identity(s.buffer) == key]
        if not is_local(load.source):
            raise refusal(
                launch, f"a launch's size cannot be read from {name}; pass it as a scalar parameter"
            )
        if len(values) != 1 or key in seen or side_effects_in(values):
            raise refusal(
                launch, f"{name} sizes a launch, so assign it just once, from parameters and shapes"
            )
        return rewrite(values[0], ir.TensorLoad, lambda inner: formula(inner, launch, seen | {key}))

    def visit(launch: Any) -> tirx.Stmt:
        def spelled(size: Any) -> Any:
            return rewrite(size, ir.TensorLoad, lambda load: formula(load, launch, frozenset()))

        if isinstance(launch, tirx.ScopeIdDefStmt):
            return spelled(launch)
        return loop_with(launch, extent=spelled(launch.extent)) if starts_threads(launch) else launch

    return rewrite(function.body, (tirx.ScopeIdDefStmt, tirx.For), visit)


def pass_by_value(function: tirx.PrimFunc) -> tirx.Stmt:
    if function.attrs["target"].host is None:  # it is all device code
        return function.body
    body = function.body
    while isinstance(root := body, s_tir.SBlockRealize):
        body = root.block.body
    statements = list(getattr(body, "seq", [body]))
    launches = [s for s in statements if any(map(starts_threads, nodes_in(s, tirx.For, tirx.AttrStmt)))]
    variables = [s.buffer for s in statements if isinstance(s, tirx.AllocBuffer) and is_local(s.buffer)]
    if not variables or not launches:
        return function.body
    changing = set()
    for variable in variables:
        stores = [s for s in nodes_in(statements, tirx.BufferStore) if s.buffer.same_as(variable)]
        is_handed_on = any(identity(variable) in variables_in(c) for c in calls_in(launches) if _may_write(c))
        is_scalar = [getattr(size, "value", 0) for size in variable.ty.shape] == [1]
        if is_scalar and not is_handed_on and len(stores) == 1 and any(map(stores[0].same_as, statements)):
            statements = _as_constant(statements, variable)
        elif stores or not function.attrs.get("s_tir"):
            changing.add(identity(variable))
    mended = sequence(_moved_into_threads(statements, changing) if changing else statements)
    return rewrite(function.body, type(body), lambda s: mended if s.same_as(body) else s, "pre")


def _may_write(call: ir.Call) -> bool:
    return isinstance(call.ty, ir.PointerType) or not dtype_of(call)


def _as_constant(statements: list[Any], variable: Any) -> list[Any]:
    name = tirx.Var(variable.name, variable.ty.dtype)
    kept = [s for s in statements if not (isinstance(s, tirx.AllocBuffer) and s.buffer.same_as(variable))]
    bound = [
        tirx.Bind(name, s.value, s.span)
        if isinstance(s, tirx.BufferStore) and s.buffer.same_as(variable)
        else s
        for s in kept
    ]
    return list(rewrite(bound, ir.TensorLoad, lambda load: name if load.source.same_as(variable) else load))


def _moved_into_threads(statements: list[Any], changing: set[int]) -> list[Any]:
    *before, launch = statements
    moved = [s for s in before if variables_in(s) & changing]
    is_launch = isinstance(launch, tirx.For | tirx.AttrStmt) and starts_threads(launch)
    for statement in moved:
        is_private = all(is_local(buffer_of(access)) for access in accesses_in(statement))
        if not is_launch or not is_private or isinstance(statement, tirx.Bind) or side_effects_in(statement):
            raise refusal(statement, "a variable that the host uses must be assigned just once")

    def inside(node: Any) -> tirx.Stmt:
        is_nested = isinstance(node.body, tirx.For) and starts_threads(node.body)
        return with_body(node, inside(node.body) if is_nested else sequence([*moved, node.body]))

    return [*(s for s in before if not variables_in(s) & changing), inside(launch)]
