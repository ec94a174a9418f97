"""Activations as one `tanh.approx`. All of these change rounding."""

import math
from typing import Any, TypeVar

from tvm import tirx

import tirx_cuda as tc
from tirx_cuda.intrinsics.activations import gelu_approx, silu_approx, tanh_approx
from tirx_cuda.tvm_compat.nodes import dtype_of

Float = TypeVar("Float", tc.f32, tc.f16, tc.bf16)
Half = TypeVar("Half", tc.f16, tc.bf16)

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _times(x: Any, factor: float) -> Any:
    """A bare Python float would make the product float32."""
    return x * tirx.const(factor, dtype_of(x))


@tc.register_rule(lambda x: x / (1 + tirx.exp(-x)), lambda x: x * tirx.sigmoid(x), fast_math=True)
def silu(x: Float) -> Any:
    return silu_approx(x)


@tc.register_rule(
    lambda x: x / 2 * (1 + tirx.erf(_times(x, 2**-0.5))),
    lambda x: x * (tirx.const(0.5, dtype_of(x)) + tirx.erf(_times(x, 2**-0.5)) / 2),
    lambda x: x / 2 * (1 + tirx.tanh(_times(x + _times(x * x * x, _CUBIC), _SLOPE))),
    lambda x: x / 2 * (1 + tirx.tanh(_times(x, _SLOPE) * (1 + _times(x * x, _CUBIC)))),
    fast_math=True,
)
def gelu(x: Float) -> Any:
    return gelu_approx(x)


@tc.register_rule(tirx.tanh, lambda x: tirx.tanh(x.astype("float32")).astype(dtype_of(x)), fast_math=True)
def half_tanh(x: Half) -> Any:
    return tanh_approx(x)
