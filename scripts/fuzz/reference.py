"""What `T` and the intrinsics mean in plain Python. It shares nothing with TVM or the compiler."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from scripts.fuzz.generator import FLOATS, FP8, INTEGERS
from scripts.fuzz.syntax import THREADS, Program


class Unspecified(Exception):
    """The kernel met values for which CUDA and NumPy promise different things, or nothing."""


def dtype_named(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


class Memory(np.ndarray):
    def ptr_to(self, indices: list[int]) -> np.ndarray:
        *row, column = indices
        return self[tuple(row)][column : column + 1]


def convert(name: str, value: Any) -> Any:
    value = float(value) if isinstance(value, str) else value
    if name in FP8:  # CUDA's conversions saturate
        largest = float(ml_dtypes.finfo(dtype_named(name)).max)
        value = np.clip(np.float32(value), -largest, largest)
    if isinstance(value, np.generic) and value.dtype.name in FP8:
        value = np.float32(value)
    return np.asarray(value).astype(dtype_named(name))[()]


def _extremum(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        if a != a or b != b or (a == b == 0 and math.copysign(1, a) != math.copysign(1, b)):
            raise Unspecified
        return choose(a, b)

    return apply


def _loop(*bounds: Any, step: Any = 1) -> range:
    return range(*bounds) if len(bounds) == 1 else range(*bounds, step)


def _add(cell: np.ndarray, amount: int) -> Any:
    old = cell[0]
    cell[0] = old + np.int32(amount)
    return old


class Script:
    """`T`, for one thread."""

    serial = unroll = vectorized = staticmethod(_loop)
    min, max = staticmethod(_extremum(min)), staticmethod(_extremum(max))
    abs, floor, Cast, let = staticmethod(abs), staticmethod(np.floor), staticmethod(convert), None

    def __init__(self, thread: int) -> None:
        self.cuda, self.atomic_add = self, _add
        self.thread_id = lambda _: thread
        self.thread_binding = lambda *_, **__: [thread]
        self.Buffer = self.device_entry = self.cta_id = self.evaluate = lambda *_: None
        self.prim_func = self.inline = lambda function=None, **_: function or (lambda inner: inner)
        self.Select = self.if_then_else = lambda condition, a, b: a if condition else b
        self.cast = lambda value, name: convert(name, value)
        self.reinterpret = lambda name, value: value.view(name)
        self.Ramp = lambda start, stride, lanes: start + stride * np.arange(lanes)
        self.Shuffle = lambda vectors, order: np.concatenate(vectors)[order]
        self.alloc_buffer = lambda shape, name, scope: np.zeros(shape, name).view(Memory)
        for name in (*INTEGERS, *FLOATS, *FP8, "bool"):
            setattr(self, name, lambda value, name=name: convert(name, value))


INTRINSICS = {
    "bump": lambda cell: _add(cell, 1) + np.int32(1),
    "bump_both": lambda cell: (_add(cell, 2), cell[0]),
    "next_pair": lambda a, b: (b, a + b),
    "held": lambda value: value,
    "small": lambda value: abs(value) if abs(value) < 100 else np.float32(1),
}


def run(program: Program, buffers: list[np.ndarray], n: int) -> None:
    code = compile(str(program), "<kernel>", "exec")
    for thread in range(THREADS):
        names = {"T": Script(thread), **INTRINSICS}
        exec(code, names)
        with np.errstate(all="ignore"):
            names["kernel"](*(buffer.view(Memory) for buffer in buffers), np.int32(n))
