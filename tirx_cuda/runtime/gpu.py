"""CUDA tensors: TVM's CUDA runtime launches our cubin.

tvm-ffi reads torch tensors in place and takes torch's current stream from them. A launch neither
allocates nor synchronises, so a CUDA graph can capture it.
"""

from collections.abc import Callable
from typing import Any

import torch
import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.arch import DEFAULT_ARCH, KIB, Arch, best_for, get_arch
from tirx_cuda.compiler.lower import DYNAMIC_SHARED, KernelSignature, compiled_by, kernel_signatures
from tirx_cuda.compiler.program import Program
from tirx_cuda.errors import ArchError
from tirx_cuda.loader import driver
from tirx_cuda.registry import compat
from tirx_cuda.runtime.host import compile_host

_SHARED_WITHOUT_OPT_IN = 48 * KIB  # static and dynamic together (cuda.h, MAX_DYNAMIC_SHARED_SIZE_BYTES)
# TVM's runtime cannot pass these. The driver copies only the low bytes that the cubin's parameter has.
_PASSED_AS = dict.fromkeys(["bool", "int8", "uint8", "int16", "uint16"], "int32") | {"uint64": "int64"}

# A cubin stays loaded for good: a CUDA graph may hold its kernels after their `Kernel` has gone, and
# unloading one changes the current device.
_loaded: dict[tuple[bytes, str], Any] = {}


def default_arch(device: int | None = None) -> Arch:
    """That of the GPU present, with its own extensions; without one, `DEFAULT_ARCH`."""
    if not torch.cuda.is_available():
        return get_arch(DEFAULT_ARCH)
    major, minor = torch.cuda.get_device_capability(device)
    if (arch := best_for(10 * major + minor)) is None:
        raise ArchError(
            f"this GPU is sm_{major}{minor}, which runs none of our targets; pass arch= to emulate"
        )
    return arch


def target_arch(name: str | None, device: int | None = None) -> Arch:
    """The one called `name`, or with none the default."""
    return default_arch(device) if name is None else get_arch(name)


def launcher(program: Program) -> Callable[..., Any]:
    driver.load_runtime()
    host, device = modules(program, lambda _: program.cubin)
    host.import_module(_loaded.setdefault((program.cubin, program.launcher), device))
    return driver.keeping_device(host[program.name])


def modules(program: Program, compile_source: Callable[[str], bytes]) -> tuple[Any, Any]:
    """The host's and the device's. TVM derives the second from the kernels' signatures, and asks for code."""
    launcher = ir.load_json(program.launcher)
    kernels = kernel_signatures(launcher)
    host, devices = compat.split_host_device_mods(launcher)
    ((target, signatures),) = devices.items()
    for name, function in signatures.functions.items():
        signatures[name] = _with_passable_parameters(function)
    opt_in = compat.crosses_ffi(lambda call: _opting_in(call, program, kernels))
    with compiled_by(compile_source):
        device = compat.codegen_build(signatures, target)
    return compile_host(tvm_ffi.structural_map(host, (ir.Call, opt_in))), device


def _with_passable_parameters(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def passable(var: tirx.Var) -> tirx.Var:
        wider = isinstance(var.ty, ir.PrimType) and _PASSED_AS.get(compat.dtype_of(var))
        return tirx.Var(var.name, wider) if wider else var

    return tirx.PrimFunc([*map(passable, function.params)], function.body, function.ret_type, function.attrs)


def _opting_in(call: ir.Call, program: Program, kernels: dict[str, KernelSignature]) -> ir.Call:
    """TVM opts in to more shared memory only if the dynamic part alone reaches the limit, so make it."""
    name = call.args[0].value if call.args and isinstance(call.args[0], ir.StringImm) else None
    if name not in kernels or DYNAMIC_SHARED not in kernels[name].tags:
        return call
    *args, size = call.args
    limit = tirx.const(_SHARED_WITHOUT_OPT_IN, compat.dtype_of(size))
    padded = tirx.Select(size > limit - program.static_shared_bytes(name), tirx.max(size, limit), size)
    return ir.Call(call.op, [*args, padded], call.attrs, ret_ty=call.ty)
