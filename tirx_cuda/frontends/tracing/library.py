"""Our own custom ops. The library's become the graph ops that they compute, and so fuse like any others."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.devices.executable import executable_for
from tirx_cuda.devices.table import emulator_for
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends import intrinsics
from tirx_cuda.frontends.tensor.calls import Output, kernel_call, launches_of
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.frontends.tracing.memory import Memory
from tirx_cuda.frontends.tracing.varying import ours
from tirx_cuda.graph import build
from tirx_cuda.graph.graph import structure_of
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.sizes import fixed
from tirx_cuda.kernels.op import OPS, SEVERAL, Op, as_list
from tirx_cuda.loader import history
from tirx_cuda.runtime import custom_op
from tirx_cuda.runtime.kernel import Kernel


def _gemm(a: Tensor, b: Tensor, scale_a: Any, scale_b: Any, out_dtype: Any, tf32: bool) -> Tensor:
    return a._scaled_product(b, scale_a, scale_b)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: Any, mask: Any = None) -> Tensor:
    return q.scaled_dot_product_attention(k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: Any, scale: Any) -> Tensor | None:
    """Where it is torch's, so that a device with no such kernel can run it."""
    return None if causal == "bottom_right" or k.dtype != q.dtype else _sdpa(q, k, v, causal, scale)


# A plan has work items of its own for these. Each allows for the arguments that it names.
_AS_TENSOR_CODE: dict[str, Callable[..., Tensor | None]] = {"attention": _attention, "gemm": _gemm}


def _declared(op: Op, first: Tensor, *rest: Any) -> Any:
    """Tensor code or its own nodes if it has them, and otherwise a call that nothing fuses with."""
    arguments = op.arguments((first, *rest))
    if code := _AS_TENSOR_CODE.get(op.name):
        named = inspect.signature(code).parameters
        others = (p for p in op.parameters if p.name not in (*named, "arch"))
        is_usual = all(not isinstance(x := arguments[p.name], Tensor) and x == p.default for p in others)
        if is_usual and (found := code(**{name: arguments[name] for name in named})) is not None:
            return found
    types = as_list(declared := op.result(*arguments.values()))
    if not math.prod(types[0][0]):
        empty = [
            first._new(build.full(tuple(shape), build.const(0, name_of(dtype)))) for shape, dtype in types
        ]
        return empty if declared is types else empty[0]
    del arguments["arch"]
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    if op.graph:
        nodes = (x._node if name in tensors else first._as(x, "float32") for name, x in arguments.items())
        return first._new(op.graph(*nodes))
    options = {name: fixed(x) for name, x in arguments.items() if name not in tensors}
    names = [*tensors, "out"]

    def call(*given: Any, arch: str) -> None:
        found = op.function(**dict(zip(names, given, strict=False)), **options, arch=arch)
        for target, result in zip(given[len(names) :], found[1:] if types[1:] else (), strict=True):
            copy = _copier(result.numel(), name_of(result.dtype), emulator_for(first._device))
            copy([target.view(-1), result.view(-1)])

    return launches_of(op.name, call, *tensors.values(), *(Output(*each) for each in types))


def lowering(name: str) -> Callable[..., Any] | None:
    namespace, _, op = name.partition(".")
    own: dict[str, Callable[..., Any]] = {
        "intrinsic": intrinsics.lowering,
        "launch_result": lambda target, _: target,
        "no_gradient": history.refuse,
        "sdpa": _sdpa,
    }
    declared = functools.partial(_declared, OPS[base]) if (base := op.removesuffix(SEVERAL)) in OPS else None
    return own.get(op, declared) if namespace == "tirx_cuda" else None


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
    values = [
        fixed(ours(arg)) if kind == "n" else memory.bytes_of(arg)
        for arg, kind in zip(args, kinds, strict=True)
    ]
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
