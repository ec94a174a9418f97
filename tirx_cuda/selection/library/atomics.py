"""Atomic additions to neighbouring elements, as one addition of a vector."""

import functools
from typing import Any

from tvm import ir, tirx

import tirx_cuda as tc
from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.intrinsics.atomics import atomic_add
from tirx_cuda.selection.library.indices import is_multiple, offset_of, value_of
from tirx_cuda.selection.library.runs import merge_runs
from tirx_cuda.tvm_compat.nodes import dtype_of, effects_in, is_row_major, nodes_in, op_name

_WIDEST = 16  # bytes


@tc.register_rule(tirx.For, tirx.SeqStmt)
def vector_atomic_add(node: Any, arch: tc.Arch, function: tirx.PrimFunc) -> Any:
    """Calls of `T.cuda.atomic_add` on a parameter, whose results are unused."""
    dtypes = ("float16", "bfloat16", "float32") if arch.has("sm_90") else ("float16", "bfloat16")

    def is_step(statement: Any) -> bool:
        if not (isinstance(statement, tirx.Evaluate) and op_name(statement.value) == "tirx.cuda.atomic_add"):
            return False
        pointer, value = statement.value.args
        cell = pointer.args[0] if op_name(pointer) == "tirx.address_of" else None
        # Only a parameter's alignment is declared by its caller. A view may start anywhere.
        return (
            isinstance(cell, ir.TensorLoad)
            and _is_parameter(cell.source, function)
            and dtype_of(cell) == dtype_of(value) in dtypes
            and _can_move_ahead([value, *cell.indices], cell.source, function)
        )

    return merge_runs(node, is_step, functools.partial(_merge, function))


def _is_parameter(buffer: Any, function: tirx.PrimFunc) -> bool:
    return any(map(buffer.same_as, function.params))


def _can_move_ahead(exprs: list[Any], target: Any, function: tirx.PrimFunc) -> bool:
    """Whether these are the same before all of the additions to `target` as between them."""

    def may_overlap(buffer: Any) -> bool:
        if _is_parameter(buffer, function):  # TVM declares them `__restrict__`
            return bool(buffer.same_as(target))
        return bool(buffer.ty.storage_scope == "global")  # a view, perhaps of the target

    loads = nodes_in(exprs, ir.TensorLoad)
    return not effects_in(exprs) and not any(may_overlap(load.source) for load in loads)


def _merge(function: tirx.PrimFunc, steps: list[Any]) -> tuple[int, Any] | None:
    pointers, values = zip(*(step.value.args for step in steps), strict=True)
    cells = [pointer.args[0] for pointer in pointers]
    buffer = cells[0].source
    if buffer.ty.storage_scope != "global" or not is_row_major(buffer):
        return None
    start = offset_of(cells[0])

    def follows(index: int) -> bool:
        return (
            bool(cells[index].source.same_as(buffer)) and value_of(offset_of(cells[index]) - start) == index
        )

    most = min(_WIDEST, buffer.ty.data_alignment) // BY_TVM_NAME[dtype_of(cells[0])].itemsize
    for count in (8, 4, 2):
        if (
            count <= min(most, len(steps))
            and all(map(follows, range(count)))
            and is_multiple(start, count, function)
        ):
            return count, tirx.Evaluate(atomic_add(pointers[0], values[:count]))
    return None
