"""Our CUDA kernels. The same ones run on a GPU and, given the CPU's memory, in the emulator."""

from collections.abc import Sequence
from typing import Any

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.devices.device import Compiled, Device, Flash, Scan, Work
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks, launching
from tirx_cuda.kernels.flash.api import attention
from tirx_cuda.kernels.fused import epilogue, loops, scans
from tirx_cuda.kernels.matmul.product import KINDS
from tirx_cuda.plan.fusion import Abilities
from tirx_cuda.plan.loop import Loop
from tirx_cuda.runtime.kernel import is_intercepted


def abilities_of(arch: Arch) -> Abilities:
    has_templates = arch.has("sm_80")
    return Abilities(frozenset(map(checks.name_of, KINDS) if has_templates else ()), has_templates, True)


class Gpu(Device):
    def __init__(self, arch: Arch, number: int | None) -> None:
        """With no `number`, it is the emulator."""
        super().__init__(arch)
        self.name, self.abilities = "emulator" if number is None else "cuda", abilities_of(arch)
        self.memory = torch.device("cpu") if number is None else torch.device("cuda", number)

    def compile(self, work: Work) -> Compiled:
        arch = self.arch
        if isinstance(work, Flash):
            return lambda q, k, v, out: attention(
                q, k, v, work.causal, scale=work.scale, arch=arch.name, out=out.view(q.shape)
            )
        if isinstance(work, Scan):

            def scan(x: torch.Tensor, out: torch.Tensor, rows: int, width: int) -> None:
                if max(rows, width) > checks.MAX_EXTENT:
                    raise LaunchError(f"{work.op} takes at most {checks.MAX_EXTENT} rows of as many elements")
                launching.run(
                    getattr(scans, work.op), scans.ScanSpec.of(work.dtype, width), arch, x, out, rows, width
                )

            return scan
        kernel = launching.built(loops.fused, work, arch)
        return lambda *args: launching.launch(kernel, args)

    def matmul(self, a: torch.Tensor, b: torch.Tensor, loop: Loop, args: Sequence[Any]) -> None:
        epilogue.multiply(a, b, loop, self.arch, *args)

    def synchronise(self) -> None:
        if self.memory.type == "cuda":
            torch.cuda.current_stream(self.memory).synchronize()

    def is_dry(self) -> bool:
        return is_intercepted()

    def __str__(self) -> str:
        return str(self.memory) if self.name == "cuda" and torch.cuda.device_count() > 1 else self.name
