"""What the plugin adds to stock `tvm.compile`. A module with none of our intrinsics passes untouched."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import ir

from tirx_cuda.compiler import header, narrow_types
from tirx_cuda.compiler.prepare import intrinsic_calls, prepare, refuse_on_host
from tirx_cuda.compiler.semantics import pipeline as semantics
from tirx_cuda.registry import table
from tirx_cuda.registry.unit import Unit
from tirx_cuda.tvm_compat import parsing, tensor_memory
from tirx_cuda.tvm_compat.backend import PIPELINES, arch_of
from tirx_cuda.tvm_compat.ffi import crosses_ffi, wrap_global
from tirx_cuda.tvm_compat.parsing.targets import for_own_targets


def install() -> None:
    table.take_over_ffi_global()
    wrap_global("target.build.cuda", _generate)
    wrap_global("tirx.intrinsics.cuda.header_generator", _header)
    wrap_global("tvm_callback_cuda_compile", _compile)
    narrow_types.install()
    parsing.install(table.stamp_calls)
    semantics.install()
    tensor_memory.install()
    for name in ("tirx", "s_tir"):
        PIPELINES[name] = _with_our_pass(PIPELINES[name])
    PIPELINES["tirx_cuda"] = _selecting_pipeline


def _selecting_pipeline() -> tuple[Any, ...]:
    """Instruction selection, then the stock pipeline that suits the module."""
    from tirx_cuda.compiler.lower import pipeline_for  # these two are not worth loading at `import tvm`
    from tirx_cuda.selection.rewrite import select

    def run(module: ir.IRModule, context: Any) -> ir.IRModule:
        module, _ = select(
            table.as_written(for_own_targets(module)),
            bool(context.config.get("tirx.enable_fast_math", False)),
        )
        return PIPELINES[pipeline_for(module)]()[0](narrow_types.mark(module))

    _, *finalisers = PIPELINES["tirx"]()  # `s_tir` has the same
    return _as_pass(run, "tirx_cuda.select"), *finalisers


def _with_our_pass(factory: Callable[..., Any]) -> Callable[..., Any]:
    def make(**options: Any) -> tuple[Any, ...]:
        stock, *finalisers = factory(**options)

        def run(module: ir.IRModule, _context: Any) -> ir.IRModule:
            if not (narrow_types.is_marked(module) or intrinsic_calls(module)):
                with tensor_memory.mended():
                    return stock(parsing.as_stock_parses(module))
            with tensor_memory.mended(), narrow_types.left_to_cuda():
                module = semantics.lower(
                    narrow_types.mark(prepare(table.as_written(for_own_targets(module)))), stock
                )
            refuse_on_host(module)
            return module

        return _as_pass(run, "tirx_cuda"), *finalisers

    return make


def _as_pass(run: Callable[[ir.IRModule, Any], ir.IRModule], name: str) -> Any:
    return tvm.transform.module_pass(crosses_ffi(run), opt_level=0, name=name)


def _generate(stock: Callable[..., Any], module: ir.IRModule, target: tvm.target.Target) -> Any:
    arch = arch_of(target) if narrow_types.is_marked(module) or intrinsic_calls(module) else None
    if arch is None:
        return stock(module, target)
    module, unit = semantics.finish(module), Unit(arch)
    for call in intrinsic_calls(module):
        unit.expect(call)
    with target, unit.entered():  # otherwise `Target.current()` is None in a codegen, or an outer target
        return stock(module, target)


def _header(stock: Callable[[Any], str], tags: Any) -> str:
    if (unit := Unit.current()) is None:
        return stock(tags)
    is_fast = tvm.transform.PassContext.current().config.get("tirx.enable_fast_math", False)
    is_precise = not is_fast and "nvshmem" not in tags  # which TVM's own step must link
    return header.delimited(stock(tags), tags, unit.arch if is_precise else None) + unit.sources.text()


def _compile(stock: Callable[..., Any], source: str, *rest: Any) -> Any:
    """TVM's own step always uses fast math."""
    if (arch := header.precise_arch(source)) is None:
        return stock(source, *rest)
    from tirx_cuda.compiler.nvrtc import compile_source  # not worth loading at `import tvm`

    return compile_source(header.candidates(source, arch)[-1], arch).cubin
