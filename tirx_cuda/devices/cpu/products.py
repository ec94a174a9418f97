"""Matrix products and their epilogues."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch

from tirx_cuda.devices.cpu.dots import dots_for
from tirx_cuda.devices.cpu.host import Host
from tirx_cuda.devices.cpu.kernels import kernel_for
from tirx_cuda.devices.device import TORCH_TYPES, Compiled
from tirx_cuda.dtypes import name_of
from tirx_cuda.graph.elements import computed_in
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import COLUMN, ROW, Access, Buffer, Loop, Step

_SETTINGS: Any = torch.backends.mkldnn
_FEW_ROWS = 8
_SMALL = 2**20  # multiplications, below which widening halves costs less than setting up oneDNN

# Without one of these instructions, torch's product of halves is up to 70 times slower than that of float32.
_HALF_FEATURES = {torch.bfloat16: {"+avx512bf16", "+amx-bf16"}, torch.float16: {"+avx512fp16", "+amx-fp16"}}


class Multiplier:
    """Runs products with one epilogue."""

    def __init__(self, loop: Loop, host: Host) -> None:
        self._loop, self._host, self._is_plain = loop, host, loop.only_stores_accum
        self._epilogues: dict[torch.dtype, Compiled] = {}
        (accum,) = (number for number, step in enumerate(loop.steps) if step.op == "accum")
        self._wide = self._rounded = TORCH_TYPES[loop.steps[accum].dtype]
        users = [step for step in loop.steps if accum in step.needs]
        if [step.op for step in users] == ["round_to"] and not any(accum in x.needs for x in loop.stores):
            self._rounded = TORCH_TYPES[users[0].dtype]

    def __call__(self, a: torch.Tensor, b: torch.Tensor, *args: Any) -> None:
        (batch, m, k), n, dtype = a.shape, b.shape[2], a.dtype
        if batch > 1 and b.stride(0) == 0 and (m == 1 or a.stride(0) == m * a.stride(1)):
            a, b, batch, m = a.view(1, batch * m, k), b[:1], 1, batch * m
        is_alike = b.dtype == dtype and TORCH_TYPES[computed_in(name_of(dtype))] == self._wide
        is_half = is_alike and dtype == self._rounded and batch * m * k * n >= _SMALL
        is_half = is_half and _has_half_products(dtype, self._host)
        is_few = (
            is_alike and m <= (_FEW_ROWS // 2 if is_half else _FEW_ROWS) and a.stride(2) == b.stride(1) == 1
        )
        kind = self._rounded if is_few or is_half else self._wide
        is_direct = self._is_plain and args[0].dtype == kind
        sums = args[0] if is_direct else torch.empty(batch * m * n, dtype=kind, device="cpu")
        if is_few:
            dots_for(name_of(dtype), name_of(kind), self._host)(a, b, sums)
        else:
            _blas(a, b, sums.view(batch, m, n))
        if not is_direct:
            if kind not in self._epilogues:
                self._epilogues[kind] = kernel_for(_loading_sums(self._loop, name_of(kind)), self._host)
            self._epilogues[kind](sums, *args)


def _has_half_products(dtype: torch.dtype, host: Host) -> bool:
    return _has_instructions(dtype, host) and bool(_SETTINGS.enabled)


@functools.cache
def _has_instructions(dtype: torch.dtype, host: Host) -> bool:
    return bool(_SETTINGS.is_available() and _HALF_FEATURES.get(dtype, set()).intersection(host.features))


def _blas(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """Autocast leaves alone a call with `out`."""
    dtype = torch.float64 if torch.float64 in (a.dtype, b.dtype) else out.dtype
    a, b = _converted(a, dtype), _converted(b, dtype)
    if dtype != out.dtype:
        out.copy_(torch.bmm(a, b))
    elif dtype == torch.float32 and _SETTINGS.matmul.fp32_precision not in ("none", "ieee"):
        with np.errstate(all="ignore"):  # torch may round the operands, and its setting is every thread's
            np.matmul(a.numpy(), b.numpy(), out=out.numpy())
    elif len(out) == 1:  # `bmm` would copy an operand whose one batch has a stride of 0
        torch.mm(a[0], b[0], out=out[0])
    else:
        torch.bmm(a, b, out=out)


def _converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if x.dtype == dtype:
        return x
    return x[:1].to(dtype).expand_as(x) if x.stride(0) == 0 else x.to(dtype)


def _loading_sums(loop: Loop, dtype: str) -> Loop:
    """With a new first buffer, from which `accum` is read."""

    def moved(access: Access) -> Access:
        return access._replace(buffer=access.buffer + 1)

    row, column = Index.variable(ROW), Index.variable(COLUMN)
    first = row * loop.width if loop.width else row.by("*width")
    sums = Step("load", dtype, attr=Access(0, row if loop.lanes == ROW else first + column))
    steps = (
        sums if x.op == "accum" else x._replace(attr=moved(x.attr)) if x.op == "load" else x
        for x in loop.steps
    )
    return dataclasses.replace(
        loop,
        buffers=(Buffer(dtype, True, False), *loop.buffers),
        steps=tuple(steps),
        stores=tuple(store._replace(access=moved(store.access)) for store in loop.stores),
    )
