"""Reductions of 32-bit integers across a whole warp, which take one instruction from sm_80."""

from typing import Any, TypeVar

import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

import tirx_cuda as tc
from tirx_cuda.intrinsics import warp
from tirx_cuda.selection.library.indices import value_of
from tirx_cuda.selection.library.runs import merge_runs
from tirx_cuda.tvm_compat.nodes import dtype_of, effects_in, op_name

Integer = TypeVar("Integer", tc.i32, tc.u32)

_REDUCTIONS = {tirx.Add: warp.warp_sum, tirx.Max: warp.warp_max, tirx.Min: warp.warp_min}
_SHUFFLES = ("tirx.tvm_warp_shuffle_xor", "tirx.cuda.__shfl_xor_sync")  # mask, value, distance, width
_DISTANCES = {1, 2, 4, 8, 16}


@tc.register_rule(T.cuda.warp_sum, arch="sm_80")
def warp_sum(x: Integer) -> Any:
    return warp.warp_sum(x)


@tc.register_rule(T.cuda.warp_max, arch="sm_80")
def warp_max(x: Integer) -> Any:
    return warp.warp_max(x)


@tc.register_rule(T.cuda.warp_min, arch="sm_80")
def warp_min(x: Integer) -> Any:
    return warp.warp_min(x)


@tc.register_rule(tirx.For, tirx.SeqStmt, arch="sm_80")
def butterfly(node: Any) -> Any:
    """Five steps of `v = v + shuffle_xor(v, distance)`, or of max or min."""
    return merge_runs(node, lambda statement: _shuffle_of(statement) is not None, _merge)


def _shuffle_of(statement: Any) -> Any:
    if isinstance(statement, tirx.BufferStore) and type(value := statement.value) in _REDUCTIONS:
        return next((side for side in (value.a, value.b) if op_name(side) in _SHUFFLES), None)
    return None


def _merge(steps: list[Any]) -> tuple[int, Any] | None:
    first, distances = steps[0], set()
    total = first.buffer[tuple(first.indices)]
    is_private = first.buffer.ty.storage_scope == "local" and not effects_in(total)
    if dtype_of(total) not in ("int32", "uint32") or not is_private:
        return None
    for step in steps[: len(_DISTANCES)]:
        shuffle, value = _shuffle_of(step), step.value
        mask, sent, distance, width = list(shuffle.args)[:4]
        kept = value.b if shuffle.same_as(value.a) else value.a
        places = (step.buffer[tuple(step.indices)], sent, kept)
        is_in_place = all(tvm_ffi.structural_equal(total, place) for place in places)
        is_whole_warp = value_of(mask) in (-1, 2**32 - 1) and value_of(width) == 32
        if not (type(value) is type(first.value) and is_in_place and is_whole_warp):
            return None
        distances.add(value_of(distance))
    if distances != _DISTANCES:
        return None
    reduce = _REDUCTIONS[type(first.value)]
    return len(distances), tirx.BufferStore(first.buffer, reduce(total), first.indices)
