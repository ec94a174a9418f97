"""One checked product, and the launches that it needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tirx_cuda.arch import Arch
from tirx_cuda.codegen.prologue import Prologue
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks, tuning
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.matmul import choice, epilogues
from tirx_cuda.kernels.matmul.ampere import gemm_mma
from tirx_cuda.kernels.matmul.config import GemmConfig, Problem, why_not
from tirx_cuda.kernels.matmul.passes import AddSpec, gemm_add_splits, packed
from tirx_cuda.kernels.matmul.spec import GemmSpec, Scales, Side
from tirx_cuda.kernels.matmul.specialised import gemm_specialised
from tirx_cuda.tile.operands import KINDS
from tirx_cuda.tile.tensors import PANEL

DTYPES = [getattr(torch, name) for name in KINDS]
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def dtype_in_kernel(dtype: torch.dtype, arch: Arch) -> torch.dtype:
    return torch.float16 if dtype in FP8 and not arch.has("sm_89") else dtype


def kind_of(dtype: torch.dtype, tf32: bool, arch: Arch) -> str:
    """See `Problem.kind`. Pairs of fp4 are uint8."""
    kind = KINDS.get(name_of(dtype_in_kernel(dtype, arch)), "e2m1")
    return "tf32" if kind == "f32" and tf32 else kind


@dataclass(frozen=True)
class Factor:
    """A, or B transposed, as (batch or 1, M or N, K). If a prologue makes it, that is a meta tensor."""

    matrices: Tensor
    prologue: Prologue | None = None
    scales: Scales | None = None
    args: Sequence[Any] = ()  # of the prologue or the scales

    def is_transposed(self, kind: str) -> bool:
        """Whether it can be read in place only so. Tensor cores transpose only 16-bit elements."""
        x, can = self.matrices, kind in ("f16", "bf16", "f32") and self.matrices.itemsize > 1
        return can and not checks.is_in_chunks(x) and checks.is_in_chunks(x.mT)


@dataclass(frozen=True)
class Product:
    a: Factor
    b: Factor
    batch: int
    m: int  # which may be a `Length`
    scales: Sequence[Any] = ()  # of the result: each a float, or (batch, M, N)
    tf32: bool = False
    fused: epilogues.Fused | None = None  # in place of the scales
    ends: Tensor | None = None  # of the groups of A's rows, each of which has its own B
    covered: float | None = None  # the share of the rows that those may cover. The rest is then left alone.

    def __post_init__(self) -> None:
        if max(*self.a.matrices.shape, *self.b.matrices.shape, self.batch) > checks.MAX_EXTENT:
            raise LaunchError(f"each of M, N, K and the batch must be at most {checks.MAX_EXTENT}")

    @staticmethod
    def of(
        call: Launches, a: Tensor, b: Tensor, shape: tuple[int, ...], scales: list[Any], tf32: bool
    ) -> "Product":
        *batch, m, n = shape

        def stack(operand: Tensor) -> Tensor:
            stacked = call.reshaped(operand.expand(*batch, -1, -1), -1, *operand.shape[-2:])
            return stacked.narrow(0, 0, 1) if stacked.stride(0) == 0 else stacked

        a, b, count = stack(a), stack(b.mT), math.prod(batch)
        scales = [s if isinstance(s, float) else call.reshaped(s, count, m, n) for s in scales]
        by_row = [a, *(scale for scale in scales if not isinstance(scale, float))]
        if (
            len(b) == 1
            and len(a) == count
            and all(m == 1 or t.stride(0) == m * t.stride(1) for t in by_row if count > 1)
        ):
            a, count = a.view(1, -1, a.shape[-1]), 1  # one tall product reads B once
            scales = [s if isinstance(s, float) else s.view(1, -1, n) for s in scales]
        return Product(Factor(a), Factor(b), count, a.shape[1], scales, tf32)

    def problem(self, call: Launches) -> Problem:
        (a, b), dtype = (self.a, self.b), self.a.matrices.dtype
        kind, (groups, n, k) = kind_of(dtype, self.tf32, call.arch), b.matrices.shape
        loop, scales = self.fused.epilogue.loop if self.fused else None, a.scales or b.scales
        return Problem(
            *(
                self.batch,
                math.ceil(int(self.m) * (self.covered or 1)),
                n,
                -(-k * dtype_in_kernel(dtype, call.arch).itemsize // PANEL),
            ),
            *(kind, call.arch, call.clusters),
            transposed=(a.is_transposed(kind), b.is_transposed(kind)),
            computed=(bool(a.prologue), bool(b.prologue)),
            scales="" if not scales else "promoted" if scales.depth >= PANEL else "hardware",
            fine_scales=(bool(a.scales and a.scales.extent < 128), bool(b.scales and b.scales.extent < 128)),
            groups=0 if self.ends is None else groups,
            grain=loop.grain if loop else 1,
            epilogue=max(loop.cost, 1) if loop else len(self.scales) or int(kind == "s8"),
        )

    def run(self, call: Launches, config: GemmConfig | None, out: Tensor | None) -> None:
        """With the user's configuration, or a tuned one, or the default."""
        problem = self.problem(call)
        check_config(config, problem)
        self.launch(call, config or tuning.choose(call, self._task(problem, out)), out)

    def _task(self, problem: Problem, out: Tensor | None) -> tuning.Task[GemmConfig]:
        """An epilogue may write anywhere, so the trials do without it."""
        a, b, sums = self.a.matrices, self.b.matrices, torch.int32 if problem.kind == "s8" else torch.float32
        trial = replace(self, fused=None)
        sizes = problem.batch, 1 << (problem.m - 1).bit_length(), problem.n, problem.k_tiles
        key: tuple[Any, ...] = (
            "gemm",
            *sizes,
            problem.kind,
            problem.arch.name,
            a.stride(-1) == 1,
            b.stride(-1) == 1,
        )
        if is_special := any((*problem.computed, problem.scales, problem.groups)):
            key += (*problem.computed, problem.scales, problem.groups)

        def refusal(config: GemmConfig) -> str | None:
            is_split_later = config.template == "mma" and config.splits > 1
            return (
                "partials"
                if is_split_later and self.fused and self.fused.has_partials
                else why_not(config, problem)
            )

        def expected() -> Tensor:
            return math.prod(self.scales, start=a.double() @ b.double().mT)

        def allocate(call: Launches) -> Tensor:
            return call.empty(
                (problem.batch, int(self.m), problem.n), sums if self.fused or out is None else out.dtype
            )

        allowed = [config for config in choice.candidates(problem) if not refusal(config)]
        allowed = allowed or [replace(choice.default(problem), splits=1)]
        return tuning.Task(key, allowed, refusal, allocate, trial.launch, None if is_special else expected)

    def launch(self, call: Launches, config: GemmConfig, out: Tensor | None) -> None:
        """There is no `out` if the epilogue makes every store."""
        problem, batch, m, (_, n, k) = self.problem(call), self.batch, self.m, self.b.matrices.shape
        span = -(-problem.k_tiles // config.splits)
        splits = (
            -(-problem.k_tiles // span) if config.template == "mma" else min(config.splits, problem.k_tiles)
        )
        config, paired = replace(config, splits=splits), problem.is_paired(config)  # no split is empty
        blocks = (config.block_m, config.block_n >> paired)[:: -1 if config.swap else 1]
        a_side, a = self._prepare(call, self.a, blocks[0], m)
        b_side, b = self._prepare(call, self.b, blocks[1], n)
        operands = [batch, m, n, k, *a, *b]

        can_stage = config.can_stage and self.ends is None
        dtype, vector = (None, 1) if out is None else (name_of(out.dtype), _vector(out, can_stage))
        spec = GemmSpec(config, a_side, b_side, dtype, vector, None, problem.promotes(config), paired)
        spec = replace(spec, stores_late=vector == 8 and problem.stores_late(config))
        fused = self.fused or (
            None if out is None else epilogues.of_scales(self.scales, spec.sum_dtype, out, m)
        )
        results = [*(() if out is None else strided(out, m)), *(fused.args if fused else ())]
        epilogue = (
            fused.epilogue._replace(grain=math.gcd(fused.epilogue.grain, config.block_n)) if fused else None
        )
        rest: list[Any] = [problem.clusters[config.blocks - 1]]
        if self.ends is not None:
            spec, rest = (
                replace(
                    spec,
                    most_groups=max(1 << (problem.groups - 1).bit_length(), 64),
                    zeroes_rest=not self.covered,
                ),
                [*rest, self.ends],
            )
        elif config.template == "mma":
            spec, rest = replace(spec, config=replace(config, splits=1)), [*rest, span]
        template, rest = (gemm_specialised, rest) if problem.has_roles(config) else (gemm_mma, [splits])
        if config.template != "mma" or splits == 1:
            call.launch(template, replace(spec, epilogue=epilogue), *operands, *results, *rest)
            return
        parts = call.empty((splits * batch, m, n), getattr(torch, spec.sum_dtype))
        partial = replace(spec, out_dtype=spec.sum_dtype, out_vector=_vector(parts, False))
        call.launch(template, partial, *operands, *strided(parts, m), *rest)
        add = AddSpec(spec.sum_dtype, dtype, epilogue)
        call.launch(gemm_add_splits, add, batch, m, n, splits, *strided(parts, m), *results)

    def _prepare(self, call: Launches, factor: Factor, block: int, rows: int) -> tuple[Side, list[Any]]:
        """The operand as the kernel reads it, in place or else packed; and its arguments."""
        x, dtype = factor.matrices, dtype_in_kernel(factor.matrices.dtype, call.arch)
        side = Side(
            name_of(dtype), kind_of(dtype, self.tf32, call.arch), True, factor.prologue, factor.scales
        )
        if factor.is_transposed(side.kind) and block * dtype.itemsize % PANEL == 0:
            side, x = replace(side, k_major=False), x.mT
        elif dtype != x.dtype or not checks.is_in_chunks(x):
            x = packed(call, x, dtype, rows)
        if factor.prologue:
            return side, [len(x), *factor.prologue.layout(x), *factor.args]
        return side, [len(x), *strided(x, rows), *factor.args]


def check_config(config: Any, problem: Problem) -> None:
    checks.config(config, GemmConfig, lambda given: why_not(given, problem))


def _vector(out: Tensor, can_stage: bool) -> int:
    """See `GemmSpec.out_vector`."""
    if can_stage and out.itemsize == 2 and checks.is_in_chunks(out):
        return 8
    return math.gcd(2, out.shape[-1], out.data_ptr() // out.itemsize)
