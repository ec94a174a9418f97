"""A module of TVMScript to CUDA source, and to the host code that launches it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.arch import Arch
from tirx_cuda.compiler import diagnosis, narrow_types
from tirx_cuda.compiler.lines import Author, Markers
from tirx_cuda.errors import BuildError, Error
from tirx_cuda.registry import table
from tirx_cuda.source_map import python_lines, traceback
from tirx_cuda.tvm_compat.backend import (
    arch_of,
    codegen_build,
    compiled_by,
    cuda_target,
    split_host_device_mods,
)
from tirx_cuda.tvm_compat.ffi import deferring_ctrl_c
from tirx_cuda.tvm_compat.nodes import dtype_of, nodes_in, op_name
from tirx_cuda.tvm_compat.parsing.targets import for_own_targets

Result = TypeVar("Result")

DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"

_LAUNCH_TAGS = "tirx.kernel_launch_params"


@dataclass(frozen=True)
class Lowered:
    source: str
    launcher: ir.IRModule  # the host functions, and each kernel's signature with no body


@dataclass(frozen=True)
class KernelSignature:
    """How the host function calls a kernel: its parameters, then a value for each launch tag."""

    parameters: list[tirx.Var]
    tags: list[str]

    def split(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """A call's values as the kernel's arguments, and the launch's sizes by tag."""
        sized = [tag for tag in self.tags if tag == DYNAMIC_SHARED or not tag.startswith("tirx.")]
        count = len(self.parameters)
        return values[:count], dict(zip(sized, values[count:], strict=True))


def kernel_signatures(launcher: ir.IRModule) -> dict[str, KernelSignature]:
    return {
        str(f.attrs["global_symbol"]): KernelSignature(list(f.params), list(map(str, f.attrs[_LAUNCH_TAGS])))
        for f in launcher.functions.values()
        if _LAUNCH_TAGS in f.attrs and arch_of(f.attrs["target"])  # a host function may have them too
    }


def as_module(func: Any) -> ir.IRModule:
    if isinstance(func, tirx.PrimFunc):
        name = func.attrs.get("global_symbol") or "main"
        return ir.IRModule({name: func.with_attr("global_symbol", name)})
    if isinstance(func, ir.IRModule) and all(isinstance(f, tirx.PrimFunc) for f in func.functions.values()):
        return func
    advice = "; call its .specialize(...) first" if hasattr(func, "specialize") else ""
    raise BuildError(f"expected a @T.prim_func or a module of them, not {type(func).__name__}{advice}")


def entry_of(module: ir.IRModule) -> tirx.PrimFunc:
    """The function that a call of the kernel runs: the only public one, or else `main`."""
    public = {f.attrs["global_symbol"]: f for f in module.functions.values() if "global_symbol" in f.attrs}
    if len(public) != 1 and "main" not in public:
        raise BuildError(f"the module needs one public function, or one called main; it has {sorted(public)}")
    return public["main"] if "main" in public else next(iter(public.values()))


def bind_target(module: ir.IRModule, arch: Arch) -> ir.IRModule:
    return table.as_written(
        for_own_targets(_explained(tirx.transform.BindTarget(_target(arch)), module, arch))
    )


@functools.cache
def _target(arch: Arch) -> Any:
    return cuda_target(arch).with_host("llvm")


def pipeline_for(module: ir.IRModule) -> str:
    """Which of TVM's pipelines lowers a module: scheduled functions have their own."""
    return "s_tir" if any(f.attrs.get("s_tir") for f in module.functions.values()) else "tirx"


def lower(module: ir.IRModule, arch: Arch) -> Lowered:
    """`module` has its targets."""
    return _explained(functools.partial(_lower, arch=arch), module, arch)


def _lower(module: ir.IRModule, arch: Arch) -> Lowered:
    entry = entry_of(module)
    pipeline, _, finalise_device = tirx.get_tir_pipeline(pipeline_for(module))
    with deferring_ctrl_c():
        host, devices = split_host_device_mods(pipeline(narrow_types.mark(module)))
        if [arch_of(bound) for bound in devices] != [arch]:
            found = ", ".join(str(arch_of(bound) or bound.kind.name) for bound in devices)
            reason = (
                f"its own target is {found}" if found else f"it has no device code; {_how_to_enter(module)}"
            )
            name = entry.attrs["global_symbol"]
            raise BuildError(f"cannot build {name} for {arch}: {reason}{diagnosis.at_definition(entry)}")
        ((target, device),) = devices.items()
        device, markers = finalise_device()(device), Markers(Author(module))
        with compiled_by(lambda _: b"\0"):  # with a driver present, TVM would compile it a second time
            source = codegen_build(markers.insert(device), target).inspect_source("cuda")
    _check_host_code(host, module)
    for name, function in device.functions.items():
        if _LAUNCH_TAGS in function.attrs:
            _check_parameters(function, entry)
            host[name] = function.with_body(tirx.Evaluate(0))
    return Lowered(markers.to_comments(str(source)), host)


def _how_to_enter(module: ir.IRModule) -> str:
    if pipeline_for(module) == "s_tir":
        return 'put it in a loop that is bound to threads, such as T.thread_binding(32, thread="threadIdx.x")'
    return "put it after T.device_entry(), T.cta_id([blocks]) and T.thread_id([threads])"


def _check_host_code(host: ir.IRModule, module: ir.IRModule) -> None:
    """Code outside the threads runs on the CPU, which would crash on a GPU's memory."""
    tensors = {var.name for var in entry_of(module).params if tirx.is_buffer_var(var)}
    tensors -= {made.buffer.name for made in nodes_in(host, tirx.AllocBuffer)}
    found = []

    def visit(node: Any) -> Any:
        if op_name(node) == "tirx.address_of":
            return tvm_ffi.WalkResult.SKIP
        buffer = node.buffer if isinstance(node, tirx.BufferStore) else getattr(node, "source", None)
        if buffer is not None and buffer.name in tensors:
            found.append((buffer.name, node))
        return None

    if nodes_in(host, tirx.BufferStore, ir.TensorLoad):
        tvm_ffi.structural_walk(host, ((ir.Call, tirx.BufferStore, ir.TensorLoad), visit), order="pre")
    for name, node in found[:1]:
        where = traceback(python_lines(Author(module).of(node))) or diagnosis.at_definition(entry_of(module))
        raise BuildError(
            f"{name} is in the GPU's memory, but this runs on the host; {_how_to_enter(module)}{where}"
        )


def _check_parameters(kernel: tirx.PrimFunc, entry: tirx.PrimFunc) -> None:
    for var in kernel.params:
        dtype = dtype_of(var) if isinstance(var.ty, ir.PrimType) else ""
        if "float" in dtype and dtype not in ("float32", "float64"):
            raise BuildError(
                f"{entry.attrs['global_symbol']}: TVM's runtime cannot pass {var.name}, a {dtype}, to a GPU; "
                f"pass a float32, and cast it in the device code{diagnosis.at_definition(entry)}"
            )


def _explained(step: Callable[[ir.IRModule], Result], module: ir.IRModule, arch: Arch) -> Result:
    subject = f"TVM cannot lower {entry_of(module).attrs['global_symbol']} for {arch}"
    try:
        return step(module)
    except Error:
        raise
    except Exception as error:
        raise diagnosis.lowering_error(subject, error, module, step) from None
