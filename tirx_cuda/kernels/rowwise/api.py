"""The library's functions, and the arithmetic of each.

Each first tries a launcher remembered for tensors like these. The host function checks whatever the key
leaves out, alignment and overlap too; on any failure the call goes through `Operation.run`, which finds
another way or explains what is wrong.
"""

import math

import torch
from torch.autograd import forward_ad
from tvm.tirx.script import builder as T

from tirx_cuda.intrinsics.arithmetic import exp2_approx, rcp_approx
from tirx_cuda.kernels.parts.language import Expr, keep
from tirx_cuda.kernels.rowwise.dispatch import Operation, empty_like
from tirx_cuda.kernels.rowwise.kernels import PointwiseSpec, Reductions
from tirx_cuda.kernels.rowwise.values import Values, apply
from tirx_cuda.runtime.gradients import finished, increment_versions


def _exp(x: Expr, dtype: str) -> Expr:
    """The approximate instruction errs by far less than a half type's rounding, but not a float32's."""
    return T.exp(x) if dtype == "float32" else exp2_approx(x * math.log2(math.e))


def _reciprocal(x: Expr, dtype: str) -> Expr:
    return 1.0 / x if dtype == "float32" else rcp_approx(x)


def _rmsnorm(row: Reductions, x: Values, weight: Values, eps: Expr) -> Values:
    scale = keep("scale", T.rsqrt(row.sum(apply(lambda v: v * v, x)) * (1 / row.width) + eps))
    return apply(lambda v, w: v * scale * w, x, weight)


def _softmax(row: Reductions, x: Values) -> Values:
    weights, total = row.exponentials(x, lambda v: _exp(v, row.dtype))
    scale = keep("scale", _reciprocal(total, row.dtype))
    return apply(lambda v: v * scale, weights)


def _silu_mul(spec: PointwiseSpec, gate: Values, up: Values) -> Values:
    return apply(lambda g, u: g * _reciprocal(1.0 + _exp(-g, spec.dtype), spec.dtype) * u, gate, up)


RMSNORM = Operation("rmsnorm", {"x": "full", "weight": "row", "eps": "scalar"}, _rmsnorm, reduces=True)
SOFTMAX = Operation("softmax", {"x": "full"}, _softmax, reduces=True)
SILU_MUL = Operation("silu_mul", {"gate": "full", "up": "full"}, _silu_mul, reduces=False)


def rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    *,
    arch: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x * rsqrt(mean(x * x) + eps) * weight` along the last axis, computed in float32."""
    key = None
    try:
        y = empty_like(x) if out is None else out
        key = (x.shape, x.is_contiguous(), x.dtype, weight.dtype, weight.data_ptr() == y.data_ptr(), arch)
        RMSNORM.launchers[key](x, weight, y, eps)
    except Exception:
        pass
    else:
        if x.requires_grad or weight.requires_grad or y.requires_grad or forward_ad._current_level >= 0:
            return finished("rmsnorm", y, out, (x, weight))
        increment_versions((y,))
        return y
    return RMSNORM.run((x, weight, eps), out, arch, key)


def softmax(x: torch.Tensor, *, arch: str | None = None, out: torch.Tensor | None = None) -> torch.Tensor:
    """Softmax along the last axis, computed in float32."""
    key = None
    try:
        y = empty_like(x) if out is None else out
        key = (x.shape, x.is_contiguous(), x.dtype, arch)
        SOFTMAX.launchers[key](x, y)
    except Exception:
        pass
    else:
        if x.requires_grad or y.requires_grad or forward_ad._current_level >= 0:
            return finished("softmax", y, out, (x,))
        increment_versions((y,))
        return y
    return SOFTMAX.run((x,), out, arch, key)


def silu_mul(
    gate: torch.Tensor, up: torch.Tensor, *, arch: str | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`silu(gate) * up`, computed in float32. The two may be halves of one tensor."""
    key = None
    try:
        y = empty_like(gate) if out is None else out
        key = (gate.shape, gate.is_contiguous(), gate.dtype, arch)
        SILU_MUL.launchers[key](gate, up, y)
    except Exception:
        pass
    else:
        if gate.requires_grad or up.requires_grad or y.requires_grad or forward_ad._current_level >= 0:
            return finished("silu_mul", y, out, (gate, up))
        increment_versions((y,))
        return y
    return SILU_MUL.run((gate, up), out, arch, key)
