"""Checking and planning a call takes Python far longer than a small kernel runs, so each is done once.

A call's launches are recorded, and repeated for any later call whose tensors look the same.
"""

import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec

import torch

from tirx_cuda.kernels import checks, launching, tuning
from tirx_cuda.runtime import gradients
from tirx_cuda.runtime.custom_op import is_tracing
from tirx_cuda.runtime.kernel import Kernel

P = ParamSpec("P")

_allocated: ContextVar[list[torch.Tensor] | None] = ContextVar("tirx_cuda_allocated", default=None)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A result or a workspace that only kernels will write, so that a replay may allocate it anew."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if (allocated := _allocated.get()) is not None:
        allocated.append(tensor)
    return tensor


@dataclass(frozen=True)
class _Launch:
    kernel: Kernel
    args: list[Any]  # with None in place of each tensor
    spans: list[tuple[int, int, int]]  # a position in `args`, which of the call's tensors, and its length


@dataclass(frozen=True)
class _Recording:
    """A call's tensors are numbered: those that it was given, then those that it allocated."""

    allocations: list[tuple[torch.Size, torch.dtype]]
    launches: list[_Launch]
    result: int

    def replay(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        tensors += [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in self.allocations]
        for launch in self.launches:
            args = launch.args.copy()
            for position, number, length in launch.spans:
                args[position] = tensors[number].as_strided((length,), (1,))
            launching.launch(launch.kernel, args)
        return tensors[self.result]


def replayed(function: Callable[P, torch.Tensor]) -> Callable[P, torch.Tensor]:
    """For a function whose kernels take `Matrices`. A call in which torch copies is never replayed."""
    recordings = launching.new_shortcuts()
    name = function.__name__.removeprefix("_plain_")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
        if is_tracing():
            return call._torchdynamo_inline(*args, **kwargs)  # type: ignore[attr-defined,no-any-return]
        values = (*args, *kwargs.values())
        return gradients.finished(name, run(values, *args, **kwargs), kwargs.get("out"), values)  # type: ignore[arg-type]

    def run(values: tuple[Any, ...], /, *args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        try:
            key: Any = (*kwargs, *map(_describe, values), _aliases(tensors, kwargs.get("out")))
            recording = recordings.get(key)
        except (RuntimeError, TypeError):  # a sparse tensor or an unhashable value, which it will refuse
            key = None
        if key is None or tuning.is_tuning():
            return function(*args, **kwargs)
        if recording is not None:
            return recording.replay(tensors)  # type: ignore[no-any-return]

        allocated: list[torch.Tensor] = []
        launches: launching.Launches = []
        token = _allocated.set(allocated)
        try:
            with launching.listening(lambda *launch: launches.append(launch)):
                result = function(*args, **kwargs)
        finally:
            _allocated.reset(token)
        if recording := _record(tensors, allocated, launches, result):
            launching.remember(recordings, key, recording)
        return result

    return call


def _describe(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % 16, value.is_neg()
    return type(value), value, repr(value) if isinstance(value, float) else None  # -0.0 equals 0.0


def _aliases(tensors: list[torch.Tensor], out: Any) -> Hashable:
    starts = [tensor.data_ptr() for tensor in tensors]
    shares_out = isinstance(out, torch.Tensor) and sum(checks.overlaps(out, tensor) for tensor in tensors)
    return shares_out, *map(starts.index, starts)


def _record(
    given: list[torch.Tensor],
    allocated: list[torch.Tensor],
    launches: launching.Launches,
    result: torch.Tensor,
) -> _Recording | None:
    tensors, recorded = given + allocated, []
    numbers = {(tensor.data_ptr(), tensor.dtype): number for number, tensor in enumerate(tensors)}
    for kernel, args in launches:
        spans = {at: arg for at, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        if any((span.data_ptr(), span.dtype) not in numbers for span in spans.values()):
            return None
        places = [(at, numbers[span.data_ptr(), span.dtype], len(span)) for at, span in spans.items()]
        recorded.append(
            _Launch(kernel, [None if at in spans else arg for at, arg in enumerate(args)], places)
        )
    number = next(number for number, tensor in enumerate(tensors) if tensor is result)
    return _Recording([(t.shape, t.dtype) for t in allocated], recorded, number) if recorded else None
