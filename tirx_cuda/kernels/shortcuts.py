"""A warm call on a GPU, written out for one recording, since Python's loops cost more than a launch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from tirx_cuda.arch import CHUNK
from tirx_cuda.kernels.calls import Recording, View
from tirx_cuda.kernels.lengths import Length, Varying
from tirx_cuda.loader import driver, history
from tirx_cuda.runtime import gradients

_Layout = tuple[list[int], list[int]]


def shortcut(
    name: str, recording: Recording, values: Sequence[Any], varying: Varying | None
) -> Callable[..., Any]:
    """A function of the same values, the last of which is `out`. It gives None if they differ."""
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
    layouts = {
        own: varying.layout(x) if varying else ([*x.shape], [*x.stride()]) for own, x in tensors.items()
    }
    sizes: Any
    strides: Any
    sizes, strides = (
        [[None if type(n) is Length else n for n in each[part]] for each in layouts.values()]
        for part in range(2)
    )
    scope["matches"] = TensorGuards(
        *tensors.values(), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
    tests.append(f"matches({', '.join(tensors)})")
    tests += _length_tests(layouts, varying) if varying else []
    tests += _address_tests(tensors, layouts, distinct.get(id(values[-1])))

    def spelled(number: int) -> str:
        return _spelled(number) if varying else str(int(number))

    held = [own for own, value in zip(names, values, strict=True) if isinstance(value, Tensor)]
    first, lines = tensors[held[0]], []
    for number, (shape, dtype) in enumerate(recording.allocations):
        extents = [*map(spelled, shape)]
        is_alike = (extents, dtype) == (
            [*map(spelled, layouts[held[0]][0])],
            first.dtype,
        ) and first.is_contiguous()
        made = f"{held[0]}.new_empty([{', '.join(extents)}], dtype={dtype})"
        lines.append(f"new{number} = {f'torch.empty_like({held[0]})' if is_alike and not varying else made}")
        held.append(f"new{number}")

    def argument(x: Any, constant: str) -> str:
        if type(x) is View:
            return held[x.number] + f".view({x.dtype})" * (x.dtype != recording.dtypes[x.number])
        scope[constant] = x
        return spelled(x) if type(x) is Length else constant

    for number, (kernel, args) in enumerate(recording.steps):
        scope[f"kernel{number}"], scope[f"launch{number}"] = kernel, kernel._on_gpu
        lines.append(
            f"try: launch{number}({', '.join(argument(x, f'a{number}_{at}') for at, x in enumerate(args))})"
        )
        explained = f"driver.explain(error, kernel{number}.name, kernel{number}.arch)"
        lines.append(f"except RuntimeError as error: raise {explained} from None")
    result = ", ".join(held[number] for number in recording.results)
    if any(x.requires_grad for x in tensors.values()):
        scope["finished"] = finished
        result = f"finished({name!r}, [{result}], ({', '.join(names)},))"
    elif values[-1] is not None:
        scope["increment"] = history.increment_versions
        lines.append(f"increment(({names[-1]},))")
    body = "".join(f"        {line}\n" for line in (*lines, f"return {result}"))
    return defined("run", f"def run({', '.join(names)}):\n    if {' and '.join(tests)}:\n{body}", scope)


def finished(name: str, results: Sequence[Tensor], values: Sequence[Any]) -> Any:
    """What an op returns: its result, or a tuple of them. The last of its `values` is `out`."""
    first, *more = (
        gradients.finished(name, x, None if n else values[-1], values[:-1]) for n, x in enumerate(results)
    )
    return (first, *more) if more else first


def _spelled(number: int) -> str:
    return "length" + f" * {number.factor}" * (number.factor > 1) if type(number) is Length else str(number)


def _length_tests(layouts: dict[str, _Layout], varying: Varying) -> list[str]:
    found = [
        (f"{own}.shape[{axis}]" if part == 0 else f"{own}.stride({axis})", number)
        for part in range(2)
        for own, layout in layouts.items()
        for axis, number in enumerate(layout[part])
        if type(number) is Length and layout[0][axis] > 1
    ]
    in_range = f"{varying.sizes.start} <= (length := {found[0][0]}) < {varying.sizes.stop}"
    return [in_range, *(f"{actual} == {_spelled(number)}" for actual, number in found[1:])]


def _span(layout: _Layout, itemsize: int) -> tuple[int, str]:
    """In bytes: now, and for any length."""
    terms = [(size, stride) for size, stride in zip(*layout, strict=True) if size > 1]
    now = itemsize * (1 + sum((size - 1) * stride for size, stride in terms)) * all(layout[0])
    if not any(type(number) is Length for term in terms for number in term):
        return now, str(now)
    return (
        now,
        f"{itemsize} * (1 + {' + '.join(f'({_spelled(n)} - 1) * {_spelled(step)}' for n, step in terms)})",
    )


def _address_tests(tensors: dict[str, Tensor], layouts: dict[str, _Layout], out: str | None) -> list[str]:
    """That they are as aligned as these are, and lie towards each other as these do."""
    starts = {own: x.data_ptr() for own, x in tensors.items()}
    spans = {own: _span(layouts[own], x.itemsize) for own, x in tensors.items()}
    read = {own: f"({own}_at := {own}.data_ptr())" for own in tensors}
    aligned = [read[own] for own, start in starts.items() if start % CHUNK == 0]
    tests = [f"not ({' | '.join(aligned)}) & {CHUNK - 1}"] * bool(aligned)
    tests += [f"{read[own]} % {CHUNK} == {start % CHUNK}" for own, start in starts.items() if start % CHUNK]
    for own, start in starts.items():
        if (twin := next(other for other in starts if starts[other] == start)) != own:
            tests.append(f"{own}_at == {twin}_at")
        if out not in (None, own):
            distance, actual = starts[out] - start, f"{out}_at - {own}_at"
            overlaps = -spans[out][0] < distance < spans[own][0]
            tests.append(
                f"{actual} == {distance}"
                if overlaps
                else f"not -{spans[out][1]} < {actual} < {spans[own][1]}"
            )
    return tests


def defined(name: str, source: str, scope: dict[str, Any]) -> Callable[..., Any]:
    exec(compile(source, "<tirx_cuda.kernels>", "exec"), scope)
    return scope[name]  # type: ignore[no-any-return]
