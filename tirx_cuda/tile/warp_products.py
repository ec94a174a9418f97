"""A warp's own product, in steps along K. Each step's operands load into one of two slots of registers."""

from collections.abc import Callable

from tirx_cuda.arch import CHUNK
from tirx_cuda.intrinsics.mma import load_shared_floats, mma, mma_int8, round_tf32
from tirx_cuda.tile.language import Expr, assign, do, registers, unrolled
from tirx_cuda.tile.registers import Tile
from tirx_cuda.tile.shared import STEP, SharedTile


def a_fragment(a: Tile, slab: Expr, step: Expr) -> list[Expr]:
    """The registers of 16 rows of halves, for one step."""
    return [a.held[slab * 2 + n % 2, step * 2 + n // 2] for n in range(4)]


def sum_fragment(sums: Tile, slab: Expr, across: Expr) -> list[Expr]:
    """The registers of 16 rows and 8 columns."""
    return [sums.held[slab * 2 + n // 2, across * 2 + n % 2] for n in range(4)]


class TensorCores:
    step_bytes = STEP

    def __init__(self, sums: Tile, kinds: tuple[str, str], slots: int = 2) -> None:
        self.sums, self.kinds = sums, kinds
        self.counts = (sums.rows.own // 2, sums.columns.own // 4)
        self.a, self.b = (
            registers(name, (slots, count, 4), "uint32")
            for name, count in zip("ab", self.counts, strict=True)
        )

    def load(self, slot: int, a: SharedTile | Tile, b: SharedTile, step: Expr) -> None:
        sums = self.sums
        row, column = sums.rows.start(sums.block, "warp"), sums.columns.start(sums.block, "warp")
        with unrolled(self.counts[0]) as i:
            words = [self.a[slot, i, n] for n in range(4)]
            if isinstance(a, SharedTile):
                a.load_fragment(words, "a", row, sums.rows.offset(2 * i), step)
            else:
                for word, value in zip(words, a_fragment(a, i, step), strict=True):
                    assign(word, value)
        with unrolled(self.counts[1]) as j:
            b.load_fragment([self.b[slot, j, n] for n in range(4)], "b", column, j * 16, step)

    def multiply(self, slot: int) -> None:
        for held, count in zip((self.a, self.b), self.counts, strict=True) if "tf32" in self.kinds else ():
            with unrolled(count) as i, unrolled(4) as n:
                assign(held[slot, i, n], round_tf32(held[slot, i, n]))
        with unrolled(self.counts[0]) as i, unrolled(2 * self.counts[1]) as j:
            a = [self.a[slot, i, n] for n in range(4)]
            b = [self.b[slot, j // 2, j % 2 * 2 + n] for n in range(2)]
            sums = sum_fragment(self.sums, i, j)
            do(mma_int8(sums, a, b) if "s8" in self.kinds else mma(sums, a, b, *self.kinds))


class Float32Units:
    """True float32. A thread computes the same sums that it would hold for tensor cores."""

    step_bytes = CHUNK

    def __init__(self, sums: Tile, kinds: tuple[str, str], slots: int = 2) -> None:
        self.sums = sums
        self.a = registers("a", (slots, sums.rows.own, 4), "float32")
        self.b = registers("b", (slots, sums.columns.own, 4), "float32")

    def load(self, slot: int, a: SharedTile | Tile, b: SharedTile, step: Expr) -> None:
        assert isinstance(a, SharedTile)
        sums, rows, columns = self.sums, self.sums.rows, self.sums.columns
        if a.is_k_major("a"):
            with unrolled(rows.own) as i:
                address = a.address(sums.row(0), 0, rows.offset(i), step * CHUNK)
                do(load_shared_floats([self.a[slot, i, n] for n in range(4)], address))
        else:
            self._load_across(a, step, sums.row(0), rows.own, rows.offset, lambda i, n: [self.a[slot, i, n]])
        if b.is_k_major("b"):
            with unrolled(columns.own) as j:
                address = b.address(sums.column(j % 2), 0, j // 2 * 8, step * CHUNK)
                do(load_shared_floats([self.b[slot, j, n] for n in range(4)], address))
        else:
            self._load_across(
                *(b, step, sums.column(0), columns.own // 2),
                lambda j: j * 8,
                lambda j, n: [self.b[slot, 2 * j + h, n] for h in range(2)],
            )

    @staticmethod
    def _load_across(
        tile: SharedTile,
        step: Expr,
        first: Expr,
        count: int,
        offset: Callable[[Expr], Expr],
        into: Callable[[Expr, int], list[Expr]],
    ) -> None:
        """From a tile with a row for each K."""
        for n in range(4):
            k = 4 * step + n
            with unrolled(count) as i:
                do(load_shared_floats(into(i, n), tile.address(k % 8, first * 4, k // 8 * 8, offset(i) * 4)))

    def multiply(self, slot: int) -> None:
        sums = self.sums.held
        with unrolled(4) as n, self.sums.each() as (i, j):
            assign(sums[i, j], self.a[slot, i, n] * self.b[slot, j, n] + sums[i, j])


def warp_product(sums: Tile, kinds: tuple[str, str], slots: int = 2) -> TensorCores | Float32Units:
    return (Float32Units if kinds[0] == "f32" else TensorCores)(sums, kinds, slots)
