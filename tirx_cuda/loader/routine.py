"""A function as data: its buffers, and a straight-line list of launches over views of them.

Buffers are numbered: first the function's inputs (a number takes a place too), then `Routine.buffers`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import tvm_ffi

from ..errors import GraphError, IndexingError
from .dlpack import DLTensor

Number = bool | int | float

INPUT_ALIGNMENT = 16  # bytes; the widest access that a kernel makes, and what TMA needs


@dataclass(frozen=True)
class View:
    """A tensor within a buffer."""

    buffer: int
    dtype: str  # as torch and TVM both spell it, such as "bfloat16"
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int = 0  # in bytes

    @property
    def itemsize(self) -> int:
        return int(tvm_ffi.dtype(self.dtype).itemsize)

    @property
    def end(self) -> int:
        """How many bytes its buffer must have."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + 1) * self.itemsize if math.prod(self.shape) else 0

    def at(self, address: int, device: int) -> DLTensor:
        """This view as a tensor, in a buffer that starts at `address`."""
        return DLTensor.of(address + self.offset, device, self.dtype, self.shape, self.strides)


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a `Kernel` on its way into an artifact; a `Library` once there
    args: list[View | Number]


@dataclass(frozen=True)
class Check:
    """A flag that is zero when a call starts, and that a kernel sets if it meets a bad index or divisor."""

    flag: View  # one int32, in a buffer that each call allocates
    is_index: bool
    message: str

    def error(self) -> GraphError:
        return (IndexingError if self.is_index else GraphError)(self.message)


@dataclass(frozen=True)
class Routine:
    inputs: list[View | Number]  # input `i` as a view of buffer `i`, or the number that it must be
    buffers: list[int | bytes]  # the size of one to allocate for each call, or a constant's contents
    launches: list[Launch]
    outputs: Any  # views, numbers and None, in any nesting of tuples, lists and dicts
    checks: list[Check] = field(default_factory=list)

    def validate(self) -> None:
        """Raises ValueError, or TypeError, unless each view lies within its buffer."""
        sizes = [given.end if isinstance(given, View) else None for given in self.inputs]
        sizes += [len(buffer) if isinstance(buffer, bytes) else buffer for buffer in self.buffers]

        def check(view: View) -> None:
            numbers = (view.buffer, view.offset, *view.shape, *view.strides)
            if not all(type(number) is int and number >= 0 for number in numbers):
                raise ValueError(f"{view} has a negative or fractional field")
            size = sizes[view.buffer] if view.buffer < len(sizes) else None
            if size is None or view.end > size or view.offset % view.itemsize:
                raise ValueError(f"{view} does not lie in its buffer")

        for index, given in enumerate(self.inputs):
            if isinstance(given, View) and given != replace(given, buffer=index, offset=0):
                raise ValueError(f"input {index} must be the whole of buffer {index}, not {given}")
        for value in (*self.inputs, *(arg for launch in self.launches for arg in launch.args)):
            if not isinstance(value, View | Number):
                raise TypeError(f"an argument must be a tensor or a number, not {type(value).__name__}")
        flags = [each.flag for each in self.checks]
        map_views(check, [self.inputs, [launch.args for launch in self.launches], self.outputs, flags])
        allocated = {n for n, size in enumerate(self.buffers, len(self.inputs)) if isinstance(size, int)}
        for flag in flags:
            if flag.buffer not in allocated or (flag.dtype, flag.shape) != ("int32", ()):
                raise ValueError(f"a flag must be one int32 that each call allocates, not {flag}")


def map_views(function: Callable[[View], Any], value: Any) -> Any:
    if isinstance(value, View):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_views(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: map_views(function, item) for key, item in value.items()}
    if value is None or isinstance(value, Number):
        return value
    raise TypeError(f"a result must hold tensors, numbers and None, not {type(value).__name__}")
