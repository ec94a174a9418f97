"""The launches and copies that an op returns, and the caches of kernels and of calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tirx_cuda.arch import CHUNK, Arch
from tirx_cuda.compiler.program import compile_function, compile_recipe
from tirx_cuda.graph.ops import Opaque
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.capacity import clusters_at_once
from tirx_cuda.kernels.lengths import Length, Varying
from tirx_cuda.registry import table
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.kernel import Kernel
from tirx_cuda.runtime.recording import is_exporting
from tirx_cuda.tvm_compat.parsing.targets import tracing_for

Template = Callable[[Any], Any]  # from a specialisation to its function

_MOST_REMEMBERED = 4096

# What has been worked out for each kind of call. It is emptied when full, or possibly stale.
remembered: dict[Hashable, Any] = {}


class Launch(NamedTuple):
    kernel: Kernel
    args: Sequence[Any]


class Copy(NamedTuple):
    """By torch."""

    target: Any
    source: Any  # None for zeros


class Launches:
    """Making one checks that the tensors are dense and on one device, and chooses `arch`.

    Every tensor in its steps must start where one of the call's does, or come from `empty`. So an op makes
    its copies with `contiguous` and `reshaped`, and never with torch.
    """

    def __init__(self, inputs: Mapping[str, Any], out: Any, arch: str | None, oldest: str = "sm_75") -> None:
        self.arch = checks.target(inputs, out, arch, oldest)
        self._first: torch.Tensor = next(iter(inputs.values()))
        self.result = out
        self.steps: list[Launch | Copy] = []
        self.allocated: list[
            tuple[torch.Tensor, Sequence[int]]
        ] = []  # each with the shape that was asked for
        self.more_results: list[torch.Tensor] = []
        self.varying: Varying | None = None

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    @property
    def processors(self) -> int:
        return _processors(self.gpu, self.arch)

    @property
    def clusters(self) -> tuple[int, ...]:
        """How many run at once, for each size from 1."""
        return clusters_at_once(self.gpu, self.arch, self.processors, is_exporting())

    @property
    def gpu(self) -> torch.device | None:
        """None if the emulator runs it."""
        return self._first.device if self._first.is_cuda and not gpu.emulated else None

    def vary(self, sizes: range, axis: int, *tensors: torch.Tensor | None) -> int:
        """The tensors' size along an axis from the end, which the launches take as an argument.

        Whatever else they are given, and every choice of the op's, must then hold for all of `sizes`.
        """
        given = [x for x in tensors if x is not None]
        size = given[0].shape[axis]
        if size < 2 or any(x.ndim < -axis or x.shape[axis] != size for x in given):
            return size  # an axis of length 1 has any stride
        self.varying = Varying(Length(size), range(max(sizes.start, 2), sizes.stop), axis, given)
        return self.varying.length

    def lengthened(self, shape: Sequence[int]) -> list[int]:
        """A shape that has the size which varies, on the same axis as those tensors."""
        sizes = list(shape)
        if self.varying:
            sizes[self.varying.axis] = self.varying.length
        return sizes

    def afresh(self) -> Launches:
        """With no steps, for the same device."""
        return Launches({"": self._first}, None, self.arch.name)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        self.allocated.append((self._first.new_empty(tuple(map(int, shape)), dtype=dtype), shape))
        return self.allocated[-1][0]

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """The call's result: `out`, once it is checked, or else new memory."""
        is_new = self.result is None
        self.result = self.empty(shape, dtype) if is_new else checks.output(self.result, tuple(shape), dtype)
        return self.result  # type: ignore[no-any-return]

    def also_output(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A further result. The call then gives a tuple."""
        self.more_results.append(self.empty(shape, dtype))
        return self.more_results[-1]

    def launch(self, template: Template, spec: Hashable, *args: Any) -> None:
        self.steps.append(Launch(built(template, spec, self.arch), args))

    def zero(self, tensor: torch.Tensor) -> None:
        self.steps += [Copy(tensor, None)] * bool(tensor.numel())

    def copied(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous, aligned copy."""
        self.steps.append(Copy(copy := self.empty(tensor.shape, tensor.dtype), tensor))
        return copy

    def reshaped(self, tensor: torch.Tensor, *shape: int) -> torch.Tensor:
        """A view if there is one, and otherwise of a copy."""
        try:
            return tensor.view(shape)
        except RuntimeError:
            return self.copied(tensor).view(shape)

    @contextlib.contextmanager
    def writing(self, out: torch.Tensor, is_direct: bool) -> Iterator[torch.Tensor]:
        """What the launches inside are to write: `out`, or contiguous memory that is then copied to it."""
        written = out if is_direct else self.empty(out.shape, out.dtype)
        yield written
        self.steps += [Copy(out, written)] * (not is_direct)

    def run(self) -> None:
        run_steps(self.steps)


def run_steps(steps: Sequence[Launch | Copy]) -> None:
    """Autograd sees nothing of them."""
    for step in steps:
        if isinstance(step, Launch):
            step.kernel(*(x.detach() if isinstance(x, torch.Tensor) else x for x in step.args))
        elif step.source is None:
            step.target.detach().zero_()
        else:
            step.target.detach().copy_(step.source.detach())


def strided(tensor: torch.Tensor, rows: int = 0) -> list[Any]:
    """The arguments of a `GlobalTensor.parameter`. An axis of length 1 gets a stride that copies take.

    rows: its number of them, if that may be a `Length`.
    """
    strides, span = list(tensor.stride()), checks.span(tensor) // tensor.itemsize
    unused = -(-span // CHUNK) * CHUNK
    if isinstance(rows, Length):
        strides[:-2] = [rows.stride(stride, strides[-2]) for stride in strides[:-2]]
        unused = rows * (-(-span // rows // CHUNK) * CHUNK)
    return [tensor, *(step if size > 1 else unused for size, step in zip(tensor.shape, strides, strict=True))]


@functools.lru_cache(maxsize=1024)
def built(template: Template, spec: Hashable, arch: Arch) -> Kernel:
    """The template's name and the spec's `repr` must together describe the kernel in full."""

    def trace() -> Any:
        with tracing_for(arch):
            return template(spec)

    recipe = f"{template.__name__} {spec!r}"
    if f"{Opaque.__name__}(" in recipe:  # a user's intrinsic, which only its traced calls describe
        return Kernel(compile_function(trace(), arch, fast_math=False, select=False))
    return Kernel(compile_recipe(recipe, trace, arch))


def remember(key: Hashable, value: Any) -> None:
    if len(remembered) >= _MOST_REMEMBERED:
        forget()
    remembered[key] = value


def forget() -> None:
    remembered.clear()


@functools.cache
def _processors(device: torch.device | None, arch: Arch) -> int:
    if device is None:
        return arch.usual_sizes[0]
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


table.on_replacement(built.cache_clear)
table.on_replacement(forget)
