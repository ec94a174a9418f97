"""What can be proved of an index before lowering."""

from collections import defaultdict
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.registry.arguments import constant
from tirx_cuda.tvm_compat.nodes import effects_in, identity, nodes_in, op_name


def value_of(expr: Any) -> int | None:
    """The integer that `expr` always is, if there is one."""
    found = constant(tvm.sym.Analyzer().simplify(expr))
    return found if isinstance(found, int) else None


def offset_of(cell: Any) -> Any:
    """The offset of a buffer's element, in elements from the buffer's pointer."""
    declared = cell.source.ty
    if declared.strides:
        return declared.elem_offset + sum(i * s for i, s in zip(cell.indices, declared.strides, strict=True))
    offset = 0
    for index, extent in zip(cell.indices, declared.shape, strict=True):
        offset = offset * extent + index
    return declared.elem_offset + offset


def is_multiple(expr: Any, divisor: int, function: tirx.PrimFunc) -> bool:
    """Whether `expr` is always a multiple of `divisor`.

    It looks through a name such as `base = t * 4`, if that is the name's only assignment.
    """
    definitions = _single_assignments(function)

    def expand(node: Any, mutator: Any) -> Any:
        key = identity(node.source if isinstance(node, ir.TensorLoad) else node)
        if key not in definitions:  # it may have changed since a definition read it
            return tirx.Var("unknown", node.ty) if ir.is_prim_expr(node) else node
        definition = definitions.pop(key)  # until it is expanded, so that a cycle ends
        expanded = mutator.mutate(definition)
        definitions[key] = definition
        return expanded

    return value_of(tvm_ffi.structural_mutate(expr, ((ir.TensorLoad, tirx.Var), expand)) % divisor) == 0


def _single_assignments(function: tirx.PrimFunc) -> dict[int, Any]:
    """The value of each variable or local buffer that is assigned only once, by its identity."""
    values: dict[int, list[Any]] = defaultdict(list)
    private: set[int] = set()
    kinds = (tirx.AllocBuffer, tirx.Bind, tirx.BufferStore, ir.Call, tirx.TilePrimitiveCall)
    for node in nodes_in(function.body, *kinds):
        if isinstance(node, tirx.AllocBuffer) and node.buffer.ty.storage_scope == "local":
            private.add(identity(node.buffer))
        elif isinstance(node, tirx.Bind):
            private.add(identity(node.var))
            values[identity(node.var)].append(node.value)
        elif isinstance(node, tirx.BufferStore):
            values[identity(node.buffer)].append(node.value)
        elif isinstance(node, ir.Call | tirx.TilePrimitiveCall):
            for name in _may_write(node):
                values[identity(name)].append(None)
    return {key: values[key][0] for key in private if len(values[key]) == 1 and values[key][0] is not None}


def _may_write(call: Any) -> list[Any]:
    """The buffers that a call receives whole or by address, or by element if it has side effects."""
    takes_places = not isinstance(call, ir.Call) or op_name(call) == "tirx.address_of" or effects_in(call)
    parts = [part for arg in call.args for part in (arg.fields if isinstance(arg, ir.Tuple) else [arg])]
    places = [
        part.source for part in parts if takes_places and isinstance(part, ir.TensorLoad | ir.TensorRegion)
    ]
    return [*places, *(part for part in parts if tirx.is_buffer_var(part))]
