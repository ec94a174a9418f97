"""Scales that change along K: applied as each step's products are added on, or by tensor cores."""

import math

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.intrinsics.copies import cp_async_word
from tirx_cuda.kernels.matmul.spec import GemmSpec, Operand, Parameters, Scales
from tirx_cuda.kernels.matmul.work import Work
from tirx_cuda.tile.block import GROUP_WARPS
from tirx_cuda.tile.language import Expr, assign, ceil_div, divide, do, keep, unrolled, wide
from tirx_cuda.tile.layouts import SINGLE, Axis, fragments
from tirx_cuda.tile.tensor_memory import LANES, SCALE_BYTES
from tirx_cuda.tile.tensors import PANEL


def _scales_of(operand: Operand) -> Scales:
    assert operand.side.scales
    return operand.side.scales


class _Factors:
    """A thread's scales for some rows or columns of a tile. They load one step ahead."""

    def __init__(
        self, operand: Operand, first: Expr, axes: tuple[Axis, Axis], group: Expr, block_k: int
    ) -> None:
        """The scales of each group's matrix follow those of the one before."""
        scales, self._tensor = _scales_of(operand), operand.scales
        is_one = scales.extent % (axes[0].size * axes[1].size) == 0
        axes, self._steps = (SINGLE, SINGLE) if is_one else axes, scales.depth // block_k
        self._strides = [T.Cast("int32", stride) for stride in self._tensor.strides]
        self._starts, self.now, self._next = (
            tile.Tile(*axes, dtype) for dtype in ("int32", *["float32"] * 2)
        )

        def start(i: Expr, j: Expr) -> Expr:
            own = divide(first + self.now.row(i) + self.now.column(j), scales.extent)[0]
            own += group * ceil_div(operand.extent, scales.extent)
            return T.min(own, self._tensor.shape[0] - 1) * self._strides[0]

        self._starts.set(start)

    def load(self, step: Expr) -> None:
        k = keep("k", T.min(divide(step, self._steps)[0], self._tensor.shape[1] - 1) * self._strides[1])
        self._next.set(lambda i, j: self._tensor.memory()[wide(self._starts.element(i, j) + k)])

    def advance(self, step: Expr) -> None:
        self.now.assign(self._next)
        self.load(step + 1)


class Promotion:
    """A tile's float32 sums. Each step's products come in `parts`, which leaves registers for both."""

    def __init__(self, spec: GemmSpec, p: Parameters, work: Work, width: int) -> None:
        (_, row, column), block, config = work.corner, tile.Block.current(), spec.config
        self.parts, (rows, columns) = config.block_n // width, fragments(block, config.block_m, width)
        self.sums = tile.Tile(*fragments(block, config.block_m, config.block_n), "float32")
        self.sums.assign(0)
        sides = [(p.left, row, (rows, SINGLE))]
        sides += [(p.right, column + part * width, (SINGLE, columns)) for part in range(self.parts)]
        self._factors = {
            number: _Factors(*side, work.batch if spec.most_groups and side[0] is p.b else 0, spec.block_k)
            for number, side in enumerate(sides)
            if side[0].side.scales
        }
        for factors in self._factors.values():
            factors.load(work.first)

    @staticmethod
    def width(spec: GemmSpec) -> int:
        """Of a part."""
        return math.gcd(spec.config.block_n, 128) if spec.config.template == "wgmma" else spec.config.block_n

    def begin(self, step: Expr) -> None:
        for factors in self._factors.values():
            factors.advance(step)

    def add(self, part: int, products: tile.Tile) -> None:
        values, first, sums = products.read(), part * products.columns.own, self.sums.held
        sides = [self._factors[number].now for number in (0, 1 + part) if number in self._factors]
        with values.each() as (i, j):
            factor = math.prod((side.element(i, j) for side in sides), start=T.float32(1))
            assign(sums[i, first + j], values.held[i, j] * factor + sums[i, first + j])


def slot_for_scales(spec: GemmSpec) -> tile.Slot:
    """A stage's, for `TensorTile.scaled_mma`."""
    size = _words(spec) * (1 + -(-spec.config.block_n // LANES)) * SCALE_BYTES
    return tile.Slot((-(-size // (8 * PANEL)) * 8, PANEL), "uint8")


def copy_scales(spec: GemmSpec, p: Parameters, work: Work, step: Expr, into: tile.SharedTile) -> None:
    """In a warpgroup of loaders. Each tensor's rows are whole words."""
    (_, row, column), thread, words = work.corner, tile.Block.current().thread, _words(spec)
    parts = [(p.left, row), *((p.right, column + first) for first in range(0, spec.config.block_n, LANES))]
    for number, (operand, first) in enumerate(parts):
        own, (rows, columns) = (
            first + thread % GROUP_WARPS * WARP_SIZE + thread // GROUP_WARPS,
            operand.scales.shape,
        )
        with unrolled(words) as word:
            k, address = (step * words + word) * 4, into.base + (word * len(parts) + number) * SCALE_BYTES
            source = T.address_of(operand.scales[own, k])
            do(cp_async_word(address + 4 * thread, source, tirx.any(own >= rows, k >= columns)))


def _words(spec: GemmSpec) -> int:
    """Of scales, in one row of a stage."""
    assert spec.a.scales
    return PANEL * (2 if spec.a.kind == "e2m1" else 1) // spec.a.scales.depth // 4
