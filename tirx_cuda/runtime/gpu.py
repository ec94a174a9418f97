"""CUDA tensors: TVM's CUDA runtime launches our cubin.

tvm-ffi reads torch tensors in place and takes torch's current stream from them. A launch neither
allocates nor synchronises, so a CUDA graph can capture it.
"""

from collections.abc import Callable
from typing import Any

import torch
from tvm import ir

from tirx_cuda.arch import ARCHS, DEFAULT_ARCH, Arch, get_arch
from tirx_cuda.compiler.lower import compiled_by
from tirx_cuda.compiler.program import Program
from tirx_cuda.loader import driver
from tirx_cuda.registry import compat
from tirx_cuda.runtime.host import compile_host


def default_arch(device: int | None = None) -> Arch:
    """That of the GPU present, with its own extensions; without one, `DEFAULT_ARCH`."""
    if not torch.cuda.is_available():
        return get_arch(DEFAULT_ARCH)
    name = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return get_arch(f"{name}a" if f"{name}a" in ARCHS else name)


def launcher(program: Program) -> Callable[..., Any]:
    driver.load_runtime()
    host, devices = compat.split_host_device_mods(ir.load_json(program.launcher))
    module = compile_host(host)
    # TVM derives each kernel's argument types and launch tags from its signature, then asks for a cubin.
    with compiled_by(lambda _: program.cubin):
        for target, signatures in devices.items():
            module.import_module(compat.codegen_build(signatures, target))
    return driver.keeping_device(module[program.name])
