"""Checking and planning a call takes Python far longer than a small kernel runs, so each is done once.

A call's launches are kept with numbers in place of its tensors, and serve any call that looks the same.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from tirx_cuda.arch import CHUNK
from tirx_cuda.kernels import checks, launches, tuning
from tirx_cuda.kernels.launches import Copy, Launch, Launches, run_steps
from tirx_cuda.loader import driver
from tirx_cuda.runtime import gradients
from tirx_cuda.runtime.custom_op import count_modes


class _View(NamedTuple):
    number: int
    shape: Sequence[int]
    strides: Sequence[int]


class Recording:
    """A call's tensors are numbered: those that it was given, then those that it allocates."""

    def __init__(self, planned: Launches, given: list[Tensor]) -> None:
        tensors = given + planned.allocated
        numbers = {(x.data_ptr(), x.dtype): number for number, x in enumerate(tensors)}

        def kept(x: Any) -> Any:
            return _View(numbers[x.data_ptr(), x.dtype], x.shape, x.stride()) if isinstance(x, Tensor) else x

        self.allocations = [(x.shape, x.dtype) for x in planned.allocated]
        self.steps = [_mapped(kept, step) for step in planned.steps]
        self.result = next((n for n, x in reversed([*enumerate(tensors)]) if x is planned.result), 0)
        self.is_direct = given[0].is_cuda and all(isinstance(step, Launch) for step in self.steps)

    def run(self, given: list[Tensor]) -> Tensor:
        tensors = given + [given[0].new_empty(shape, dtype=dtype) for shape, dtype in self.allocations]
        if self.is_direct and not count_modes():  # a library kernel reads only a tensor's address
            for kernel, args in self.steps:
                try:
                    kernel._on_gpu(*[tensors[x.number] if type(x) is _View else x for x in args])
                except RuntimeError as error:
                    raise driver.explain(error, kernel.name, kernel.arch) from None
        else:
            view = lambda x: tensors[x.number].as_strided(x.shape, x.strides) if type(x) is _View else x  # noqa: E731
            run_steps([_mapped(view, step) for step in self.steps])
        return tensors[self.result]


def _mapped(function: Callable[[Any], Any], step: Any) -> Any:
    if isinstance(step, Launch):
        return Launch(step.kernel, [function(arg) for arg in step.args])
    return Copy(*map(function, step))


def run(
    plan: Callable[..., Launches], values: Sequence[Any], out: Any = None
) -> tuple[Tensor, Recording | None]:
    """Runs `plan(*values)`, of which `out` is one. Returns its result, and any earlier recording."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    try:
        key: Hashable = (plan, *map(_described, values), *_aliases(tensors, out))
        recording = launches.remembered.get(key)
    except (RuntimeError, TypeError):  # a sparse tensor or an unhashable value, which `plan` will refuse
        key = recording = None
    if recording is not None:
        return recording.run(tensors), recording
    with torch.no_grad():
        planned = plan(*values)
    planned.run()
    if key is not None and not tuning.is_tuning():
        launches.remember(key, Recording(planned, tensors))
    return planned.result, None


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.data_ptr() % CHUNK,
            value.is_neg(),
        )
    return type(value), value, repr(value) if isinstance(value, float) else None  # -0.0 equals 0.0


def _aliases(tensors: list[Tensor], out: Any) -> list[Hashable]:
    """Which tensors start at one address, and how far each that overlaps `out` is from it."""
    starts = [tensor.data_ptr() for tensor in tensors]
    others = tensors if isinstance(out, Tensor) else ()
    distances = [out.data_ptr() - x.data_ptr() if checks.overlaps(out, x) else None for x in others]
    return [*map(starts.index, starts), *distances]


def shortcut(name: str, recording: Recording, values: Sequence[Any]) -> Callable[..., Tensor | None]:
    """A function of the same values, the last of which is `out`, for a GPU. It gives None if they differ.

    It is written out for this one recording, since Python's loops would cost more than the launch.
    """
    scope: dict[str, Any] = {
        "forward_ad": forward_ad,
        "driver": driver,
        "gradients": gradients,
        "torch": torch,
    }
    names, tests = [f"v{n}" for n in range(len(values))], ["forward_ad._current_level < 0"]
    distinct: dict[int, str] = {}  # the name of each tensor, by its identity
    for own, value in zip(names, values, strict=True):
        if not isinstance(value, Tensor):
            scope[f"same_{own}"] = value
            is_plain = value is None or (isinstance(value, float) and value == 0)  # -0.0 equals 0.0
            equals = f"or type({own}) is type(same_{own}) and {own} == same_{own}" * (not is_plain)
            tests.append(f"({own} is same_{own} {equals})")
        elif distinct.setdefault(id(value), own) != own:
            tests.append(f"{own} is {distinct[id(value)]}")
    tensors = {own: value for own, value in zip(names, values, strict=True) if own in distinct.values()}
    shapes, strides = zip(*((list(x.shape), list(x.stride())) for x in tensors.values()), strict=True)
    guards = TensorGuards(
        *tensors.values(), dynamic_dims_sizes=list(shapes), dynamic_dims_strides=list(strides)
    )
    scope["matches"] = guards.check
    tests += [f"matches({', '.join(tensors)})", *_address_tests(tensors, distinct.get(id(values[-1])))]

    held = [own for own, value in zip(names, values, strict=True) if isinstance(value, Tensor)]
    first, lines = tensors[held[0]], []
    for number, (shape, dtype) in enumerate(recording.allocations):
        is_alike = (shape, dtype) == (first.shape, first.dtype) and first.is_contiguous()
        made = (
            f"torch.empty_like({held[0]})"
            if is_alike
            else f"{held[0]}.new_empty({tuple(shape)}, dtype={dtype})"
        )
        lines.append(f"new{number} = {made}")
        held.append(f"new{number}")
    for number, (kernel, args) in enumerate(recording.steps):
        scope[f"kernel{number}"], scope[f"launch{number}"] = kernel, kernel._on_gpu
        scope |= {f"a{number}_{at}": x for at, x in enumerate(args) if type(x) is not _View}
        given = (held[x.number] if type(x) is _View else f"a{number}_{at}" for at, x in enumerate(args))
        lines.append(f"try: launch{number}({', '.join(given)})")
        explained = f"driver.explain(error, kernel{number}.name, kernel{number}.arch)"
        lines.append(f"except RuntimeError as error: raise {explained} from None")
    result = held[recording.result]
    if any(x.requires_grad for x in tensors.values()):
        result = f"gradients.finished({name!r}, {result}, {names[-1]}, ({', '.join(names[:-1])},))"
    elif values[-1] is not None:
        scope["increment"] = gradients.increment_versions
        lines.append(f"increment(({result},))")
    body = "".join(f"        {line}\n" for line in (*lines, f"return {result}"))
    return defined("run", f"def run({', '.join(names)}):\n    if {' and '.join(tests)}:\n{body}", scope)


def _address_tests(tensors: dict[str, Tensor], out: str | None) -> list[str]:
    """That they are as aligned as these are, and lie towards each other as these do."""
    starts = {own: x.data_ptr() for own, x in tensors.items()}
    read = {own: f"({own}_at := {own}.data_ptr())" for own in tensors}
    aligned = [read[own] for own, start in starts.items() if start % CHUNK == 0]
    tests = [f"not ({' | '.join(aligned)}) & {CHUNK - 1}"] * bool(aligned)
    tests += [f"{read[own]} % {CHUNK} == {start % CHUNK}" for own, start in starts.items() if start % CHUNK]
    for own, start in starts.items():
        if (twin := next(other for other in starts if starts[other] == start)) != own:
            tests.append(f"{own}_at == {twin}_at")
        if out not in (None, own):
            distance, low, high = starts[out] - start, -checks.span(tensors[out]), checks.span(tensors[own])
            actual = f"{out}_at - {own}_at"
            tests.append(
                f"{actual} == {distance}" if low < distance < high else f"not {low} < {actual} < {high}"
            )
    return tests


def defined(name: str, source: str, scope: dict[str, Any]) -> Callable[..., Any]:
    exec(compile(source, "<tirx_cuda.kernels>", "exec"), scope)
    return scope[name]  # type: ignore[no-any-return]
