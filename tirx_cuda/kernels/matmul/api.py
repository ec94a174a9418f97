"""`gemm`: its arguments, checked and brought to one form."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.matmul.choice import rows_like
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.kernels.matmul.product import DTYPES, FP8, Product
from tirx_cuda.kernels.op import FLOATS, Benchmark, library_op, refuse_keyword, traced_as


class Options(NamedTuple):
    """The keywords of `gemm` that are not an epilogue's operands."""

    scale_a: Any = None
    scale_b: Any = None
    out_dtype: Any = None
    tf32: bool = False
    arch: str | None = None
    out: Any = None
    config: GemmConfig | None = None


class Fusable(Protocol):
    """A `tc.Epilogue`. It plans the product together with its own graph, so it belongs to a higher layer."""

    def _multiply(self, a: Any, b: Any, options: Options, operands: dict[str, Any]) -> Any: ...


def gemm(
    a: Tensor,
    b: Tensor,
    /,
    *,
    epilogue: Fusable | None = None,
    scale_a: float | Tensor | None = None,
    scale_b: float | Tensor | None = None,
    out_dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
    tf32: bool = False,
    arch: str | None = None,
    out: Tensor | Mapping[str, Tensor] | None = None,
    config: GemmConfig | None = None,
    **operands: Any,
) -> Any:
    """`(a @ b) * scale_a * scale_b`, with the shapes of `torch.matmul`. Sums are float32, or int32 for int8.

    epilogue: a `tc.epilogue` to apply to that, with `operands`. If it has several outputs they come back as
        a named tuple, and `out_dtype` and `out` may be given for each by name.
    scale_a, scale_b: numbers, or tensors that broadcast to the result, such as (M, 1) and (1, N).
    out_dtype: by default that of `out` or of the inputs; bfloat16 for fp8; int32 for int8, or float32
        if it is scaled or has an epilogue.
    tf32: let float32 inputs use tensor cores, which keep 10 bits of each mantissa.
    """
    if epilogue is None:
        if operands:
            raise LaunchError(f"gemm: has no argument {next(iter(operands))!r}, and no epilogue to take it")
        dtype: Any = getattr(out, "dtype", None) if out_dtype is None else out_dtype
        return _gemm(a, b, scale_a, scale_b, dtype, tf32, config=config, arch=arch, out=out)  # type: ignore[arg-type]
    if not hasattr(epilogue, "_multiply"):
        raise LaunchError(f"gemm: epilogue must come from tc.epilogue, not be a {type(epilogue).__name__}")
    return epilogue._multiply(a, b, Options(scale_a, scale_b, out_dtype, tf32, arch, out, config), operands)


@traced_as(gemm)
def _traced(a: Tensor, b: Tensor, /, *, epilogue: Any = None, **keywords: Any) -> Any:
    if epilogue is not None or any(name not in Options._fields for name in keywords):
        refuse_keyword("epilogue")
    if keywords.get("out") is not None and keywords.get("out_dtype") is None:
        keywords["out_dtype"] = keywords["out"].dtype
    return _gemm(a, b, **keywords)


def _reference(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _inputs(draw: Any, m: int, n: int, k: int) -> list[Tensor]:
    return [draw(m, k), draw(k, n)]


def family(a: Tensor, b: Tensor, *_: Any) -> Any:
    return b.shape, rows_like(a.numel() // a.shape[-1]).stop


def free_rows(call: Launches, a: Tensor, *others: Tensor | None) -> int:
    """M, over all of the leading axes of `a`. The last of them that is longer than 1 may vary."""
    m, axes = math.prod(a.shape[:-1]), [axis for axis in range(-a.ndim, -1) if a.shape[axis] > 1]
    if not (axes and a.numel() and a.stride(-1) == 1):
        return m
    axis, like = axes[-1], rows_like(m)
    outer, alike = (
        m // a.shape[axis],
        (x for x in others if x is not None and x.ndim >= -axis and x.shape[axis] > 1),
    )
    return call.vary(range(-(-like.start // outer), like[-1] // outer + 1), axis, a, *alike) * outer


def _result(a: Tensor, b: Tensor, scale_a: Any, scale_b: Any, dtype: Any, *_: Any) -> tuple[Any, torch.dtype]:
    dtype = result_dtype(a, b, scale_a is not None or scale_b is not None, dtype)
    return torch.matmul(a.float(), b.float()).shape, dtype


_BENCHMARK = Benchmark(
    _reference,
    _inputs,
    axes=("M", "N", "K"),
    on_gpu=(4096, 4096, 4096),
    in_emulator=(512, 512, 512),
    flops=lambda m, n, k: 2 * m * n * k,
    terms=lambda m, n, k: k,
    peer="cuBLAS",
    oldest="sm_80",
    error_floor=1.0,
)


@library_op(_BENCHMARK, _result, family=family)
def _gemm(
    a: Tensor,
    b: Tensor,
    scale_a: float | Tensor | None = None,
    scale_b: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    *,
    config: GemmConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    scales = {name: s for name, s in (("scale_a", scale_a), ("scale_b", scale_b)) if s is not None}
    tensors: dict[str, Any] = {name: s for name, s in scales.items() if not isinstance(s, numbers.Real)}
    call = Launches({"a": a, "b": b, **tensors}, out, arch, oldest="sm_80")
    shape, left, right = as_matrices(a, b)
    m = free_rows(call, a, out, *tensors.values()) if b.ndim == 2 else 0
    result = call.output(call.lengthened(shape), result_dtype(a, b, bool(scales), out_dtype))
    full_shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    factors = [broadcast_scale(name, s, shape, full_shape) for name, s in scales.items()]
    if result.numel() == 0 or a.shape[-1] == 0:
        call.zero(result)
        return call

    product = Product.of(call, left, right, full_shape, factors, tf32)
    if product.m == m:
        product = replace(product, m=m)
    else:  # its matrices are not one tall one
        call.varying = None
    is_direct = result.is_contiguous() and not checks.overlaps(result, a, b, *tensors.values())
    with call.writing(result, is_direct) as written:
        product.run(call, config, written.view(product.batch, -1, full_shape[-1]))
    return call


def as_matrices(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], Tensor, Tensor]:
    """The result's shape, and both operands with at least two dimensions."""
    if min(a.ndim, b.ndim) == 0:
        raise LaunchError("a and b must have at least one dimension")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        batch = None
    if batch is None or left.shape[-1] != right.shape[-2]:
        raise LaunchError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())), left, right


def result_dtype(a: Tensor, b: Tensor, is_scaled: bool, wanted: Any) -> torch.dtype:
    checks.dtype_among("a", a, DTYPES)
    checks.dtype_among("b", b, FP8 if a.dtype in FP8 else [a.dtype])
    allowed = [torch.int32] * (a.dtype == torch.int8 and not is_scaled) + list(FLOATS)
    if wanted is None:
        return torch.bfloat16 if a.dtype in FP8 else a.dtype if a.dtype in allowed else allowed[0]
    if wanted not in allowed:
        raise LaunchError(f"the result must be one of {', '.join(map(name_of, allowed))}, not {wanted}")
    return wanted  # type: ignore[no-any-return]


def broadcast_scale(name: str, scale: Any, shape: tuple[int, ...], full_shape: tuple[int, ...]) -> Any:
    if isinstance(scale, numbers.Real):
        return float(scale)
    checks.dtype_among(name, scale, FLOATS)
    if name == "scale_a" and scale.ndim == 1 and scale.numel() > 1 and len(shape) > 1:
        raise LaunchError(
            "scale_a has one dimension, which would scale columns; for rows pass scale_a[:, None]"
        )
    try:
        return scale.expand(shape).view(full_shape)
    except RuntimeError:
        raise LaunchError(
            f"{name} has shape {tuple(scale.shape)}, which does not broadcast to {shape}"
        ) from None
