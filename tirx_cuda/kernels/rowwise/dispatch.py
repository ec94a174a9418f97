"""From a row or elementwise call's tensors to a launch: checks, and the choice of specialisation."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks, launching
from tirx_cuda.kernels.rowwise.kernels import Compute, PointwiseSpec, RowSpec, kernel_of
from tirx_cuda.kernels.rowwise.values import Argument
from tirx_cuda.runtime import gradients
from tirx_cuda.runtime.custom_op import is_tracing

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(eq=False)
class Operation:
    """A function of the library: its inputs, and its arithmetic over them. It is a template too."""

    name: str
    kinds: dict[str, Any]  # each input's `Argument.kind`, in the order of the kernel's parameters
    compute: Compute
    reduces: bool
    # GPU launchers, by a key that the caller can build from its tensors in under a microsecond.
    launchers: dict[Hashable, Callable[..., Any]] = field(default_factory=launching.new_shortcuts)

    def __post_init__(self) -> None:
        self.__name__ = self.name

    def __call__(self, spec: RowSpec | PointwiseSpec) -> Any:
        return kernel_of(self.name, spec, self.compute)

    def run(self, inputs: tuple[Any, ...], out: Any, arch: str | None, key: Hashable = None) -> torch.Tensor:
        """Check everything, launch, and keep the launcher under `key` if it can serve again."""
        if is_tracing():
            return returned(getattr(torch.ops.tirx_cuda, self.name)(*inputs, arch), out)
        with checks.naming(self.name):
            named = dict(zip(self.kinds, inputs, strict=True))
            tensors = {name: value for name, value in named.items() if self.kinds[name] != "scalar"}
            scalars = [_scalar(name, value) for name, value in named.items() if name not in tensors]
            target = checks.target(tensors, out, arch)
            first = self._check(tensors)
            result = empty_like(first) if out is None else checks.output(out, first.shape, first.dtype)
        if first.numel() == 0:
            return gradients.finished(self.name, result, out, inputs)

        given = [*tensors.values(), result]
        is_dense = all(tensor.is_contiguous() for tensor in given)
        full = [self.kinds.get(name, "full") == "full" for name in (*tensors, "out")]
        ready = (
            given
            if is_dense
            else [_rows(t) if f else t.contiguous() for t, f in zip(given, full, strict=True)]
        )
        if out is not None and _clobbers(ready, full):
            ready = [*ready[:-1], empty_like(ready[-1])]
        kernel = launching.run(self, self.spec_for(ready, not is_dense), target, *ready, *scalars)
        is_view = [a.data_ptr() == b.data_ptr() for a, b in zip(ready, given, strict=True)]
        if not is_view[-1]:
            result.detach().copy_(ready[-1].view(result.shape))
        if key is not None and first.is_cuda and all(is_view) and not any(x.data_ptr() % 16 for x in given):
            launcher = kernel._on_gpu if is_dense else _viewing(kernel._on_gpu, full, first.shape)
            launching.remember(self.launchers, key, launcher)
        return gradients.finished(self.name, result, out, inputs)

    def spec_for(self, tensors: list[torch.Tensor], strided: bool = False) -> RowSpec | PointwiseSpec:
        """For these inputs and this output, which comes last."""
        dtypes = iter(name_of(tensor.dtype) for tensor in tensors)
        arguments = tuple(
            Argument(name, kind) if kind == "scalar" else Argument(name, kind, next(dtypes))
            for name, kind in self.kinds.items()
        )
        out = tensors[-1]
        alignment = math.gcd(16, *(tensor.data_ptr() for tensor in tensors))
        widest = out.itemsize if alignment == 16 else max(tensor.itemsize for tensor in tensors)
        vector = max(1, alignment // widest)
        if not (self.reduces or strided):
            return PointwiseSpec(arguments, next(dtypes), vector, out.ndim)
        strides = [tensor.stride(0) for tensor in tensors if strided and tensor.ndim == 2]
        width = out.shape[-1]
        if width > checks.MAX_EXTENT:
            raise LaunchError(f"{self.name}: a row has at most {checks.MAX_EXTENT} elements, not {width}")
        return RowSpec(arguments, next(dtypes), width, math.gcd(vector, width, *strides), out.ndim, strided)

    def _check(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        """Returns the first input, whose shape and dtype the output has."""
        first = next(iter(tensors.values()))
        for name, tensor in tensors.items():
            is_row = self.kinds[name] == "row"
            checks.dtype_among(name, tensor, DTYPES if is_row or first.dtype not in DTYPES else [first.dtype])
            if self.reduces and first.ndim == 0:
                raise LaunchError(f"{name} must have at least one dimension")
            checks.shape_is(name, tensor, first.shape[-1:] if is_row else first.shape)
        return first


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def returned(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """A custom op's result, as its function gives it."""
    return result if out is None else checks.output(out, result.shape, result.dtype).copy_(result)


def _scalar(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise LaunchError(f"{name} must be a number, not {value!r}")
    return float(value)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """As a matrix whose rows are contiguous: a view if there is one, else a copy."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.clone(memory_format=torch.contiguous_format)


def _clobbers(tensors: list[torch.Tensor], full: list[bool]) -> bool:
    """Whether a kernel that writes the last of the tensors might spoil the others."""
    return any(checks.clobbers(tensors[-1], x, f) for x, f in zip(tensors[:-1], full, strict=False))


def _viewing(launcher: Callable[..., Any], full: list[bool], shape: torch.Size) -> Callable[..., Any]:
    """A launcher that first views its tensors as matrices. The last of them is the output."""

    def view(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape != shape:  # the host function cannot tell, once it is flattened
            raise LaunchError("the shapes differ")
        return tensor if len(shape) == 2 else tensor.view(-1, shape[-1])

    def launch(*args: Any) -> Any:
        tensors = [view(a) if f else a for a, f in zip(args, full, strict=False)]
        if checks.overlaps(tensors[-1], *tensors[:-1]) and _clobbers(tensors, full):
            raise LaunchError("out overlaps an input")
        return launcher(*tensors, *args[len(full) :])

    return launch
