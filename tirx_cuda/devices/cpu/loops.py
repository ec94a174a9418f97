"""A loop as a function of a range of rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import cast, scalar
from tirx_cuda.devices.cpu import lanes
from tirx_cuda.devices.cpu.frame import PackedFrame
from tirx_cuda.devices.cpu.functions import FUNCTIONS
from tirx_cuda.devices.cpu.lanes import let, run_of, spread
from tirx_cuda.devices.cpu.passes import Pass, passes_of
from tirx_cuda.devices.cpu.scope import Scope
from tirx_cuda.devices.cpu.strides import WHOLE, usual_stride
from tirx_cuda.devices.cpu.sums import MOST_TERMS, Carry, carrying
from tirx_cuda.graph.build import identity
from tirx_cuda.graph.elements import computed_in, itemsize
from tirx_cuda.graph.rules import REDUCTIONS
from tirx_cuda.plan.loop import COLUMN, ROW, Loop, Step, Store
from tirx_cuda.plan.vectors import VECTOR, Vectors
from tirx_cuda.tile.language import Expr, assign, divide

BLOCK = 1024  # neighbouring rows that go down their columns together

_FEWEST_LANES, _AVX512 = 8, 64
_WIDE = 1024  # columns
_LONG = 64  # steps, from which the longest vectors would run out of registers


def emit(loop: Loop, most_lanes: int, arguments: Any, begin: Expr, end: Expr) -> None:
    """`begin` is a multiple of `most_lanes` if `spans_rows(loop)`."""
    assert not any(store.partial for store in loop.stores), "only a GPU's GEMM has a kernel for that"
    frame = PackedFrame(loop, arguments)
    begin, end = (let(cast(frame.index_type, x)) for x in (begin, end))
    if not spans_rows(loop):
        _along_rows(frame, _lanes(loop, COLUMN, most_lanes), begin, end)
    elif loop.reductions:
        _down_columns(frame, _lanes(loop, ROW, most_lanes), begin, end)
    else:
        for scope in _sweep(frame, ROW, _lanes(loop, ROW, most_lanes), begin, end):
            _store(scope, list(loop.stores))


def spans_rows(loop: Loop) -> bool:
    """Whether a vector holds neighbouring rows."""
    return loop.lanes == ROW and not any(map(loop.stores_by_column, loop.stores))


def _lanes(loop: Loop, along: str, most: int) -> int:
    """The longest vector among those that leave the fewest accesses to go lane by lane."""
    width = loop.width if along == COLUMN and loop.width else 0
    if len(loop.steps) > _LONG or any(itemsize(step.dtype) == 8 for step in loop.steps):
        most //= 2
    elif most == _AVX512 and width >= _WIDE and any(step.op in FUNCTIONS for step in loop.steps):
        most *= 2  # a polynomial is one long chain, and there are registers for more of them
    while width % most > width // (16 if most > 8 else 2):
        most //= 2  # since too many elements would be left over
    # Guards and indices, which lanes had better share.
    uniform = [n for step in loop.steps if step.op == "load" for n in step.needs]

    def irregular(size: int) -> int:
        vectors = Vectors(loop, along, size)
        jumps = sum(usual_stride(vectors.split(x.element), size) not in WHOLE for x in loop.accesses)
        return jumps + sum(vectors.varies[n] for n in uniform)

    shorter = (most >> n for n in range(1, (most // _FEWEST_LANES).bit_length()))
    return min([most, *shorter], key=irregular)


def _sweep(
    frame: PackedFrame,
    along: str,
    size: int,
    begin: Expr | int,
    end: Expr | int,
    fixed: Mapping[str, Expr] | None = None,
    known: Mapping[int, Expr] | None = None,
    carries: Sequence[Carry] = (),
) -> Iterator[Scope]:
    """Enters a loop over the whole vectors, and then one over the elements that are left.

    carries: what the first loop adds to. It must then begin at 0.
    """
    first, last = (x // size if isinstance(x, int) else divide(x, size)[0] for x in (begin, end))
    for count, start, stop in ((size, first, last), (1, last * size, end)):
        if isinstance(stop, int) and start == stop:
            continue
        ends = [tirx.const(x, frame.index_type) if isinstance(x, int) else x for x in (start, stop)]
        with carrying(ends[1], carries) if carries and count > 1 else T.serial(*ends) as vector:
            yield Scope(frame, {**(fixed or {}), VECTOR: vector}, along, count, known)


def _store(scope: Scope, stores: list[Store]) -> None:
    scope.compute(step for store in stores for step in store.needs)
    for store in stores:
        scope.store(store)


class _Total:
    """How a reduction accumulates. A sum or a product of float32 does so in float64, unless it is brief."""

    def __init__(self, frame: PackedFrame, step: Step, is_brief: bool = False) -> None:
        self.arithmetic = frame.arithmetic
        is_long = step.op == "prod" or (step.op == "sum" and not is_brief)
        self.step, self.dtype = step, "float64" if step.dtype == "float32" and is_long else step.dtype
        self.identity = scalar(identity(step.op, step.dtype), self.dtype)

    def combine(self, a: Expr, b: Expr) -> Expr:
        return self.arithmetic.apply(Step(REDUCTIONS[self.step.op], self.dtype), [self.dtype] * 2, [a, b])

    def add(self, total: Expr, scope: Scope) -> Expr:
        return self.combine(total, cast(self.dtype, spread(scope.values[self.step.args[0]], scope.size)))


def _along_rows(frame: PackedFrame, size: int, begin: Expr, end: Expr) -> None:
    loop = frame.loop
    passes = passes_of(loop)
    kept = {
        n: lanes.array(computed_in(loop.steps[n].dtype), loop.width or 0) for x in passes for n in x.keeps
    }
    with T.serial(begin, end) as row:
        own = Scope(frame, {ROW: row})
        own.compute(loop.early)
        for each in passes:
            own.compute(each.shared)
            _pass(own, each, size, kept)
        _store(own, [store for store in loop.stores if not loop.stores_by_column(store)])


def _pass(own: Scope, work: Pass, size: int, kept: Mapping[int, Any]) -> None:
    frame, loop = own.frame, own.loop
    totals = {
        (n, count): _Total(frame, loop.steps[n], is_brief=count > 1)
        for n in work.reductions
        for count in (size, 1)
    }
    sums = {(n, count): let(spread(total.identity, count)) for (n, count), total in totals.items()}
    is_long = not loop.width or loop.width // size > MOST_TERMS
    narrow = [n for n in work.reductions if totals[n, size].dtype != totals[n, 1].dtype]
    carries = {n: Carry.of(sums[n, size]) for n in narrow if is_long}
    width = loop.width or frame.width
    for scope in _sweep(frame, COLUMN, size, 0, width, own.place, own.values, list(carries.values())):
        columns = run_of(scope.first(), scope.size)
        ahead = Scope(frame, {**scope.place, ROW: own.place[ROW] + 1}, COLUMN, scope.size)
        for access in work.prefetches:
            ahead.prefetch(access)
        scope.values |= {n: let(kept[n][columns]) for n in work.recalls}
        scope.compute(work.steps)
        for n in work.keeps:
            T.buffer_store(kept[n], spread(scope.values[n], scope.size), [columns])
        for n in work.reductions:
            assign(sums[n, scope.size], totals[n, scope.size].add(sums[n, scope.size], scope))
        _store(scope, work.stores)
    for n in work.reductions:
        total = totals[n, 1]
        result = carries[n].total if n in carries else lanes.folded(sums[n, size], totals[n, size].combine)
        if size > 1:
            result = total.combine(let(cast(total.dtype, result)), sums[n, 1])
        own.values[n] = let(cast(total.step.dtype, result))


def _down_columns(frame: PackedFrame, size: int, begin: Expr, end: Expr) -> None:
    """A block of rows at a time, so that memory is read in long runs."""
    loop = frame.loop
    totals = {n: _Total(frame, step) for n, step in loop.reductions.items()}
    sums = {n: lanes.array(total.dtype, BLOCK) for n, total in totals.items()}
    with T.serial(divide(end - begin + (BLOCK - 1), BLOCK)[0]) as block:
        start = let(begin + block * BLOCK)
        stop = let(tirx.min(start + BLOCK, end))
        with T.serial(stop - start) as row:
            for n, total in totals.items():
                assign(sums[n][row], total.identity)
        with T.serial(frame.width) as column:
            for scope in _sweep(frame, ROW, size, start, stop, {COLUMN: column}):
                rows = run_of(scope.first() - start, scope.size)
                scope.compute(total.step.args[0] for total in totals.values())
                for n, total in totals.items():
                    T.buffer_store(sums[n], total.add(let(sums[n][rows]), scope), [rows])
        for scope in _sweep(frame, ROW, size, start, stop):
            rows = run_of(scope.first() - start, scope.size)
            scope.values |= {n: let(cast(total.step.dtype, sums[n][rows])) for n, total in totals.items()}
            _store(scope, list(loop.stores))
