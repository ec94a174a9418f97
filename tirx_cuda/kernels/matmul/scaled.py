"""`scaled_gemm`."""

import numbers
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.intrinsics import tcgen05
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.matmul import api
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.kernels.matmul.passes import packed
from tirx_cuda.kernels.matmul.product import FP8, Factor, Product
from tirx_cuda.kernels.matmul.spec import Scales
from tirx_cuda.kernels.op import FLOATS, Benchmark, library_op

FP4 = (torch.float4_e2m1fn_x2, torch.uint8)

NATIVE_DEPTHS = {torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}  # of Blackwell's blocks
_PROMOTED_DEPTH = 128


def _reference(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    by_row = scale_a.repeat_interleave(128, 1)[:, : len(b)]
    by_block = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(b), : b.shape[1]]
    return (a.to(scale_a.dtype) * by_row) @ (b.to(scale_b.dtype) * by_block)


def _inputs(draw: Any, m: int, n: int, k: int) -> list[Tensor]:
    a, b = (draw(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    return [a, b.T, draw(m, -(-k // 128)).float(), draw(-(-k // 128), -(-n // 128)).float()]


_BENCHMARK = Benchmark(
    _reference,
    _inputs,
    axes=("M", "N", "K"),
    on_gpu=(4096, 4096, 4096),
    in_emulator=(256, 256, 512),
    flops=lambda m, n, k: 2 * m * n * k,
    error_floor=1.0,
    dtypes=(torch.bfloat16,),
    oldest="sm_80",
)


def _block(extent: int, count: int, preferred: int) -> int | None:
    """The length of which `count` cover `extent`: the preferred, or a power of two, or else a divisor."""
    lengths = [preferred, 128, *(1 << power for power in range(31)), extent // max(count, 1)]
    return next(
        (n for n in lengths if n and -(-extent // n) == count and (n & n - 1 == 0 or extent % n == 0)), None
    )


def _scales(name: str, scale: Tensor, extent: int, k: int, is_b: bool) -> Scales:
    checks.dtype_among(name, scale, [*FLOATS, *NATIVE_DEPTHS])
    if scale.ndim == 2:
        rows, columns = scale.shape[:: -1 if is_b else 1]
        height = 1 if rows == extent else _block(extent, rows, 128)
        depth = _block(k, columns, NATIVE_DEPTHS.get(scale.dtype, _PROMOTED_DEPTH))
        if height and depth:
            return Scales(name_of(scale.dtype), height, depth)
    sizes = [extent, k][:: -1 if is_b else 1]
    raise LaunchError(f"{name} has shape {tuple(scale.shape)}, which does not cut {sizes} into equal blocks")


def _result(
    a: Tensor, b: Tensor, _a: Any, _b: Any, _scale: Any, dtype: Any, *_: Any
) -> tuple[Any, torch.dtype]:
    checks.dtype_among("a", a, [*FP8, *FP4])
    checks.dtype_among("b", b, FP8 if a.dtype in FP8 else FP4)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise LaunchError(f"a must be [M, K] and b [K, N], not {tuple(a.shape)} and {tuple(b.shape)}")
    if dtype not in (None, *FLOATS):
        raise LaunchError(f"the result must be one of {', '.join(map(name_of, FLOATS))}, not {dtype}")
    return (a.shape[0], b.shape[1]), dtype or torch.bfloat16


@library_op(_BENCHMARK, _result, family=api.family)
def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """`a @ b` for fp8 or fp4, where each block of an operand has a scale. The result is bfloat16 by default.

    a, b: [M, K] and [K, N]. fp4 is two to a byte along K, as `torch.float4_e2m1fn_x2` or uint8.
    scale_a, scale_b: laid out as their operands are, such as [M, K / 128] and [K / 128, N / 128]. Their
        shapes give the blocks, of which the last may be cut short.
    scale: a number, or a tensor of one element, for the whole result; such as NVFP4's two global scales.
    """
    given = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    given |= {} if scale is None or isinstance(scale, numbers.Real) else {"scale": scale}  # type: ignore[dict-item]
    call = Launches(given, out, arch, oldest="sm_80")
    (m, n), dtype = _result(
        a, b, None, None, None, getattr(out, "dtype", None) if out_dtype is None else out_dtype
    )
    k = a.shape[1] * (2 if a.dtype in FP4 else 1)
    blocks = _scales("scale_a", scale_a, m, k, False), _scales("scale_b", scale_b, n, k, True)
    if max(map(checks.span, (scale_a, scale_b))) > 2 * checks.MAX_EXTENT:
        raise LaunchError(f"a tensor of scales spans at most {2 * checks.MAX_EXTENT} bytes")
    if "scale" in given and given["scale"].numel() != 1:
        raise LaunchError(f"scale must have one element, not {given['scale'].numel()}")
    if blocks[0].extent == 1 and scale_a.stride(1) == 1:
        m = api.free_rows(call, a, out, scale_a)
    result = call.output((m, n), dtype)
    if not (result.numel() and k):
        call.zero(result)
        return call

    operands = [x.view(torch.uint8) if x.dtype in FP4 else x for x in (a, b.T)]
    sides = list(zip(operands, (scale_a, scale_b.T), blocks, (m, n), strict=True))
    if _is_native(call, blocks, a.dtype in FP4):
        factors = [
            _with_scales(x, _in_words(call, scales, rows), block, rows) for x, scales, block, rows in sides
        ]
    elif a.dtype in FP8 and all(x.dtype == "float32" and x.depth % _PROMOTED_DEPTH == 0 for x in blocks):
        factors = [_with_scales(*side) for side in sides]
    else:  # bfloat16 holds fp4 times e4m3, and anything times a power of two
        exact = ("float8_e8m0fnu", "float8_e4m3fn")[: 1 + (a.dtype in FP4)]
        wide = torch.bfloat16 if all(x.dtype in exact for x in blocks) else torch.float32
        factors = [
            Factor(packed(call, x[None], wide, rows, (block, scales))[..., :k])
            for x, scales, block, rows in sides
        ]
    outer = (
        []
        if scale is None
        else [
            api.broadcast_scale(
                "scale", scale if "scale" not in given else given["scale"].view(()), (m, n), (1, m, n)
            )
        ]
    )
    with call.writing(
        result, result.is_contiguous() and not checks.overlaps(result, *given.values())
    ) as written:
        Product(*factors, 1, m, outer).run(call, config, written[None])  # type: ignore[call-arg,arg-type]
    return call


def _is_native(call: Launches, blocks: tuple[Scales, Scales], is_fp4: bool) -> bool:
    """Whether it is MXFP8, MXFP4 or NVFP4, on tensor cores that take those."""
    formats = [Scales(name_of(dtype), 1, depth) for dtype, depth in NATIVE_DEPTHS.items()][: 1 + is_fp4]
    return blocks[0] == blocks[1] and blocks[0] in formats and any(map(call.arch.has, tcgen05.TARGETS))


def _in_words(call: Launches, scales: Tensor, rows: int) -> Tensor:
    """As bytes, in rows of whole, aligned words."""
    octets = scales.view(torch.uint8)
    if octets.stride(1) == 1 and not (octets.shape[1] | octets.stride(0) | octets.data_ptr()) % 4:
        return octets
    return packed(call, octets[None], torch.uint8, rows)[0]


def _with_scales(x: Tensor, scales: Tensor, block: Scales, rows: int) -> Factor:
    args = rows if block.extent == 1 else len(scales), scales.shape[1], *strided(scales)
    return Factor(x[None], scales=replace(block, dtype=name_of(scales.dtype)), args=args)
