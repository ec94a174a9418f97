"""A thread's share of a run of elements, held in float32 registers.

A template describes its arithmetic as `Values`, which compute nothing. A `Tile` evaluates them, each
once, for the elements that it covers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.intrinsics.memory import load_floats, store_floats
from tirx_cuda.kernels.parts.language import Expr, assign, do, unrolled, when


@dataclass(frozen=True)
class Argument:
    """An input of a template: a tensor of the output's shape, one row for all rows, or a float32."""

    name: str
    kind: Literal["full", "row", "scalar"]
    dtype: str = "float32"


@dataclass(frozen=True, eq=False)
class Values:
    """One float32 for each element: an input tensor's, or a function of other `Values`."""

    source: Argument | Callable[..., Expr]
    operands: tuple[Values, ...] = ()


def apply(function: Callable[..., Expr], *operands: Values) -> Values:
    return Values(function, operands)


@dataclass(frozen=True)
class Layout:
    """Neighbouring threads hold neighbouring vectors, so every access is coalesced."""

    threads: int
    vector: int  # elements in one access
    chunks: int  # vectors that one thread holds

    @property
    def elements(self) -> int:
        return self.threads * self.vector * self.chunks


class Tile:
    """`layout.elements` elements from `start` on, of which the first `count` exist.

    `address(name, index)` points to an element of a tensor. `active` is false for a thread with no work.
    """

    def __init__(
        self,
        layout: Layout,
        thread: Expr,
        address: Any,
        start: Expr,
        count: Expr,
        active: Expr = None,
    ) -> None:
        self.layout, self.thread, self.address = layout, thread, address
        self.start, self.count, self.active = start, count, active
        self._registers: dict[Values, Any] = {}

    def registers(self, values: Values) -> Any:
        """A local buffer of shape (chunks, vector) that holds `values`."""
        if values not in self._registers:
            operands = [self.registers(operand) for operand in values.operands]
            held = self._registers[values] = T.alloc_local(
                (self.layout.chunks, self.layout.vector), "float32"
            )
            if isinstance(values.source, Argument):
                IRBuilder.name(values.source.name, held)
                self._load(held, values.source)
            else:
                with unrolled(self.layout.chunks) as chunk, unrolled(self.layout.vector) as i:
                    assign(held[chunk, i], values.source(*(o[chunk, i] for o in operands)))
        return self._registers[values]

    def fold(self, total: Expr, combine: Callable[[Expr, Expr], Expr], held: Any) -> None:
        """Combine this thread's elements, in the registers `held`, into the variable `total`."""
        with self.chunks() as (chunk, _), unrolled(self.layout.vector) as i:
            assign(total, combine(total, held[chunk, i]))

    def store(self, name: str, dtype: str, values: Values) -> None:
        held = self.registers(values)
        with self.chunks() as (chunk, index):
            for offset, part in self._accesses(held, chunk, dtype):
                do(store_floats(self.address(name, index + offset), part))

    def _load(self, held: Any, argument: Argument) -> None:
        if not self.is_whole:  # the lanes past the end still take part in the arithmetic
            with unrolled(self.layout.chunks) as chunk, unrolled(self.layout.vector) as i:
                assign(held[chunk, i], T.float32(0))
        reuse = "often" if argument.kind == "row" else "once"
        with self.chunks() as (chunk, index):
            for offset, part in self._accesses(held, chunk, argument.dtype):
                do(load_floats(part, self.address(argument.name, index + offset), reuse))

    def _accesses(self, held: Any, chunk: Expr, dtype: str) -> Iterator[tuple[int, list[Expr]]]:
        """One vector in pieces of at most 16 bytes: a float32 input beside halves takes two."""
        step = min(self.layout.vector, 4 if dtype == "float32" else 8)
        for offset in range(0, self.layout.vector, step):
            yield offset, [held[chunk, offset + i] for i in range(step)]

    @property
    def is_whole(self) -> bool:
        return self.active is None and isinstance(self.count, int) and self.count == self.layout.elements

    @contextmanager
    def chunks(self) -> Iterator[tuple[Expr, Expr]]:
        """Loop over this thread's vectors that exist: each one's number, and its first element."""
        threads, vector = self.layout.threads, self.layout.vector
        with unrolled(self.layout.chunks) as chunk:
            offset = (chunk * threads + self.thread) * vector
            exists = offset < self.count
            if isinstance(self.count, int):  # folds once unrolled, so only the last chunk is tested
                exists = tirx.any(chunk < self.count // (threads * vector), exists)
            if self.active is not None:
                exists = tirx.all(self.active, exists)
            with nullcontext() if self.is_whole else when(exists):
                yield chunk, self.start + offset


def declare(
    arguments: tuple[Argument, ...], dtype: str, shape: list[Expr], strided: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Declare a kernel's parameters: the input tensors, `out`, then the scalars.

    Returns the buffers by name, and what the arithmetic sees: `Values` for tensors, and the scalars.
    """
    buffers, inputs = {}, {}
    tensors = [argument for argument in arguments if argument.kind != "scalar"]
    for tensor in (*tensors, Argument("out", "full", dtype)):
        is_full = tensor.kind == "full"
        strides = [tirx.Var(f"{tensor.name}_stride", "int64"), 1] if strided and is_full else None
        handle = T.arg(tensor.name, T.handle())
        buffers[tensor.name] = T.match_buffer(
            handle, shape if is_full else shape[-1:], tensor.dtype, strides=strides
        )
        IRBuilder.name(tensor.name, buffers[tensor.name])
    for argument in arguments:
        inputs[argument.name] = (
            T.arg(argument.name, T.float32()) if argument.kind == "scalar" else Values(argument)
        )
    return buffers, inputs


def flat_views(buffers: Mapping[str, Any]) -> dict[str, Any]:
    """Each buffer as one long row, so that the device code is the same for every rank."""
    return {
        name: T.decl_buffer((T.int64(2**62),), b.ty.dtype, b.data, layout=None) for name, b in buffers.items()
    }
