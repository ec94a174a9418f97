"""Where each pass stands among TVM's."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from tirx_cuda.compiler.semantics import (
    arithmetic,
    host_variables,
    lanes,
    loops,
    offsets,
    pointers,
    printing,
    reductions,
    vector_loops,
)
from tirx_cuda.tvm_compat.backend import arch_of, cuda_functions, replace_pass
from tirx_cuda.tvm_compat.contexts import setting

Rewrite = Callable[[tirx.PrimFunc], tirx.Stmt]

_active = ContextVar("tirx_cuda_semantics", default=False)


def _apply(module: ir.IRModule, *rewrites: Rewrite) -> ir.IRModule:
    module = module.clone()
    for name, function, _ in list(cuda_functions(module)):
        for rewrite in rewrites:
            function = function.with_body(rewrite(function), function.span)
        module[name] = function
    return module


def install() -> None:
    replace = functools.partial(replace_pass, when=_active.get)

    def surround(namespace: Any, name: str, before: list[Rewrite], after: list[Rewrite]) -> None:
        replace(namespace, name, lambda stock, module: _apply(stock(_apply(module, *before)), *after))

    concealing = [offsets.widen_constant_sizes, arithmetic.conceal]
    clean_up = tvm_ffi.get_global_func("tirx.transform.LowerTIRxCleanup")

    def lower_tirx(_stock: Any, module: ir.IRModule) -> ir.IRModule:
        """Tile primitives read the conditions around them, which stay visible until they are dispatched."""
        dispatched = tirx.transform.TilePrimitiveDispatch()(
            _apply(module, arithmetic.conceal_literals_in_tests)
        )
        return clean_up()(_apply(dispatched, *concealing))

    replace(tirx.transform, "LowerTIRx", lower_tirx)
    # A scheduled reduction is recognised by its operator, which must stay visible until then.
    surround(
        s_tir.transform,
        "LowerCrossThreadReduction",
        [reductions.inside_a_block, reductions.keep_predicates],
        [*concealing, pointers.keep_whole],
    )
    surround(
        tirx.transform,
        "VectorizeLoop",
        [vector_loops.legalise_vector_loops],
        [offsets.widen_offsets, pointers.mark_uses, pointers.keep_scalar],
    )
    replace(s_tir.transform, "LowerThreadAllreduce", reductions.lower_allreduce)
    surround(
        s_tir.transform, "MergeSharedMemoryAllocations", [pointers.make_mergeable], [pointers.remove_marks]
    )


def lower(module: ir.IRModule, stock_pipeline: Callable[[ir.IRModule], ir.IRModule]) -> ir.IRModule:
    """`module`'s effects are already sequenced. Its kernels come back still concealed, for `finish`."""
    for _, function, _ in cuda_functions(module):
        offsets.refuse_overruns(function)
    with setting(_active, True):
        module = stock_pipeline(
            _apply(
                module,
                host_variables.spell_out_launch_sizes,
                host_variables.pass_by_value,
                offsets.follow_strides,
                loops.normalise_loops,
            )
        )
    for name, function in list(module.functions.items()):
        if isinstance(function, tirx.PrimFunc) and not arch_of(function.attrs.get("target")):
            module[name] = function.with_body(arithmetic.reveal(function), function.span)
    return module


def finish(module: ir.IRModule) -> ir.IRModule:
    """Our passes that run after TVM's last one, just before it prints CUDA."""
    return _apply(
        module,
        arithmetic.reveal,
        reductions.replace_builtins,
        lanes.split_vectors,
        offsets.count_in_vectors,
        printing.make_printable,
    )
