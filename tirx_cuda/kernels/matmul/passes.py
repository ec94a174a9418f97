"""The small kernels around a GEMM: packing an operand, and adding up the sums of a split K."""

from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.codegen.epilogue import Epilogue
from tirx_cuda.codegen.partials import Line
from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.kernels.matmul.spec import Results
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    divide,
    do,
    integers,
    keep,
    launch,
    template,
    unrolled,
    variable,
    when,
)
from tirx_cuda.tile.strips import Strip
from tirx_cuda.tile.tensors import GlobalTensor

_TILE, _WARPS = 64, 8


@dataclass(frozen=True)
class PackSpec:
    source: str
    packed: str  # the same dtype, or float16 for fp8 where tensor cores lack it
    transposes: bool  # whether the source's columns, not its rows, are contiguous


@template
def gemm_pack(spec: PackSpec) -> None:
    """Copy matrices with any strides into aligned rows of `padded` elements, which end in zeros."""
    batches, rows, columns, padded = integers("batches", "rows", "columns", "padded")
    source = GlobalTensor.parameter("source", spec.source, (batches, rows, columns), any_strides=True)
    packed = GlobalTensor.parameter("packed", spec.packed, (batches, rows, padded))
    down, across = ceil_div(rows, _TILE), ceil_div(padded, _TILE)
    block, warp, lane = launch(batches * down * across, _WARPS)
    batch, tile = divide(block, down * across)
    batch, top, left = (keep("corner", v) for v in (batch, *(part * _TILE for part in divide(tile, across))))
    staged = T.alloc_shared((_TILE, _TILE + 1), "uint32")  # the odd width spreads a column over the banks
    bits = f"uint{BY_TVM_NAME[spec.packed].bits}"

    def bits_of(value: Expr) -> Expr:
        value = value if spec.source == spec.packed else T.Cast(spec.packed, value)
        return T.Cast("uint32", T.reinterpret(bits, value))

    with unrolled(_TILE // _WARPS) as i, unrolled(_TILE // WARP_SIZE) as j:
        row, column = (i * _WARPS + warp, j * WARP_SIZE + lane)[:: -1 if spec.transposes else 1]
        inside = tirx.all(top + row < rows, left + column < columns)
        assign(
            staged[row, column],
            T.if_then_else(inside, bits_of(source[batch, top + row, left + column]), T.uint32(0)),
        )
    do(T.cuda.cta_sync())
    with unrolled(_TILE // _WARPS) as i, unrolled(_TILE // WARP_SIZE) as j:
        row, column = i * _WARPS + warp, j * WARP_SIZE + lane
        with when(tirx.all(top + row < rows, left + column < padded)):
            assign(
                packed[batch, top + row, left + column],
                T.reinterpret(spec.packed, T.Cast(bits, staged[row, column])),
            )


@dataclass(frozen=True)
class AddSpec:
    sum_dtype: str
    out_dtype: str | None
    epilogue: Epilogue | None


@template
def gemm_add_splits(spec: AddSpec) -> None:
    """Add each element's sums in a fixed order, so the result is reproducible, and run the epilogue."""
    batches, m, n, splits = integers("batches", "m", "n", "splits")
    parts = GlobalTensor.parameter("parts", spec.sum_dtype, (splits * batches, m, n))
    results = Results(spec.out_dtype, 1, spec.epilogue, batches, m, n)
    threads = 4 * WARP_SIZE
    block, warp, lane = launch(batches * m * ceil_div(n, threads), threads // WARP_SIZE)
    line, part = divide(block, ceil_div(n, threads))
    (batch, row), column = divide(line, m), part * threads + warp * WARP_SIZE + lane
    with when(column < n):
        total = variable("total", tirx.const(0, spec.sum_dtype))
        with T.serial(splits, unroll=4) as split:
            assign(total, total + parts[split * batches + batch, row, column])
        own = Line(batch, row, Strip.single(column), lambda *_: total)
        values = results.finisher.finish([own]) if results.finisher else [own.sums]
        if results.out:
            assign(results.out[batch, row, column], T.Cast(spec.out_dtype, values[0](0, 0)))
