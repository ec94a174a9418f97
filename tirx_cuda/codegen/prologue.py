"""An operand of a product that is never in global memory: threads compute it into each stage."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK
from tirx_cuda.codegen.cuda import CudaArithmetic
from tirx_cuda.codegen.frame import Frame
from tirx_cuda.codegen.scope import Scope
from tirx_cuda.graph.elements import itemsize
from tirx_cuda.intrinsics.mma import store_shared
from tirx_cuda.plan.loop import ROW, Loop
from tirx_cuda.plan.vectors import Vectors
from tirx_cuda.tile.block import GROUP_THREADS, Block
from tirx_cuda.tile.language import Expr, assign, divide, do, keep, loop, registers, unrolled, when
from tirx_cuda.tile.panels import Corner
from tirx_cuda.tile.shared import SharedTile
from tirx_cuda.tile.strips import Spread, Strip
from tirx_cuda.tile.tensors import PANEL

# From the number of a run, and of a chunk in that run, to the chunk's four words.
Chunks = Callable[[Expr, int], Sequence[Expr]]

_MOST_LOADED = 32  # registers


class Prologue(Protocol):
    """Part of a kernel's specialisation."""

    def declare(self, name: str, shape: Sequence[Expr]) -> Computed: ...

    def layout(self, matrices: Any) -> Sequence[int]:
        """Its first arguments, from a meta tensor that is laid out as the operand is read."""


class Computed(abc.ABC):
    """Matrices of `shape`, whose rows are whole runs of chunks. Making one declares its parameters."""

    run = 1  # neighbouring chunks that one thread makes
    loaded = 4  # registers that the loads for a run take

    def __init__(self, shape: Sequence[Expr]) -> None:
        self.shape = shape

    @abc.abstractmethod
    def compute(self, count: int, place: Callable[[Expr], Corner]) -> Chunks:
        """So many runs. `place` gives each one's first element."""

    def fill(self, tile: SharedTile, corner: Corner) -> None:
        """In a warpgroup of loaders. What lies past an edge is zero."""
        in_row, thread = PANEL // CHUNK // self.run, Block.current().thread
        (row, byte), step = (thread // in_row, thread % in_row * self.run * CHUNK), GROUP_THREADS // in_row
        down = -(-tile.rows // step)
        count = max(
            n
            for n in range(1, down * tile.panels + 1)
            if down * tile.panels % n == 0 and (n == 1 or n * self.loaded <= _MOST_LOADED)
        )
        with loop(0, down * tile.panels, count) if count < down * tile.panels else nullcontext(0) as first:

            def moves(run: Expr) -> tuple[Expr, Expr]:
                panel, part = divide(first + run, down) if tile.panels > 1 else (0, first + run)
                return part * step, panel * PANEL

            def own(run: Expr) -> tuple[Expr, Expr]:
                rows, size = moves(run)
                return corner[1] + row + rows, corner[2] + (byte + size) // tile.itemsize

            def is_inside(run: Expr) -> Expr:
                return tirx.all(*(at < end for at, end in zip(own(run), self.shape[1:], strict=True)))

            chunks = self.compute(
                count, lambda run: (corner[0], *(T.Select(is_inside(run), at, 0) for at in own(run)))
            )
            with (
                unrolled(count) as run,
                when(row + moves(run)[0] < tile.rows) if tile.rows % step else nullcontext(),
            ):
                inside, (rows, size) = keep("inside", is_inside(run)), moves(run)
                for chunk in range(self.run):
                    words = [T.Select(inside, word, T.uint32(0)) for word in chunks(run, chunk)]
                    do(store_shared(tile.address(row, byte, rows, size + chunk * CHUNK), words))


@dataclass(frozen=True)
class LoopPrologue:
    """A plan's elementwise loop, whose one store is left out. The operand is a view of what that would be."""

    loop: Loop

    def declare(self, name: str, shape: Sequence[Expr]) -> Computed:
        return _ByLoop(self.loop, name, shape)

    def layout(self, matrices: Any) -> Sequence[int]:
        return matrices.storage_offset(), *matrices.stride()[:2]


class _ByLoop(Computed):
    """Its parameters are the view's offset and its two outer strides, and then the loop's."""

    def __init__(self, loop: Loop, name: str, shape: Sequence[Expr]) -> None:
        super().__init__(shape)
        self._loop, (self._store,) = loop, loop.stores
        self._vector = CHUNK // itemsize(loop.buffers[self._store.access.buffer].dtype)
        self._layout = [T.arg(f"{name}_{part}", T.int64()) for part in ("offset", "stride0", "stride1")]
        self._frame = Frame.declared(loop, [self._store.access.buffer], prefix=f"{name}_")
        vectors = Vectors(loop, ROW, self._vector)
        self.loaded = sum(1 if vectors.stride(x.element) == 0 else self._vector for x in loop.loads)

    def compute(self, count: int, place: Callable[[Expr], Corner]) -> Chunks:
        kind = self._frame.index_type
        offset, *strides = (T.Cast(kind, part) for part in self._layout)
        vectors = registers("vectors", (count,), kind)
        with unrolled(count) as run:
            batch, row, column = (T.Cast(kind, part) for part in place(run))
            assign(
                vectors[run], divide(offset + batch * strides[0] + row * strides[1] + column, self._vector)[0]
            )
        spread = Spread(1, self._vector, count)
        scope = Scope(self._frame, CudaArithmetic(self._loop), Strip(spread, 0, 0, spread.elements), {}, ROW)
        scope.vector_of = vectors.__getitem__
        scope.compute(list(range(len(self._loop.steps))))
        return lambda run, _: scope.words(self._store, run)
