"""Which thread holds which element of a tile.

A position along an axis is a sum of digits. Each digit comes of a register's number, of the lane or of the
warp. Threads that differ only in what no digit reads hold copies.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.errors import OperandError
from tirx_cuda.tile.block import GROUP_WARPS, Block
from tirx_cuda.tile.language import Expr

Source = Literal["register", "lane", "warp"]

SLAB_ROWS = 16  # of one `mma`


@dataclass(frozen=True)
class Digit:
    """`source // divisor % count * stride`. Registers count through their digits in order."""

    source: Source
    count: int
    stride: int
    divisor: int = 1

    def of(self, block: Block) -> Expr:
        """Its value in this thread, before the stride."""
        number, limit = (block.lane, WARP_SIZE) if self.source == "lane" else (block.warp, block.warps)
        quotient = number // self.divisor
        return quotient if self.divisor * self.count == limit else quotient % self.count


@dataclass(frozen=True)
class Axis:
    digits: tuple[Digit, ...] = ()  # least significant first

    @staticmethod
    def of(*counts: tuple[Source, int] | tuple[Source, int, int]) -> Axis:
        """From each digit's source, count and perhaps divisor."""
        digits, stride = [], 1
        for source, count, *divisor in counts:
            digits += [Digit(source, count, stride, *divisor)] * (count > 1)
            stride *= count
        return Axis(tuple(digits))

    def select(self, *sources: Source) -> list[Digit]:
        return [digit for digit in self.digits if digit.source in sources]

    @property
    def size(self) -> int:
        return math.prod(digit.count for digit in self.digits)

    @property
    def own(self) -> int:
        """How many of its positions one thread holds."""
        return math.prod(digit.count for digit in self.select("register"))

    @property
    def vector(self) -> int:
        """How many of those are neighbours."""
        return self.digits[0].count if self.digits and self.digits[0].source == "register" else 1

    def offset(self, number: Expr) -> Expr:
        """From a thread's first position to its own of this number. It is a constant once loops unroll."""
        total, digits = 0, self.select("register")
        for digit in digits:
            total += (number if digit is digits[-1] else number % digit.count) * digit.stride
            number //= digit.count
        return total

    def start(self, block: Block, *sources: Source) -> Expr:
        """A thread's first position; or the part of that which comes of these sources."""
        return sum(digit.of(block) * digit.stride for digit in self.select(*sources or ("warp", "lane")))

    def __str__(self) -> str:
        return " x ".join(f"{digit.count} {digit.source}s" for digit in reversed(self.digits)) or "1"


SINGLE = Axis()  # every thread holds its one position
SLAB = Axis.of(("lane", 8, 4), ("register", 2))  # one warp's 16 rows of tensor cores' sums


def fragment_columns(count: int, across: int = 1) -> Axis:
    return Axis.of(("register", 2), ("lane", 4), ("register", count // 8 // across), ("warp", across))


def fragment_rows(block: Block, count: int) -> Axis:
    slab: list[tuple[Source, int, int]] = [("lane", 8, 4), ("register", 2, 1)]
    down = block.warps // block.across
    if block.instruction == "mma":
        return Axis.of(*slab, ("register", count // SLAB_ROWS // down), ("warp", down, block.across))
    if block.instruction == "wgmma" or count == 64:
        return Axis.of(*slab, ("warp", down), ("register", count // SLAB_ROWS // down))
    # A warp reaches 32 lanes of tensor memory, which it shares with one of the other warpgroup.
    half: tuple[Source, int, int] = ("warp", 2, GROUP_WARPS) if block.groups == 2 else ("register", 2, 1)
    return Axis.of(*slab, half, ("warp", GROUP_WARPS), ("register", count // 128))


def fragment_height(block: Block) -> int:
    """The fewest rows of a tile that tensor cores can hold."""
    return (
        128
        if block.instruction == "tcgen05" and not block.has_multiplier
        else SLAB_ROWS * block.warps // block.across
    )


def fragments(block: Block, rows: int, columns: int) -> tuple[Axis, Axis]:
    """As the block's tensor cores hold their sums."""
    height, width = fragment_height(block), 16 * block.across
    height = 128 if block.instruction == "tcgen05" and rows > 64 else height
    if rows % height or (columns % width and columns > 1):
        raise OperandError(
            f"with {block.warps} warps and {block.instruction}, tensor cores hold a multiple of {height} "
            f"rows and of {width} columns, not {rows} x {columns}"
        )
    return fragment_rows(block, rows), fragment_columns(columns, block.across) if columns > 1 else SINGLE


def layout_for(block: Block, rows: int, columns: int) -> tuple[Axis, Axis]:
    """That of tensor cores if the rows suit them. Otherwise the threads of a row hold it in vectors."""
    if rows % fragment_height(block) == 0:
        return fragments(block, rows, columns)
    down = math.gcd(rows, block.warps)
    across = block.warps // down
    row_axis = Axis.of(("warp", down, across), ("register", rows // down))
    if columns == 1:
        return row_axis, SINGLE
    if columns % (WARP_SIZE * across):
        raise OperandError(
            f"{block.warps} warps hold {rows} rows of a multiple of {WARP_SIZE * across} columns, not of "
            f"{columns}; round it up, since loads and stores mind a tensor's edges"
        )
    vector = math.gcd(8, each := columns // (WARP_SIZE * across))
    return row_axis, Axis.of(
        ("register", vector), ("lane", WARP_SIZE), ("warp", across), ("register", each // vector)
    )
