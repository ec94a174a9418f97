"""Bit operations that TVM cannot build, or that NVRTC does not recognise."""

from typing import Any, TypeVar

from tvm import tirx

import tirx_cuda as tc
from tirx_cuda.intrinsics import bits

Unsupported = TypeVar("Unsupported", tc.i8, tc.u8, tc.i16, tc.u16, tc.i32, tc.i64)
Count = TypeVar("Count", tc.u32, tc.i32)


@tc.register_rule(tirx.popcount)
def popcount(x: Unsupported) -> Any:
    return bits.popcount(x)


def _funnel(shift: tc.Intrinsic, high: Any, low: Any, count: Any) -> Any:
    """A funnel shift by a count from 0 to 32, outside which the two shifts have no defined result."""
    if isinstance(count, tirx.BitwiseAnd) and isinstance(count.b, tirx.IntImm) and count.b.value == 31:
        return shift(high, low, count.a.astype("uint32"), wrap=True)
    return shift(high, low, count.astype("uint32"))


@tc.register_rule(lambda high, low, count: high << count | low >> 32 - count)
def funnel_left(high: tc.u32, low: tc.u32, count: Count) -> Any:
    return _funnel(bits.funnel_left, high, low, count)


@tc.register_rule(lambda high, low, count: high << 32 - count | low >> count)
def funnel_right(high: tc.u32, low: tc.u32, count: Count) -> Any:
    return _funnel(bits.funnel_right, high, low, count)
