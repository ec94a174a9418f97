"""References for the intrinsics that work on one thread's registers. Each error is the docstring's."""

import math
from typing import Any

import ml_dtypes
import numpy as np

import tirx_cuda as tc
from tirx_cuda.checking.compare import rounded
from tirx_cuda.checking.library.support import flushed
from tirx_cuda.checking.values import Array
from tirx_cuda.intrinsics import activations, arithmetic, bits, halves, minifloats

_FLOAT32_STEPS = 2.0**-22  # the relative error of a few float32 operations around an approximate one


# Arithmetic

arithmetic.max_nan.reference(np.maximum)
arithmetic.min_nan.reference(np.minimum)
arithmetic.exp2_approx.reference(lambda x: flushed(np.exp2(x)), ulps=2)
arithmetic.rcp_approx.reference(lambda x: flushed(1 / flushed(x)), ulps=1)
arithmetic.rsqrt_approx.reference(lambda x: 1 / np.sqrt(flushed(x)), rtol=2**-22.9)
arithmetic.log2_approx.reference(
    lambda x: np.log2(flushed(x)), atol=lambda x: 2**-22 * np.maximum(1, np.abs(np.log2(x)))
)

# Activations

activations.tanh_approx.reference(np.tanh, cases={"Narrow": [tc.f32]}, rtol=2**-11)
activations.tanh_approx.reference(np.tanh, cases={"Narrow": [tc.f16, tc.f16x2]}, atol=2**-10.987)
activations.tanh_approx.reference(np.tanh, cases={"Narrow": [tc.bf16, tc.bf16x2]}, atol=2**-8)


def _gated_error(x: Array) -> Any:
    return np.abs(x) * (2**-12 + _FLOAT32_STEPS) + 2.0**-149


@activations.sigmoid_approx.reference(atol=2**-12 + _FLOAT32_STEPS)
def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


@activations.silu_approx.reference(atol=_gated_error)
def _silu(x: Array) -> Any:
    return x * _sigmoid(x)


@activations.gelu_approx.reference(atol=_gated_error)
def _gelu(x: Array) -> Any:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


# Halves

halves.half_add.reference(np.add)
halves.half_sub.reference(np.subtract)
halves.half_mul.reference(np.multiply)
halves.pack_f16x2.reference(lambda low, high: np.stack([low, high], -1))
halves.pack_bf16x2.reference(lambda low, high: np.stack([low, high], -1))
halves.unpack_pair.reference(lambda pair: (pair[..., 0], pair[..., 1]))


@halves.half_fma.reference
def _fma(a: Array, b: Array, c: Array, relu: bool) -> Any:
    product = a * b  # exact in float64
    total = product + c
    # A tiny addend can be lost even there, yet decide a tie. Knuth's two-sum finds what was lost.
    kept = total - product
    lost = (product - (total - kept)) + (c - kept)
    may_tie = total.view(np.int64) % 2 == 0  # a step from an odd one could make a tie of what is none
    total = np.where(may_tie & (np.abs(lost) > 0), np.nextafter(total, np.copysign(np.inf, lost)), total)
    return np.maximum(total, 0) if relu else total


# fp8 and fp4

_FP8 = {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)}
_FP4 = np.dtype(ml_dtypes.float4_e2m1fn)


def _pack(values: Array, dtype: np.dtype[Any], for_nan: int) -> Any:
    info = ml_dtypes.finfo(dtype)
    codes = rounded(np.clip(values, float(info.min), float(info.max)), dtype).astype(dtype).view(np.uint8)
    codes = np.where(np.isnan(values), for_nan, codes).astype(np.uint32)
    return (codes << np.arange(0, 32, info.bits)).sum(-1)


def _unpack(word: Array, dtype: np.dtype[Any]) -> Any:
    width = ml_dtypes.finfo(dtype).bits
    return (word[..., None] >> np.arange(0, 32, width) & 2**width - 1).astype(np.uint8).view(dtype)


minifloats.pack_fp8.reference(lambda values, format: _pack(values, _FP8[format], 0x7F))
minifloats.pack_fp4.reference(lambda values: _pack(values, _FP4, 0x7))
minifloats.unpack_fp8.reference(lambda word, format: _unpack(word, _FP8[format]))
minifloats.unpack_fp4.reference(lambda word: _unpack(word, _FP4))


@minifloats.widen_fp8.reference(domain={"word": lambda word: word & 0xFBFBFBFB})  # a NaN's bits are not fixed
def _widen(word: Array, format: str, dtype: str) -> Any:
    halves = _unpack(word, _FP8[format]).astype(np.float16 if dtype == "f16" else ml_dtypes.bfloat16)
    return np.ascontiguousarray(halves).view(np.uint32)


# Bits

bits.popcount.reference(lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")))


@bits.lop3.reference(cases={"table": [0xEA, 0x96, 0x01]})
def _lop3(a: Array, b: Array, c: Array, table: int) -> Any:
    places = np.arange(32, dtype=np.uint32)
    rows = sum((x[..., None] >> places & 1) << bit for x, bit in ((a, 2), (b, 1), (c, 0)))
    return ((table >> rows & 1) << places).sum(-1)


def _funnel(high: Array, low: Array, count: Array, wrap: bool) -> tuple[Any, Any]:
    return high.astype(np.uint64) << 32 | low, count % 32 if wrap else np.minimum(count, 32)


bits.funnel_left.reference(lambda *args: np.left_shift(*_funnel(*args)) >> 32)
bits.funnel_right.reference(lambda *args: np.right_shift(*_funnel(*args)))
