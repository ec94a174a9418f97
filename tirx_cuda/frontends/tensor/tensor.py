"""`Tensor` itself, and tensors made from nothing."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, Self

from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.arguments import Number, Sizes, integers, number
from tirx_cuda.frontends.tensor.core import Core, storages_of
from tirx_cuda.frontends.tensor.layers import Layers
from tirx_cuda.frontends.tensor.promotion import DTypeLike, converted, dtype_name, dtype_of
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.graph import build


class Tensor(Layers):
    """A lazy tensor with torch's names, broadcasting and results. Nothing runs until it is read."""

    __slots__ = ()

    @classmethod
    def full(
        cls,
        size: Sequence[int],
        fill_value: Number,
        *,
        dtype: DTypeLike | None = None,
        device: str = "cpu",
        arch: str | None = None,
    ) -> Self:
        value = number("fill_value", fill_value)
        filler = converted(value, dtype_of(value) if dtype is None else dtype_name(dtype))
        return cls._of(Storage(build.full(integers(size, least=0), filler), device_for(device, arch)))

    @classmethod
    def zeros(
        cls, *size: Sizes, dtype: DTypeLike | None = None, device: str = "cpu", arch: str | None = None
    ) -> Self:
        return cls.full(integers(*size), 0.0, dtype=dtype, device=device, arch=arch)

    @classmethod
    def ones(
        cls, *size: Sizes, dtype: DTypeLike | None = None, device: str = "cpu", arch: str | None = None
    ) -> Self:
        return cls.full(integers(*size), 1.0, dtype=dtype, device=device, arch=arch)

    @classmethod
    def arange(
        cls,
        start: builtins.float,
        end: builtins.float | None = None,
        step: builtins.float = 1,
        *,
        dtype: DTypeLike | None = None,
        device: str = "cpu",
        arch: str | None = None,
    ) -> Self:
        start, end = (0, start) if end is None else (start, end)
        given = start, end, step = number("start", start), number("end", end), number("step", step)
        if not all(map(math.isfinite, given)) or not step or (end - start) * step < 0:
            raise GraphError(f"cannot count from {start!r} to {end!r} in steps of {step!r}")
        is_whole = all(isinstance(x, int) for x in given)
        count = int(-((start - end) // step)) if is_whole else math.ceil((end - start) / step)
        x = cls._of(Storage(build.arange(count), device_for(device, arch)))
        x = x if is_whole else x.double()
        x = (x if step == 1 else x * step) + start
        return x.float() if dtype is None and not is_whole else x._in(dtype)

    def type_as(self, other: Any) -> Self:
        if not hasattr(other, "dtype"):
            raise GraphError(f"type_as takes a tensor, not {type(other).__name__}")
        return self.to(other.dtype)

    def double(self) -> Self:
        return self.to("float64")

    def half(self) -> Self:
        return self.to("float16")

    def bfloat16(self) -> Self:
        return self.to("bfloat16")

    def long(self) -> Self:
        return self.to("int64")

    # These hide the built-in types from annotations, so they come last.

    def float(self) -> Self:
        return self.to("float32")

    def int(self) -> Self:
        return self.to("int32")

    def bool(self) -> Self:
        return self.to("bool")


def realize(*tensors: Core, fuse: bool = True) -> None:
    """Compute several tensors in one plan, so that they share work."""
    if storages_of(tensors):
        tensors[0].realize(*tensors[1:], fuse=fuse)
