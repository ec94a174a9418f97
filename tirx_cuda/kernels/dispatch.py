"""From a call's tensors to a built kernel: checks, the choice of specialisation, and its memory."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from tirx_cuda.arch import Arch, get_arch
from tirx_cuda.compiler.program import compile_recipe
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels.pointwise import PointwiseSpec, pointwise_kernel
from tirx_cuda.kernels.rows import RowSpec, row_kernel
from tirx_cuda.kernels.tile import Argument, Values
from tirx_cuda.registry import table
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.kernel import Kernel

DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
MAX_WIDTH = 2**30  # a column's index is an int32
_MOST_LAUNCHERS = 4096

_launchers: list[dict[Hashable, Any]] = []
_used: ContextVar[list[Kernel] | None] = ContextVar("tirx_cuda_kernels_used", default=None)


@dataclass(eq=False)
class Operation:
    """A function of the library: its inputs, and its arithmetic over them."""

    name: str
    kinds: dict[str, Any]  # each input's `Argument.kind`, in the order of the kernel's parameters
    compute: Callable[..., Values]
    reduces: bool
    # GPU launchers, by a key that the caller can build from its tensors in well under a microsecond.
    launchers: dict[Hashable, Callable[..., Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _launchers.append(self.launchers)

    def run(self, inputs: tuple[Any, ...], out: Any, arch: str | None, key: Hashable = None) -> torch.Tensor:
        """Check everything, launch, and keep the launcher under `key` if it can serve again."""
        named = dict(zip(self.kinds, inputs, strict=True))
        tensors = {name: value for name, value in named.items() if self.kinds[name] != "scalar"}
        scalars = [self._scalar(name, value) for name, value in named.items() if name not in tensors]
        first = self._check(tensors, out)
        target = gpu.default_arch(first.device.index) if arch is None else get_arch(arch)
        out = empty_like(first) if out is None else out
        if first.numel() == 0:
            return out  # type: ignore[no-any-return]

        given = [*tensors.values(), out]
        is_dense = all(tensor.is_contiguous() for tensor in given)
        full = [self.kinds.get(name, "full") == "full" for name in (*tensors, "out")]
        ready = (
            given
            if is_dense
            else [_rows(t) if f else t.contiguous() for t, f in zip(given, full, strict=True)]
        )
        kernel = self.kernel_for(ready, target, strided=not is_dense)
        launch(kernel, *ready, *scalars)
        is_view = [a.data_ptr() == b.data_ptr() for a, b in zip(ready, given, strict=True)]
        if not is_view[-1]:
            out.copy_(ready[-1].view(out.shape))
        if key is not None and first.is_cuda and all(is_view):
            if len(self.launchers) >= _MOST_LAUNCHERS:
                self.launchers.clear()
            self.launchers[key] = kernel._on_gpu if is_dense else _viewing(kernel._on_gpu, full, first.shape)
        return out  # type: ignore[no-any-return]

    def kernel_for(self, tensors: list[torch.Tensor], arch: Arch, strided: bool = False) -> Kernel:
        """The kernel for these inputs and this output, which comes last."""
        dtypes = iter(DTYPES[tensor.dtype] for tensor in tensors)
        arguments = tuple(
            Argument(name, kind) if kind == "scalar" else Argument(name, kind, next(dtypes))
            for name, kind in self.kinds.items()
        )
        out = tensors[-1]
        alignment = math.gcd(16, *(tensor.data_ptr() for tensor in tensors))
        widest = out.itemsize if alignment == 16 else max(tensor.itemsize for tensor in tensors)
        vector = max(1, alignment // widest)
        if not (self.reduces or strided):
            return _build(self, PointwiseSpec(arguments, next(dtypes), vector, out.ndim), arch)
        strides = [tensor.stride(0) for tensor in tensors if strided and tensor.ndim == 2]
        width = out.shape[-1] if out.ndim else 1
        if width > MAX_WIDTH:
            raise LaunchError(f"{self.name}: a row has at most {MAX_WIDTH} elements, not {width}")
        spec = RowSpec(arguments, next(dtypes), width, math.gcd(vector, width, *strides), out.ndim, strided)
        return _build(self, spec, arch)

    def _scalar(self, name: str, value: Any) -> float:
        if not isinstance(value, numbers.Real):
            raise LaunchError(f"{self.name}: {name} must be a number, not {value!r}")
        return float(value)

    def _check(self, tensors: dict[str, Any], out: Any) -> torch.Tensor:
        """Returns the first input, whose shape and dtype the output has."""
        first_name, first = next(iter(tensors.items()))
        for name, tensor in (tensors if out is None else tensors | {"out": out}).items():
            if problem := self._problem(tensor, self.kinds.get(name) == "row", first, first_name):
                raise LaunchError(f"{self.name}: {name} {problem}")
        if out is not None and any(s == 0 and n > 1 for s, n in zip(out.stride(), out.shape, strict=True)):
            raise LaunchError(f"{self.name}: out is a broadcast view, so its elements overlap")
        return first  # type: ignore[no-any-return]

    def _problem(self, tensor: Any, is_row: bool, first: torch.Tensor, first_name: str) -> str | None:
        if not isinstance(tensor, torch.Tensor):
            return f"must be a torch tensor, not {type(tensor).__name__}"
        if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
            return "must be a dense tensor on the CPU or a CUDA GPU"
        if tensor.device != first.device:
            return f"is on {tensor.device}, but {first_name} is on {first.device}"
        if tensor.dtype not in DTYPES:
            return f"is {tensor.dtype}; it must be one of {', '.join(DTYPES.values())}"
        if tensor.dtype != first.dtype and not is_row:
            return f"is {tensor.dtype}, but {first_name} is {first.dtype}"
        if self.reduces and first.ndim == 0:
            return "must have at least one dimension"
        shape = first.shape[-1:] if is_row else first.shape
        return (
            None if tensor.shape == shape else f"has shape {tuple(tensor.shape)}; it must be {tuple(shape)}"
        )


def launch(kernel: Kernel, *args: Any) -> None:
    if (used := _used.get()) is not None:
        used.append(kernel)
    kernel(*args)


@contextlib.contextmanager
def kernels_used() -> Iterator[list[Kernel]]:
    """Collects the kernels that library calls launch. Remembered launchers would hide them, so they go."""
    _forget_launchers()
    used: list[Kernel] = []
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=1024)
def _build(operation: Operation, spec: RowSpec | PointwiseSpec, arch: Arch) -> Kernel:
    template: Any = row_kernel if isinstance(spec, RowSpec) else pointwise_kernel
    trace = functools.partial(template, operation.name, spec, operation.compute)
    return Kernel(compile_recipe(f"{operation.name} {spec}", trace, arch))


def _forget_launchers() -> None:
    for launchers in _launchers:
        launchers.clear()


table.on_replacement(_build.cache_clear)
table.on_replacement(_forget_launchers)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """As a matrix whose rows are contiguous: a view if there is one, else a copy."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.clone(memory_format=torch.contiguous_format)


def _viewing(launcher: Callable[..., Any], full: list[bool], shape: torch.Size) -> Callable[..., Any]:
    """A launcher that first views its tensors as matrices."""
    if len(shape) == 2:
        return launcher

    def view(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape != shape:  # the host function cannot tell, once it is flattened
            raise LaunchError("the shapes differ")
        return tensor.view(-1, shape[-1])

    return lambda *args: launcher(
        *(view(a) if f else a for a, f in zip(args, full, strict=False)), *args[len(full) :]
    )
