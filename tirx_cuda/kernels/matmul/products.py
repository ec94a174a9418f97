"""A warp's inner product over one shared stage, in steps. Each step's operands load into one of two slots."""

from collections.abc import Callable

from tirx_cuda.intrinsics.mma import load_shared_floats, mma, mma_int8, round_tf32
from tirx_cuda.kernels.matmul.spec import GemmSpec
from tirx_cuda.kernels.parts.language import Expr, assign, do, registers, unrolled
from tirx_cuda.kernels.parts.matrices import PANEL
from tirx_cuda.kernels.parts.shared_tile import STEP, SharedTile
from tirx_cuda.kernels.parts.sums import Sums
from tirx_cuda.plan.abilities import CHUNK


class TensorCores:
    steps = PANEL // STEP

    def __init__(self, spec: GemmSpec, sums: Sums, row: Expr, column: Expr) -> None:
        self.kinds, self.sums, self.firsts = (spec.a.kind, spec.b.kind), sums, (row, column)
        self.counts = (sums.rows // 16, sums.columns // 16)
        self.a, self.b = (
            registers(n, (2, count, 4), "uint32") for n, count in zip("ab", self.counts, strict=True)
        )

    def load(self, slot: int, a: SharedTile, b: SharedTile, step: int) -> None:
        lane, (row, column) = self.sums.lane, self.firsts
        with unrolled(self.counts[0]) as i:
            a.load_fragment([self.a[slot, i, n] for n in range(4)], "a", lane, row, i, step)
        with unrolled(self.counts[1]) as j:
            b.load_fragment([self.b[slot, j, n] for n in range(4)], "b", lane, column, j, step)

    def multiply(self, slot: int) -> None:
        for held, count in zip((self.a, self.b), self.counts, strict=True) if "tf32" in self.kinds else ():
            with unrolled(count) as i, unrolled(4) as n:
                assign(held[slot, i, n], round_tf32(held[slot, i, n]))
        with unrolled(self.counts[0]) as i, unrolled(2 * self.counts[1]) as j:
            a, b = (
                [self.a[slot, i, n] for n in range(4)],
                [self.b[slot, j // 2, j % 2 * 2 + n] for n in range(2)],
            )
            tile = self.sums.tile(i, j)
            do(mma_int8(tile, a, b) if "s8" in self.kinds else mma(tile, a, b, *self.kinds))


class Float32Units:
    """True float32. A thread computes the same sums that it would hold for tensor cores."""

    steps = PANEL // CHUNK

    def __init__(self, spec: GemmSpec, sums: Sums, row: Expr, column: Expr) -> None:
        self.sums, self.row, self.column = sums, row, column
        self.a = registers("a", (2, sums.own_rows, 4), "float32")
        self.b = registers("b", (2, sums.own_columns, 4), "float32")

    def load(self, slot: int, a: SharedTile, b: SharedTile, step: int) -> None:
        sums = self.sums
        if a.k_major:
            with unrolled(sums.own_rows) as i:
                address = a.address(self.row + sums.row(0), 0, i * 8, step * CHUNK)
                do(load_shared_floats([self.a[slot, i, n] for n in range(4)], address))
        else:
            self._load_across(
                a, step, self.row + sums.row(0), sums.own_rows, lambda i, n: [self.a[slot, i, n]]
            )
        if b.k_major:
            with unrolled(sums.own_columns) as j:
                address = b.address(self.column + sums.column(j % 2), 0, j // 2 * 8, step * CHUNK)
                do(load_shared_floats([self.b[slot, j, n] for n in range(4)], address))
        else:
            first, pairs = self.column + sums.column(0), sums.own_columns // 2
            self._load_across(
                b, step, first, pairs, lambda j, n: [self.b[slot, 2 * j + h, n] for h in range(2)]
            )

    @staticmethod
    def _load_across(
        tile: SharedTile, step: int, first: Expr, count: int, registers: Callable[[Expr, int], list[Expr]]
    ) -> None:
        """From a tile with a row for each K, in which the thread's own elements are 8 apart."""
        for n in range(4):
            k = 4 * step + n
            with unrolled(count) as i:
                do(load_shared_floats(registers(i, n), tile.address(k % 8, first * 4, k // 8 * 8, i * 32)))

    def multiply(self, slot: int) -> None:
        with unrolled(4) as n, self.sums.each() as (i, j):
            assign(self.sums[i, j], self.a[slot, i, n] * self.b[slot, j, n] + self.sums[i, j])
