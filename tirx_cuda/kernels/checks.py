"""Checks that the library's functions share. Each runs before any launch."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from tirx_cuda.arch import Arch, get_arch
from tirx_cuda.errors import ArchError, LaunchError
from tirx_cuda.runtime import gpu

MAX_EXTENT = 2**30  # an index along one axis is an int32, with room for a tile past the end


@contextlib.contextmanager
def naming(function: str) -> Iterator[None]:
    try:
        yield
    except (ArchError, LaunchError) as error:
        error.args = (f"{function}: {str(error).removeprefix(f'{function}: ')}",)
        raise


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def target(inputs: Mapping[str, Any], out: Any, arch: str | None, oldest: str = "sm_75") -> Arch:
    """The architecture to build for, once all the tensors are known to be dense and on one device."""
    first_name, first = next(iter(inputs.items()))
    for name, tensor in (inputs if out is None else {**inputs, "out": out}).items():
        if not isinstance(tensor, torch.Tensor):
            raise LaunchError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
            raise LaunchError(f"{name} must be a dense tensor on the CPU or a CUDA GPU")
        if tensor.is_neg():  # its memory holds the opposite values
            raise LaunchError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        if tensor.device != first.device:
            raise LaunchError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
    chosen = gpu.default_arch(first.device.index) if arch is None else get_arch(arch)
    if not chosen.has(oldest):
        raise ArchError(f"needs {oldest} or later, but the target is {chosen}")
    return chosen


def dtype_among(name: str, tensor: torch.Tensor, allowed: Collection[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        raise LaunchError(
            f"{name} is {name_of(tensor.dtype)}; it must be {' or '.join(map(name_of, allowed))}"
        )


def shape_is(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise LaunchError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def output(out: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    dtype_among("out", out, [dtype])
    shape_is("out", out, shape)
    reach = 1  # of the axes with smaller strides
    for stride, size in sorted(zip(out.stride(), shape, strict=True)) if out.numel() else ():
        if size > 1 and stride < reach:
            raise LaunchError("out's elements overlap, as in a broadcast view")
        reach += (size - 1) * stride
    return out


def overlaps(out: torch.Tensor, *inputs: torch.Tensor) -> bool:
    """Whether `out` might share memory with an input."""
    return any(out.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr() for tensor in inputs)
