"""The order in which blocks take the tiles of a matrix, or of groups of its rows."""

from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics.warp import warp_max, warp_scan, warp_sum
from tirx_cuda.tile.block import Block
from tirx_cuda.tile.language import (
    Expr,
    as_it_is_now,
    assign,
    ceil_div,
    divide,
    do,
    keep,
    loop,
    variable,
    when,
)
from tirx_cuda.tile.tracing import is_in_device_code, static_shape
from tirx_cuda.tvm_compat.parsing.objects import KernelObject

_GROUP_ROWS = 2048  # of A that one sweep along N reuses from L2


class Divisor:
    """A positive int32. If the host makes it, dividing by it takes a thread two multiplications."""

    def __init__(self, value: Expr) -> None:
        self.value, self._reciprocal = value, None
        if not (isinstance(value, int | tirx.IntImm) or is_in_device_code()):
            self.value = T.Bind(value)
            wide = T.Cast("uint64", T.max(self.value, 1))
            self._reciprocal = T.Bind(tirx.truncdiv(T.uint64(2**63 - 1), wide) + T.uint64(1))

    def divide(self, number: Expr) -> tuple[Expr, Expr]:
        """Quotient and remainder of an int32 that is not negative. The reciprocal's error never shows."""
        number = keep("number", number)
        if self._reciprocal is None:
            quotient = divide(number, self.value)[0]
        else:
            twice = T.Cast("uint64", T.Cast("uint32", number) << T.uint32(1))
            quotient = T.Cast("int32", T.call_extern("uint64", "__umul64hi", self._reciprocal, twice))
        quotient = keep("quotient", quotient)
        return quotient, keep("remainder", number - quotient * self.value)


class Schedule(KernelObject):
    """Numbers the `count` tiles of a result of `shape`, which is (rows, columns) or (batch, rows, columns).

    Tiles go down a group of rows before they move across, so those that run at one time form a square and
    share their inputs in L2. A persistent block takes `range(its number, count, blocks)`. If it is made
    before `T.device_entry()`, its threads divide by nothing.

    height: of a group, in tiles.
    """

    def __init__(self, shape: Sequence[Expr], tile: Sequence[int], height: Expr = None) -> None:
        if len(shape) not in (2, 3):
            raise OperandError(f"a schedule's shape has 2 or 3 sizes, not {len(shape)}")
        self._tile = static_shape(tile)
        self._height = height = max(1, _GROUP_ROWS // self._tile[0]) if height is None else height
        sizes = [T.int32(size) if isinstance(size, int) else as_it_is_now(size) for size in shape]
        self._down, across = map(ceil_div, sizes[-2:], self._tile)
        self.count = (sizes[0] if len(shape) == 3 else 1) * self._down * across
        self._matrix = Divisor(self._down * across) if len(shape) == 3 else None
        self._group, self._whole, self._last = map(
            Divisor, (height * across, height, T.max(self._down % height, 1))
        )

    def corner(self, number: Expr) -> tuple[Expr, ...]:
        """A tile's first element."""
        *batch, number = self._matrix.divide(number) if self._matrix else (number,)
        group, within = self._group.divide(number)
        is_whole, parts = (
            (group + 1) * self._height <= self._down,
            (x.divide(within) for x in (self._whole, self._last)),
        )
        across, down = (T.Select(is_whole, *pair) for pair in zip(*parts, strict=True))
        return (
            *batch,
            keep("row", (group * self._height + down) * self._tile[0]),
            keep("column", across * self._tile[1]),
        )


class Groups(KernelObject):
    """Cuts groups of neighbouring rows into `count` tiles of `height` rows. It stands before a block's roles.

    end: from a group's number to its end row. One that is out of order or past `rows` is moved into place.
    most: a constant, at least `groups`. The rows after the last group are one more, whose number is `groups`.
    """

    def __init__(self, end: Callable[[Expr], Expr], groups: Expr, most: int, rows: Expr, height: int) -> None:
        block, self._groups, self._most, self._height = Block.current(), groups, most, height
        # For each group, its first row and its first tile; and those of two more.
        self._rows, self._tiles = (block.alloc((most + 2,), "int32") for _ in range(2))
        with when(block.warp == 0):
            row, tile = variable("row", 0), variable("tile", 0)
            with loop(0, groups + 2, WARP_SIZE) as first:
                own = first + block.lane
                given = keep("given", T.if_then_else(own < groups, T.min(end(own), rows), rows))
                start = keep("start", T.max(row, warp_scan(given, "max", exclusive=True)))
                count = keep("count", ceil_div(T.max(given, start) - start, height))
                before = keep("before", tile + warp_scan(count, exclusive=True))
                with when(own < groups + 2):
                    assign(self._rows[own], start)
                    assign(self._tiles[own], before)
                assign(row, T.max(row, warp_max(given)))
                assign(tile, tile + warp_sum(count))
        do(T.cuda.cta_sync())
        self.count = keep("count", self._tiles[groups + 1])

    def locate(self, number: Expr) -> tuple[Expr, Expr, Expr]:
        """A tile's group, its first row, and its group's end."""
        group = variable("group", 0)
        for bit in reversed(range(self._most.bit_length())):
            later = keep("later", T.min(group + (1 << bit), self._groups))
            assign(group, T.Select(self._tiles[later] <= number, later, group))
        row = keep("row", self._rows[group] + (number - self._tiles[group]) * self._height)
        return group, row, keep("end", self._rows[group + 1])
