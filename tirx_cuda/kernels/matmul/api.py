"""`gemm`: its arguments, checked and brought to one form."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks, replay, tuning
from tirx_cuda.kernels.matmul import config as configs
from tirx_cuda.kernels.matmul.config import GemmConfig, Problem
from tirx_cuda.kernels.matmul.product import FP8, KINDS, Product

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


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
    a: torch.Tensor,
    b: torch.Tensor,
    /,
    *,
    epilogue: Fusable | None = None,
    scale_a: float | torch.Tensor | None = None,
    scale_b: float | torch.Tensor | None = None,
    out_dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
    tf32: bool = False,
    arch: str | None = None,
    out: torch.Tensor | Mapping[str, torch.Tensor] | None = None,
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
        return _plain_gemm(a, b, scale_a, scale_b, out_dtype, tf32, arch, config, out=out)
    if not hasattr(epilogue, "_multiply"):
        raise LaunchError(f"gemm: epilogue must come from tc.epilogue, not be a {type(epilogue).__name__}")
    return epilogue._multiply(a, b, Options(scale_a, scale_b, out_dtype, tf32, arch, out, config), operands)


@replay.replayed
def _plain_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: Any,
    scale_b: Any,
    out_dtype: Any,
    tf32: bool,
    arch: str | None,
    config: GemmConfig | None,
    out: Any,
) -> torch.Tensor:
    with checks.naming("gemm"):
        scales = {name: s for name, s in (("scale_a", scale_a), ("scale_b", scale_b)) if s is not None}
        tensors: dict[str, Any] = {name: s for name, s in scales.items() if not isinstance(s, numbers.Real)}
        target = checks.target({"a": a, "b": b, **tensors}, out, arch, oldest="sm_80")
        shape, left, right = as_matrices(a, b)
        dtype = result_dtype(
            a, b, bool(scales), getattr(out, "dtype", None) if out_dtype is None else out_dtype
        )
        result = replay.empty(shape, dtype, a.device) if out is None else checks.output(out, shape, dtype)
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        full_shape = (*batch, left.shape[-2], right.shape[-1])
        factors = [broadcast_scale(name, s, shape, full_shape) for name, s in scales.items()]
        if result.numel() == 0 or a.shape[-1] == 0:
            result.detach().zero_()
            return result

        call = Product.of(left, right, full_shape, factors, tf32, target)
        problem = call.problem()
        check_config(config, problem)
        is_direct = result.is_contiguous() and not checks.overlaps(result, a, b, *tensors.values())
        with checks.writing(result, is_direct) as written:
            matrices = written.view(problem.batch, problem.m, problem.n)
            call.launch(config or tuning.choose(call.task(problem, matrices)), matrices)
        return result


def check_config(config: Any, problem: Problem) -> None:
    checks.config(config, GemmConfig, lambda given: configs.why_not(given, problem))


def as_matrices(a: torch.Tensor, b: torch.Tensor) -> tuple[tuple[int, ...], torch.Tensor, torch.Tensor]:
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


def result_dtype(a: torch.Tensor, b: torch.Tensor, is_scaled: bool, wanted: Any) -> torch.dtype:
    checks.dtype_among("a", a, KINDS)
    checks.dtype_among("b", b, FP8 if a.dtype in FP8 else [a.dtype])
    allowed = [torch.int32] * (a.dtype == torch.int8 and not is_scaled) + list(_FLOATS)
    if wanted is None:
        return torch.bfloat16 if a.dtype in FP8 else a.dtype if a.dtype in allowed else allowed[0]
    if wanted not in allowed:
        raise LaunchError(f"the result must be one of {', '.join(map(name_of, allowed))}, not {wanted}")
    return wanted  # type: ignore[no-any-return]


def broadcast_scale(name: str, scale: Any, shape: tuple[int, ...], full_shape: tuple[int, ...]) -> Any:
    if isinstance(scale, numbers.Real):
        return float(scale)
    checks.dtype_among(name, scale, _FLOATS)
    if name == "scale_a" and scale.ndim == 1 and scale.numel() > 1 and len(shape) > 1:
        raise LaunchError(
            "scale_a has one dimension, which would scale columns; for rows pass scale_a[:, None]"
        )
    try:
        return scale.contiguous().expand(shape).reshape(full_shape)
    except RuntimeError:
        raise LaunchError(
            f"{name} has shape {tuple(scale.shape)}, which does not broadcast to {shape}"
        ) from None
