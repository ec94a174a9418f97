"""The library's kernels as `bench` runs them, each beside torch's version."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tirx_cuda import kernels

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    ours: Callable[..., torch.Tensor]
    reference: Callable[..., torch.Tensor]
    input_shapes: Callable[..., list[Shape]]  # from the sizes that `axes` names
    axes: tuple[str, ...] = ("rows", "width")
    on_gpu: Shape = (16384, 4096)  # well past the size of L2
    in_emulator: Shape = (256, 4096)
    flops: Callable[..., int] = lambda *sizes: 0  # on tensor cores
    error_floor: float = 1e-3  # see `bench.error_of`


CASES = {
    "rmsnorm": Case(
        kernels.rmsnorm,
        lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6),
        lambda rows, width: [(rows, width), (width,)],
    ),
    "softmax": Case(kernels.softmax, lambda x: x.softmax(-1), lambda rows, width: [(rows, width)]),
    "silu_mul": Case(
        kernels.silu_mul, lambda gate, up: F.silu(gate) * up, lambda rows, width: [(rows, width)] * 2
    ),
}
