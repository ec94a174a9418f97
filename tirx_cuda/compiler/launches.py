"""The host function's launches, made safe where TVM's runtime and the driver are not.

An empty grid launches nothing. A size that no GPU takes, and a pointer that is less aligned than the kernel's
accesses, are refused, if possible before the first launch. The rest is left to the routines named below,
which the GPU's launcher and the emulator's each supply.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.arch import KIB, Arch
from tirx_cuda.compiler import host
from tirx_cuda.compiler.lower import DYNAMIC_SHARED, KernelSignature
from tirx_cuda.compiler.origins import Origins
from tirx_cuda.registry.arguments import constant
from tirx_cuda.tvm_compat import packed
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import dtype_of, effects_in, identity, nodes_in, op_name

# (i32 kernel) -> i64: the most shared memory that a block may have, until the kernel's first launch on this
# GPU; then 0. And (i32 kernel), which says that this launch has been made.
SHARED_TO_CLAIM, SHARED_CLAIMED = "tirx_cuda_shared_to_claim", "tirx_cuda_shared_claimed"
MEND_TENSOR_MAP = "tirx_cuda_mend_tensor_map"  # (ptr map, i64 offset of its tensor's last element)

_SHARED_WITHOUT_OPT_IN = 48 * KIB  # static and dynamic together (cuda.h, MAX_DYNAMIC_SHARED_SIZE_BYTES)
_TENSOR_MAP_ALIGNMENT = 16
_LARGEST_SIZE = 2**31 - 1  # the runtime keeps a size's low 32 bits


def addresses_of(kernel: KernelSignature) -> list[int]:
    """The places of the parameters that are pointers. A tensor map is passed by value."""
    return [
        place
        for place, var in enumerate(kernel.parameters)
        if isinstance(var.ty, ir.PointerType) and isinstance(var.ty.element_type, ir.PrimType)
    ]


class Launches:
    """Guards a module's launches while NVRTC still runs, with blanks for what only its result shows."""

    def __init__(self, kernels: Mapping[str, KernelSignature], origins: Origins, arch: Arch) -> None:
        self._kernels, self._origins, self._arch = kernels, origins, arch

    def blanks(self, kernel: str, alignments: Mapping[int, int], static_shared_bytes: int) -> dict[str, int]:
        """The values of those that concern one kernel."""
        places = addresses_of(self._kernels[kernel])
        values = {self._blank(kernel, place): alignments.get(place, 1) for place in places}
        return values | {self._blank(kernel, "shared"): static_shared_bytes}

    def _blank(self, kernel: str, subject: int | str) -> str:
        return f"{[*self._kernels].index(kernel)}_{subject}"

    def guarded(self, functions: ir.IRModule) -> ir.IRModule:
        def rewrite(attribute: tirx.AttrStmt) -> tirx.Stmt:
            """Under either of these attributes, LLVM would take every tensor to be aligned."""
            if attribute.attr_key == "compute_scope":  # TVM frees the workspaces where an attribute ends
                return tirx.AttrStmt(
                    attribute.node, "tirx_cuda.scope", attribute.value, self._guard(attribute.body)
                )
            return attribute.body if attribute.attr_key == "storage_alignment" else attribute

        guarded = functions.clone()
        for name, function in functions.functions.items():
            if "global_symbol" in function.attrs:
                body = tvm_ffi.structural_map(function.body, (tirx.AttrStmt, crosses_ffi(rewrite)))
            else:  # it takes its arguments as they are, so all of it is like a `compute_scope`
                body = self._guard(function.body)
            guarded[name] = function.with_body(body)
        return guarded

    def _guard(self, body: tirx.Stmt) -> tirx.Stmt:
        scope = _Scope(body)
        calls = [statement.value for statement in nodes_in(body, tirx.Evaluate)]
        launches = [call for call in calls if packed.callee_of(call) in self._kernels]
        is_idle = scope.at_start(tirx.all(tirx.const(True), *map(self._is_empty, launches)))

        def rewrite(statement: tirx.Evaluate) -> tirx.Stmt:
            if packed.callee_of(statement.value) in self._kernels:
                return self._launch(statement.value, scope)
            if tensor_map := packed.tensor_map_of(statement.value):
                return self._encode(
                    statement, tensor_map, tirx.const(False) if is_idle is None else is_idle, scope
                )
            return statement

        body = tvm_ffi.structural_map(body, (tirx.Evaluate, crosses_ffi(rewrite)))
        return _sequence([*scope.checks, body])

    def _sizes(self, launch: ir.Call) -> dict[str, ir.Expr]:
        """A launch's sizes by thread tag, as they were before the cast to int32 that `T.cta_id` needs."""
        _, sizes = self._kernels[packed.callee_of(launch)].split(list(launch.args[1:]))
        return {tag: _before_narrowing(size) for tag, size in sizes.items()}

    def _is_empty(self, launch: ir.Call) -> ir.Expr:
        sizes = [size for tag, size in self._sizes(launch).items() if tag.startswith(("block", "thread"))]
        return tirx.any(tirx.const(False), *map(_is_zero, sizes))

    def _launch(self, launch: ir.Call, scope: _Scope) -> tirx.Stmt:
        name, is_empty, checks = packed.callee_of(launch), self._is_empty(launch), []
        for tag, size in self._sizes(launch).items():
            wide, what = size.astype("int64"), "dynamic shared memory" if tag == DYNAMIC_SHARED else tag
            message = f"the size of {what} is negative, or over {_LARGEST_SIZE}"
            checks += scope.require(tirx.any(is_empty, tirx.all(wide >= 0, wide <= _LARGEST_SIZE)), message)
        for place in addresses_of(self._kernels[name]):
            blank = self._blank(name, place)
            need = f"{host.in_words(blank)} bytes, for the kernel's accesses"
            checks += self._require_aligned(launch.args[1 + place], host.blank(blank), need, is_empty, scope)
        return _sequence([*checks, _unless(is_empty, self._opting_in(launch, scope))])

    def _require_aligned(
        self, pointer: ir.Expr, size: ir.Expr, need: str, is_unused: ir.Expr, scope: _Scope
    ) -> list[tirx.Stmt]:
        if not (names := " or ".join(self._origins.names(pointer))):
            return []
        excess = tirx.reinterpret("int64", pointer) & (size - 1)
        message = f"{names} is misaligned: it must start at a multiple of {need}; pass a copy of it"
        return scope.require(tirx.any(is_unused, _is_zero(excess)), message)

    def _opting_in(self, launch: ir.Call, scope: _Scope) -> tirx.Stmt:
        """TVM opts in to shared memory only at the first launch, and if its dynamic part reaches 48 KiB.

        So a first launch asks for as much as any later one may need.
        """
        if DYNAMIC_SHARED not in self._sizes(launch):
            return tirx.Evaluate(launch)
        name, (*args, size) = packed.callee_of(launch), launch.args
        static, number = host.blank(self._blank(name, "shared")), tirx.const([*self._kernels].index(name))

        def with_size(size: ir.Expr) -> tirx.Stmt:
            return tirx.Evaluate(ir.Call(launch.op, [*args, size], launch.attrs, ret_ty=launch.ty))

        if isinstance(fixed := constant(size), int):
            usual, padded = (tirx.const(n, "int64") for n in (fixed, max(fixed, _SHARED_WITHOUT_OPT_IN)))
            return with_size(tirx.Select(usual + static > _SHARED_WITHOUT_OPT_IN, padded, usual))
        most, size = tirx.call_extern("int64", SHARED_TO_CLAIM, number), size.astype("int64")
        fits = tirx.any(self._is_empty(launch), size + static <= most, _is_zero(most))
        checks = scope.require(fits, "it asks for more shared memory than a block may have on this GPU")
        claimed = tirx.Evaluate(tirx.call_extern("int32", SHARED_CLAIMED, number))
        return _sequence([*checks, with_size(tirx.max(size, most - static)), claimed])

    def _encode(
        self, statement: tirx.Evaluate, tensor_map: packed.TensorMap, is_idle: ir.Expr, scope: _Scope
    ) -> tirx.Stmt:
        """The driver refuses to describe an empty tensor, so it is not asked if nothing will be launched."""
        size, need = (
            tirx.const(_TENSOR_MAP_ALIGNMENT, "int64"),
            f"{_TENSOR_MAP_ALIGNMENT} bytes, for its tensor map",
        )
        checks = self._require_aligned(tensor_map.data, size, need, is_idle, scope)
        if self._arch.capability >= 100:
            axes = zip(tensor_map.sizes, tensor_map.strides, strict=True)
            last = sum((size.astype("int64") - 1) * stride.astype("int64") for size, stride in axes)
            mend = tirx.call_extern("int32", MEND_TENSOR_MAP, tensor_map.where, last)
            statement = tirx.SeqStmt([statement, tirx.Evaluate(mend)])
        return _sequence([*checks, _unless(is_idle, statement)])


class _Scope:
    """What a host function does once it has read its arguments, and the checks that can go before that."""

    def __init__(self, body: tirx.Stmt) -> None:
        self.checks: list[tirx.Stmt] = []
        self._is_straight = not nodes_in(body, tirx.IfThenElse, tirx.For, tirx.While)
        self._definitions: dict[int, ir.Expr | None] = {}
        for node in nodes_in(body, tirx.Bind, tirx.DeclBuffer, tirx.AllocBuffer, tirx.For):
            var = node.var if isinstance(node, tirx.Bind) else getattr(node, "buffer", None)
            value = node.value if isinstance(node, tirx.Bind) else getattr(node, "data", None)
            self._definitions[identity(node.loop_var if var is None else var)] = value

    def at_start(self, value: ir.Expr) -> ir.Expr | None:
        """The same value in terms of what is known at the start, if it can be had by then."""
        is_known = True

        def inline(node: Any, mutator: Any) -> Any:
            nonlocal is_known
            is_data = op_name(node) == "tirx.buffer_data"
            key = identity(node.args[0] if is_data else node)
            if key not in self._definitions:
                is_known &= not isinstance(node, ir.TensorLoad)
                return node if is_data or isinstance(node, ir.Var) else mutator.default_mutate(node)
            definition = self._definitions[key]
            is_pure = definition is not None and not effects_in(definition)
            inlined = self.at_start(definition) if is_pure else None
            is_known &= inlined is not None
            return node if inlined is None else inlined

        value = tvm_ffi.structural_mutate(value, ((ir.Var, ir.Call, ir.TensorLoad), crosses_ffi(inline)))
        return value if is_known else None

    def require(self, condition: ir.Expr, message: str) -> list[tirx.Stmt]:
        """The check, unless it always passes or could be moved to the start."""
        if constant(condition) is True:
            return []
        if self._is_straight and (early := self.at_start(condition)) is not None:
            self.checks.append(packed.require(early, message))
            return []
        return [packed.require(condition, message)]


def _before_narrowing(size: ir.Expr) -> ir.Expr:
    return size.value if isinstance(size, tirx.Cast) and dtype_of(size.value) == "int64" else size


def _is_zero(value: ir.Expr) -> ir.Expr:
    known = constant(value)
    return (
        tirx.const(known == 0) if isinstance(known, int) else tirx.EQ(value, tirx.const(0, dtype_of(value)))
    )


def _unless(condition: ir.Expr, statement: tirx.Stmt) -> tirx.Stmt:
    return (
        statement if constant(condition) is False else tirx.IfThenElse(tirx.Not(condition), statement, None)
    )


def _sequence(statements: list[tirx.Stmt]) -> tirx.Stmt:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]
