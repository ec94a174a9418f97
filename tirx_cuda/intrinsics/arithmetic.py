"""Scalar arithmetic. Error bounds are those of the PTX ISA."""

import tirx_cuda as tc


def max_nan_ptx(arch: tc.Arch, result: str, a: str, b: str) -> str:
    """PTX for the larger of two float32 values, or NaN if either is."""
    if arch.has("sm_80"):
        return f"max.NaN.f32 {result}, {a}, {b};"
    return f"""{{ .reg .pred nan;
        setp.nan.f32 nan, {a}, {b};
        max.f32 {result}, {a}, {b};
        @nan mov.f32 {result}, 0f7FFFFFFF; }}"""


@tc.register_codegen("cuda.tc.max_nan", pure=True)
def max_nan(a: tc.f32, b: tc.f32, arch: tc.Arch) -> tc.f32:
    """The larger value, or NaN if either is, as `torch.maximum`. CUDA's `fmaxf` drops a NaN."""
    return tc.asm(max_nan_ptx(arch, "$out", "$a", "$b"))


@tc.register_codegen("cuda.tc.exp2_approx")
def exp2_approx(x: tc.f32) -> tc.f32:
    """2**x to 2 ulp, in one instruction. Subnormal results become zero."""
    return tc.asm("ex2.approx.ftz.f32 $out, $x;")


@tc.register_codegen("cuda.tc.rcp_approx")
def rcp_approx(x: tc.f32) -> tc.f32:
    """1/x to 1 ulp, in one instruction. Subnormal operands and results count as zero."""
    return tc.asm("rcp.approx.ftz.f32 $out, $x;")
