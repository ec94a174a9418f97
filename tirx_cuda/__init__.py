"""Add a GPU instruction to TVM with one decorator, and check the kernel with no GPU.

Names load on first use, so that the emulator and `--help` do not wait for TVM and torch.
`tirx-cuda emulate -m pytest` imports this before pytest does, which would warn but for: PYTEST_DONT_REWRITE
"""

import importlib
from typing import TYPE_CHECKING, Any

from tirx_cuda.arch import Arch
from tirx_cuda.errors import (
    ArchError,
    BuildError,
    CheckError,
    DeviceError,
    Error,
    FileError,
    GraphError,
    IndexingError,
    InvalidPlan,
    LaunchError,
    OperandError,
    RegistrationError,
    TraceError,
)

if TYPE_CHECKING:
    from tirx_cuda import emulator, kernels, ops, tile
    from tirx_cuda.checking.api import check_intrinsic
    from tirx_cuda.emulation.session import emulate
    from tirx_cuda.estimation.api import estimate
    from tirx_cuda.frontends.epilogues.epilogue import Epilogue, epilogue
    from tirx_cuda.frontends.tensor.calls import Output, iterate, kernel_call
    from tirx_cuda.frontends.tensor.files import load_safetensors, save_safetensors
    from tirx_cuda.frontends.tensor.tensor import Tensor, realize
    from tirx_cuda.frontends.tracing.function import CompiledFunction, compile
    from tirx_cuda.loader.artifact import Artifact, load
    from tirx_cuda.plan.plan import Plan
    from tirx_cuda.registry.bodies import asm, cpp
    from tirx_cuda.registry.intrinsic import Intrinsic
    from tirx_cuda.registry.names import canonical_name
    from tirx_cuda.registry.table import CODEGEN_REGISTRY, get_codegen, override_codegen, register_codegen
    from tirx_cuda.registry.types import (
        array,
        bf16,
        bf16x2,
        e2m1x2,
        e4m3,
        e4m3x2,
        e5m2,
        e5m2x2,
        e8m0,
        f16,
        f16x2,
        f32,
        f64,
        i8,
        i16,
        i32,
        i64,
        inout,
        out,
        pred,
        ptr,
        u8,
        u16,
        u32,
        u64,
    )  # fmt: skip
    from tirx_cuda.registry.upstream import device_intrinsic
    from tirx_cuda.runtime.cuda_module import CudaKernel, CudaModule, build_cuda
    from tirx_cuda.runtime.kernel import Kernel, build
    from tirx_cuda.runtime.recording import export
    from tirx_cuda.selection.rules import register_rule
    from tirx_cuda.timing.estimate import Estimate
    from tirx_cuda.workloads.matching import solves

__all__ = [
    "CODEGEN_REGISTRY", "Arch", "ArchError", "Artifact", "BuildError", "CheckError", "CompiledFunction",
    "CudaKernel", "CudaModule", "DeviceError", "Epilogue", "Error", "Estimate", "FileError", "GraphError",
    "IndexingError", "Intrinsic", "InvalidPlan", "Kernel", "LaunchError", "OperandError", "Output", "Plan",
    "RegistrationError", "Tensor", "TraceError", "array", "asm", "bf16", "bf16x2", "build", "build_cuda",
    "canonical_name", "check_intrinsic", "compile", "cpp", "device_intrinsic", "e2m1x2", "e4m3", "e4m3x2",
    "e5m2", "e5m2x2", "e8m0", "emulate", "emulator", "epilogue", "estimate", "export", "f16", "f16x2", "f32",
    "f64", "get_codegen", "i8", "i16", "i32", "i64", "inout", "iterate", "kernel_call", "kernels", "load",
    "load_safetensors", "ops", "out", "override_codegen", "pred", "ptr", "realize", "register_codegen",
    "register_rule", "save_safetensors", "solves", "tile", "u8", "u16", "u32", "u64",
]  # fmt: skip

_SUBMODULES = ("emulator", "kernels", "ops", "tile")
_HOMES = {  # every other name is an operand type
    "registry.bodies": ("asm", "cpp"),
    "registry.table": ("CODEGEN_REGISTRY", "get_codegen", "override_codegen", "register_codegen"),
    "registry.upstream": ("device_intrinsic",),
    "registry.names": ("canonical_name",),
    "registry.intrinsic": ("Intrinsic",),
    "selection.rules": ("register_rule",),
    "runtime.kernel": ("Kernel", "build"),
    "runtime.cuda_module": ("CudaKernel", "CudaModule", "build_cuda"),
    "emulation.session": ("emulate",),
    "estimation.api": ("estimate",),
    "workloads.matching": ("solves",),
    "timing.estimate": ("Estimate",),
    "checking.api": ("check_intrinsic",),
    "runtime.recording": ("export",),
    "loader.artifact": ("Artifact", "load"),
    "plan.plan": ("Plan",),
    "frontends.tensor.tensor": ("Tensor", "realize"),
    "frontends.tensor.calls": ("Output", "iterate", "kernel_call"),
    "frontends.tensor.files": ("load_safetensors", "save_safetensors"),
    "frontends.tracing.function": ("CompiledFunction", "compile"),
    "frontends.epilogues.epilogue": ("Epilogue", "epilogue"),
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), "registry.types")
    return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{home}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
