"""A loop on the row template or the elementwise one."""

import functools
import math

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.graph.elements import itemsize
from tirx_cuda.graph.ops import OPS
from tirx_cuda.graph.rules import REDUCTIONS
from tirx_cuda.kernels.fused.cuda import CudaArithmetic
from tirx_cuda.kernels.fused.frame import Frame
from tirx_cuda.kernels.fused.scope import Scope
from tirx_cuda.kernels.parts.language import assign, traced
from tirx_cuda.kernels.parts.reduction import Reduction
from tirx_cuda.kernels.parts.tile import Layout, Tile
from tirx_cuda.kernels.pointwise import PER_THREAD, element_tiles, launch_elements
from tirx_cuda.kernels.rows import Row, launch_rows, row_layout
from tirx_cuda.plan.abilities import CHUNK
from tirx_cuda.plan.loop import COLUMN, ROW, Loop

_LONG = 48  # steps, from which a thread holds fewer elements of a row
_COSTLY = 32  # additions for each element, from which a thread takes only one vector of them
_ONE_ROW_THREADS = 512


def fused(loop: Loop) -> tirx.PrimFunc:
    if loop.lanes == COLUMN:
        return traced("fused_rows", _along_rows, loop)
    return traced("fused_elements", _across_rows, loop)


def _itemsizes(loop: Loop) -> list[int]:
    """Of what it moves in bulk."""
    moving = [access for access in loop.accesses if loop.lanes in access.element.variables]
    return [itemsize(loop.buffers[access.buffer].dtype) for access in moving] or [4]


def _vector(loop: Loop) -> int:
    return max(CHUNK // max(min(_itemsizes(loop)), 2), loop.grain)


def _along_rows(loop: Loop) -> None:
    """A group of threads takes each row."""
    frame, arithmetic = Frame.declared(loop), CudaArithmetic(loop)
    if loop.width is None:
        layout = Layout(_ONE_ROW_THREADS, _vector(loop), 2)
    else:
        held = 8 if any(itemsize(step.dtype) == 8 and step.op == "load" for step in loop.steps) else 2
        size = max(min(_itemsizes(loop)), held, 4 * (len(loop.steps) > _LONG))
        layout = row_layout(loop.width, math.gcd(_vector(loop), loop.width), size)
    index, lane, active = launch_rows(layout, frame.rows)
    row, fixed = Row(layout, loop.width or frame.width, lane, active), {ROW: index}
    own = Scope(frame, arithmetic, Tile.single(active=active), fixed)

    @functools.cache
    def scope(tile: Tile) -> Scope:
        return Scope(frame, arithmetic, tile, fixed, COLUMN, outer=own)

    def terms(step: int, tile: Tile) -> object:
        scope(tile).compute(loop.cone([step]))
        return scope(tile).registers(step)

    for number, step in enumerate(loop.steps):
        if step.op in REDUCTIONS:
            total = row.reduce(Reduction(step.op, step.dtype), functools.partial(terms, step.args[0]))
            own.held[number] = own.allocate(number)
            assign(own.value(number), total)
        elif not loop.by_column[number]:
            own.compute([number])
    stores = [store for store in loop.stores if loop.stores_by_column(store)]
    for tile in row.tiles() if stores else ():
        scope(tile).compute(loop.cone([step for store in stores for step in store.needs]))
        for store in stores:
            scope(tile).store(store)
    is_first = tirx.all(lane == 0, True if active is None else active)
    first = Scope(frame, arithmetic, Tile.single(active=is_first), fixed, outer=own)
    for store in loop.stores:
        if store not in stores:
            first.store(store)


def _across_rows(loop: Loop) -> None:
    """Each thread takes a few neighbouring rows, and goes through their columns, if there are any."""
    frame, arithmetic, vector = Frame.declared(loop), CudaArithmetic(loop), _vector(loop)
    reductions = {number: Reduction(step.op, step.dtype) for number, step in loop.reductions.items()}
    inner_stores = [store for store in loop.stores if loop.stores_by_column(store)]
    terms = {number: loop.steps[number].args[0] for number in reductions}
    cost = sum(OPS[step.op].cost if step.op in OPS else 1 for step in loop.steps)
    per_thread = vector if reductions or cost > _COSTLY else min(PER_THREAD, 4 * vector)
    first, thread = launch_elements(frame.rows, per_thread)
    for tile in element_tiles(frame.rows - first, thread, vector, per_thread, loop.grain):
        own = Scope(frame, arithmetic, tile, {}, ROW, first)
        own.compute(loop.early)
        for number, reduction in reductions.items():
            own.held[number] = own.allocate(number)
            with own.each() as place:
                assign(own.value(number, *place), reduction.identity)
        if reductions:
            with T.serial(frame.width, unroll=4) as column:
                inner = Scope(frame, arithmetic, tile, {COLUMN: column}, ROW, first, own)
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
