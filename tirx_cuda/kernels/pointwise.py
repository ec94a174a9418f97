"""The elementwise template, for contiguous tensors of any size."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.kernels.parts.language import Expr, when
from tirx_cuda.kernels.parts.tile import Argument, Layout, Tile, Values, declare, flat_views

_THREADS = 128
_PER_THREAD = 16  # elements: enough to spread a block's set-up, few enough to keep small tensors parallel


@dataclass(frozen=True)
class PointwiseSpec:
    """One specialisation. Every size is a run-time value."""

    arguments: tuple[Argument, ...]
    dtype: str  # of the output
    vector: int  # elements in one access; suits every pointer
    rank: int = 1


def pointwise_kernel(name: str, spec: PointwiseSpec, compute: Callable[..., Values]) -> tirx.PrimFunc:
    """`compute(spec, **inputs)` gives the output's values."""
    layout = Layout(_THREADS, spec.vector, _PER_THREAD // spec.vector)
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        shape = [tirx.Var(f"size{axis}", "int64") for axis in range(spec.rank)]
        buffers, inputs = declare(spec.arguments, spec.dtype, shape)
        size = T.Bind(math.prod(shape, start=T.int64(1)), var=tirx.Var("size", "int64"))
        T.device_entry()
        block = T.cta_id([T.Cast("int32", (size + layout.elements - 1) // layout.elements)])
        thread = T.thread_id([_THREADS])
        first, flat, result = (
            T.Cast("int64", block) * layout.elements,
            flat_views(buffers),
            compute(spec, **inputs),
        )

        def run(layout: Layout, start: Expr, count: Expr) -> None:
            def address(tensor: str, index: Expr) -> Expr:
                return T.address_of(flat[tensor][first + T.Cast("int64", index)])

            Tile(layout, thread, address, start, count).store("out", spec.dtype, result)

        is_whole = first + layout.elements <= size
        with when(is_whole):
            run(layout, 0, layout.elements)
        with when(T.Not(is_whole)):  # the last block: its whole vectors, then what is left
            count = T.Cast("int32", size - first)
            run(layout, 0, count - count % spec.vector)
            if spec.vector > 1:
                run(Layout(_THREADS, 1, 1), count - count % spec.vector, count % spec.vector)
    return builder.get()
