"""`cumsum` and `argsort` of contiguous rows. A block takes each row."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, WARP_SIZE
from tirx_cuda.intrinsics.block import block_scan
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    constant,
    do,
    flat_parameter,
    integers,
    keep,
    launch,
    loop,
    registers,
    template,
    unrolled,
    variable,
    when,
    wide,
)

_PER_THREAD = 4
_MOST_SHARED = 2048  # keys; a longer row is sorted in its output


@dataclass(frozen=True)
class ScanSpec:
    dtype: str
    capacity: int  # a power of two that holds a row, or 0 if shared memory does not

    @staticmethod
    def of(dtype: str, width: int) -> "ScanSpec":
        return ScanSpec(dtype, next((size for size in (128, 512, _MOST_SHARED) if width <= size), 0))

    @property
    def threads(self) -> int:
        return self.capacity // _PER_THREAD or MAX_THREADS_PER_BLOCK


def _start(spec: ScanSpec, result: str) -> tuple[Any, Any, Expr, Expr, Expr]:
    """Returns the input, the output, the width, the row's first element and the thread."""
    x, out = flat_parameter("x", spec.dtype), flat_parameter("out", result)
    rows, width = integers("rows", "width")
    block, warp, lane = launch(rows, spec.threads // WARP_SIZE)
    return x, out, width, wide(block) * wide(width), warp * WARP_SIZE + lane


@template
def cumsum(spec: ScanSpec) -> None:
    x, out, width, first, thread = _start(spec, spec.dtype)
    zero, last = constant(0, spec.dtype), T.alloc_shared((2,), spec.dtype)
    carry = variable("carry", zero)
    with loop(0, ceil_div(width, spec.threads * _PER_THREAD)) as step:
        column = (step * spec.threads + thread) * _PER_THREAD
        own, total = registers("own", (_PER_THREAD,), spec.dtype), variable("total", zero)
        with unrolled(_PER_THREAD) as i:
            assign(total, total + T.if_then_else(column + i < width, x[first + wide(column + i)], zero))
            assign(own[i], total)
        before = keep("before", carry + block_scan(total, "sum", True))
        with unrolled(_PER_THREAD) as i, when(column + i < width):
            assign(out[first + wide(column + i)], before + own[i])
        with when(thread == spec.threads - 1):
            assign(last[0], before + total)
        do(T.cuda.cta_sync())
        assign(carry, last[0])


@template
def argsort(spec: ScanSpec) -> None:
    """A bitonic network in which every exchange ascends, so that missing elements can stay at the end."""
    x, out, width, first, thread = _start(spec, "int64")
    if spec.capacity:
        keys, order = T.alloc_shared((spec.capacity,), spec.dtype), T.alloc_shared((spec.capacity,), "int32")

    def index(place: Expr) -> Expr:
        return order[place] if spec.capacity else out[first + wide(place)]

    def key(place: Expr) -> Expr:
        return keys[place] if spec.capacity else x[first + index(place)]

    with loop(thread, width, spec.threads) as place:
        assign(index(place), place if spec.capacity else wide(place))
        if spec.capacity:
            assign(keys[place], x[first + wide(place)])
    do(T.cuda.cta_sync())
    stages = keep("stages", 32 - T.call_pure_extern("int32", "__clz", width - 1))
    with loop(0, stages) as stage, loop(0, stage + 1) as step:
        half = keep("half", T.int32(1) << (stage - step))
        with loop(thread, T.int32(1) << (stages - 1), spec.threads) as pair:
            low = keep("low", pair + (pair & -half))
            high = keep("high", low ^ T.Select(step == 0, 2 * half - 1, half))
            with when(high < width):
                (a, b), (i, j) = ([keep("held", of(place)) for place in (low, high)] for of in (key, index))
                with when(tirx.any(b < a, tirx.all(a == b, j < i))):
                    for place, moved_key, moved in ((low, b, j), (high, a, i)):
                        assign(index(place), moved)
                        if spec.capacity:
                            assign(keys[place], moved_key)
        do(T.cuda.cta_sync())
    if spec.capacity:
        with loop(thread, width, spec.threads) as place:
            assign(out[first + wide(place)], wide(order[place]))
