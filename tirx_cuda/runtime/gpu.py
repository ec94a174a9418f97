"""CUDA tensors: TVM's CUDA runtime launches our cubin.

tvm-ffi reads torch tensors in place and takes torch's current stream from them. A launch neither
allocates nor synchronises, so a CUDA graph can capture it.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
import tvm_ffi
from tvm import ir

from tirx_cuda.arch import ARCHS, DEFAULT_ARCH, Arch, get_arch
from tirx_cuda.compiler import toolkit
from tirx_cuda.compiler.lower import compiled_by
from tirx_cuda.compiler.program import Program
from tirx_cuda.errors import DeviceError
from tirx_cuda.registry import compat
from tirx_cuda.runtime.host import compile_host


def default_arch(device: int | None = None) -> Arch:
    """That of the GPU present, with its own extensions; without one, `DEFAULT_ARCH`."""
    if not torch.cuda.is_available():
        return get_arch(DEFAULT_ARCH)
    name = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return get_arch(f"{name}a" if f"{name}a" in ARCHS else name)


@functools.cache
def load_runtime() -> None:
    """TVM skips its CUDA runtime in silence if `libcudart.so.13` is not on the loader's path."""
    if tvm_ffi.get_global_func("ffi.Module.create.cuda", allow_missing=True):
        return
    try:
        ctypes.CDLL("libcuda.so.1")
        ctypes.CDLL(str(toolkit.wheel_path("nvidia-cuda-runtime", "lib/libcudart.so.13")))
        ctypes.CDLL(str(compat.cuda_runtime_library()))
    except OSError as error:
        raise DeviceError(f"cannot load TVM's CUDA runtime, which needs a CUDA 13 driver: {error}") from error


def launcher(program: Program) -> Callable[..., Any]:
    load_runtime()
    host, devices = compat.split_host_device_mods(ir.load_json(program.launcher))
    module = compile_host(host)
    # TVM derives each kernel's argument types and launch tags from its signature, then asks for a cubin.
    with compiled_by(lambda _: program.cubin):
        for target, signatures in devices.items():
            module.import_module(compat.codegen_build(signatures, target))
    function: Callable[..., Any] = module[program.name]
    return _restoring_device(function) if torch.cuda.device_count() > 1 else function


def _restoring_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """The host function makes the tensors' GPU the current one, and would leave it so."""

    def call(*args: Any) -> Any:
        current = torch.cuda.current_device()
        try:
            return function(*args)
        finally:
            torch.cuda.set_device(current)

    return call


def explain(error: Exception, program: Program) -> DeviceError:
    message = str(error).partition("// func_name=")[0].strip()  # TVM appends the source
    if "NO_BINARY_FOR_GPU" in message:
        message += f"; it was built for {program.arch}, so build it again with this GPU's architecture"
    return DeviceError(f"{program.name}: {message}")
