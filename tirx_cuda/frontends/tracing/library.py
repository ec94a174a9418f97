"""Our own custom ops. The library's become the graph ops that they compute, and so fuse like any others."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.devices.executable import executable_for
from tirx_cuda.devices.table import emulator_for
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends import intrinsics
from tirx_cuda.frontends.tensor.calls import Output, kernel_call
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.frontends.tracing.memory import Memory
from tirx_cuda.graph import build
from tirx_cuda.graph.graph import structure_of
from tirx_cuda.graph.layout import Layout
from tirx_cuda.runtime import custom_op
from tirx_cuda.runtime.kernel import Kernel


def _gemm(a: Tensor, b: Tensor, scale_a: Any = None, scale_b: Any = None, *_: Any) -> Tensor:
    return a._scaled_product(b, scale_a, scale_b)


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: Any = None, *_: Any) -> Tensor:
    return q.scaled_dot_product_attention(k, v, is_causal=causal, scale=scale, enable_gqa=True)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "tirx_cuda.attention": _attention,
    "tirx_cuda.gemm": _gemm,
    "tirx_cuda.intrinsic": intrinsics.lowering,
    "tirx_cuda.rmsnorm": lambda x, weight, eps=1e-6, *_: x.rms_norm(x.shape[-1:], weight, eps),
    "tirx_cuda.silu_mul": lambda gate, up, *_: gate.float().silu() * up.float(),
    "tirx_cuda.softmax": lambda x, *_: x.softmax(-1),
}


def launch(memory: Memory, number: int, kinds: str, *groups: Sequence[Any]) -> None:
    """A user's kernel fills new tensors, which are then written to those that it was given."""
    kernel, args = custom_op.kernels[number], custom_op.arguments(kinds, *groups)
    written = {place: arg for place, arg in enumerate(args) if kinds[place] == "w"}
    if len(args) != len(kernel._program.parameters):
        raise GraphError(f"{kernel.name} takes {len(kernel._program.parameters)} arguments, not {len(args)}")
    if not all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor)):
        raise GraphError(f"{kernel.name} is given a tensor that is not contiguous")
    if not written or len({memory.held(arg) for arg in written.values()}) < len(written):
        raise GraphError(f"{kernel.name} must write at least one tensor, and no two that share memory")
    values = [arg if kind == "n" else memory.bytes_of(arg) for arg, kind in zip(args, kinds, strict=True)]
    kept = [place for place, arg in written.items() if not memory.is_unwritten(arg)]
    kept = kept if "r" in kinds else kept or list(written)[:1]  # a call needs a tensor to say where it runs
    given = [Output(x.shape, x.dtype) if place in written else x for place, x in enumerate(values)]
    called = _Continuing(kernel, kept, emulator_for(memory.device)) if kept else kernel
    results = kernel_call(called, *given, *(values[place] for place in kept))
    for arg, result in zip(written.values(), [results] if len(written) == 1 else results, strict=True):
        memory.target(arg).set(result)


class _Continuing(Kernel):
    """Takes the values that some outputs start with, after the kernel's own arguments."""

    def __init__(self, kernel: Kernel, places: list[int], device: Device) -> None:
        names = kernel._program.parameters
        super().__init__(dataclasses.replace(kernel._program, parameters=names + [names[n] for n in places]))
        self._kernel, self._places, self._device = kernel, places, device

    def __call__(self, *args: Any) -> None:
        count = len(self._places)
        for place, start in zip(self._places, args[-count:], strict=True):
            _copier(start.numel(), name_of(start.dtype), self._device)([args[place].view(-1), start.view(-1)])
        self._kernel(*args[:-count])


@functools.lru_cache(maxsize=256)
def _copier(size: int, dtype: str, device: Device) -> Callable[[list[Any]], Any]:
    """A kernel of ours, and not torch's, so that an artifact can hold it."""
    operands = (build.source((size,), dtype), build.source((size,), dtype))
    return executable_for(*structure_of([build.typed("set", operands, Layout.dense((size,)))]), device).run
