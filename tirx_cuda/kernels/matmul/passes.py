"""The small kernels around a GEMM: packing an operand, and adding up the sums of a split K."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK, WARP_SIZE
from tirx_cuda.codegen.arithmetic import decode_e8m0
from tirx_cuda.codegen.casts import bitcast, cast
from tirx_cuda.codegen.epilogue import Epilogue
from tirx_cuda.codegen.partials import Line
from tirx_cuda.dtypes import BY_TVM_NAME, name_of
from tirx_cuda.graph.elements import E8M0
from tirx_cuda.intrinsics.minifloats import unpack_fp4
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.matmul.spec import Results, Scales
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
    packed: str
    transposes: bool  # whether the source's columns, not its rows, are contiguous
    scales: Scales | None  # to multiply by. A source of uint8 is then pairs of fp4.


def packed(call: Launches, x: Tensor, dtype: torch.dtype, rows: int, scaled: Any = None) -> Tensor:
    """A copy of matrices in aligned rows, which end in zeros. `scaled` is their `Scales` and that tensor."""
    blocks = scaled[0] if scaled else None
    batch, k = len(x), x.shape[2] * (2 if scaled and x.dtype == torch.uint8 else 1)
    result = call.empty((batch, rows, -(-k // CHUNK) * CHUNK), dtype)
    spec = PackSpec(name_of(x.dtype), name_of(dtype), x.stride(1) < x.stride(2), blocks)
    tensors = *strided(x, rows), *strided(result, rows), *(strided(scaled[1]) if scaled else ())
    call.launch(gemm_pack, spec, batch, rows, k, result.shape[2], *tensors)
    return result


@template
def gemm_pack(spec: PackSpec) -> None:
    batches, rows, columns, padded = integers("batches", "rows", "columns", "padded")
    source = GlobalTensor.parameter("source", spec.source, (batches, rows, columns), any_strides=True)
    packed = GlobalTensor.parameter("packed", spec.packed, (batches, rows, padded))
    if spec.scales:
        scales = GlobalTensor.parameter("scales", spec.scales.dtype, (rows, columns), any_strides=True)
    down, across = ceil_div(rows, _TILE), ceil_div(padded, _TILE)
    block, warp, lane = launch(batches * down * across, _WARPS)
    batch, tile = divide(block, down * across)
    batch, top, left = (keep("corner", v) for v in (batch, *(part * _TILE for part in divide(tile, across))))
    staged = T.alloc_shared((_TILE, _TILE + 1), "uint32")  # the odd width spreads a column over the banks
    bits = f"uint{BY_TVM_NAME[spec.packed].bits}"

    def element(row: Expr, column: Expr) -> Expr:
        if not spec.scales:
            return source[batch, row, column]
        scale = scales[row // spec.scales.extent, column // spec.scales.depth]
        scale = decode_e8m0(bitcast("uint8", scale)) if spec.scales.dtype == E8M0 else cast("float32", scale)
        if spec.source != "uint8":
            return cast("float32", source[batch, row, column]) * scale
        return (
            unpack_fp4(cast("uint32", source[batch, row, column // 2]) >> cast("uint32", column % 2 * 4))[0]
            * scale
        )

    with unrolled(_TILE // _WARPS) as i, unrolled(_TILE // WARP_SIZE) as j:
        row, column = (i * _WARPS + warp, j * WARP_SIZE + lane)[:: -1 if spec.transposes else 1]
        word = variable("word", T.uint32(0))
        with when(tirx.all(top + row < rows, left + column < columns)):
            assign(word, cast("uint32", bitcast(bits, cast(spec.packed, element(top + row, left + column)))))
        assign(staged[row, column], word)
    do(T.cuda.cta_sync())
    with unrolled(_TILE // _WARPS) as i, unrolled(_TILE // WARP_SIZE) as j:
        row, column = i * _WARPS + warp, j * WARP_SIZE + lane
        with when(tirx.all(top + row < rows, left + column < padded)):
            assign(
                packed[batch, top + row, left + column], bitcast(spec.packed, cast(bits, staged[row, column]))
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
