"""Compiles a Triton kernel with no GPU, and launches the result in the emulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tirx_cuda.emulation.triton_kernels import TritonKernel


@dataclass(frozen=True)
class Baseline(TritonKernel):
    """A Triton kernel whose launch takes no constants. Every field but `cubin` is plain JSON data."""

    constants: dict[str, Any]
    cubin: bytes = field(default=b"", repr=False)

    @classmethod
    def from_source(cls, source: ASTSource, capability: int, options: Mapping[str, Any]) -> "Baseline":
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), dict(options))
        signature = {name: kind for name, kind in source.signature.items() if kind != "constexpr"}
        constants = {source.fn.arg_names[path[0]]: value for path, value in source.constants.items()}
        return cls.of(
            kernel.asm["ptx"], signature, kernel.metadata, constants=constants, cubin=kernel.asm["cubin"]
        )


def compile_triton(
    function: Any,
    types: Sequence[str],
    constants: Mapping[str, Any],
    capability: int = 90,
    multiples_of_16: Sequence[str] = (),
    **options: Any,
) -> Baseline:
    """Every pointer, and each argument in `multiples_of_16`, is promised to be divisible by 16."""
    run_time = [name for name in function.arg_names if name not in constants]
    given = dict(zip(run_time, types, strict=True))
    signature = {name: given.get(name, "constexpr") for name in function.arg_names}
    attributes = {
        (position,): [["tt.divisibility", 16]]
        for position, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name in multiples_of_16
    }
    return Baseline.from_source(
        ASTSource(function, signature, dict(constants), attributes), capability, options
    )
