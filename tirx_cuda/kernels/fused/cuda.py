"""A loop's elementwise steps on a GPU."""

import math

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.graph.elements import NARROW
from tirx_cuda.intrinsics.arithmetic import exp2_approx, max_nan, min_nan, rcp_approx
from tirx_cuda.kernels.fused.arithmetic import Arithmetic, bitcast, cast, word_of
from tirx_cuda.kernels.parts.language import Expr, constant
from tirx_cuda.plan.loop import Loop, Step
from tirx_cuda.registry.compat import dtype_of

_SMOOTH = ("add", "sub", "mul", "div", "neg", "sum", "exp", "sigmoid")
_E5M2_OVERFLOW = 61440.0  # halfway from its largest number to the next power of two


class CudaArithmetic(Arithmetic):
    """`exp` and `sigmoid` use approximate instructions where only narrow floats depend on them."""

    def __init__(self, loop: Loop) -> None:
        precise = {s.value for s in loop.stores if loop.buffers[s.access.buffer].dtype not in NARROW}
        for number, step in reversed(list(enumerate(loop.steps))):
            if step.op != "round_to" and (number in precise or step.op not in _SMOOTH):
                precise.update(step.args)
        self._rough = {
            step for i, step in enumerate(loop.steps) if i not in precise and step.dtype == "float32"
        }

    def apply(self, step: Step, dtypes: list[str], operands: list[Expr]) -> Expr:
        if step.op != "intrinsic":
            return super().apply(step, dtypes, operands)
        result = step.attr.target(
            [self.in_memory(dtype, x) for dtype, x in zip(dtypes, operands, strict=True)]
        )
        return cast("float32", result) if step.dtype in NARROW else result

    def function(self, step: Step, operands: list[Expr]) -> Expr:
        op, x, dtype = step.op, operands[0], dtype_of(operands[0])
        if op in ("maximum", "minimum"):
            return (max_nan if op == "maximum" else min_nan)(*operands)
        if op == "div":
            return tirx.Div(*operands)
        if op in ("exp", "sigmoid") and step in self._rough:
            power = exp2_approx(x * constant(math.log2(math.e) * (1 if op == "exp" else -1), dtype))
            return power if op == "exp" else rcp_approx(power + 1.0)
        if op == "sigmoid":
            return tirx.Div(constant(1, dtype), _libm("exp", x * constant(-1, dtype)) + constant(1, dtype))
        return _libm("rint" if op == "round" else op, *operands)

    def in_memory(self, dtype: str, value: Expr) -> Expr:
        """A value as its own type."""
        return bitcast(dtype, self.encode(dtype, value)) if dtype == "float8_e5m2" else cast(dtype, value)

    def round_to(self, dtype: str, value: Expr) -> Expr:
        return cast("float32", self.in_memory(dtype, value))

    def encode(self, dtype: str, value: Expr) -> Expr:
        bits = bitcast(word_of(dtype), cast(dtype, value))
        if dtype != "float8_e5m2":
            return bits
        return bits + cast(
            "uint8", _libm("fabs", value) >= _E5M2_OVERFLOW
        )  # CUDA saturates; infinity comes next

    def decode(self, dtype: str, bits: Expr) -> Expr:
        return cast("float32", bitcast(dtype, bits))


def _libm(name: str, *operands: Expr) -> Expr:
    dtype = dtype_of(operands[0])
    return T.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)
