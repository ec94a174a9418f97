"""Offsets follow a buffer's strides, are 64 bits wide in a large tensor, and stay inside a local array."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.tirx.layout import S, TileLayout

from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import (
    IF_THEN_ELSE,
    calls_in,
    dtype_of,
    identity,
    is_row_major,
    nodes_in,
    op_name,
    rewrite,
)
from tirx_cuda.tvm_compat.pieces import (
    IN_RANGE,
    accesses_in,
    buffer_of,
    cast,
    refusal,
    sequence,
    substitute,
    type_of,
    variables_in,
)

_INT32_OFFSETS = 2**31
_ACCESSES = (ir.TensorLoad, tirx.BufferStore)


def follow_strides(function: tirx.PrimFunc) -> tirx.Stmt:
    """Accesses a strided buffer through a view, since in TIRx its default layout wins over its `strides`."""
    if function.attrs.get("s_tir"):
        return function.body
    body, views = function.body, []
    declared = [node.buffer for node in nodes_in(body, tirx.DeclBuffer, tirx.AllocBuffer)]
    for buffer in [*filter(tirx.is_buffer_var, function.params), *declared]:
        ty = buffer.ty
        if ty.strides and ty.layout is not None and is_row_major(buffer):
            layout = TileLayout(S[tuple(ty.shape) : tuple(ty.strides)])
            view = tirx.decl_buffer(
                ty.shape, ty.dtype, buffer.name, None, ty.strides, ty.elem_offset, ty.storage_scope,
                ty.data_alignment, ty.offset_factor, layout=layout,
            )  # fmt: skip
            body = substitute(body, buffer, view)
            views += (
                [tirx.DeclBuffer(view, data=buffer.data)] if any(map(buffer.same_as, function.params)) else []
            )
    return sequence([*views, body]) if views else body


def widen_constant_sizes(function: tirx.PrimFunc) -> tirx.Stmt:
    """Widens the indices of a large tensor before flattening, which would fold its strides in int32."""
    large = {identity(p) for p in function.params if tirx.is_buffer_var(p) and _size(p) > _INT32_OFFSETS}
    return _widened_in(function, large)


def widen_offsets(function: tirx.PrimFunc) -> tirx.Stmt:
    """Widens the offsets that may be large, after flattening and vectorising.

    TVM computes an offset in the type of the shape's variables.
    """
    large = {identity(p) for p in function.params if tirx.is_buffer_var(p) and _may_be_large(p)}
    for node in nodes_in(function.body, tirx.DeclBuffer, tirx.AllocBuffer):
        is_view = isinstance(node, tirx.DeclBuffer) and large & variables_in(node.data)
        if is_view or _may_be_large(node.buffer):
            large.add(identity(node.buffer))
    return _widened_in(function, large)


def _widened_in(function: tirx.PrimFunc, large: set[int]) -> tirx.Stmt:
    if not large or function.attrs.get(IN_RANGE):
        return function.body
    return rewrite(function.body, _ACCESSES, lambda a: _widened(a) if identity(buffer_of(a)) in large else a)


def _size(buffer: Any) -> int:
    """A buffer's number of elements; 0 if that is not constant."""
    return math.prod(size.value if isinstance(size, tirx.IntImm) else 0 for size in buffer.ty.shape)


def _may_be_large(buffer: Any) -> bool:
    shape, strides = list(buffer.ty.shape), list(buffer.ty.strides)
    if buffer.ty.storage_scope != "global":
        return False
    if all(isinstance(size, tirx.IntImm) for size in shape + strides):
        spans = [size.value * stride.value for size, stride in zip(shape, strides, strict=False)]
        return not all(0 <= span <= _INT32_OFFSETS for span in (_size(buffer), *spans))
    return not (
        len(shape) == 1 and not strides and isinstance(shape[0], tirx.Var) and dtype_of(shape[0]) == "int32"
    )


def _widened(access: Any) -> Any:
    return _indexed(access, list(map(_wide, access.indices)))


def _indexed(access: Any, indices: list[Any]) -> Any:
    if isinstance(access, tirx.BufferStore):
        return tirx.BufferStore(access.buffer, access.value, indices, access.span)
    return tirx.BufferLoad(access.source, indices, access.span)


def _wide(index: Any) -> Any:
    kind = type_of(index)
    if isinstance(index, tirx.Cast) and isinstance(index.value, tirx.Ramp) and kind.element == "int64":
        return _wide(index.value)
    if isinstance(index, tirx.Ramp):
        return tirx.Ramp(_wide(index.base), _wide(index.stride), index.lanes)
    if isinstance(index, tirx.Broadcast):
        return tirx.Broadcast(_wide(index.value), index.lanes)
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul) and kind.element in ("int32", "int64"):
        return type(index)(_wide(index.a), _wide(index.b))
    if isinstance(index, tirx.IntImm):
        return tirx.IntImm("int64", index.value)
    return cast(kind.of("int64"), index)


def count_in_vectors(function: tirx.PrimFunc) -> tirx.Stmt:
    """A global vector is addressed as `((float4*)A)[i]` is, so that one multiply-add scales and widens i."""

    def counted(access: Any) -> Any:
        index, buffer = access.indices[-1], buffer_of(access)
        if not isinstance(index, tirx.Ramp) or buffer.ty.storage_scope != "global":
            return access
        kind = type_of(index)
        is_contiguous = isinstance(index.stride, tirx.IntImm) and index.stride.value == 1
        if (
            kind.element != "int32"
            or not is_contiguous
            or (count := _divided(index.base, kind.lanes)) is None
        ):
            return access
        base = tirx.Mul(tirx.Cast("int64", count), tirx.IntImm("int64", kind.lanes))
        return _indexed(access, [*access.indices[:-1], tirx.Ramp(base, _wide(index.stride), index.lanes)])

    return function.body if function.attrs.get(IN_RANGE) else rewrite(function.body, _ACCESSES, counted)


def _divided(offset: Any, divisor: int) -> Any:
    """None unless a literal in each of its terms is a multiple of `divisor`."""
    if isinstance(offset, tirx.IntImm):
        return None if offset.value % divisor else tirx.IntImm("int32", offset.value // divisor)
    if not isinstance(offset, tirx.Add | tirx.Sub | tirx.Mul):
        return None
    a = offset.a if isinstance(offset, tirx.Mul) else _divided(offset.a, divisor)
    b = _divided(offset.b, divisor)
    return None if a is None or b is None else type(offset)(a, b)


def refuse_overruns(function: tirx.PrimFunc) -> None:
    """NVRTC keeps an array in registers and drops an access beyond it, so no sanitizer could see one."""
    buffers = [node.buffer for node in nodes_in(function.body, tirx.AllocBuffer)]
    shapes = {identity(b): [size.value for size in b.ty.shape] for b in buffers if _is_plain_array(b)}
    loops: list[Any] = []  # those around the statement whose every trip reaches it

    def check(root: Any) -> None:
        for access in nodes_in(root, *_ACCESSES):
            shape = shapes.get(identity(buffer_of(access)))
            if shape and (corner := _outside(list(access.indices), shape, loops)):
                # An address may be one past the end, and a conditional may keep the last trip from it.
                is_guarded = any(map(_is_choice, nodes_in(root, ir.Call, tirx.And, tirx.Or, tirx.Select)))
                if not is_guarded and any(map(access.same_as, accesses_in(root))):
                    size = " x ".join(map(str, shape))
                    raise refusal(access, f"{buffer_of(access).name}{corner} is outside its {size} elements")

    def visit(stmt: Any, visitor: Any) -> None:
        outer = list(loops)
        if isinstance(stmt, tirx.For):
            is_fixed = stmt.step is None and all(isinstance(b, tirx.IntImm) for b in (stmt.min, stmt.extent))
            loops[:] = [*loops, stmt] if is_fixed and not _may_leave(stmt) else []
            if not is_fixed or stmt.extent.value > 0:
                visitor.visit(stmt.body)
        elif isinstance(stmt, tirx.IfThenElse | tirx.While):
            check(stmt.condition)
            loops.clear()
            if nodes_in(stmt.condition, tirx.Var):  # otherwise one branch is dead
                visitor.default_visit(stmt)
        else:
            check(stmt)
        loops[:] = outer

    if shapes and not function.attrs.get(IN_RANGE):
        kinds = (tirx.For, tirx.IfThenElse, tirx.While, tirx.BufferStore, tirx.Evaluate, tirx.Bind)
        tvm_ffi.structural_visit(function.body, (kinds, crosses_ffi(visit)))


def _is_plain_array(buffer: Any) -> bool:
    is_plain = buffer.ty.storage_scope == "local" and not buffer.ty.strides and _size(buffer) > 0
    return is_plain and (_size(buffer) == 1 or is_row_major(buffer))


def _is_choice(node: Any) -> bool:
    return not isinstance(node, ir.Call) or op_name(node) == IF_THEN_ELSE


def _may_leave(loop: Any) -> bool:
    return any(op_name(call).endswith(("_loop", "thread_return")) for call in calls_in(loop.body))


def _outside(indices: list[Any], shape: list[int], loops: list[Any]) -> list[int] | None:
    """Values that the indices take outside an array. It tries the first and last trips, so they do occur."""
    corners = [indices]
    if not all(isinstance(index, tirx.IntImm) for index in indices):
        used = variables_in(indices) if loops else {0}
        loops = [loop for loop in loops if identity(loop.loop_var) in used]
        if len(loops) != len(used):
            return None
        for loop in loops:
            ends = (loop.min, loop.min + loop.extent - 1)
            corners = [substitute(corner, loop.loop_var, end) for corner in corners for end in ends]
        corners = [list(map(tvm.sym.Analyzer().simplify, corner)) for corner in corners]
    for corner in corners:
        if all(isinstance(index, tirx.IntImm) for index in corner):
            offset = 0
            for index, size in zip(corner, shape, strict=True):
                offset = offset * size + index.value
            if not 0 <= offset < math.prod(shape):
                return [index.value for index in corner]
    return None
