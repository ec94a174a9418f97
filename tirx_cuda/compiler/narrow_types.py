"""bf16 before sm_80 and fp8 before sm_89 are left to CUDA's headers, which implement them in software.

Stock TVM replaces them by float32 and integer arithmetic there. That hands an intrinsic the wrong type,
widens buffers under its pointers, and converts fp8 wrongly for zero, subnormal and negative numbers.
Only modules that use our intrinsics, or that `tc.build` compiles, are marked for this.
"""

import contextlib
import re
from contextvars import ContextVar

from tvm import ir

from tirx_cuda.tvm_compat.contexts import setting
from tirx_cuda.tvm_compat.ffi import wrap_global

_MARK = "tirx_cuda.narrow_types"
_GUARD = re.compile(r"#if !defined\(__CUDA_ARCH__\) \|\| .*\n(?=#include <cuda_(?:bf16|fp8)\.h>)")

_active = ContextVar("tirx_cuda_narrow_types", default=False)


def install() -> None:
    for question in ("tvm.support.nvcc.supports_bf16", "tvm.support.nvcc.supports_fp8"):
        wrap_global(question, lambda stock, version: _active.get() or stock(version))


def mark(module: ir.IRModule) -> ir.IRModule:
    return module.with_attr(_MARK, True)


def is_marked(module: ir.IRModule) -> bool:
    return _MARK in module.attrs


def left_to_cuda() -> contextlib.AbstractContextManager[None]:
    """TVM's passes take every CUDA target to have both types."""
    return setting(_active, True)


def unguard(header: str) -> str:
    return _GUARD.sub("#if 1\n", header)
