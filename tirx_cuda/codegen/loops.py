"""A loop as a kernel of its own: along rows, or across them."""

import functools
import math

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK
from tirx_cuda.codegen.cuda import CudaArithmetic
from tirx_cuda.codegen.frame import Frame
from tirx_cuda.codegen.scope import Scope
from tirx_cuda.graph.elements import itemsize
from tirx_cuda.graph.rules import REDUCTIONS
from tirx_cuda.plan.loop import COLUMN, ROW, Loop, Step
from tirx_cuda.plan.precision import softmaxes
from tirx_cuda.tile.elements import PER_THREAD, element_strips, launch_elements
from tirx_cuda.tile.language import Expr, assign, keep, traced
from tirx_cuda.tile.reduction import Reduction
from tirx_cuda.tile.rows import Row, blocks_for, launch_rows, row_spread
from tirx_cuda.tile.strips import Spread, Strip

_LONG = 48  # steps, from which a thread holds fewer elements of a row
_COSTLY = 32  # additions for each element, from which a thread takes only one vector of them
_ONE_ROW_THREADS = 512


def fused(loop: Loop, name: str | None = None) -> tirx.PrimFunc:
    if loop.lanes == COLUMN:
        return traced(name or "fused_rows", _along_rows, loop)
    return traced(name or "fused_elements", _across_rows, loop)


def _itemsizes(loop: Loop) -> list[int]:
    """Of the tensors whose accesses move along with the loop's lanes."""
    moving = [access for access in loop.accesses if loop.lanes in access.element.variables]
    return [itemsize(loop.buffers[access.buffer].dtype) for access in moving] or [4]


def _vector(loop: Loop) -> int:
    return max(CHUNK // max(min(_itemsizes(loop)), 2), loop.grain)


def _along_rows(loop: Loop) -> None:
    """A group of threads takes each row."""
    frame, arithmetic = Frame.declared(loop), CudaArithmetic(loop)
    blocks = blocks_for(loop.width) if loop.width and loop.reductions else 1
    if loop.width is None:
        spread = Spread(_ONE_ROW_THREADS, _vector(loop), 2)
    else:
        held = 8 if any(itemsize(step.dtype) == 8 and step.op == "load" for step in loop.steps) else 2
        size = max(min(_itemsizes(loop)), held, 4 * (len(loop.steps) > _LONG))
        spread = row_spread(loop.width, math.gcd(_vector(loop), loop.width), size, blocks)
    index, lane, active = launch_rows(spread, frame.rows, blocks)
    row, fixed = Row(spread, loop.width or frame.width, lane, active, blocks), {ROW: index}
    own = Scope(frame, arithmetic, Strip.single(active=active), fixed)

    @functools.cache
    def scope(strip: Strip) -> Scope:
        return Scope(frame, arithmetic, strip, fixed, COLUMN, outer=own)

    def terms(step: int, strip: Strip) -> object:
        scope(strip).compute(loop.cone([step]))
        return scope(strip).registers(step)

    def hold(number: int, value: Expr) -> None:
        own.held[number] = own.allocate(number)
        assign(own.value(number), value)

    # A streamed row finds a softmax's maximum and its sum in one pass.
    online = {} if row.resident else {found.maximum: found for found in softmaxes(loop)}
    for number, step in enumerate(loop.steps):
        if number in online:
            exp = functools.partial(_exp, arithmetic, loop.steps[online[number].powers])
            maximum, total = row.softmax(functools.partial(terms, step.args[0]), exp)
            hold(number, maximum)
            hold(online[number].total, total)
        elif step.op in REDUCTIONS and number not in own.held:
            hold(number, row.reduce(Reduction(step.op, step.dtype), functools.partial(terms, step.args[0])))
        elif not loop.by_column[number]:
            own.compute([number])
    stores = [store for store in loop.stores if loop.stores_by_column(store)]
    for strip in row.strips() if stores else ():
        scope(strip).compute(loop.cone([step for store in stores for step in store.needs]))
        for store in stores:
            scope(strip).store(store)
    is_first = tirx.all(lane == 0, True if active is None else active)
    first = Scope(frame, arithmetic, Strip.single(active=is_first), fixed, outer=own)
    for store in loop.stores:
        if store not in stores:
            first.store(store)


def _exp(arithmetic: CudaArithmetic, step: Step, x: Expr) -> Expr:
    return arithmetic.function(step, [keep("shifted", x)])


def _across_rows(loop: Loop) -> None:
    """Each thread takes a few neighbouring rows, and goes through their columns, if there are any."""
    frame, arithmetic, vector = Frame.declared(loop), CudaArithmetic(loop), _vector(loop)
    reductions = {number: Reduction(step.op, step.dtype) for number, step in loop.reductions.items()}
    inner_stores = [store for store in loop.stores if loop.stores_by_column(store)]
    terms = {number: loop.steps[number].args[0] for number in reductions}
    per_thread = vector if reductions or loop.cost > _COSTLY else min(PER_THREAD, 4 * vector)
    # Few threads may have work, so each keeps many loads in flight if its registers allow.
    is_deep = bool(reductions) and len(loop.loads) == 1 and loop.cost <= _COSTLY
    first, thread = launch_elements(frame.rows, per_thread, is_deep)
    for strip in element_strips(frame.rows - first, thread, vector, per_thread, loop.grain):
        own = Scope(frame, arithmetic, strip, {}, ROW, first)
        own.compute(loop.early)
        for number, reduction in reductions.items():
            own.held[number] = own.allocate(number)
            with own.each() as place:
                assign(own.value(number, *place), reduction.identity)
        if reductions:
            with T.serial(frame.width, unroll=16 if is_deep else 4) as column:
                inner = Scope(frame, arithmetic, strip, {COLUMN: column}, ROW, first, own)
                inner.compute(loop.cone([*terms.values(), *(step for s in inner_stores for step in s.needs)]))
                for number, reduction in reductions.items():
                    with own.each() as place:
                        total = own.value(number, *place)
                        assign(total, reduction.combine(total, inner.value(terms[number], *place)))
                for store in inner_stores:
                    inner.store(store)
        own.compute([number for number, waits in enumerate(loop.waits) if waits])
        for store in loop.stores:
            if store not in inner_stores:
                own.store(store)
