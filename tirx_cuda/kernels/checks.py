"""Checks that the library's functions share. Each runs before any launch."""

import contextlib
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch

from tirx_cuda.arch import CHUNK, Arch
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import ArchError, LaunchError
from tirx_cuda.graph.layout import Layout
from tirx_cuda.runtime import gpu

Config = TypeVar("Config")

MAX_EXTENT = 2**30  # an index along one axis is an int32, with room for a tile past the end


@contextlib.contextmanager
def naming(function: str) -> Iterator[None]:
    try:
        yield
    except (ArchError, LaunchError) as error:
        error.args = (f"{function}: {str(error).removeprefix(f'{function}: ')}",)
        raise


def target(inputs: Mapping[str, Any], out: Any, arch: str | None, oldest: str = "sm_75") -> Arch:
    """The architecture to build for, once all the tensors are known to be dense and on one device."""
    first_name, first = next(iter(inputs.items()))
    for name, tensor in (inputs if out is None else {**inputs, "out": out}).items():
        if not isinstance(tensor, torch.Tensor):
            raise LaunchError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
            raise LaunchError(f"{name} must be a dense tensor on the CPU or a CUDA GPU")
        if tensor.numel() and not tensor.data_ptr():
            raise LaunchError(f"{name} has no memory of its own, as inside torch.func.functionalize")
        if tensor.is_neg():  # its memory holds the opposite values
            raise LaunchError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        if tensor.device != first.device:
            raise LaunchError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
    chosen = gpu.target_arch(arch, first.device.index)
    if not chosen.has(oldest):
        raise ArchError(f"needs {oldest} or later, but the target is {chosen}")
    return chosen


def present(optional: Mapping[str, Any], **required: Any) -> dict[str, torch.Tensor]:
    """A call's tensors by name, without the optional ones that it was not given."""
    return required | {name: x for name, x in optional.items() if x is not None}


def integer(name: str, value: Any, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise LaunchError(f"{name} must be an integer from {low} to {high}, not {value!r:.40}")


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
    if Layout(tuple(shape), out.stride()).overlaps:
        raise LaunchError("out's elements overlap, as in a broadcast view")
    return out


def overlaps(out: torch.Tensor, *inputs: torch.Tensor) -> bool:
    """Whether `out` might share memory with an input."""
    return any(-span(out) < out.data_ptr() - x.data_ptr() < span(x) for x in inputs)


def clobbers(out: torch.Tensor, x: torch.Tensor, is_alike: bool) -> bool:
    """Whether writing `out` might change `x`. If `is_alike`, in shape, it may be `x` itself."""
    distance = out.data_ptr() - x.data_ptr()
    if (
        is_alike
        and distance == 0
        and ((out.is_contiguous() and x.is_contiguous()) or out.stride() == x.stride())
    ):
        return False
    if not overlaps(out, x):
        return False
    if not (out.ndim == x.ndim == 2 and out.itemsize == x.itemsize and out.stride(0) == x.stride(0) > 0):
        return True
    pitch = x.stride(0) * x.itemsize  # they may be other columns of one matrix
    return not x.shape[1] * x.itemsize <= distance % pitch <= pitch - out.shape[1] * out.itemsize


def span(tensor: torch.Tensor) -> int:
    """In bytes, from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (Layout(tuple(tensor.shape), tensor.stride()).reach[1] + 1) * tensor.itemsize


def is_in_chunks(tensor: torch.Tensor) -> bool:
    """Whether each row is whole, aligned chunks, as `cp.async` and TMA need."""
    layout = Layout(tuple(tensor.shape), tensor.stride())
    return tensor.data_ptr() % CHUNK == 0 and layout.has_rows_in_chunks(CHUNK // tensor.itemsize)


def config(given: Any, kind: type[Config], why_not: Callable[[Config], str | None]) -> None:
    """`given` may be None, for the default."""
    if given is not None:
        reason = why_not(given) if isinstance(given, kind) else f"it is not of type {kind.__name__}"
        if reason:
            raise LaunchError(f"cannot use {given}: {reason}")
