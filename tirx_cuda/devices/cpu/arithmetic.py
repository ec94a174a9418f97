"""A loop's elementwise steps on a CPU."""

import math

import ml_dtypes
from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.devices.cpu.functions import FUNCTIONS, at_most
from tirx_cuda.devices.cpu.lanes import by_lane, element_of, from_lanes, lanes_of, let, llvm
from tirx_cuda.graph.elements import ELEMENTS, FLOATS
from tirx_cuda.kernels.fused.arithmetic import Arithmetic, bitcast, cast, number
from tirx_cuda.kernels.parts.language import Expr
from tirx_cuda.plan.loop import Step

_INSTRUCTIONS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}
_SINGLE = ml_dtypes.finfo("float32")
_E4M3 = "float8_e4m3fn"
_E5M2_INFINITY, _FP8_NAN = 0x7C, 0x7F


class CpuArithmetic(Arithmetic):
    def apply(self, step: Step, dtypes: list[str], operands: list[Expr]) -> Expr:
        result = super().apply(step, dtypes, operands)
        # LLVM may fuse a product with a sum, and not alike in every pass over a row.
        is_product = step.dtype in FLOATS and step.op in ("mul", "div", "exp", "exp2")
        return llvm("arithmetic.fence", result) if is_product else result

    def function(self, step: Step, operands: list[Expr]) -> Expr:
        op, a, b = step.op, operands[0], operands[-1]
        if op in (
            "maximum",
            "minimum",
        ):  # the inner choice is one instruction, which gives b if either is NaN
            return T.Select(
                _is_nan(a), a, T.Select(tirx.LT(b, a) if op == "maximum" else tirx.LT(a, b), a, b)
            )
        if op == "div":
            return tirx.Div(a, b)
        if op in _INSTRUCTIONS:
            return llvm(_INSTRUCTIONS[op], a)
        if op == "rsqrt":
            return tirx.Div(number(1.0, a), llvm("sqrt", a))
        if op in FUNCTIONS and element_of(a) == "float32":
            return FUNCTIONS[op](a)
        if op == "sigmoid":
            return tirx.Div(number(1.0, a), number(1.0, a) + _libm("exp", a * number(-1.0, a)))
        return _libm(op, *operands)

    def widened(self, dtype: str, value: Expr) -> Expr:
        """TVM tells LLVM that unsigned numbers do not wrap either. LLVM narrows the arithmetic again."""
        bits = ELEMENTS[dtype].bits
        return cast(f"int{2 * bits}", cast(f"int{bits}", value))

    def round_to(self, dtype: str, value: Expr) -> Expr:
        if dtype != "bfloat16":
            return self.decode(dtype, let(self.encode(dtype, value)))
        bits = _bfloat16_in_high_half(value)
        return bitcast("float32", bits & number(0xFFFF0000, bits))

    def encode(self, dtype: str, value: Expr) -> Expr:
        if dtype == "float16":
            return bitcast("uint16", cast(dtype, value))
        if dtype == "bfloat16":
            bits = _bfloat16_in_high_half(value)
            return cast("uint16", bits >> number(16, bits))
        return _float8(dtype, value)

    def decode(self, dtype: str, bits: Expr) -> Expr:
        if dtype == "bfloat16":
            word = cast("uint32", bits)
            return bitcast("float32", word << number(16, word))
        half = cast("uint16", bits)
        if dtype != _E4M3:
            half = half if dtype == "float16" else half << number(8, half)
            return cast("float32", bitcast("float16", half))
        size, sign = half & number(0x7F, half), half & number(0x80, half)
        value = self.decode(
            "float16", size << number(7, half) | sign << number(8, half)
        )  # its bias is 8 more
        return T.Select(
            tirx.EQ(size, number(_FP8_NAN, half)), number(math.nan, value), value * number(256, value)
        )


def _is_nan(x: Expr) -> Expr:
    return tirx.Not(tirx.EQ(x, x))


def _libm(name: str, *operands: Expr) -> Expr:
    dtype, parts = element_of(operands[0]), [by_lane(x) for x in operands]
    name += "f" * (dtype == "float32")
    return from_lanes(
        dtype, lanes_of(operands[0]), lambda lane: T.call_pure_extern(dtype, name, *(x(lane) for x in parts))
    )


def _rounded(bits: Expr, dropped: int) -> Expr:
    """Ready to lose its low bits: to nearest, and ties to even."""
    return bits + number(2 ** (dropped - 1) - 1, bits) + (bits >> number(dropped, bits) & number(1, bits))


def _bfloat16_in_high_half(value: Expr) -> Expr:
    """x86's instruction for this flushes subnormals."""
    bits = bitcast("uint32", value)
    return T.Select(_is_nan(value), number(0x7FC00000, bits), _rounded(bits, 16))


def _float8(dtype: str, value: Expr) -> Expr:
    info, size = ml_dtypes.finfo(dtype), let(llvm("fabs", value))
    size = at_most(size, float(info.max)) if dtype == _E4M3 else size
    bits, dropped = bitcast("uint32", size), _SINGLE.nmant - info.nmant
    rebias = number(info.minexp - _SINGLE.minexp << info.nmant, bits)
    normal = (_rounded(bits, dropped) >> number(dropped, bits)) - rebias
    normal = normal if dtype == _E4M3 else tirx.Min(normal, number(_E5M2_INFINITY, bits))
    unit = number(float(info.smallest_subnormal) * 2.0**_SINGLE.nmant, value)  # its last bit is the format's
    subnormal = bitcast("uint32", size + unit) - bitcast("uint32", unit)
    code = T.Select(tirx.LT(size, number(float(info.smallest_normal), value)), subnormal, normal)
    sign = bitcast("uint32", value) >> number(24, bits) & number(0x80, bits)
    return cast("uint8", T.Select(_is_nan(value), number(_FP8_NAN, bits), code) | sign)
