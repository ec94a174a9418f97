"""The pass that runs before TVM's own, while calls still have their source types and lines."""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.compiler.semantics.effects import sequence_effects
from tirx_cuda.errors import BuildError
from tirx_cuda.registry.codegen import Codegen
from tirx_cuda.registry.effects import Effect
from tirx_cuda.registry.table import codegen_of
from tirx_cuda.registry.unit import Unit
from tirx_cuda.tvm_compat.backend import cuda_functions
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import calls_in, has_side_effect, identity


def intrinsic_calls(node: Any) -> list[ir.Call]:
    """The calls of registered intrinsics under an IR node."""
    return [call for call in calls_in(node) if codegen_of(call)]


def prepare(module: ir.IRModule) -> ir.IRModule:
    """Check each call against its intrinsic and the target, and pin down those with side effects."""
    prepared = module.clone()
    for name, function, arch in cuda_functions(module):
        with function.attrs["target"]:
            prepared[name] = _prepare_function(function, Unit(arch))
    return prepared


def _prepare_function(function: tirx.PrimFunc, unit: Unit) -> tirx.PrimFunc:
    effectful: dict[int, ir.Call] = {}  # holds the calls, so that their identities stay theirs
    checked: dict[int, ir.Call] = {}  # one node may stand in several places, and must stay one node

    def check(call: ir.Call, codegen: Codegen) -> ir.Expr:
        call, expansion = codegen.check(call, unit)
        if expansion.effect > Effect.PURE or codegen.signature.writes:
            effectful[identity(call)] = call
        return call

    def visit(call: ir.Call, mutator: Any) -> ir.Expr:
        if (key := identity(call)) not in checked:
            codegen, rebuilt = codegen_of(call), mutator.default_mutate(call)
            checked[key] = check(rebuilt, codegen) if codegen else rebuilt
            if not codegen and has_side_effect(rebuilt):
                effectful[identity(rebuilt)] = rebuilt
        return checked[key]

    # Inner calls come first, so that each finds its operands done, however deep they nest.
    parts = [*calls_in(function.body), function.body]
    body = tvm_ffi.structural_mutate(parts, (ir.Call, crosses_ffi(visit)))[-1]
    return function.with_body(sequence_effects(body, set(effectful)), function.span)


def refuse_on_host(module: ir.IRModule) -> None:
    """Refuses an intrinsic in host code, where LLVM would fail on it with no word of where."""
    for function in module.functions.values():
        target = function.attrs.get("target")
        if target is not None and target.kind.name != "cuda" and (calls := intrinsic_calls(function)):
            codegen = codegen_of(calls[0])
            assert codegen is not None
            with codegen.named_in_errors(calls[0]):
                raise BuildError(
                    f"runs only in CUDA device code, but this call is compiled for {target.kind.name}; "
                    "build for a CUDA target, and call it after T.device_entry() or in a thread loop"
                )
