"""`Tensor` itself, and tensors made from nothing."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, Self

from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.core import Core, Operand, converted, storages_of
from tirx_cuda.frontends.tensor.layers import Layers
from tirx_cuda.frontends.tensor.promotion import DTypeLike, Fixed, Number, Unknown, dtype_name, dtype_of
from tirx_cuda.frontends.tensor.shapes import Sizes, integers
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.graph import build
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import Opaque
from tirx_cuda.registry.intrinsic import Intrinsic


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
        if not isinstance(fill_value, int | float | Fixed | Unknown):
            raise GraphError(f"fill_value must be a number, not {fill_value!r}")
        number = converted(fill_value, dtype_name(dtype or dtype_of(fill_value)))
        return cls._of(Storage(build.full(integers([size], least=0), number), device_for(device, arch)))

    @classmethod
    def zeros(
        cls, *size: Sizes, dtype: DTypeLike | None = None, device: str = "cpu", arch: str | None = None
    ) -> Self:
        return cls.full(integers(size), 0.0, dtype=dtype, device=device, arch=arch)

    @classmethod
    def ones(
        cls, *size: Sizes, dtype: DTypeLike | None = None, device: str = "cpu", arch: str | None = None
    ) -> Self:
        return cls.full(integers(size), 1.0, dtype=dtype, device=device, arch=arch)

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
        given = (start, end, step)
        if (
            not all(isinstance(x, int | float) and math.isfinite(x) for x in given)
            or not step
            or (end - start) * step < 0
        ):
            raise GraphError(f"cannot count from {start!r} to {end!r} in steps of {step!r}")
        is_whole = all(isinstance(x, int) for x in given)
        count = int(-((start - end) // step)) if is_whole else math.ceil((end - start) / step)
        x = cls._of(Storage(build.arange(count), device_for(device, arch))).to(
            "int64" if is_whole else "float64"
        )
        x = x if step == 1 else x * step
        return (x + start).to(dtype or ("int64" if is_whole else "float32"))

    def type_as(self, other: Any) -> Self:
        return self.to(other.dtype)

    def double(self) -> Self:
        return self.to("float64")

    def half(self) -> Self:
        return self.to("float16")

    def bfloat16(self) -> Self:
        return self.to("bfloat16")

    def long(self) -> Self:
        return self.to("int64")

    def _call_intrinsic(
        self, intrinsic: Intrinsic, args: tuple[Operand, ...], kwargs: dict[str, Operand]
    ) -> Self:
        """What calling a registered intrinsic with a tensor does."""
        from tirx_cuda.frontends.tensor.intrinsics import bind

        call, operands, dtype = bind(intrinsic, args, kwargs, self._operand)
        nodes: list[Node] = [converted(*operand) for operand in operands]
        return self._new(build.elementwise("intrinsic", *nodes, attrs=(Opaque(intrinsic.name, call), dtype)))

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
