"""A matrix in shared memory, in the 128-byte swizzle that `ldmatrix`, TMA and tensor cores all read well.

It is cut into panels, 128 bytes wide. In each row of a panel, chunk `c` of 16 bytes is stored at
`c ^ (row % 8)`, so the same chunk of eight neighbouring rows lies in eight different groups of banks.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tvm import tirx

from tirx_cuda.arch import CHUNK
from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics.mma import ldmatrix
from tirx_cuda.intrinsics.tcgen05 import tcgen05_descriptor
from tirx_cuda.intrinsics.wgmma import wgmma_descriptor
from tirx_cuda.tile.block import SWIZZLE_ALIGNMENT, Block
from tirx_cuda.tile.language import Expr, do
from tirx_cuda.tile.tensors import PANEL, check_panels
from tirx_cuda.tile.tracing import scopes, static_shape
from tirx_cuda.tvm_compat.parsing.objects import KernelObject
from tirx_cuda.tvm_compat.script import is_loop

STEP = 32  # bytes of K in one tensor-core instruction

Role = Literal["a", "b"]


@dataclass(eq=False)
class Loan:
    """A pipeline's stage, while its consumers have it. It notes who reads it."""

    is_over: bool = False
    by_threads: bool = False
    by_tcgen05: bool = False
    is_written: bool = False


class SharedTile(KernelObject):
    """New shared memory, which `copy` or `store` fills. `x[row, column]` is an element, and `x.T` a view."""

    def __init__(self, shape: Sequence[int], dtype: str, base: Expr = None) -> None:
        if dtype not in BY_TVM_NAME:
            raise OperandError(f"a tile's dtype is a name such as 'float16', not {dtype!r}")
        (self.rows, self.columns), self.dtype = static_shape(shape), dtype  # as it is stored
        check_panels((self.rows, self.columns), dtype)
        self.itemsize = BY_TVM_NAME[dtype].itemsize
        self.panels, self.size = (
            self.columns * self.itemsize // PANEL,
            self.rows * self.columns * self.itemsize,
        )
        self.base = Block.current().reserve(self.size, SWIZZLE_ALIGNMENT) if base is None else base
        self.is_transposed, self._panel_rows = False, self.rows
        self.loan: Loan | None = None
        self.readers: list[Any] = []  # products in flight; its views share these lists
        self.writes: list[Any] = []  # the loops in which it has been written

    def __repr__(self) -> str:
        return f"a shared tile of {self.dtype}{list(self.shape)}"

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)

    def at(self, base: Expr, loan: Loan | None = None) -> SharedTile:
        moved = copy.copy(self)
        moved.base, moved.loan, moved.readers, moved.writes = base, loan, [], []
        return moved

    def part(self, axis: int, first: Expr, count: int) -> SharedTile:
        """A view of `count` rows, for axis 0, or columns. As stored: rows in eights, or whole panels."""
        view, is_rows = copy.copy(self), axis == self.is_transposed
        if is_rows:
            view.rows, view.base = count, self.base + self.start(first, 0)
        else:
            view.columns, view.base = count, self.base + self.start(0, first * self.itemsize)
            view.panels = -(-count * self.itemsize // PANEL)
        return view

    def __getitem__(self, index: tuple[Expr, Expr]) -> Expr:
        if not isinstance(index, tuple) or len(index) != 2:
            raise OperandError(f"an element of {self!r} has a row and a column")
        row, column = index[::-1] if self.is_transposed else index
        self.use(by_threads=True)
        memory, start = Block.current().view(self.dtype)
        return memory[(self.address(row, column * self.itemsize) - start) // self.itemsize]

    def use(self, by_threads: bool = False, by_tcgen05: bool = False) -> None:
        if self.loan:
            if self.loan.is_over:
                raise OperandError(f"{self!r} went back to its producer where its `with` ended")
            self.loan.by_threads |= by_threads
            self.loan.by_tcgen05 |= by_tcgen05

    def begin_writing(self) -> None:
        """Waits for all that may still be reading it."""
        self.use(by_threads=True)
        if self.readers:
            raise OperandError(f"a product in flight is reading {self!r}; wait for that first")
        self.writes += filter(is_loop, scopes())
        block = Block.computing()
        if self.loan:
            self.loan.is_written = True
            if block.instruction == "tcgen05":  # a product of a stage leaves its wait to the pipeline
                block.tensor_memory.drain()
        block.barrier()

    def address(self, row: Expr, byte: Expr, more_rows: Expr = 0, more_bytes: Expr = 0) -> Expr:
        """Of a thread's own place, moved by amounts that are constants once loops are unrolled.

        `more_rows` is a multiple of 8 and `more_bytes` shares no bit with `byte`. Kept apart like this, the
        move costs at most one XOR, outside the main loop, and an instruction's immediate offset.
        """
        own = self.start(row, byte) + ((byte % PANEL) ^ (row % 8 * CHUNK))
        return self.base + (own ^ (more_bytes % PANEL)) + self.start(more_rows, more_bytes)

    def start(self, row: Expr, byte: Expr) -> Expr:
        """The offset of a row, in the panel that holds this byte."""
        return (byte // PANEL * self._panel_rows + row) * PANEL

    def is_k_major(self, role: Role) -> bool:
        """Whether K runs along its stored rows. If not, tensor cores take only 16-bit elements."""
        return self.is_transposed == (role == "b")

    def load_fragment(self, into: Sequence[Expr], role: Role, first: Expr, more: Expr, step: Expr) -> None:
        """One step of K for the 16 rows of A or columns of B at `first + more`. `more` is a constant."""
        lane = Block.current().lane
        low, high = lane // 8 % 2, lane // 16  # which of the four 8 x 8 matrices this lane points into
        outer, inner = (low, high) if role == "a" else (high, low)
        if self.is_k_major(role):
            address = self.address(first + outer * 8 + lane % 8, inner * CHUNK, more, step * STEP)
        else:
            address = self.address(inner * 8 + lane % 8, first * 2 + outer * CHUNK, step * 16, more * 2)
        do(ldmatrix(into, address, not self.is_k_major(role)))

    def descriptor(self, role: Role, first: Expr, step: Expr) -> Any:
        """One step of K, from row `first` of A or column `first` of B on."""
        if self.is_k_major(role):
            start, along = self.start(first, 0), self.start(0, step * STEP) + step * STEP % PANEL
        else:
            start, along = self.start(0, first * 2), step * 16 * PANEL
        describe = wgmma_descriptor if Block.current().instruction == "wgmma" else tcgen05_descriptor
        return describe(self.base + start, self._panel_rows * PANEL, 8 * PANEL) + tirx.Cast(
            "uint64", along // CHUNK
        )

    @property
    def T(self) -> SharedTile:
        view = copy.copy(self)
        view.is_transposed = not self.is_transposed
        return view
