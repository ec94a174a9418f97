"""`cumsum`, `cumprod` and `argsort` of contiguous rows. A block takes each row."""

import operator
from collections.abc import Callable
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
    _running(spec, operator.add, 0, lambda total, _: block_scan(total, "sum", True))


@template
def cumprod(spec: ScanSpec) -> None:
    def of_earlier(total: Expr, thread: Expr) -> Expr:
        """Each step doubles how many threads' totals a product spans."""
        products, one = T.alloc_shared((spec.threads,), spec.dtype), constant(1, spec.dtype)
        assign(products[thread], total)
        for distance in (2**step for step in range(spec.threads.bit_length() - 1)):
            do(T.cuda.cta_sync())
            earlier = keep("earlier", T.if_then_else(thread >= distance, products[thread - distance], one))
            do(T.cuda.cta_sync())
            assign(products[thread], earlier * products[thread])
        do(T.cuda.cta_sync())
        return T.if_then_else(thread > 0, products[thread - 1], one)

    _running(spec, operator.mul, 1, of_earlier)


def _running(
    spec: ScanSpec, combine: Callable[..., Expr], identity: int, of_earlier: Callable[..., Expr]
) -> None:
    """`of_earlier` takes a thread's total and its index, and combines the totals of the threads before it."""
    x, out, width, first, thread = _start(spec, spec.dtype)
    start, last = constant(identity, spec.dtype), T.alloc_shared((2,), spec.dtype)
    carry = variable("carry", start)
    with loop(0, ceil_div(width, spec.threads * _PER_THREAD)) as step:
        column = (step * spec.threads + thread) * _PER_THREAD
        own, total = registers("own", (_PER_THREAD,), spec.dtype), variable("total", start)
        with unrolled(_PER_THREAD) as i:
            assign(
                total, combine(total, T.if_then_else(column + i < width, x[first + wide(column + i)], start))
            )
            assign(own[i], total)
        before = keep("before", combine(carry, of_earlier(total, thread)))
        with unrolled(_PER_THREAD) as i, when(column + i < width):
            assign(out[first + wide(column + i)], combine(before, own[i]))
        with when(thread == spec.threads - 1):
            assign(last[0], combine(before, total))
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
