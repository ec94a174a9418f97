"""Runs a baseline on bf16 CPU tensors in the emulator.

    y, profile = run_triton("rmsnorm", x, weight)
    y, profile = run_inductor("softmax", x)

Row kernels take `x` of shape (rows, 4096), with at most 4096 rows for Inductor; eps is 1e-6.
Keywords other than `capability` go to `emulator.launch`.
"""

from typing import Any

import torch

from scripts.baselines import inductor_kernels, triton_kernels
from scripts.baselines.compiled import Baseline
from tirx_cuda.emulator import Profile


def triton_call(name: str, *inputs: torch.Tensor) -> tuple[tuple[int, ...], list[Any], torch.Tensor]:
    """The grid, the run-time arguments and the output of one of `triton_kernels.KERNELS`."""
    first = inputs[0]
    if name.startswith("matmul"):
        # The TMA kernels take their second operand as (N, K).
        (m, k), n = first.shape, inputs[1].shape[1 if name == "matmul" else 0]
        out = torch.empty(m, n, dtype=torch.bfloat16)
        sizes = {"matmul": (n, k), "matmul_tma_dev": (m, n, k)}.get(name, (k,))
        return (m // 128, n // 128), [*inputs, out, *sizes], out
    out = torch.empty_like(first)
    if name == "attention":
        heads, length, depth = first.shape
        return (length // 128, heads), [*inputs, out, length, depth**-0.5], out
    if name == "silu_mul":
        return (-(-first.numel() // 1024),), [*inputs, out, first.numel()], out
    return (len(first),), [*inputs, out, first.shape[1], *[1e-6] * (name == "rmsnorm")], out


def run_triton(
    name: str, *inputs: torch.Tensor, capability: int = 90, **options: Any
) -> tuple[torch.Tensor, Profile]:
    grid, args, out = triton_call(name, *inputs)
    return out, triton_kernels.build(name, capability).launch(grid, *args, **options)


def run_inductor(
    name: str, *inputs: torch.Tensor, capability: int = 90, **options: Any
) -> tuple[torch.Tensor, Profile]:
    kernel: Baseline = inductor_kernels.build(name, capability)
    out = torch.empty_like(inputs[0])
    sizes = [len(out), inductor_kernels.WIDTH] if "r0_numel" in kernel.signature else [out.numel()]
    blocks, left_over = divmod(sizes[0], kernel.constants["XBLOCK"])
    if left_over or out.shape[1] != inductor_kernels.WIDTH:
        raise ValueError(
            f"Inductor's {name} was specialised for whole blocks of rows of {inductor_kernels.WIDTH}"
        )
    return out, kernel.launch((blocks,), *inputs, out, *sizes, **options)
