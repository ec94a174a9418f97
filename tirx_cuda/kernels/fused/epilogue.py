"""A loop in the GEMM's slot."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tvm import tirx

from tirx_cuda.arch import Arch
from tirx_cuda.kernels import replay, tuning
from tirx_cuda.kernels.fused.casts import cast
from tirx_cuda.kernels.fused.cuda import CudaArithmetic
from tirx_cuda.kernels.fused.frame import Frame
from tirx_cuda.kernels.fused.partials import store_partial
from tirx_cuda.kernels.fused.scope import Scope
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.kernels.matmul.product import Product
from tirx_cuda.kernels.matmul.slot import Finish, Held, Strip
from tirx_cuda.kernels.parts.language import Expr, assign, keep, when
from tirx_cuda.kernels.parts.reduction import Reduction
from tirx_cuda.kernels.parts.sums import PANEL_COLUMNS, STORED_DTYPES
from tirx_cuda.kernels.parts.tile import Tile
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import COLUMN, ROW, Loop, Store


class _StripScope(Scope):
    bypasses_l1 = False  # four lanes read half a sector of halves, and their next load reads the rest


@dataclass(frozen=True)
class LoopSlot:
    """The loop's rows are those of every product in the batch."""

    loop: Loop
    handed_over: Store | None  # the store that the GEMM makes, as its `out`
    grain: int

    def declare(self, m: Expr, n: Expr) -> Finish:
        without = self.handed_over.access.buffer if self.handed_over else None
        return _Panel(Frame.declared(self.loop, without), self.handed_over, m, n).finish


class _Panel:
    def __init__(self, frame: Frame, handed_over: Store | None, m: Expr, n: Expr) -> None:
        self.frame, self.loop, self.handed_over, self.m, self.n = frame, frame.loop, handed_over, m, n
        self.arithmetic = CudaArithmetic(self.loop)

    def finish(self, strips: Sequence[Strip]) -> list[Held]:
        loop, last = self.loop, self.handed_over
        scopes = [self._scope(strip) for strip in strips]
        wanted = [number for number, varies in enumerate(loop.by_column) if varies]
        half = -(-len(strips) // 2)
        for upper in scopes[:half]:  # such as a bias, which the row below shares
            upper.compute([number for number in wanted if not loop.by_row[number]])
        for upper, lower in zip(scopes, scopes[half:], strict=False):
            lower.held |= {number: held for number, held in upper.held.items() if not loop.by_row[number]}
        for scope in scopes:  # every strip's loads are in flight before any arithmetic waits for one
            scope.compute([n for n in wanted if loop.steps[n].op == "load" and not loop.steps[n].needs])
        for strip, scope in zip(strips, scopes, strict=True):
            scope.compute(wanted)
            if stores := [store for store in loop.stores if store != last and not store.partial]:
                with when(strip.row < self.m):
                    for store in stores:
                        scope.store(store)
        for store in loop.stores:
            if store.partial:
                (op, axis), buffer = store.partial, store.access.buffer
                terms = [
                    strip._replace(sums=functools.partial(scope.value, store.value))
                    for strip, scope in zip(strips, scopes, strict=True)
                ]
                reduction = Reduction(op, loop.buffers[buffer].dtype)
                store_partial(self.frame.buffers[buffer], reduction, axis, terms, self.m, self.n)
        return [functools.partial(scope.value, scope.unrounded(last)) for scope in scopes if last]

    def _scope(self, strip: Strip) -> Scope:
        """It holds the sums, and whatever is the same all along the row."""
        frame, loop = self.frame, self.loop
        # Past the last row it reads that row again, so that no load needs a predicate.
        first = cast(frame.index_type, strip.batch) * cast(frame.index_type, self.m)
        fixed = {ROW: keep("line", first + tirx.min(strip.row, self.m - 1))}
        row = _StripScope(frame, self.arithmetic, Tile.single(), fixed)
        row.compute(loop.shared)
        scope = _StripScope(frame, self.arithmetic, strip.tile, fixed, COLUMN, outer=row)
        for number, step in enumerate(loop.steps):
            if step.op == "accum":
                scope.held[number] = scope.allocate(number)
                with scope.each() as place:
                    assign(scope.value(number, *place), strip.sums(*place))
        return scope


@replay.replayed
def multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    loop: Loop,
    arch: Arch,
    *args: Any,
    tf32: bool = False,
    config: GemmConfig | None = None,
) -> torch.Tensor:
    """Run a loop on the sums of [batch, m, k] times [batch, k, n]. `args` are the loop's."""
    n, has_partials = b.shape[2], any(store.partial for store in loop.stores)
    if has_partials:  # a part must not span two products, as it could if they became one
        product = Product(a, b.mT, len(a), [], tf32, arch)
    else:
        product = Product.of(a, b, (*a.shape[:2], n), [], tf32, arch)
    problem, last = product.problem(), _plain_store(loop, n)
    shape, sums = (problem.batch, problem.m, n), torch.float32 if a.is_floating_point() else torch.int32
    if config is None:  # it is tuned as a plain product, which needs somewhere else to write
        trial = a.new_empty(shape if tuning.is_tuning() else 0, dtype=sums)
        config = tuning.choose(product.task(problem, trial))
        config = dataclasses.replace(config, splits=1) if has_partials else config
    if loop.grain > 1:  # the pass that adds up a split K has one column in each thread
        config = dataclasses.replace(config, splits=1)
    if not (last and loop.only_stores_accum):
        others = [arg for place, arg in enumerate(args) if not last or place != last.access.buffer]
        product = dataclasses.replace(
            product, fused=(LoopSlot(loop, last, math.gcd(n, PANEL_COLUMNS)), others)
        )
    product.launch(config, args[last.access.buffer].view(shape) if last else None)
    return a  # a replay needs some tensor to return


def _plain_store(loop: Loop, n: int) -> Store | None:
    """A store of a whole matrix in order, if the GEMM can make one. Halves first: TMA can take those."""
    in_order = Index.variable(ROW) * n + Index.variable(COLUMN) * (n > 1)
    plain = {loop.buffers[s.access.buffer].dtype: s for s in loop.stores if s.access.element == in_order}
    return next((plain[dtype] for dtype in STORED_DTYPES if dtype in plain), None)
