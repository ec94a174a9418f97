"""The order in which blocks take the tiles of a matrix."""

from collections.abc import Sequence

from tvm.tirx.script import builder as T

from tirx_cuda.errors import OperandError
from tirx_cuda.tile.language import Expr, as_it_is_now, divide, keep
from tirx_cuda.tile.tracing import static_shape
from tirx_cuda.tvm_compat.parsing.objects import KernelObject

_GROUP_ROWS = 2048  # of A that one sweep along N reuses from L2


class Schedule(KernelObject):
    """Numbers the `count` tiles of a result of `shape`, which is (rows, columns) or (batch, rows, columns).

    Tiles go down a group of rows before they move across, so those that run at one time form a square and
    share their inputs in L2. A persistent block takes `range(its number, count, blocks)`.
    """

    def __init__(self, shape: Sequence[Expr], tile: Sequence[int]) -> None:
        if len(shape) not in (2, 3):
            raise OperandError(f"a schedule's shape has 2 or 3 sizes, not {len(shape)}")
        self._tile, self._has_batch = static_shape(tile), len(shape) == 3
        sizes = [T.int32(size) if isinstance(size, int) else as_it_is_now(size) for size in shape]
        self._down, self._across = (
            divide(n + (m - 1), m)[0] for n, m in zip(sizes[-2:], self._tile, strict=True)
        )
        self.count = (sizes[0] if self._has_batch else 1) * self._down * self._across

    def corner(self, number: Expr) -> tuple[Expr, ...]:
        """A tile's first element."""
        height, batch = max(1, _GROUP_ROWS // self._tile[0]), []
        if self._has_batch:
            *batch, number = (keep("tile", part) for part in divide(number, self._down * self._across))
        group, within = (keep("group", part) for part in divide(number, height * self._across))
        across, down = divide(within, T.min(self._down - group * height, height))
        return (
            *batch,
            keep("row", (group * height + down) * self._tile[0]),
            keep("column", across * self._tile[1]),
        )
