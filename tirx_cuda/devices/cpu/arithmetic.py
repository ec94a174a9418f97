"""A loop's elementwise steps on a CPU."""

import math

import ml_dtypes
from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.arithmetic import Arithmetic, decode_e8m0, encode_e8m0
from tirx_cuda.codegen.casts import bitcast, cast, number
from tirx_cuda.devices.cpu import facts, functions
from tirx_cuda.devices.cpu.lanes import by_lane, element_of, from_lanes, lanes_of, let, llvm
from tirx_cuda.graph.elements import E8M0, ELEMENTS, FLOATS, NARROW
from tirx_cuda.plan.loop import Loop, Step
from tirx_cuda.plan.precision import rough_steps
from tirx_cuda.tile.language import Expr

_INSTRUCTIONS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}
_SINGLE = ml_dtypes.finfo("float32")
_E4M3 = "float8_e4m3fn"
_E5M2_INFINITY, _FP8_NAN = 0x7C, 0x7F


class CpuArithmetic(Arithmetic):
    def __init__(self, loop: Loop | None = None) -> None:
        steps, self._rough = (loop.steps, rough_steps(loop)) if loop else ((), set())
        self._short, self._up_to_one = facts.with_short_nans(steps), facts.exponentials_up_to_one(steps)

    def given(self, dtype: str, value: Expr) -> Expr:
        """A scalar argument: rounded to its type, and with the default NaN for any other."""
        if dtype in NARROW:
            value = let(self.round_to(dtype, value))
        return T.Select(_is_nan(value), number(math.nan, value), value) if dtype in FLOATS else value

    def stored(self, dtype: str, step: Step, value: Expr) -> Expr:
        """The bits of a step's value, in a buffer of `dtype`."""
        return (
            _high_half(bitcast("uint32", value))
            if dtype == step.dtype == "bfloat16"
            else self.to_bits(dtype, value)
        )

    def apply(self, step: Step, dtypes: list[str], operands: list[Expr]) -> Expr:
        if step.op == "round_to" and step.dtype == "bfloat16" and step in self._short:
            return _without_low_half(_rounded(bitcast("uint32", operands[0]), 16))
        result = super().apply(step, dtypes, operands)
        # LLVM may fuse a product with a sum, and not alike in every pass over a row.
        is_product = step.dtype in FLOATS and step.op in ("mul", "div", "exp", "exp2")
        return llvm("arithmetic.fence", result) if is_product else result

    def function(self, step: Step, operands: list[Expr]) -> Expr:
        op, a, b = step.op, operands[0], operands[-1]
        if op in ("maximum", "minimum"):
            usual = T.Select(tirx.LT(b, a) if op == "maximum" else tirx.LT(a, b), a, b)  # b, if either is NaN
            return T.Select(_is_nan(a), a, usual)
        if op == "div":
            return tirx.Div(a, b)
        if op in _INSTRUCTIONS:
            return llvm(_INSTRUCTIONS[op], a)
        if op == "rsqrt":
            return tirx.Div(number(1.0, a), llvm("sqrt", a))
        if op in functions.FUNCTIONS and element_of(a) == "float32":
            is_rough = step in self._rough
            if step in self._up_to_one:
                return functions.rough_exp_up_to_one(a) if is_rough else functions.exp_up_to_one(a)
            return (functions.ROUGH_FUNCTIONS if is_rough else functions.FUNCTIONS)[op](a)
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
        return _without_low_half(_bfloat16_in_high_half(value))

    def encode(self, dtype: str, value: Expr) -> Expr:
        if dtype == "float16":
            return bitcast("uint16", cast(dtype, value))
        if dtype == "bfloat16":
            return _high_half(_bfloat16_in_high_half(value))
        return encode_e8m0(value) if dtype == E8M0 else _float8(dtype, value)

    def decode(self, dtype: str, bits: Expr) -> Expr:
        if dtype == "bfloat16":
            return bitcast("float32", _as_high_half(bits))
        if dtype == E8M0:
            return decode_e8m0(bits)
        half = cast("uint16", bits)
        if dtype != _E4M3:
            half = half if dtype == "float16" else half << number(8, half)
            return cast("float32", bitcast("float16", half))
        size, sign = half & number(0x7F, half), half & number(0x80, half)
        value = self.decode("float16", size << number(7, half) | sign << number(8, half))
        value *= number(2.0**8, value)  # float16's bias is 8 more
        return T.Select(tirx.EQ(size, number(_FP8_NAN, half)), number(math.nan, value), value)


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
    is_even, half = tirx.EQ(bits & number(2**dropped, bits), number(0, bits)), 2 ** (dropped - 1)
    return bits + T.Select(is_even, number(half - 1, bits), number(half, bits))


def _high_half(bits: Expr) -> Expr:
    """For a vector, one shuffle does the work of a shift and a truncation. Both hosts are little-endian."""
    if (lanes := lanes_of(bits)) == 1:
        return cast("uint16", bits >> number(16, bits))
    return tirx.Shuffle([T.reinterpret(f"uint16x{2 * lanes}", bits)], list(range(1, 2 * lanes, 2)))


def _as_high_half(bits: Expr) -> Expr:
    if (lanes := lanes_of(bits)) == 1:
        return cast("uint32", bits) << T.uint32(16)
    places = [place for lane in range(lanes) for place in (lanes, lane)]
    return T.reinterpret(f"uint32x{lanes}", tirx.Shuffle([bits, number(0, bits)], places))


def _without_low_half(bits: Expr) -> Expr:
    return bitcast("float32", bits & number(0xFFFF0000, bits))


def _bfloat16_in_high_half(value: Expr) -> Expr:
    """x86's instruction for this flushes subnormals."""
    bits = bitcast("uint32", value)
    return T.Select(_is_nan(value), number(0x7FC00000, bits), _rounded(bits, 16))


def _float8(dtype: str, value: Expr) -> Expr:
    info, size = ml_dtypes.finfo(dtype), let(llvm("fabs", value))
    size = functions.at_most(size, float(info.max)) if dtype == _E4M3 else size
    bits, dropped = bitcast("uint32", size), _SINGLE.nmant - info.nmant
    rebias = number(info.minexp - _SINGLE.minexp << info.nmant, bits)
    normal = (_rounded(bits, dropped) >> number(dropped, bits)) - rebias
    normal = normal if dtype == _E4M3 else tirx.Min(normal, number(_E5M2_INFINITY, bits))
    unit = number(float(info.smallest_subnormal) * 2.0**_SINGLE.nmant, value)  # its last bit is the format's
    subnormal = bitcast("uint32", size + unit) - bitcast("uint32", unit)
    code = T.Select(tirx.LT(size, number(float(info.smallest_normal), value)), subnormal, normal)
    sign = bitcast("uint32", value) >> number(24, bits) & number(0x80, bits)
    return cast("uint8", T.Select(_is_nan(value), number(_FP8_NAN, bits), code) | sign)
