"""A loop runs as Python's `range` would.

TVM takes every step for positive, drops the step of a loop that it expands, reads a bound again on each
trip, and lets `break` and `continue` outlive a loop that it has expanded or removed.
"""

import functools
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from tirx_cuda.compiler.semantics.opaque import unknown
from tirx_cuda.tvm_compat.nodes import calls_in, nodes_in, op_name, rewrite
from tirx_cuda.tvm_compat.pieces import IN_RANGE, loop_with, refusal, sequence, substitute, type_of
from tirx_cuda.tvm_compat.script import SCRIPT

_JUMPS = ("tirx.break_loop", "tirx.continue_loop")
_EXPANDED = (tirx.ForKind.UNROLLED, tirx.ForKind.VECTORIZED)


def normalise_loops(function: tirx.PrimFunc) -> tirx.Stmt:
    return rewrite(function.body, tirx.For, _Normaliser(function).visit)


class _Normaliser:
    def __init__(self, function: tirx.PrimFunc) -> None:
        self.function = function
        self.has_jumps = any(op_name(call) in _JUMPS for call in calls_in(function.body))

    def visit(self, loop: tirx.For) -> tirx.Stmt:
        before: list[tirx.Stmt] = []
        if loop.kind != tirx.ForKind.THREAD_BINDING:
            named = with_named_bounds(loop, lambda bound: bool(nodes_in(bound, ir.TensorLoad)))
            *before, loop = getattr(named, "seq", [named])
        if not self.suits_tvm(loop):
            loop = _counting_from_zero(loop, before)
        if self.has_jumps and _has_own_jump(loop.body):
            if loop.kind == tirx.ForKind.THREAD_BINDING:
                raise refusal(loop, "threads run at once, so they cannot break or continue; use an `if`")
            loop = _left_to_nvrtc(loop)
            if isinstance(loop.extent, tirx.IntImm):
                loop = loop_with(loop, extent=tirx.Min(unknown(loop.extent), loop.extent))
        elif loop.kind in _EXPANDED and not (isinstance(loop.extent, tirx.IntImm) and loop.extent.value > 0):
            loop = _left_to_nvrtc(loop)
        return sequence([*before, loop])

    def suits_tvm(self, loop: tirx.For) -> bool:
        has_unit_step = loop.step is None or _is(loop.step, 1)
        if has_unit_step and _is(loop.min, 0):
            return True
        if self.function.attrs.get("s_tir") or loop.kind not in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED):
            return False
        return has_unit_step or (loop.kind == tirx.ForKind.SERIAL and self.is_positive(loop.step))

    def is_positive(self, step: Any) -> bool:
        """A launch's sizes are, or nothing runs. So a loop that strides over the grid needs no division."""
        if self.function.attrs.get(IN_RANGE):
            return True
        if isinstance(step, tirx.Mul | tirx.Add):
            return self.is_positive(step.a) and self.is_positive(step.b)
        if isinstance(step, tirx.IntImm):
            return bool(step.value > 0)
        return any(tvm_ffi.structural_equal(step, size) for size in self.launch_sizes)

    @functools.cached_property
    def launch_sizes(self) -> list[Any]:
        definitions = [getattr(stmt, "def") for stmt in nodes_in(self.function.body, tirx.ScopeIdDefStmt)]
        return [size for definition in definitions for size in definition.extents or ()]


def _is(expr: Any, value: int) -> bool:
    return isinstance(expr, tirx.IntImm) and expr.value == value


def with_named_bounds(loop: tirx.For, needs_name: Callable[[Any], bool]) -> tirx.Stmt:
    """The loop, after statements that compute those of its bounds that need it."""
    bounds = {field: getattr(loop, field) for field in ("min", "extent", "step")}
    names = {
        field: tirx.Var(f"{loop.loop_var.name}_{field}", bound.ty)
        for field, bound in bounds.items()
        if bound is not None and not isinstance(bound, tirx.IntImm) and needs_name(bound)
    }
    before = [tirx.Bind(name, bounds[field], loop.span) for field, name in names.items()]
    return sequence([*before, loop_with(loop, **names)]) if names else loop


def _counting_from_zero(loop: tirx.For, before: list[tirx.Stmt]) -> tirx.For:
    zero, one = (tirx.IntImm(loop.loop_var.ty, value) for value in (0, 1))
    start, extent, step = loop.min, loop.extent, one if loop.step is None else loop.step
    if _is(step, 0):
        raise refusal(loop, "a loop's step must not be zero")
    _check_reductions(loop)
    if not isinstance(step, tirx.IntImm):  # where Python raises, the kernel traps
        before.append(tirx.Evaluate(SCRIPT.cuda.trap_when_assert_failed(step != zero), loop.span))
    if type_of(extent).kind == "uint":  # the extent has wrapped if the range is empty
        stop = start + extent
        is_run = (stop if isinstance(stop, tirx.IntImm) else unknown(stop)) > start
        count = tirx.if_then_else(is_run, (extent + (step - one)) // step, zero)
    else:
        count = (extent + step - tirx.if_then_else(step > zero, one, zero - one)) // step
    trip = tirx.Var(f"{loop.loop_var.name}_trip", zero.ty)
    body = substitute(loop.body, loop.loop_var, start + trip * step)
    return loop_with(loop, loop_var=trip, min=zero, extent=count, step=None, body=body)


def _check_reductions(loop: tirx.For) -> None:
    """A block's `T.init()` runs when its reduction axes are at their lowest, whichever trip that is."""
    for realize in nodes_in(loop.body, s_tir.SBlockRealize):
        axes = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        for axis, value in axes if realize.block.init is not None else ():
            is_own = axis.iter_type == tirx.IterVar.CommReduce and value.same_as(loop.loop_var)
            if is_own and not tvm_ffi.structural_equal(axis.dom.min, loop.min):
                reason = (
                    f"T.init() runs where {axis.var.name} is {axis.dom.min}, so this loop must start there"
                )
                raise refusal(loop, reason)


def _has_own_jump(body: tirx.Stmt) -> bool:
    found = []

    def visit(node: Any) -> Any:
        found.append(op_name(node) in _JUMPS)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(body, ((tirx.For, tirx.While, ir.Call), visit), order="pre")
    return any(found)


def _left_to_nvrtc(loop: tirx.For) -> tirx.For:
    """The loop stays a loop in the source, and NVRTC expands it if it can."""
    if loop.kind not in _EXPANDED:
        return loop
    return loop_with(loop, kind=tirx.ForKind.SERIAL, annotations={**loop.annotations, "pragma_unroll": True})
