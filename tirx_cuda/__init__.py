"""Add a GPU instruction to TVM with one decorator, and check the kernel with no GPU.

Names load on first use, so that the emulator and `--help` do not wait for TVM and torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tirx_cuda.arch import Arch
from tirx_cuda.errors import (
    ArchError,
    BuildError,
    DeviceError,
    Error,
    LaunchError,
    OperandError,
    RegistrationError,
)

if TYPE_CHECKING:
    from tirx_cuda import emulator, kernels
    from tirx_cuda.registry.bodies import asm, cpp
    from tirx_cuda.registry.intrinsic import Intrinsic
    from tirx_cuda.registry.names import canonical_name
    from tirx_cuda.registry.table import CODEGEN_REGISTRY, get_codegen, override_codegen, register_codegen
    from tirx_cuda.registry.types import (
        bf16,
        bf16x2,
        e4m3,
        e5m2,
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
    from tirx_cuda.runtime.kernel import Kernel, build

__all__ = [
    "CODEGEN_REGISTRY", "Arch", "ArchError", "BuildError", "DeviceError", "Error", "Intrinsic", "Kernel",
    "LaunchError", "OperandError", "RegistrationError", "asm", "bf16", "bf16x2", "build", "canonical_name",
    "cpp", "e4m3", "e5m2", "emulator", "f16", "f16x2", "f32", "f64", "get_codegen", "i8", "i16", "i32", "i64",
    "inout", "kernels", "out", "override_codegen", "pred", "ptr", "register_codegen", "u8", "u16", "u32",
    "u64",
]  # fmt: skip

_SUBPACKAGES = ("emulator", "kernels")
_MODULES = (
    "registry.types",
    "registry.bodies",
    "registry.table",
    "registry.names",
    "registry.intrinsic",
    "runtime.kernel",
)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        for path in _MODULES:
            module = importlib.import_module(f"{__name__}.{path}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
