"""A loop's elementwise steps on a GPU."""

import math

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.arithmetic import Arithmetic, decode_e8m0, encode_e8m0
from tirx_cuda.codegen.casts import bitcast, cast, word_of
from tirx_cuda.graph.elements import E8M0, computed_in
from tirx_cuda.intrinsics.arithmetic import exp2_approx, max_nan, min_nan, rcp_approx
from tirx_cuda.plan.loop import Loop, Step
from tirx_cuda.plan.precision import rough_steps, softmaxes
from tirx_cuda.tile.language import Expr, constant
from tirx_cuda.tvm_compat.nodes import dtype_of

_E5M2_OVERFLOW = 61440.0  # halfway from its largest number to the next power of two
# log2(erfc(t)) / t, highest power first: a minimax fit that keeps erfc within 6e-8 for every t >= 0.
_LOG_ERFC = (
    -4.53585557e-05, 0.000445507322, -0.00148944067, -0.000774631092, 0.0282536822, -0.148481616,
    -0.918416393, -1.62790859,
)  # fmt: skip


class CudaArithmetic(Arithmetic):
    """`exp`, `sigmoid`, `1 + erf` and softmax's division are approximate if only narrow floats need them."""

    def __init__(self, loop: Loop) -> None:
        self._rough, self._moderate = rough_steps(loop), {found.total for found in softmaxes(loop)}

    def apply(self, step: Step, dtypes: list[str], operands: list[Expr]) -> Expr:
        if step.op != "intrinsic":
            return super().apply(step, dtypes, operands)
        result = step.attr.target(
            [self.in_memory(dtype, x) for dtype, x in zip(dtypes, operands, strict=True)]
        )
        return self.in_registers(step.dtype, result)

    def function(self, step: Step, operands: list[Expr]) -> Expr:
        op, x, dtype = step.op, operands[0], dtype_of(operands[0])
        if op in ("maximum", "minimum"):
            return (max_nan if op == "maximum" else min_nan)(*operands)
        if op == "div":
            is_rough = step in self._rough and step.args[1] in self._moderate
            return x * rcp_approx(operands[1]) if is_rough else tirx.Div(*operands)
        if op in ("exp", "sigmoid") and step in self._rough:
            power = exp2_approx(x * constant(math.log2(math.e) * (1 if op == "exp" else -1), dtype))
            return power if op == "exp" else rcp_approx(power + 1.0)
        if op == "erf" and step in self._rough:
            size, power = _libm("fabs", x), constant(_LOG_ERFC[0], dtype)
            for coefficient in _LOG_ERFC[1:]:
                power = power * size + constant(coefficient, dtype)
            return _libm("copysign", constant(1, dtype) - exp2_approx(power * size), x)
        if op == "sigmoid":
            return tirx.Div(constant(1, dtype), _libm("exp", x * constant(-1, dtype)) + constant(1, dtype))
        return _libm("rint" if op == "round" else op, *operands)

    def in_memory(self, dtype: str, value: Expr) -> Expr:
        """A value as its own type."""
        rounds_otherwise = dtype in ("float8_e5m2", E8M0)  # in CUDA than in torch
        return bitcast(dtype, self.encode(dtype, value)) if rounds_otherwise else cast(dtype, value)

    def in_registers(self, dtype: str, value: Expr) -> Expr:
        """A value of its own type, as a step holds it."""
        return decode_e8m0(bitcast("uint8", value)) if dtype == E8M0 else cast(computed_in(dtype), value)

    def round_to(self, dtype: str, value: Expr) -> Expr:
        return self.in_registers(dtype, self.in_memory(dtype, value))

    def encode(self, dtype: str, value: Expr) -> Expr:
        if dtype == E8M0:
            return encode_e8m0(value)
        bits = bitcast(word_of(dtype), cast(dtype, value))
        if dtype != "float8_e5m2":
            return bits
        overflows = _libm("fabs", value) >= _E5M2_OVERFLOW  # CUDA saturates; infinity is the next number
        return bits + cast("uint8", overflows)

    def decode(self, dtype: str, bits: Expr) -> Expr:
        return self.in_registers(dtype, bitcast(dtype, bits))


def _libm(name: str, *operands: Expr) -> Expr:
    dtype = dtype_of(operands[0])
    return T.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)
