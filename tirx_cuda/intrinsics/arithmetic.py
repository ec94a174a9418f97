"""Maximum and minimum that keep a NaN, and functions that take one instruction."""

from typing import TypeVar

import tirx_cuda as tc
from tirx_cuda.intrinsics.snippets import extremum, for_type

Float = TypeVar("Float", tc.f32, tc.f64, tc.f16, tc.bf16, tc.f16x2, tc.bf16x2)


@tc.register_codegen("cuda.tc.max_nan", pure=True)
def max_nan(a: Float, b: Float, arch: tc.Arch) -> Float:
    """The larger value, or NaN if either is, as `torch.maximum`. CUDA's `fmaxf` drops a NaN."""
    return for_type(a.type, lambda name: extremum(arch, "max", name, "$out", "$a", "$b"))


@tc.register_codegen("cuda.tc.min_nan", pure=True)
def min_nan(a: Float, b: Float, arch: tc.Arch) -> Float:
    """The smaller value, or NaN if either is, as `torch.minimum`. CUDA's `fminf` drops a NaN."""
    return for_type(a.type, lambda name: extremum(arch, "min", name, "$out", "$a", "$b"))


# The error bounds below are those of the PTX ISA, 9.7.3.


@tc.register_codegen("cuda.tc.exp2_approx")
def exp2_approx(x: tc.f32) -> tc.f32:
    """2**x to 2 ulp, in one instruction. Subnormal results become zero."""
    return tc.asm("ex2.approx.ftz.f32 $out, $x;")


@tc.register_codegen("cuda.tc.log2_approx")
def log2_approx(x: tc.f32) -> tc.f32:
    """log2(x) in one instruction. Subnormal operands count as zero.

    The error is at most 2**-22: absolute for x between 0.5 and 2, and relative elsewhere.
    """
    return tc.asm("lg2.approx.ftz.f32 $out, $x;")


@tc.register_codegen("cuda.tc.rcp_approx")
def rcp_approx(x: tc.f32) -> tc.f32:
    """1/x to 1 ulp, in one instruction. Subnormal operands and results count as zero."""
    return tc.asm("rcp.approx.ftz.f32 $out, $x;")


@tc.register_codegen("cuda.tc.rsqrt_approx")
def rsqrt_approx(x: tc.f32) -> tc.f32:
    """1/sqrt(x) to a relative error of 2**-22.9, in one instruction. Subnormal operands count as zero."""
    return tc.asm("rsqrt.approx.ftz.f32 $out, $x;")
