"""The library's functions as torch custom ops. A function that is being traced calls its op instead."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch._C._dynamo import eval_frame

from tirx_cuda.errors import TraceError
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.flash import api as flash
from tirx_cuda.kernels.matmul import api as matmul
from tirx_cuda.kernels.rowwise import api
from tirx_cuda.kernels.rowwise.dispatch import empty_like, returned
from tirx_cuda.runtime.gradients import define

ops = torch.ops.tirx_cuda

Tensor = torch.Tensor
F = TypeVar("F")


def _traced_as(function: Callable[..., Any]) -> Callable[[F], F]:
    """Dynamo follows the twin, and never looks inside the function, whose own calls so pay nothing."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))

    def register(traced: F) -> F:
        function._torchdynamo_inline = traced  # type: ignore[attr-defined]
        return traced

    return register


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return empty_like(x)


define(
    "rmsnorm(Tensor x, Tensor weight, float eps=1e-6, str? arch=None) -> Tensor",
    lambda x, weight, eps=1e-6, arch=None: api.rmsnorm(x, weight, eps, arch=arch),
    _like_first,
)
define(
    "softmax(Tensor x, str? arch=None) -> Tensor", lambda x, arch=None: api.softmax(x, arch=arch), _like_first
)
define(
    "silu_mul(Tensor gate, Tensor up, str? arch=None) -> Tensor",
    lambda gate, up, arch=None: api.silu_mul(gate, up, arch=arch),
    _like_first,
)
define(
    "attention(Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, str? arch=None) -> Tensor",
    lambda q, k, v, causal=False, scale=None, arch=None: flash.attention(
        q, k, v, causal, scale=scale, arch=arch
    ),
    _like_first,
)


def _product(
    a: Tensor, b: Tensor, scale_a: Any = None, scale_b: Any = None, dtype: Any = None, *_: Any
) -> Tensor:
    with checks.naming("gemm"):
        dtype = matmul.result_dtype(a, b, scale_a is not None or scale_b is not None, dtype)
    return a.new_empty(torch.matmul(a.float(), b.float()).shape, dtype=dtype)


define(
    "gemm(Tensor a, Tensor b, Tensor? scale_a=None, Tensor? scale_b=None, ScalarType? out_dtype=None, "
    "bool tf32=False, str? arch=None) -> Tensor",
    lambda a, b, *rest: matmul.gemm(
        a, b, **dict(zip(("scale_a", "scale_b", "out_dtype", "tf32", "arch"), rest, strict=False))
    ),
    _product,
)


@_traced_as(api.rmsnorm)
def _rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, arch: Any = None, out: Any = None) -> Tensor:
    return returned(ops.rmsnorm(x, weight, eps, arch), out)


@_traced_as(api.softmax)
def _softmax(x: Tensor, *, arch: Any = None, out: Any = None) -> Tensor:
    return returned(ops.softmax(x, arch), out)


@_traced_as(api.silu_mul)
def _silu_mul(gate: Tensor, up: Tensor, *, arch: Any = None, out: Any = None) -> Tensor:
    return returned(ops.silu_mul(gate, up, arch), out)


@_traced_as(flash.attention)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    out: Any = None,
    config: Any = None,
    **options: Any,
) -> Tensor:
    if config is not None:
        _untraced("config")
    return returned(ops.attention(q, k, v, causal, **options), out)


@_traced_as(matmul.gemm)
def _gemm(a: Tensor, b: Tensor, /, *, epilogue: Any = None, **keywords: Any) -> Any:
    if epilogue is not None or any(name not in matmul.Options._fields for name in keywords):
        _untraced("epilogue")
    *options, out, config = matmul.Options(**keywords)
    return _plain(a, b, *options, config, out=out)


@_traced_as(matmul._plain_gemm)
def _plain(a: Tensor, b: Tensor, *options: Any, out: Any) -> Tensor:
    scale_a, scale_b, dtype, tf32, arch, config = options
    if config is not None:
        _untraced("config")
    scales = [
        scale if scale is None or torch.is_tensor(scale) else a.new_full((), scale, dtype=torch.float32)
        for scale in (scale_a, scale_b)
    ]
    dtype = out.dtype if dtype is None and out is not None else dtype
    return returned(ops.gemm(a, b, *scales, dtype, bool(tf32), arch), out)


def _untraced(keyword: str) -> NoReturn:
    """For an argument that an op cannot take."""
    refuse_tracing(f"cannot trace a kernel of the library with {keyword}=; leave that out")


def refuse_tracing(message: str) -> NoReturn:
    """`torch.compile` ends its graph here, and calls the function itself. Other tracers raise the message."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=message)
    raise TraceError(message)
