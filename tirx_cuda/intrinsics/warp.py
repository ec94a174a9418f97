"""Reductions across a warp. All 32 lanes must make the call, and each gets its group's result."""

from collections.abc import Callable
from typing import Literal

import tirx_cuda as tc
from tirx_cuda.intrinsics.arithmetic import max_nan_ptx

Lanes = Literal[32, 16, 8, 4, 2, 1]


def _butterfly(lanes: int, combine: Callable[[str, str, str], str]) -> str:
    steps = [
        f"shfl.sync.bfly.b32 other, $out, {1 << bit}, 31, -1;\n{combine('$out', '$out', 'other')}"
        for bit in reversed(range(lanes.bit_length() - 1))
    ]
    return "\n".join([".reg .f32 other;", "mov.f32 $out, $x;", *steps])


@tc.register_codegen("cuda.tc.warp_sum")
def warp_sum(x: tc.f32, lanes: Lanes = 32) -> tc.f32:
    """The sum over each group of `lanes` neighbouring lanes."""
    return tc.asm(_butterfly(lanes, lambda result, a, b: f"add.f32 {result}, {a}, {b};"))


@tc.register_codegen("cuda.tc.warp_max")
def warp_max(x: tc.f32, lanes: Lanes = 32, *, arch: tc.Arch) -> tc.f32:
    """The maximum over each group of `lanes` neighbouring lanes, or NaN if one holds NaN."""
    return tc.asm(_butterfly(lanes, lambda *registers: max_nan_ptx(arch, *registers)))
