"""One checked product, and the launches that it needs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks, replay, tuning
from tirx_cuda.kernels.launching import processors, run
from tirx_cuda.kernels.matmul import config as configs
from tirx_cuda.kernels.matmul.ampere import gemm_mma
from tirx_cuda.kernels.matmul.config import GemmConfig, Problem
from tirx_cuda.kernels.matmul.hopper import gemm_wgmma
from tirx_cuda.kernels.matmul.passes import AddSpec, PackSpec, gemm_add_splits, gemm_pack
from tirx_cuda.kernels.matmul.slot import Scale, Scales, Slot
from tirx_cuda.kernels.matmul.spec import GemmSpec, Side
from tirx_cuda.kernels.parts.matrices import PANEL, arguments, is_in_chunks
from tirx_cuda.plan.abilities import CHUNK

KINDS = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.int8: "s8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Product:
    """One product, with each operand as (batch or 1, M or N, K) and each scale a float or (batch, M, N)."""

    a: torch.Tensor
    b: torch.Tensor
    batch: int
    scales: list[Any]
    tf32: bool
    arch: Arch
    fused: tuple[Slot, list[Any]] | None = None  # a slot in place of the scales, and its arguments

    @staticmethod
    def of(
        a: torch.Tensor,
        b: torch.Tensor,
        shape: tuple[int, ...],
        scales: list[Any],
        tf32: bool,
        arch: Arch,
    ) -> "Product":
        *batch, m, n = shape

        def stack(operand: torch.Tensor) -> torch.Tensor:
            stacked = operand.expand(*batch, -1, -1).reshape(-1, *operand.shape[-2:])
            return stacked[:1] if stacked.stride(0) == 0 else stacked

        a, b, count = stack(a), stack(b.mT), math.prod(batch)
        scales = [s if isinstance(s, float) else _stack_scale(s, count) for s in scales]
        by_row = [a, *(scale for scale in scales if not isinstance(scale, float))]
        if len(b) == 1 and len(a) == count and all(m == 1 or t.stride(0) == m * t.stride(1) for t in by_row):
            a, count = a.reshape(1, -1, a.shape[-1]), 1  # one tall product reads B once
            scales = [s if isinstance(s, float) else s.reshape(1, -1, n) for s in scales]
        if max(*a.shape, n, count) > checks.MAX_EXTENT:
            raise LaunchError(f"each of M, N, K and the batch must be at most {checks.MAX_EXTENT}")
        return Product(a, b, count, scales, tf32, arch)

    def _dtype_in_kernel(self, operand: torch.Tensor) -> torch.dtype:
        return torch.float16 if operand.dtype in FP8 and not self.arch.has("sm_89") else operand.dtype

    def _kind(self, operand: torch.Tensor) -> str:
        kind = KINDS[self._dtype_in_kernel(operand)]
        return "tf32" if kind == "f32" and self.tf32 else kind

    def problem(self) -> Problem:
        _, m, k = self.a.shape
        k_tiles = -(-k * self._dtype_in_kernel(self.a).itemsize // PANEL)
        return Problem(
            self.batch, m, self.b.shape[1], k_tiles, self._kind(self.a), self.arch, processors(self.a.device)
        )

    def task(self, problem: Problem, out: torch.Tensor) -> tuning.Task[GemmConfig]:
        def expected() -> torch.Tensor:
            return math.prod(self.scales, start=self.a.double() @ self.b.double().mT)

        majors = [operand.stride(-1) == 1 for operand in (self.a, self.b)]
        bucket = replace(problem, m=1 << (problem.m - 1).bit_length())
        key = ("gemm", bucket.batch, bucket.m, bucket.n, bucket.k_tiles, bucket.kind, self.arch.name, *majors)
        return tuning.Task(
            key, out, configs.default(problem), lambda: configs.candidates(bucket), self.launch, expected
        )

    def launch(self, config: GemmConfig, out: torch.Tensor | None) -> None:
        """There is no `out` if the slot makes every store."""
        batch, (_, m, k), n, device = self.batch, self.a.shape, self.b.shape[1], self.a.device
        a, a_side = self._prepare(self.a, config.block_m)
        b, b_side = self._prepare(self.b, config.block_n)
        operands = [batch, m, n, k, *arguments(a), len(a), *arguments(b), len(b)]
        slot, results = self.fused or self._scales(out)
        dtype, vector = (None, 1) if out is None else (name_of(out.dtype), _vector(out))
        results = results if out is None else [*arguments(out), *results]
        promotes = a.dtype in FP8 and (config.template == "wgmma" or not self.problem().widens_fp8)
        spec = GemmSpec(replace(config, splits=1), a_side, b_side, dtype, vector, slot, promotes)
        if config.template == "wgmma":
            run(gemm_wgmma, spec, self.arch, *operands, *results, processors(device))
        elif config.splits == 1:
            run(gemm_mma, replace(spec, out_vector=min(vector, 2)), self.arch, *operands, *results, 1)
        else:
            parts = replay.empty((config.splits * batch, m, n), getattr(torch, spec.sum_dtype), device)
            partial = replace(spec, out_dtype=spec.sum_dtype, out_vector=_vector(parts), slot=None)
            run(gemm_mma, partial, self.arch, *operands, *arguments(parts), config.splits)
            sizes, add = (batch, m, n, config.splits), AddSpec(spec.sum_dtype, dtype, slot)
            run(gemm_add_splits, add, self.arch, *sizes, *arguments(parts), *results)

    def _prepare(self, operand: torch.Tensor, block: int) -> tuple[torch.Tensor, Side]:
        """The operand as the kernel can read it: in place if possible, and otherwise packed."""
        dtype = self._dtype_in_kernel(operand)
        side = Side(name_of(dtype), self._kind(operand), k_major=True)
        if dtype == operand.dtype and is_in_chunks(operand):
            return operand, side
        # Tensor cores can transpose only 16-bit elements, and a tile is made of whole panels.
        transposes = side.kind in ("f16", "bf16", "f32") and block * dtype.itemsize >= PANEL
        if dtype == operand.dtype and transposes and is_in_chunks(operand.mT):
            return operand.mT, replace(side, k_major=False)
        batch, rows, k = operand.shape
        padded = -(-k // CHUNK) * CHUNK
        packed = replay.empty((batch, rows, padded), dtype, operand.device)
        spec = PackSpec(name_of(operand.dtype), side.dtype, transposes=operand.stride(1) < operand.stride(2))
        run(gemm_pack, spec, self.arch, *arguments(operand), *arguments(packed), batch, rows, k, padded)
        return packed, side

    def _scales(self, out: torch.Tensor | None) -> tuple[Scales | None, list[Any]]:
        """Even with no scales, they turn int32 sums into floats."""
        if not self.scales and (out is None or out.dtype == torch.int32 or self.a.dtype != torch.int8):
            return None, []
        kinds, values = [], []
        for scale in self.scales:
            if isinstance(scale, float):
                kinds.append(Scale())
                values.append(scale)
            else:
                kinds.append(Scale(name_of(scale.dtype), *(stride != 0 for stride in scale.stride()[1:])))
                values += [arguments(scale)[0], *scale.stride()]
        return Scales(tuple(kinds)), values


def _stack_scale(scale: torch.Tensor, count: int) -> torch.Tensor:
    """As (batch, M, N), where neighbouring columns are the same element or the next."""
    stacked = scale.reshape(count, -1, scale.shape[-1])
    return stacked if stacked.stride(2) <= 1 else stacked.clone(memory_format=torch.contiguous_format)


def _vector(out: torch.Tensor) -> int:
    """See `GemmSpec.out_vector`."""
    if out.itemsize == 2 and is_in_chunks(out):
        return 8
    return math.gcd(2, out.shape[-1], out.data_ptr() // out.itemsize)
