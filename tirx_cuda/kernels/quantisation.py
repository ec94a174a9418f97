"""Quantising the operands of `scaled_gemm`: one kernel for fp8 in blocks, MXFP8 and NVFP4."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK, WARP_SIZE
from tirx_cuda.dtypes import BY_TVM_NAME, name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.intrinsics.arithmetic import max_nan
from tirx_cuda.intrinsics.memory import load_floats, store_vector
from tirx_cuda.intrinsics.minifloats import pack_fp4, pack_fp8, unpack_fp8
from tirx_cuda.intrinsics.warp import warp_max
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.lengths import bucket
from tirx_cuda.kernels.op import FLOATS, library_op
from tirx_cuda.tile.block import Block
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    constant,
    do,
    flat_parameter,
    integers,
    keep,
    loop,
    pointing_to,
    registers,
    template,
    unrolled,
    variable,
    when,
)
from tirx_cuda.tile.schedule import Divisor
from tirx_cuda.tile.tensors import GlobalTensor
from tirx_cuda.tile.tracing import launch_early

_OWN, _WARPS = 16, 4  # neighbouring elements in a thread; and warps in a block
_FP8_MAX, _FP4_MAX = 448.0, 6.0
_LEAST_SCALE = 2.0**-126
_DEPTHS = {"float32": 128, "float8_e8m0fnu": 32, "float8_e4m3fn": 16}  # of a block, by its scale's type


@dataclass(frozen=True)
class _Spec:
    dtype: str
    scale_dtype: str
    height: int  # of a block
    reads_global_scale: bool


@template
def quantise(spec: _Spec) -> None:
    """The threads of a block of values are neighbours in one warp."""
    (rows, columns), depth, is_fp4 = (
        integers("rows", "columns"),
        _DEPTHS[spec.scale_dtype],
        spec.scale_dtype == "float8_e4m3fn",
    )
    x = GlobalTensor.parameter("x", spec.dtype, (rows, columns))
    values = GlobalTensor.parameter("values", "uint8", (rows, columns))
    bits = f"uint{BY_TVM_NAME[spec.scale_dtype].bits}"
    scales = GlobalTensor.parameter("scales", bits, (ceil_div(rows, spec.height), ceil_div(columns, depth)))
    given = (
        flat_parameter("global_scale", "float32")
        if spec.reads_global_scale
        else T.arg("global_scale", T.float32())
    )
    across = Divisor(scales.shape[1] * (depth // _OWN))
    launch_early()
    T.device_entry()
    number = T.cta_id([ceil_div(scales.shape[0] * across.value, _WARPS * WARP_SIZE)])
    block = Block(_WARPS)
    block.await_previous_launch()
    down, own = across.divide(number * block.threads + block.thread)
    first, column, held = down * spec.height, own * _OWN, registers("held", (_OWN,), "float32")
    end, vector = (
        keep("end", T.Select(column < columns, T.min(first + spec.height, rows), 0)),
        16 // x.itemsize,
    )

    def load(row: Expr) -> None:
        for start in range(0, _OWN, vector):
            do(
                load_floats(
                    [held[start + n] for n in range(vector)], T.address_of(x[row, column + start]), "often"
                )
            )

    def each_row() -> Any:
        return loop(first, end) if spec.height > 1 else _only(first, end)

    largest = variable("largest", 0.0)
    with each_row() as row:
        load(row)
        with unrolled(_OWN) as n:
            assign(largest, max_nan(largest, T.fabs(held[n])))
    code, step = _scale(
        spec,
        keep("largest", warp_max(largest, depth // _OWN)),
        given[0] if spec.reads_global_scale else given,
    )
    with when(tirx.all(first < end, column % depth == 0)):
        assign(scales[down, column // depth], T.Cast(bits, code))
    factor, count = keep("factor", T.Select(step == 0.0, 0.0, 1.0 / step)), 8 if is_fp4 else 4
    with each_row() as row:
        if spec.height > 1:
            load(row)
        groups = [[held[start + n] * factor for n in range(count)] for start in range(0, _OWN, count)]
        target = pointing_to("uint32", T.address_of(values[row, column >> int(is_fp4)]))
        do(store_vector(target, [pack_fp4(group) if is_fp4 else pack_fp8(group) for group in groups]))


@contextlib.contextmanager
def _only(row: Expr, end: Expr) -> Iterator[Expr]:
    with when(row < end):
        yield row


def _scale(spec: _Spec, largest: Expr, global_scale: Expr) -> tuple[Expr, Expr]:
    """A block's scale as bits, and the value that a code of 1 stands for. Infinity makes it NaN."""
    largest = T.Select(largest < T.float32(math.inf), largest, T.float32(math.nan))
    if spec.scale_dtype == "float8_e4m3fn":
        code = keep("code", pack_fp8([largest / (global_scale * _FP4_MAX), *[T.float32(0)] * 3]))
        return code, keep("step", unpack_fp8(code)[0] * global_scale)
    step = keep("step", max_nan(largest / _FP8_MAX, constant(_LEAST_SCALE, "float32")))
    bits = T.reinterpret("uint32", step)
    if spec.scale_dtype == "float32":
        return bits, step
    code = keep("code", T.min((bits + T.uint32(2**23 - 1)) >> T.uint32(23), T.uint32(255)))  # rounded up
    return code, keep("step", T.reinterpret("float32", code << T.uint32(23)))


def _family(x: Tensor, *_: Any) -> Any:
    return x.shape[1], bucket(len(x)).stop


def _results(x: Tensor, scale_dtype: torch.dtype, height: int = 1) -> list[tuple[Any, torch.dtype]]:
    checks.dtype_among("x", x, FLOATS)
    if x.ndim != 2 or x.shape[1] % _OWN:
        raise LaunchError(
            f"x has shape {tuple(x.shape)}; it must be [rows, K], where K is a multiple of {_OWN}"
        )
    if type(height) is not int or height not in (1, 128):
        raise LaunchError(f"a block has 1 or 128 rows, not {height!r}")
    (rows, k), is_fp4 = x.shape, scale_dtype == torch.float8_e4m3fn
    values = ((rows, k // 2), torch.float4_e2m1fn_x2) if is_fp4 else ((rows, k), torch.float8_e4m3fn)
    return [values, ((-(-rows // height), -(-k // _DEPTHS[name_of(scale_dtype)])), scale_dtype)]


def _launches(
    x: Tensor, scale_dtype: torch.dtype, height: int, scale: Any, arch: str | None, out: Any
) -> Launches:
    reads_scale = not isinstance(scale, numbers.Real)
    call = Launches({"x": x} | ({"global_scale": scale} if reads_scale else {}), out, arch)
    (shape, dtype), (scale_shape, _) = _results(x, scale_dtype, height)
    if reads_scale:
        checks.dtype_among("global_scale", scale, [torch.float32])
    if (reads_scale and scale.numel() != 1) or not (reads_scale or 0 < scale < math.inf):
        raise LaunchError("global_scale must be a positive number, or a tensor of one element")
    if x.numel() // _OWN + 8 * len(x) > checks.MAX_EXTENT:
        raise LaunchError(f"x has {x.numel()} elements, which is too many")
    rows = call.vary(bucket(len(x)), -2, x, out) if height == 1 else len(x)
    values = call.output((rows, shape[1]), dtype)
    scales = call.also_output((rows if height == 1 else scale_shape[0], scale_shape[1]), scale_dtype)
    if x.numel():
        is_direct = (
            values.is_contiguous() and values.data_ptr() % CHUNK == 0 and not checks.overlaps(values, x)
        )
        spec = _Spec(name_of(x.dtype), name_of(scale_dtype), height, reads_scale)
        source, bits = (
            x if checks.is_in_chunks(x) else call.copied(x),
            torch.uint32 if scales.itemsize > 1 else torch.uint8,
        )
        with call.writing(values.view(torch.uint8), is_direct) as written:
            tensors = (*strided(source), *strided(written), *strided(scales.view(bits)))
            call.launch(quantise, spec, rows, x.shape[1], *tensors, scale if reads_scale else float(scale))
    return call


@library_op(None, lambda x, rows, *_: _results(x, torch.float32, rows), family=_family, several=True)
def quantise_fp8(x: Tensor, rows: int = 1, *, arch: str | None = None, out: Tensor | None = None) -> Launches:
    """e4m3 values, and a float32 scale for each block of 128 columns and `rows` rows, which is 1 or 128."""
    return _launches(x, torch.float32, rows, 1, arch, out)


@library_op(None, lambda x, *_: _results(x, torch.float8_e8m0fnu), family=_family, several=True)
def quantise_mxfp8(x: Tensor, *, arch: str | None = None, out: Tensor | None = None) -> Launches:
    """e4m3 values, and for each 32 the least power of two that lets them fit, as e8m0."""
    return _launches(x, torch.float8_e8m0fnu, 1, 1, arch, out)


@library_op(None, lambda x, *_: _results(x, torch.float8_e4m3fn), family=_family, several=True)
def quantise_nvfp4(
    x: Tensor,
    global_scale: float | Tensor | None = None,
    *,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """Pairs of fp4 values, and an e4m3 scale for each 16. `x` is near `value * scale * global_scale`.

    global_scale: 1 by default. `x.abs().max() / (6 * 448)` uses all of the scales' range.
    """
    return _launches(x, torch.float8_e4m3fn, 1, 1 if global_scale is None else global_scale, arch, out)
