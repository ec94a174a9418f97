"""The device."""

import ctypes
import functools
import mmap

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.devices.cpu.host import this_host
from tirx_cuda.devices.cpu.kernels import kernel_for
from tirx_cuda.devices.cpu.products import Multiplier
from tirx_cuda.devices.device import Compiled, Device, Product, Scan, Work
from tirx_cuda.graph.elements import FLOATS
from tirx_cuda.plan.abilities import Abilities
from tirx_cuda.plan.loop import Loop

_HUGE_PAGE = 2**21

_libc = ctypes.CDLL(None)


class Cpu(Device):
    name = "cpu"
    abilities = Abilities(FLOATS, has_attention=False, has_intrinsics=False)

    def __init__(self, arch: Arch) -> None:
        super().__init__(arch)
        self.host = this_host()

    def allocate(self, count: int, dtype: str) -> torch.Tensor:
        """With huge pages if it is large, as in NumPy: faulting in small ones takes longer than a loop."""
        memory = super().allocate(count, dtype)
        if memory.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            skipped = -memory.data_ptr() % _HUGE_PAGE
            size = (memory.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
            _libc.madvise(
                ctypes.c_void_p(memory.data_ptr() + skipped), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
            )
        return memory

    def compile(self, work: Work) -> Compiled:
        if isinstance(work, Scan):
            return _argsort if work.op == "argsort" else functools.partial(_running, getattr(torch, work.op))
        if isinstance(work, Product):
            return Multiplier(work.epilogue, self.host)
        assert isinstance(work, Loop)
        return kernel_for(work, self.host)


def _rows(memory: torch.Tensor, rows: int, width: int) -> torch.Tensor:
    return memory[: rows * width].view(rows, width)


def _running(scan: Compiled, x: torch.Tensor, out: torch.Tensor, rows: int, width: int) -> None:
    """torch scans float32 in float64. It has no scan of uint64, which has the same bits as that of int64."""
    dtype = torch.int64 if x.dtype == torch.uint64 else x.dtype
    scan(_rows(x, rows, width).view(dtype), 1, dtype=dtype, out=_rows(out, rows, width).view(dtype))


def _argsort(x: torch.Tensor, out: torch.Tensor, rows: int, width: int) -> None:
    _rows(out, rows, width).copy_(_rows(x, rows, width).argsort(dim=1, stable=True))
