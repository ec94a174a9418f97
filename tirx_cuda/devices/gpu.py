"""Our CUDA kernels. The same ones run on a GPU and, given the CPU's memory, in the emulator."""

import functools
from typing import Any

import torch
from torch import Tensor

from tirx_cuda.arch import Arch
from tirx_cuda.codegen import loops, scans
from tirx_cuda.devices.device import Compiled, Device, Flash, Product, Scan, Work
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import calls, checks, launches
from tirx_cuda.kernels.flash.api import attention, with_scores
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.kernels.matmul.planned import Made, with_loops
from tirx_cuda.plan.abilities import Abilities
from tirx_cuda.runtime import allocations
from tirx_cuda.runtime.custom_op import launch_mode
from tirx_cuda.tile.operands import KINDS


def abilities_of(arch: Arch) -> Abilities:
    has_templates = arch.has("sm_80")
    return Abilities(frozenset(KINDS if has_templates else ()), has_templates, True, has_templates)


class Gpu(Device):
    tf32 = False
    gemm_config: GemmConfig | None = None

    def __init__(self, arch: Arch, number: int | None) -> None:
        """With no `number`, it is the emulator."""
        super().__init__(arch)
        self.name, self.abilities = "emulator" if number is None else "cuda", abilities_of(arch)
        self.memory = allocations.DEVICE if number is None else torch.device("cuda", number)

    def compile(self, work: Work) -> Compiled:
        if isinstance(work, Product):
            return functools.partial(self._multiply, work)
        if isinstance(work, Flash):
            return functools.partial(self._attend, work)
        if isinstance(work, Scan):
            return functools.partial(self._scan, work)
        return launches.built(loops.fused, work, self.arch)

    def _attend(self, work: Flash, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *args: Any) -> None:
        if work.scores:
            calls.run(
                with_scores,
                (q, k, v, out, work.causal, work.is_guarded, work.scores, self.arch.name, *args),
                out,
            )
        else:
            attention(q, k, v, work.causal, scale=work.scale, arch=self.arch.name, out=out)

    def _scan(self, work: Scan, x: Tensor, out: Tensor, rows: int, width: int) -> None:
        if max(rows, width) > checks.MAX_EXTENT:
            raise LaunchError(f"{work.op} takes at most {checks.MAX_EXTENT} rows of as many elements")
        template = getattr(scans, work.op)
        launches.built(template, scans.ScanSpec.of(work.dtype, width), self.arch)(x, out, rows, width)

    def _multiply(self, work: Product, *args: Any) -> None:
        rest = iter(args)
        a, b = (Made(*made) if made else next(rest) for made in work.prologues)
        calls.run(with_loops, (a, b, work.epilogue, self.arch, self.tf32, self.gemm_config, *rest))

    def synchronise(self) -> None:
        if self.memory.type == "cuda":
            torch.cuda.current_stream(self.memory).synchronize()

    def is_captured(self) -> bool:
        if self.memory.type != "cuda":
            return False
        with torch.cuda.device(self.memory):
            return torch.cuda.is_current_stream_capturing()

    def is_dry(self) -> bool:
        return launch_mode() is not None

    def __str__(self) -> str:
        return str(self.memory) if self.name == "cuda" and torch.cuda.device_count() > 1 else self.name
