"""Which tiles a block of the warp-specialised GEMM takes, and which steps along K."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.kernels.matmul.spec import GemmSpec, Parameters
from tirx_cuda.tile.language import Expr, ceil_div, divide, flat_parameter, integers, keep, loop
from tirx_cuda.tile.panels import Corner
from tirx_cuda.tile.schedule import Divisor


class Work(NamedTuple):
    """One block's tile. Rows and columns are those of tensor cores."""

    batch: Expr  # of the operands; or the group
    corner: Corner  # in `out`
    first: Expr  # step
    end: Expr
    exists: Expr  # a team may have one turn more than it has tiles
    rows: Expr  # of the result, up to the end of its group


class Tiles:
    """Made on the host, where it declares the last parameters. Blocks are persistent, unless they share K."""

    def __init__(self, spec: GemmSpec, p: Parameters) -> None:
        self._spec, self._p, config = spec, p, spec.config
        (at_once,), self._steps = integers("clusters"), ceil_div(p.k, spec.block_k)
        if spec.most_groups:
            self._ends = flat_parameter("ends", "int32")
            count = (ceil_div(p.m, p.tile[0]) + p.b.tensor.shape[0]) * ceil_div(p.n, p.tile[1])  # at most
        else:
            self._schedule = tile.Schedule((p.batches, p.m, p.n), p.tile)
            count = self._count = T.Bind(self._schedule.count)
        self._split = None
        if config.template == "mma" and not spec.most_groups:  # `out` has a matrix for each split
            self._split, (self._span,) = Divisor(count), integers("span")
            count = self._count = T.Bind(count * ceil_div(self._steps, self._span))
        self.clusters = T.Bind(count if config.cluster_splits > 1 else T.min(count, at_once))

    def start(self, number: Expr) -> None:
        """In device code, with the block's number."""
        self._first, p = divide(number, self._spec.config.blocks)[0], self._p
        if self._spec.most_groups:
            groups = p.b.tensor.shape[0]
            rows = p.m if self._spec.zeroes_rest else keep("rows", T.min(self._ends[groups - 1], p.m))
            self._groups = tile.Groups(
                self._ends.__getitem__, groups, self._spec.most_groups, rows, p.tile[0]
            )
            self._schedule = tile.Schedule((self._groups.count * p.tile[0], p.n), p.tile)
            self._count = keep("count", self._schedule.count)

    def __iter__(self) -> Iterator[Work]:
        """Yields once, in a loop over the tiles of this block, or of this team of its consumers."""
        block = tile.Block.current()
        teams, is_once = block.teams if block.role == "consumers" else 1, self._spec.config.cluster_splits > 1
        with (
            nullcontext(self._first)
            if is_once
            else loop(self._first, self._count, teams * self.clusters) as number
        ):
            yield self._locate(keep("number", number + block.team * self.clusters) if teams > 1 else number)

    def _locate(self, number: Expr) -> Work:
        config, p, rank = self._spec.config, self._p, tile.Block.current().rank
        exists, rows, split, first, end = number < self._count, p.m, 0, 0, self._steps
        if self._split:
            split, number = self._split.divide(number)
            first, end = split * self._span, T.min(end, (split + 1) * self._span)
        elif config.splits > 1:
            own = rank // (config.cluster * config.cluster_n)
            first, end = (keep("step", divide(n * self._steps, config.splits)[0]) for n in (own, own + 1))
        if self._spec.most_groups:
            row, column = self._schedule.corner(T.min(number, self._count - 1))
            batch, row, rows = self._groups.locate(divide(row, p.tile[0])[0])
            place = 0
        else:
            batch, row, column = self._schedule.corner(number)
            place = split * p.batches + batch
        row, column = (column, row) if config.swap else (row, column)
        row += rank % config.cluster * config.block_m
        column += rank // config.cluster % config.cluster_n * config.block_n
        return Work(
            batch, (place, keep("row", row), keep("column", column)), first, keep("end", end), exists, rows
        )
