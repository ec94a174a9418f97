"""A loop's arguments."""

from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import bitcast, cast, number, word_of
from tirx_cuda.codegen.frame import Frame, index_type
from tirx_cuda.devices.cpu import lanes
from tirx_cuda.devices.cpu.arithmetic import CpuArithmetic
from tirx_cuda.devices.cpu.lanes import let
from tirx_cuda.graph.elements import FLOATS
from tirx_cuda.plan.loop import Loop
from tirx_cuda.tile.language import Expr


class PackedFrame(Frame):
    """Each argument is a word of 64 bits: an address, a float64 or an integer. Buffers hold bits."""

    def __init__(self, loop: Loop, arguments: Any) -> None:
        self.arithmetic = CpuArithmetic(loop)
        words = (arguments[place] for place in range(len(signature(loop))))
        self.addresses = [let(next(words)) for _ in loop.buffers]
        buffers = {
            n: lanes.memory_at(self.addresses[n], word_of(x.dtype)) for n, x in enumerate(loop.buffers)
        }
        scalars = [let(bitcast("float64" if x in FLOATS else "int64", next(words))) for x in loop.scalars]
        super().__init__(loop, buffers, scalars, [let(cast(index_type(loop), word)) for word in words])

    def floor_divmod(self, value: Expr, by: Expr | int) -> tuple[Expr, Expr]:
        """TVM's code generator has only the division that truncates."""
        value = let(value)
        is_negative = tirx.LT(value, number(0, value))
        divisor = number(by, value) if isinstance(by, int) else lanes.spread(by, lanes.lanes_of(value))
        quotient = let(T.Select(is_negative, ~tirx.Div(~value, divisor), tirx.Div(value, divisor)))
        return quotient, value - quotient * divisor


def signature(loop: Loop) -> str:
    """Of its arguments, for `struct`."""
    scalars = "".join("d" if dtype in FLOATS else "q" for dtype in loop.scalars)
    return "Q" * len(loop.buffers) + scalars + "q" * (loop.parameters + 2)
