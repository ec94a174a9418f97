"""One checked product, and the launches that it needs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tirx_cuda.arch import CHUNK, Arch
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks, tuning
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.matmul import config as configs
from tirx_cuda.kernels.matmul import epilogues
from tirx_cuda.kernels.matmul.ampere import gemm_mma
from tirx_cuda.kernels.matmul.config import GemmConfig, Problem
from tirx_cuda.kernels.matmul.passes import AddSpec, PackSpec, gemm_add_splits, gemm_pack
from tirx_cuda.kernels.matmul.spec import GemmSpec, Side
from tirx_cuda.kernels.matmul.specialised import gemm_specialised
from tirx_cuda.plan.loop import Loop
from tirx_cuda.tile.products import KINDS
from tirx_cuda.tile.tensors import PANEL

DTYPES = [getattr(torch, name) for name in KINDS]
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def dtype_in_kernel(dtype: torch.dtype, arch: Arch) -> torch.dtype:
    return torch.float16 if dtype in FP8 and not arch.has("sm_89") else dtype


def kind_of(dtype: torch.dtype, tf32: bool, arch: Arch) -> str:
    """See `Problem.kind`."""
    kind = KINDS[name_of(dtype_in_kernel(dtype, arch))]
    return "tf32" if kind == "f32" and tf32 else kind


@dataclass(frozen=True)
class Product:
    """One product, with each operand as (batch or 1, M or N, K) and each scale a float or (batch, M, N)."""

    a: Tensor
    b: Tensor
    batch: int
    scales: list[Any]
    tf32: bool
    fused: epilogues.Fused | None = None  # in place of the scales

    @staticmethod
    def of(
        call: Launches, a: Tensor, b: Tensor, shape: tuple[int, ...], scales: list[Any], tf32: bool
    ) -> "Product":
        *batch, m, n = shape

        def stack(operand: Tensor) -> Tensor:
            stacked = call.reshaped(operand.expand(*batch, -1, -1), -1, *operand.shape[-2:])
            return stacked[:1] if stacked.stride(0) == 0 else stacked

        a, b, count = stack(a), stack(b.mT), math.prod(batch)
        scales = [s if isinstance(s, float) else call.reshaped(s, count, m, n) for s in scales]
        by_row = [a, *(scale for scale in scales if not isinstance(scale, float))]
        if len(b) == 1 and len(a) == count and all(m == 1 or t.stride(0) == m * t.stride(1) for t in by_row):
            a, count = a.view(1, -1, a.shape[-1]), 1  # one tall product reads B once
            scales = [s if isinstance(s, float) else s.view(1, -1, n) for s in scales]
        if max(*a.shape, n, count) > checks.MAX_EXTENT:
            raise LaunchError(f"each of M, N, K and the batch must be at most {checks.MAX_EXTENT}")
        return Product(a, b, count, scales, tf32)

    def problem(self, call: Launches) -> Problem:
        (_, m, k), kind = self.a.shape, kind_of(self.a.dtype, self.tf32, call.arch)
        k_tiles = -(-k * dtype_in_kernel(self.a.dtype, call.arch).itemsize // PANEL)
        return Problem(self.batch, m, self.b.shape[1], k_tiles, kind, call.arch, call.processors)

    def task(self, problem: Problem, out: Tensor) -> tuning.Task[GemmConfig]:
        def expected() -> Tensor:
            return math.prod(self.scales, start=self.a.double() @ self.b.double().mT)

        majors = [operand.stride(-1) == 1 for operand in (self.a, self.b)]
        bucket = replace(problem, m=1 << (problem.m - 1).bit_length())
        key = (
            "gemm",
            bucket.batch,
            bucket.m,
            bucket.n,
            bucket.k_tiles,
            bucket.kind,
            bucket.arch.name,
            *majors,
        )
        return tuning.Task(
            key, out, configs.default(problem), lambda: configs.candidates(bucket), self.launch, expected
        )

    def launch(self, call: Launches, config: GemmConfig, out: Tensor | None) -> None:
        """There is no `out` if the epilogue makes every store."""
        batch, (_, m, k), n = self.batch, self.a.shape, self.b.shape[1]
        a, a_side = self._prepare(call, self.a, config.block_m)
        b, b_side = self._prepare(call, self.b, config.block_n)
        operands = [batch, m, n, k, len(a), *strided(a), len(b), *strided(b)]
        dtype, vector = (None, 1) if out is None else (name_of(out.dtype), _vector(out))
        is_coarse = config.template == "wgmma" or (
            config.template == "mma" and not self.problem(call).widens_fp8
        )
        spec = GemmSpec(
            replace(config, splits=1), a_side, b_side, dtype, vector, None, a.dtype in FP8 and is_coarse
        )
        fused = self.fused or (None if out is None else epilogues.of_scales(self.scales, spec.sum_dtype, out))
        results = [*(() if out is None else strided(out)), *(fused.args if fused else ())]
        spec = replace(spec, epilogue=fused.epilogue if fused else None)
        if config.template != "mma":
            call.launch(gemm_specialised, spec, *operands, *results, call.processors)
        elif config.splits == 1:
            call.launch(gemm_mma, replace(spec, out_vector=min(vector, 2)), *operands, *results, 1)
        else:
            parts = call.empty((config.splits * batch, m, n), getattr(torch, spec.sum_dtype))
            partial = replace(spec, out_dtype=spec.sum_dtype, out_vector=_vector(parts), epilogue=None)
            call.launch(gemm_mma, partial, *operands, *strided(parts), config.splits)
            add = AddSpec(spec.sum_dtype, dtype, spec.epilogue)
            call.launch(gemm_add_splits, add, batch, m, n, config.splits, *strided(parts), *results)

    def _prepare(self, call: Launches, operand: Tensor, block: int) -> tuple[Tensor, Side]:
        """The operand as the kernel can read it: in place if possible, and otherwise packed."""
        dtype = dtype_in_kernel(operand.dtype, call.arch)
        side = Side(name_of(dtype), kind_of(dtype, self.tf32, call.arch), k_major=True)
        if dtype == operand.dtype and checks.is_in_chunks(operand):
            return operand, side
        # Tensor cores can transpose only 16-bit elements, and a tile is made of whole panels.
        transposes = side.kind in ("f16", "bf16", "f32") and block * dtype.itemsize >= PANEL
        if dtype == operand.dtype and transposes and checks.is_in_chunks(operand.mT):
            return operand.mT, replace(side, k_major=False)
        batch, rows, k = operand.shape
        packed = call.empty((batch, rows, -(-k // CHUNK) * CHUNK), dtype)
        spec = PackSpec(name_of(operand.dtype), side.dtype, transposes=operand.stride(1) < operand.stride(2))
        call.launch(gemm_pack, spec, batch, rows, k, packed.shape[2], *strided(operand), *strided(packed))
        return packed, side


def with_loop(
    a: Tensor, b: Tensor, loop: Loop, arch: Arch, tf32: bool, config: GemmConfig | None, *args: Any
) -> Launches:
    """Run a plan's loop on the sums of [batch, m, k] times [batch, k, n]. `args` are the loop's."""
    call, n = Launches({"a": a}, None, arch.name), b.shape[2]
    has_partials = any(store.partial for store in loop.stores)
    if has_partials:  # a part must not span two products, as it could if they became one
        product = Product(a, b.mT, len(a), [], tf32)
    else:
        product = Product.of(call, a, b, (*a.shape[:2], n), [], tf32)
    problem, last = product.problem(call), epilogues.plain_store(loop, n)
    shape, sums = (problem.batch, problem.m, n), torch.float32 if a.is_floating_point() else torch.int32
    if config is None:  # it is tuned as a plain product, which needs somewhere else to write
        trial = a.new_empty(shape if tuning.is_tuning() else 0, dtype=sums)
        config = tuning.choose(call, product.task(problem, trial))
        config = replace(config, splits=1) if has_partials else config
    if loop.grain > 1:  # the pass that adds up a split K has one column in each thread
        config = replace(config, splits=1)
    product = replace(product, fused=epilogues.of_loop(loop, last, n, args))
    product.launch(call, config, args[last.access.buffer].view(shape) if last else None)
    return call


def _vector(out: Tensor) -> int:
    """See `GemmSpec.out_vector`."""
    if out.itemsize == 2 and checks.is_in_chunks(out):
        return 8
    return math.gcd(2, out.shape[-1], out.data_ptr() // out.itemsize)
