"""A kernel's tensors, and arithmetic over them in a tile's float32 registers.

A function describes its arithmetic as `Values`, which compute nothing. `Memory` evaluates them, each once for
each tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.intrinsics.memory import load_floats, store_floats
from tirx_cuda.kernels.parts.language import Expr, assign, do, unrolled
from tirx_cuda.kernels.parts.tile import Tile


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


class Parameters:
    """Declares the input tensors, `out`, and then the scalars."""

    def __init__(
        self, arguments: tuple[Argument, ...], dtype: str, shape: list[Expr], strided: bool = False
    ) -> None:
        self.out = Argument("out", "full", dtype)
        self.buffers: dict[Argument, Any] = {}
        for tensor in (*(x for x in arguments if x.kind != "scalar"), self.out):
            is_full = tensor.kind == "full"
            strides = [tirx.Var(f"{tensor.name}_stride", "int64"), 1] if strided and is_full else None
            handle = T.arg(tensor.name, T.handle())
            self.buffers[tensor] = T.match_buffer(
                handle, shape if is_full else shape[-1:], tensor.dtype, strides=strides
            )
            IRBuilder.name(tensor.name, self.buffers[tensor])
        self.inputs = {  # what the arithmetic sees
            x.name: T.arg(x.name, T.float32()) if x.kind == "scalar" else Values(x) for x in arguments
        }


class Memory:
    """In device code. `first` gives the element of a tensor from which tiles count."""

    def __init__(self, parameters: Parameters, first: Callable[[Argument], Expr]) -> None:
        self._out, self._first = parameters.out, first
        self._flat = {  # each as one long row, so that the device code is the same for every rank
            tensor: T.decl_buffer((T.int64(2**62),), tensor.dtype, buffer.data, layout=None)
            for tensor, buffer in parameters.buffers.items()
        }
        self._registers: dict[tuple[Tile, Values], Any] = {}

    def registers(self, values: Values, tile: Tile) -> Any:
        """A local buffer of shape (chunks, vector) that holds `values`."""
        if (tile, values) not in self._registers:
            operands = [self.registers(operand, tile) for operand in values.operands]
            held = T.alloc_local((tile.layout.chunks, tile.layout.vector), "float32")
            self._registers[tile, values] = held
            if isinstance(values.source, Argument):
                IRBuilder.name(values.source.name, held)
                self._load(tile, held, values.source)
            else:
                with unrolled(tile.layout.chunks) as chunk, unrolled(tile.layout.vector) as i:
                    assign(held[chunk, i], values.source(*(x[chunk, i] for x in operands)))
        return self._registers[tile, values]

    def store(self, values: Values, tile: Tile) -> None:
        """To `out`."""
        for pointer, piece in self._accesses(tile, self.registers(values, tile), self._out):
            do(store_floats(pointer, piece))

    def _load(self, tile: Tile, held: Any, tensor: Argument) -> None:
        if not tile.is_whole:  # the lanes past the end still take part in the arithmetic
            with unrolled(tile.layout.chunks) as chunk, unrolled(tile.layout.vector) as i:
                assign(held[chunk, i], T.float32(0))
        for pointer, piece in self._accesses(tile, held, tensor):
            do(load_floats(piece, pointer, "often" if tensor.kind == "row" else "once"))

    def _accesses(self, tile: Tile, held: Any, tensor: Argument) -> Iterator[tuple[Expr, list[Expr]]]:
        """Each vector in pieces of at most 16 bytes: a float32 input beside halves takes two."""
        step = min(tile.layout.vector, 4 if tensor.dtype == "float32" else 8)
        with tile.chunks() as (chunk, index):
            for offset in range(0, tile.layout.vector, step):
                element = self._flat[tensor][self._first(tensor) + T.Cast("int64", index + offset)]
                yield T.address_of(element), [held[chunk, offset + i] for i in range(step)]
