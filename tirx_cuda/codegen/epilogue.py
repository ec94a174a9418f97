"""A loop between a GEMM's sums and their store.

It takes a panel of 16 rows and up to 128 bytes of the result at a time: enough for many of its loads to be in
flight together, and few enough for their registers.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from tirx_cuda.codegen.casts import cast
from tirx_cuda.codegen.cuda import CudaArithmetic
from tirx_cuda.codegen.frame import Frame
from tirx_cuda.codegen.partials import Held, Line, store_partial
from tirx_cuda.codegen.scope import Scope
from tirx_cuda.plan.loop import COLUMN, ROW, Loop, Store
from tirx_cuda.tile.language import Expr, assign, keep, unrolled, when
from tirx_cuda.tile.panels import Corner
from tirx_cuda.tile.reduction import Reduction
from tirx_cuda.tile.registers import Tile
from tirx_cuda.tile.strips import Spread, Strip


class Epilogue(NamedTuple):
    """The loop's rows are those of every product in the batch."""

    loop: Loop
    handed_over: Store | None  # the store that the GEMM makes, as its `out`
    grain: int  # a power of two: so many columns, from a multiple of it, need only one test against N


class _LineScope(Scope):
    bypasses_l1 = False  # four lanes read half a sector of halves, and their next load reads the rest


class Finisher:
    """Emits an epilogue for a product of `m` x `n`. Making one declares the loop's parameters."""

    def __init__(self, epilogue: Epilogue, m: Expr, n: Expr) -> None:
        self.loop, self.handed_over, self._grain = epilogue
        self.frame = Frame.declared(self.loop, [self.handed_over.access.buffer] if self.handed_over else [])
        self.arithmetic, self.m, self.n = CudaArithmetic(self.loop), m, n

    def panel(self, sums: Tile, corner: Corner) -> Tile:
        """What to store of one warp's panel. With a grain of 1, a row is two lines: even and odd columns."""
        (batch, row, column), width, last = corner, sums.shape[1], self.handed_over
        is_integer = last and self.loop.buffers[last.access.buffer].dtype == "int32"
        result, lanes = (
            Tile(sums.rows, sums.columns, "int32" if is_integer else "float32"),
            min(self._grain, 2),
        )
        spread, count = (
            Spread(8 // lanes, lanes, width // 8),
            width if self._grain >= width else self.n - column,
        )
        places = [(i, odd) for i in range(2) for odd in range(2 // lanes)]

        def line(i: int, odd: int) -> Line:
            strip = Strip(spread, sums.block.lane % 4 * (2 // lanes) + odd, column, count)
            return Line(
                batch, row + sums.row(i), strip, lambda chunk, lane: sums.held[i, odd + chunk * 2 + lane]
            )

        for (i, odd), value in zip(places, self.finish([line(*place) for place in places]), strict=False):
            with unrolled(spread.chunks) as chunk, unrolled(spread.vector) as lane:
                assign(result.held[i, odd + chunk * 2 + lane], value(chunk, lane))
        return result

    def finish(self, lines: Sequence[Line]) -> list[Held]:
        """What to store for each line, if anything. The second half of them lie 8 rows below the first."""
        loop, last = self.loop, self.handed_over
        scopes = [self._scope(line) for line in lines]
        wanted = [number for number, varies in enumerate(loop.by_column) if varies]
        half = -(-len(lines) // 2)
        for upper in scopes[:half]:  # such as a bias, which the row below shares
            upper.compute([number for number in wanted if not loop.by_row[number]])
        for upper, lower in zip(scopes, scopes[half:], strict=False):
            lower.held |= {number: held for number, held in upper.held.items() if not loop.by_row[number]}
        for scope in scopes:  # every line's loads are in flight before any arithmetic waits for one
            scope.compute([n for n in wanted if loop.steps[n].op == "load" and not loop.steps[n].needs])
        for line, scope in zip(lines, scopes, strict=True):
            scope.compute(wanted)
            if stores := [store for store in loop.stores if store != last and not store.partial]:
                with when(line.row < self.m):
                    for store in stores:
                        scope.store(store)
        for store in loop.stores:
            if store.partial:
                (op, axis), buffer = store.partial, store.access.buffer
                terms = [
                    line._replace(sums=functools.partial(scope.value, store.value))
                    for line, scope in zip(lines, scopes, strict=True)
                ]
                reduction = Reduction(op, loop.buffers[buffer].dtype)
                store_partial(self.frame.buffers[buffer], reduction, axis, terms, self.m, self.n)
        return [functools.partial(scope.value, scope.unrounded(last)) for scope in scopes if last]

    def _scope(self, line: Line) -> Scope:
        """It holds the sums, and whatever is the same all along the row."""
        frame, loop = self.frame, self.loop
        # Past the last row it reads that row again, so that no load needs a predicate.
        first = cast(frame.index_type, line.batch) * cast(frame.index_type, self.m)
        fixed = {ROW: keep("line", first + tirx.min(line.row, self.m - 1))}
        row = _LineScope(frame, self.arithmetic, Strip.single(), fixed)
        row.compute(loop.shared)
        scope = _LineScope(frame, self.arithmetic, line.strip, fixed, COLUMN, outer=row)
        for number, step in enumerate(loop.steps):
            if step.op == "accum":
                scope.held[number] = scope.allocate(number)
                with scope.each() as place:
                    assign(scope.value(number, *place), line.sums(*place))
        return scope
