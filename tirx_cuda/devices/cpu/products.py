"""Matrix products and their epilogues."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tirx_cuda.devices.arrays import NAMES
from tirx_cuda.devices.cpu.host import Host
from tirx_cuda.devices.cpu.kernels import kernel_for
from tirx_cuda.devices.device import TORCH_TYPES, Compiled
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import COLUMN, ROW, Access, Buffer, Loop, Step


def multiply(a: torch.Tensor, b: torch.Tensor, loop: Loop, args: Sequence[Any], host: Host) -> None:
    dtype = TORCH_TYPES[next(step.dtype for step in loop.steps if step.op == "accum")]
    shape = (*a.shape[:2], b.shape[2])
    if loop.only_stores_accum and args[0].dtype == dtype:
        _blas(a, b, args[0].view(shape))
        return
    sums = torch.empty(shape, dtype=dtype, device="cpu")
    _blas(a, b, sums)
    count = len(loop.buffers)
    _epilogue(loop, NAMES[dtype], host)(*args[:count], sums, *args[count:])


def _blas(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    wide = torch.float64 if torch.float64 in (a.dtype, b.dtype) else out.dtype
    a, b = a.to(wide), b.to(wide)
    if wide != out.dtype:
        out.copy_(torch.bmm(a, b))
    elif torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee"):
        torch.bmm(a, b, out=out)
    else:
        with np.errstate(all="ignore"):
            np.matmul(a.numpy(), b.numpy(), out=out.numpy())


@functools.lru_cache(maxsize=1024)
def _epilogue(loop: Loop, dtype: str, host: Host) -> Compiled:
    """It reads the sums from one more buffer."""
    row, column = Index.variable(ROW), Index.variable(COLUMN)
    element = row if loop.lanes == ROW else row * (loop.width or 0) + column
    load = Step("load", dtype, attr=Access(len(loop.buffers), element))
    steps = tuple(load if step.op == "accum" else step for step in loop.steps)
    buffers = (*loop.buffers, Buffer(dtype, True, False))
    return kernel_for(dataclasses.replace(loop, buffers=buffers, steps=steps), host)
