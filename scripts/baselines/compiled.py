"""Compiles a Triton kernel with no GPU, and launches the result in the emulator."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tirx_cuda import emulator

_SWIZZLE_BYTES = (0, 32, 64, 128)


@dataclass(frozen=True)
class Baseline:
    """A compiled Triton kernel. Every field but `cubin` is plain JSON data."""

    ptx: str
    entry: str
    signature: dict[str, str]  # Triton's type of each run-time argument, in order
    constants: dict[str, Any]
    warps: int
    ctas: int
    shared_bytes: int
    scratch_bytes: int  # of global memory for each block, for tensor maps built on the device
    tensor_maps: list[dict[str, Any]]
    cubin: bytes = field(default=b"", repr=False)

    @classmethod
    def from_source(cls, source: ASTSource, capability: int, options: Mapping[str, Any]) -> "Baseline":
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), dict(options))
        meta, names = kernel.metadata, source.fn.arg_names
        return cls(
            ptx=kernel.asm["ptx"],
            entry=meta.name,
            signature={name: kind for name, kind in source.signature.items() if kind != "constexpr"},
            constants={names[path[0]]: value for path, value in source.constants.items()},
            warps=meta.num_warps,
            ctas=meta.num_ctas,
            shared_bytes=meta.shared,
            scratch_bytes=meta.global_scratch_size,
            tensor_maps=list(meta.tensordesc_meta or []),
            cubin=kernel.asm["cubin"],
        )

    def launch(self, grid: Sequence[int], *args: Any, **options: Any) -> emulator.Profile:
        """Run in the emulator. Pass a tensor for a descriptor; `options` go to `emulator.launch`."""
        maps, values, names = iter(self.tensor_maps), [], []
        for (name, kind), value in zip(self.signature.items(), args, strict=True):
            expanded = _descriptor(value, next(maps, None)) if kind.startswith("tensordesc") else [value]
            values += expanded
            names += [name] * len(expanded)
        blocks = (grid[0] * self.ctas, *grid[1:])
        scratch = torch.empty(self.scratch_bytes * math.prod(blocks), dtype=torch.uint8)
        return emulator.launch(
            self.ptx,
            self.entry,
            grid=blocks,
            block=(32 * self.warps,),
            args=[*values, scratch, None],
            shared_bytes=self.shared_bytes,
            cluster=(self.ctas,) if self.ctas > 1 else None,
            names=[*names, "global scratch", "profile scratch"],
            **options,
        )


def _descriptor(tensor: torch.Tensor, meta: Mapping[str, Any] | None) -> list[Any]:
    """The parameters that Triton's launcher makes of one tensor descriptor."""
    shape, strides = list(tensor.shape), list(tensor.stride())
    if meta is None:  # before Hopper there is no TMA, so Triton uses plain loads
        return [tensor, *shape, *strides, 0, 0, *shape, *strides]
    return [emulator.TensorMap(tensor, meta["block_size"], _SWIZZLE_BYTES[meta["swizzle"]]), *shape, *strides]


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
