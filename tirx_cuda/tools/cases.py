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
    terms: Callable[..., int] = lambda *sizes: 0  # that are added one after another
    error_floor: float = 1e-3  # see `bench.error_of`
    peer: str = "ATen"  # what `reference` runs on a GPU
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    oldest: str = "sm_75"
    exact: Callable[..., torch.Tensor] | None = None  # for float64, where `reference` will not do


def _attention_by_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """In float64 torch holds every score at once, which for all heads would not fit."""
    heads = zip(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), strict=True)
    return torch.stack([F.scaled_dot_product_attention(*head) for head in heads]).view_as(q)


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
    "gemm": Case(
        kernels.gemm,
        torch.matmul,
        lambda m, n, k: [(m, k), (k, n)],
        axes=("M", "N", "K"),
        on_gpu=(4096, 4096, 4096),
        in_emulator=(512, 512, 512),
        flops=lambda m, n, k: 2 * m * n * k,
        terms=lambda m, n, k: k,
        peer="cuBLAS",
        oldest="sm_80",
        error_floor=1.0,
    ),
    "attention": Case(
        kernels.attention,
        F.scaled_dot_product_attention,
        lambda *sizes: [sizes] * 3,
        axes=("batch", "heads", "length", "head_dim"),
        on_gpu=(4, 16, 4096, 128),
        in_emulator=(1, 2, 512, 128),
        flops=lambda batch, heads, length, head_dim: 4 * batch * heads * length**2 * head_dim,
        error_floor=1.0,
        peer="SDPA",
        dtypes=(torch.float16, torch.bfloat16),
        oldest="sm_80",
        exact=_attention_by_head,
    ),
}
