"""Counting, combining and shifting bits."""

from typing import Any, TypeVar

import tirx_cuda as tc

Integer = TypeVar("Integer", tc.i32, tc.u32, tc.i64, tc.u64, tc.i16, tc.u16, tc.i8, tc.u8)


@tc.register_codegen("cuda.tc.popcount", pure=True)
def popcount(x: Integer) -> Integer:
    """The number of one bits, in two's complement. TVM's own takes only uint32 and uint64."""
    bits = x.type.bits
    if bits == 32:
        return tc.asm("popc.b32 $out, $x;")
    if bits == 64:
        return tc.asm(".reg .b32 count; popc.b64 count, $x; cvt.u64.u32 $out, count;")
    return tc.asm(
        f".reg .b32 count; cvt.u32.u{bits} count, $x; popc.b32 count, count; cvt.u16.u32 $out, count;"
    )


@tc.register_codegen("cuda.tc.lop3", pure=True)
def lop3(a: tc.u32, b: tc.u32, c: tc.u32, table: int = 0xEA) -> tc.u32:
    """Any function of three bits, at each place. `table` is that function of 0xF0, 0xCC and 0xAA.

    The default is `a & b | c`.
    """
    if not 0 <= table < 256:
        raise tc.OperandError(f"table has 8 bits, so it cannot be {table:#x}")
    return tc.asm("lop3.b32 $out, $a, $b, $c, $table;")


def _funnel(direction: str, wrap: bool) -> Any:
    return tc.asm(f"shf.{direction}.{'wrap' if wrap else 'clamp'}.b32 $out, $low, $high, $count;")


@tc.register_codegen("cuda.tc.funnel_left", pure=True)
def funnel_left(high: tc.u32, low: tc.u32, count: tc.u32, wrap: bool = False) -> tc.u32:
    """The upper word of the 64 bits `high:low` after a shift to the left. Equal words make a rotation.

    The shift is `min(count, 32)`, or `count % 32` with `wrap`.
    """
    return _funnel("l", wrap)


@tc.register_codegen("cuda.tc.funnel_right", pure=True)
def funnel_right(high: tc.u32, low: tc.u32, count: tc.u32, wrap: bool = False) -> tc.u32:
    """The lower word of `high:low` after a shift to the right. `count` is as in `funnel_left`."""
    return _funnel("r", wrap)
