"""Checking and planning a call takes Python far longer than a small kernel runs, so each is done once.

A call's launches are kept with numbers in place of its tensors, and serve any call that looks the same.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tirx_cuda.arch import CHUNK
from tirx_cuda.kernels import checks, launches, tuning
from tirx_cuda.kernels.launches import Copy, Launch, Launches, run_steps
from tirx_cuda.kernels.lengths import Varying
from tirx_cuda.loader import driver
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.custom_op import count_modes
from tirx_cuda.runtime.recording import is_exporting


class View(NamedTuple):
    number: int
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class Recording:
    """A call's tensors are numbered: those that it was given, then those that it allocates."""

    def __init__(self, planned: Launches, given: list[Tensor]) -> None:
        tensors = given + [tensor for tensor, _ in planned.allocated]
        numbers = {x.data_ptr(): number for number, x in enumerate(tensors)}
        numbers |= {(x.data_ptr(), x.dtype): number for number, x in enumerate(tensors)}  # type: ignore[misc]

        def kept(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            number = numbers.get((x.data_ptr(), x.dtype), numbers[x.data_ptr()])  # type: ignore[call-overload]
            return View(number, x.shape, x.stride(), x.dtype)

        self.allocations = [(shape, x.dtype) for x, shape in planned.allocated]
        self.steps = [_mapped(kept, step) for step in planned.steps]
        self.results = [
            next((n for n, x in reversed([*enumerate(tensors)]) if x is result), 0)
            for result in (planned.result, *planned.more_results)
        ]
        self.dtypes = [x.dtype for x in tensors]
        self.is_direct = given[0].is_cuda and all(isinstance(step, Launch) for step in self.steps)

    def run(self, given: list[Tensor]) -> list[Tensor]:
        tensors = given + [given[0].new_empty(shape, dtype=dtype) for shape, dtype in self.allocations]

        def typed(x: View) -> Tensor:
            tensor = tensors[x.number]
            return tensor if tensor.dtype == x.dtype else tensor.view(x.dtype)

        if self.is_direct and not count_modes():  # a library kernel reads only a tensor's address
            for kernel, args in self.steps:
                try:
                    kernel._on_gpu(*[typed(x) if type(x) is View else x for x in args])
                except RuntimeError as error:
                    raise driver.explain(error, kernel.name, kernel.arch) from None
        else:
            view = lambda x: typed(x).as_strided(x.shape, x.strides) if type(x) is View else x  # noqa: E731
            run_steps([_mapped(view, step) for step in self.steps])
        return [tensors[number] for number in self.results]


def _mapped(function: Callable[[Any], Any], step: Any) -> Any:
    if isinstance(step, Launch):
        return Launch(step.kernel, [function(arg) for arg in step.args])
    return Copy(*map(function, step))


def run(
    plan: Callable[..., Launches], values: Sequence[Any], out: Any = None
) -> tuple[list[Tensor], Recording | None, Varying | None]:
    """Runs `plan(*values)`, of which `out` is one.

    Returns its results; its recording, if that is likely to serve again; and the size that may then vary.
    """
    tensors = [value for value in values if isinstance(value, Tensor)]
    try:
        key: Hashable = (
            plan,
            gpu.emulated,
            is_exporting(),
            *map(_described, values),
            *_aliases(tensors, out),
        )
        recording = launches.remembered.get(key)
    except (RuntimeError, TypeError):  # a sparse tensor or an unhashable value, which `plan` will refuse
        key = recording = None
    if recording is not None:
        return recording.run(tensors), recording, None
    with torch.no_grad():
        planned = plan(*values)
    planned.run()
    if key is not None and not tuning.is_tuning():
        launches.remember(key, recording := Recording(planned, tensors))
    varying = planned.varying if planned.varying and planned.varying.holds_for(tensors) else None
    return [planned.result, *planned.more_results], varying and recording, varying


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.data_ptr() % CHUNK if value.data_ptr() else None,
            value.is_neg(),
        )
    return type(value), value, repr(value) if isinstance(value, float) else None  # -0.0 equals 0.0


def _aliases(tensors: list[Tensor], out: Any) -> list[Hashable]:
    """Which tensors start at one address, and how far each that overlaps `out` is from it."""
    starts = [tensor.data_ptr() for tensor in tensors]
    others = tensors if isinstance(out, Tensor) else ()
    distances = [out.data_ptr() - x.data_ptr() if checks.overlaps(out, x) else None for x in others]
    return [*map(starts.index, starts), *distances]
