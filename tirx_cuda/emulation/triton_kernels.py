"""A kernel that Triton has compiled, and its launch in the emulator as Triton's own launcher makes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np
import torch

from tirx_cuda import emulator
from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.errors import LaunchError

_FLOATS: dict[str, Any] = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": float, "fp64": float}
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}  # where PTX's element types are numbered unlike CUtensorMapDataType
_TF32 = 11


@dataclass(frozen=True)
class TritonKernel:
    ptx: str
    entry: str
    signature: dict[str, Any]  # Triton's type of each argument, in order
    warps: int
    ctas: int
    shared_bytes: int
    scratch_bytes: int  # of global memory for each block, for tensor maps built on the device
    tensor_maps: list[dict[str, Any]]

    @classmethod
    def of(cls, ptx: str, signature: Mapping[str, Any], metadata: Any, **more: Any) -> Self:
        shape = metadata.num_warps, metadata.num_ctas, metadata.shared, metadata.global_scratch_size
        return cls(ptx, metadata.name, dict(signature), *shape, list(metadata.tensordesc_meta or []), **more)

    def scratch_for(self, grid: Sequence[int]) -> int:
        return self.scratch_bytes * self.ctas * math.prod(grid)

    def launch(
        self, grid: Sequence[int], *args: Any, scratch: Any = None, **options: Any
    ) -> emulator.Profile:
        """A plain tensor stands for a descriptor of all of it. `options` go to `emulator.launch`."""
        maps = iter(self.tensor_maps)
        named = [
            (str(name), parameter)
            for (name, kind), value in zip(self.signature.items(), args, strict=True)
            for parameter in _parameters(str(name), kind, value, maps)
        ]
        scratch = (
            torch.empty(self.scratch_for(grid), dtype=torch.uint8)
            if scratch is None
            else _memory("scratch", scratch)
        )
        names, values = zip(*named, ("global scratch", scratch), ("profile scratch", None), strict=True)
        shape = (grid[0] * self.ctas, *grid[1:]), WARP_SIZE * self.warps
        cluster = self.ctas if self.ctas > 1 else None
        return emulator.launch(
            self.ptx, self.entry, *shape, values, self.shared_bytes, cluster, names=names, **options
        )


def _parameters(name: str, kind: Any, value: Any, maps: Iterator[Mapping[str, Any]]) -> list[Any]:
    if isinstance(kind, tuple):
        return [each for pair in zip(kind, value, strict=True) for each in _parameters(name, *pair, maps)]
    if kind == "constexpr":
        return []
    if kind.startswith("tensordesc"):
        return _descriptor(name, value, next(maps, None))
    return [_memory(name, value) if kind.startswith("*") else _FLOATS.get(kind, int)(value)]


def _memory(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | int | None):
        return value
    if isinstance(base := getattr(value, "base", None), torch.Tensor):  # from `triton.reinterpret`
        return base
    if hasattr(value, "data_ptr"):  # another library's tensor, which must be among the launch's `reachable`
        return value.data_ptr()
    raise LaunchError(f"{name} must be a tensor on the emulated GPU or the CPU, not {type(value).__name__}")


def _descriptor(name: str, value: Any, meta: Mapping[str, Any] | None) -> list[Any]:
    is_plain = isinstance(value, torch.Tensor)
    memory = _memory(name, value if is_plain else value.base)
    shape, strides = list(value.shape), list(value.stride() if is_plain else value.strides)
    fills_nan, rounds = getattr(value, "padding", "") == "nan", getattr(value, "round_f32_to_tf32", None)
    if meta is None:  # before Hopper there is no TMA, so Triton uses plain loads
        flags = [fills_nan] if rounds is None and not is_plain else [fills_nan, bool(rounds)]
        return [memory, *shape, *strides, *flags, *shape, *strides]
    if meta.get("is_im2col") or hasattr(value, "pixel_box_lower_corner"):
        raise LaunchError(f"{name} is an im2col descriptor, which the emulator does not model")
    element = _TF32 if rounds else _DRIVER_TYPES.get(meta["elem_type"], meta["elem_type"])
    sizes = [shape[-1] * (2 if meta["fp4_padded"] else 1), *shape[-2::-1]]
    steps = [stride * meta["elem_size"] for stride in strides[-2::-1]]
    encoded = emulator.TensorMap.encode_tiled(
        memory, element, sizes, steps, meta["block_size"][::-1], swizzle=meta["swizzle"], oob_fill=fills_nan
    )
    return [encoded, *shape, *strides]
