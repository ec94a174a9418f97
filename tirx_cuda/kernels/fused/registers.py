"""The values of a loop's steps over one tile of a GPU thread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from tvm.tirx.script import builder as T

from tirx_cuda.graph.elements import computed_in
from tirx_cuda.kernels.fused.cuda import CudaArithmetic
from tirx_cuda.kernels.fused.frame import Frame
from tirx_cuda.kernels.parts.language import Expr, assign, registers, unrolled
from tirx_cuda.kernels.parts.tile import Tile
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.vectors import LANE, VECTOR, Vectors


class Registers:
    """Holds each step that it computes in registers of the tile's shape.

    The tile runs along the variable `along`, from `first` on; `fixed` gives the other variables. Steps
    that `outer` holds are not computed again.
    """

    def __init__(
        self,
        frame: Frame,
        arithmetic: CudaArithmetic,
        tile: Tile,
        fixed: Mapping[str, Expr],
        along: str = "",
        first: Expr = 0,
        outer: Registers | None = None,
    ) -> None:
        self.frame, self.loop, self.arithmetic = frame, frame.loop, arithmetic
        self.tile, self.fixed = tile, fixed
        self.outer, self.held = outer, dict[int, Any]()
        self._words: dict[int, Any] = {}  # halves in pairs too; NVRTC drops whichever form is not used
        self.chunks, self.vector = tile.layout.chunks, tile.layout.vector
        self.vectors = Vectors(self.loop, along, self.vector)
        self._first_vector = (first + tile.start) // self.vector + tile.thread

    def value(self, step: int, chunk: Expr = 0, lane: Expr = 0) -> Expr:
        if step in self.held:
            return self.held[step][chunk, lane]
        assert self.outer is not None
        return self.outer.value(step, *((chunk, lane) if self.outer.tile is self.tile else ()))

    def registers(self, step: int) -> Any:
        if step not in self.held:  # it is the same all along the tile
            held = self.allocate(step)
            with self.each() as place:
                assign(held[place], self.value(step, *place))
            return held
        return self.held[step]

    def allocate(self, step: int) -> Any:
        return registers(f"v{step}", (self.chunks, self.vector), computed_in(self.loop.steps[step].dtype))

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, Expr]]:
        with repeated(self.chunks) as chunk, repeated(self.vector) as lane:
            yield chunk, lane

    def _index(self, index: Index, chunk: Expr, lane: Expr) -> Expr:
        own = {VECTOR: self._first_vector + chunk * self.tile.layout.threads, LANE: lane, **self.fixed}

        def variable(name: str) -> Expr:
            value = own[name] if name in own else self.value(int(name[1:]), chunk, lane)
            return T.int32(value) if isinstance(value, int) else value

        return self.frame.index(self.vectors.split(index), variable)


def repeated(count: int) -> Any:
    return unrolled(count) if count > 1 else nullcontext(0)
