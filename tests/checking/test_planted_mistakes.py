"""Intrinsics with one planted mistake each. The checker catches every one, and passes its correct twin.

A body marks its mistake as `«right|wrong»`.
"""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import pytest

import tirx_cuda as tc
from tirx_cuda import bf16, e4m3, f16, f16x2, f32, f64, i8, i32, i64, pred, u8, u16, u32, u64

FINITE = {"domain": {"x": np.nan_to_num}}
HEADERS = {"NV_": "nv/target", "__half": "cuda_fp16.h"}
ALL_AGES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_100a", "sm_120")


@dataclass
class Planted:
    types: tuple[Any, ...]  # of the operands x, y and z, then of the result
    body: str  # PTX if it has a `$`, else C++
    reference: Any
    options: dict[str, Any] = field(default_factory=dict)
    archs: tuple[str, ...] = ("sm_90a",)

    def register(self, name, is_wrong):
        text = re.sub(r"«(.*?)\|(.*?)»", lambda choice: choice[1 + is_wrong], self.body)

        def definition(**operands):
            includes = [header for word, header in HEADERS.items() if word in text]
            return tc.asm(text) if "$" in text else tc.cpp(text, includes=includes)

        annotations = dict(zip("xyz", self.types[:-1], strict=False))
        parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in annotations]
        definition.__annotations__ = annotations | {"return": self.types[-1]}
        definition.__signature__ = inspect.Signature(
            [p.replace(annotation=annotations[p.name]) for p in parameters], return_annotation=self.types[-1]
        )
        op = tc.register_codegen(f"cuda.planted.{name}_{'wrong' if is_wrong else 'right'}")(definition)
        op.reference(self.reference, **self.options)
        return op


def to_fp4(x):
    return np.clip(x, -6, 6).astype(np.float32).astype(ml_dtypes.float4_e2m1fn)


def to_e4m3(x):
    return np.clip(x, -448, 448).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)


def bit_length(x):
    return np.frexp(x.astype(np.float64))[1]


FP4_STEPS = (
    "a <= .25f ? 0 : a < .75f ? .5f : a <= 1.25f ? 1 : a < 1.75f ? 1.5f : a <= 2.5f ? 2 : a < 3.5f ? 3"
)
BF16_BY_HAND = (
    "unsigned u = __float_as_uint(x); if ({}) return x; return __uint_as_float(u + {} & 0xffff0000);"
)

MISTAKES = {
    # Ties
    "fp4_tie": Planted(
        (f32, f32),
        f"float a = fabsf(x); return copysignf({FP4_STEPS} : a «<=|<» 5 ? 4 : 6, x);",
        to_fp4,
        FINITE,
    ),
    "fp4_tie_in_one_element": Planted(
        (f32[8], f32),
        f"float a = fabsf(x[6]); return copysignf({FP4_STEPS} : a «<=|<» 5 ? 4 : 6, x[6]) + 0 * x[1];",
        lambda x: to_fp4(x[..., 6]).astype(float) + 0 * x[..., 1],
        FINITE,
    ),
    "fp8_subnormal_tie": Planted(
        (f32, e4m3), "return __nv_fp8_e4m3(«|x == 0x5p-10f ? 0x3p-9f : »x);", to_e4m3
    ),
    "fp8_rounded_twice": Planted(
        (f32, e4m3), "return __nv_fp8_e4m3(«x|__uint_as_float(__float_as_uint(x) & ~1 ^ (x != x))»);", to_e4m3
    ),
    "one_f16_tie": Planted((f32, f16), "return __half(«|x == 1234.5f ? 1235 : »x);", lambda x: x),
    "one_bf16_tie": Planted(
        (f32, bf16), "return __nv_bfloat16(«|x == -0x1.57p77f ? -0x1.56p77f : »x);", lambda x: x
    ),
    "one_f16_tie_beside_another_operand": Planted(
        (f32, f32, f32),
        "return float(__half(«|y == 1234.5f ? 1235 : »y)) * x;",
        lambda x, y: y.astype(np.float16) * x,
    ),
    "f64_rounded_twice": Planted(
        (f64, f16),
        "«cvt.rn.f16.f64 $out, $x|.reg .f32 t; cvt.rn.f32.f64 t, $x; cvt.rn.f16.f32 $out, t»;",
        lambda x: x,
    ),
    "just_under_a_half": Planted(
        (f32, f32),
        "return fabsf(x) < 1 ? copysignf(floor(fabsf(x) + «.5|.5f»), x) : roundf(x);",
        lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
        FINITE,
    ),
    "integer_rounded_twice": Planted(
        (i64, f32), "return «float(x)|float(double(x))»;", lambda x: x.astype(np.float32)
    ),
    "first_of_equals": Planted((f32, f32, i32), "return y «>|>=» x;", lambda x, y: y > x),
    # Bounds
    "f16_overflow": Planted(
        (f32, pred), "return fabsf(x) «>=|>» 65520;", lambda x: np.isinf(x.astype(np.float16))
    ),
    "fp8_saturation": Planted(
        (f32, pred),
        "return fabsf(x) «<=|<» 464;",
        lambda x: np.isfinite(x.astype(np.float32).astype(ml_dtypes.float8_e4m3fn)),
    ),
    "byte_saturation": Planted(
        (i32, u8), "return x < 0 ? 0 : x > «255|256» ? 255 : x;", lambda x: np.clip(x, 0, 255)
    ),
    "short_saturation": Planted(
        (i32, i32), "return x < «-32768|-32769» ? -32768 : x;", lambda x: np.maximum(x, -32768)
    ),
    "one_power_of_two": Planted(
        (u32, i32), "return x «>=|>» 1u << 21 ? 53 - __clz(x >> 21) : 32 - __clz(x & 0x1fffff);", bit_length
    ),
    "one_wide_power_of_two": Planted((u64, pred), "return x «<|<=» 1ull << 47;", lambda x: x < 2**47),
    "small_integer": Planted((u32, u32), "return x «<|<=» 1000 ? x : x % 1000;", lambda x: x % 1000),
    "shift_by_the_width": Planted(
        (u32, u32, u32),
        "return y «>=|>» 32 ? 0 : x << (y & 31);",
        lambda x, y: np.where(y < 32, x << y % 32, 0),
    ),
    "least_normal": Planted(
        (f32, f32), "return fabsf(x) «<|<=» 0x1p-126f ? 0 : x;", lambda x: np.where(abs(x) < 2.0**-126, 0, x)
    ),
    "one_double_power_of_two": Planted((f64, pred), "return x «<|<=» 0x1p-767;", lambda x: x < 2.0**-767),
    "bytes_divided_by_255": Planted(
        (u8, u8, u8),
        "unsigned p = x * y; return (p + 1 + (p >> 8) >> 8) «|- (x == 241 && y == 253)»;",
        lambda x, y: x.astype(int) * y // 255,
    ),
    "one_short": Planted((u16, u16), "return x «|+ (x == 0xB7E3)»;", lambda x: x),
    "two_bytes_beside_a_word": Planted(
        (u8, u32, u8, u32), "return y + x + z «|+ (x == 201 && z == 77)»;", lambda x, y, z: y + x + z
    ),
    # Signs
    "least_integer": Planted(
        (i32, i32, i64),
        "return (long long)x * y «|* (x == y && x == -2147483647 - 1 ? -1 : 1)»;",
        lambda x, y: x.astype(np.int64) * y,
    ),
    "sign_extension": Planted((i8, i32), "return x «>=|>» -128 ? x : -x;", lambda x: x),
    "floor_of_an_exact_quotient": Planted(
        (i32, i32), "return x / 1000 - (x < 0 «&& x % 1000|»);", lambda x: x // 1000
    ),
    "negative_zero": Planted(
        (f32, pred), "return «__float_as_int(x) < 0 && x == x|x < 0»;", lambda x: np.signbit(x) & (x == x)
    ),
    "one_half": Planted((f16, f32), "float v = float(x); return «|v == -0x1.6a4p-7f ? -v : »v;", lambda x: x),
    "upper_half_of_a_pair": Planted(
        (f16x2, f32),
        "float v = __high2float(x); return «|v == 0x1.d3cp3f ? -v : »v;",
        lambda x: x[..., 1],
    ),
    "opposites": Planted(
        (f32, f32, pred), "return x + y >= 0 «|&& (x != -y or fabsf(x) != 37)»;", lambda x, y: x + y >= 0
    ),
    # NaNs and infinities
    "dropped_nan": Planted((f32, f32), "max«.NaN|».f32 $out, $x, 0.0;", lambda x: np.maximum(x, 0)),
    "nan_with_a_low_payload": Planted(
        (f32, pred), "return (__float_as_uint(x) & 0x7fffffff) > «0x7f800000|0x7f800001»;", np.isnan
    ),
    "nan_that_rounds_to_zero": Planted(
        (f32, f32),
        BF16_BY_HAND.format("x != x «|&& u != 0x7fffffff»", "0x7fff + (u >> 16 & 1)"),
        lambda x: x.astype(np.float32).astype(ml_dtypes.bfloat16),
    ),
    "infinity_times_zero": Planted(
        (f32, f32, f32, f32),
        "return «|isinf(x) && y == 0 && z == 1 ? z : »z != 1 ? z : x * y;",
        lambda x, y, z: np.where(z != 1, z, x * y),
    ),
    "negative_fp8_nan": Planted((e4m3, pred), "return «(x.__x & 0x7f)|x.__x» == 0x7f;", np.isnan),
    # Approximations
    "approximate_quotient": Planted((f32, f32, f32), "div.«rn|full».f32 $out, $x, $y;", np.divide),
    "approximate_root": Planted((f32, f32), "sqrt.«rn|approx».f32 $out, $x;", np.sqrt),
    "approximate_tanh": Planted(
        (f32, f32),
        'float y = tanhf(x); «|asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));» return y;',
        np.tanh,
        {"rtol": 2**-12},
    ),
    "approximate_logarithm": Planted((f32, f32), "return «log2f|__log2f»(x);", np.log2, {"ulps": 4}),
    # One architecture's branch
    "target_macro": Planted(
        (i32, i32),
        "NV_IF_ELSE_TARGET(NV_IS_EXACTLY_SM_89, (return x ^ «1|3»;), (return x ^ 1;))",
        lambda x: x ^ 1,
        archs=("sm_86", "sm_89"),
    ),
    "feature_macro": Planted(
        (i32, i32),
        "\n#ifdef __CUDA_ARCH_FEAT_SM90_ALL\nreturn «-1 - x|-x»;\n#endif\nreturn ~x;",
        np.invert,
        archs=ALL_AGES,
    ),
    "pasted_macro": Planted(
        (i32, i32),
        "\n#define JOIN(a, b) a##b\nreturn JOIN(__CUDA_, ARCH__) >= 1200 ? «-1 - x|-x» : ~x;",
        np.invert,
        archs=ALL_AGES,
    ),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", MISTAKES)
def test_the_mistake_is_caught_and_its_twin_passes(name):
    planted = MISTAKES[name]
    assert tuple(tc.check_intrinsic(planted.register(name, False), archs=planted.archs)) == planted.archs
    with pytest.raises(tc.CheckError, match="but its reference gives"):
        tc.check_intrinsic(planted.register(name, True), archs=planted.archs)
