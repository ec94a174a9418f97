"""Arithmetic on f16 and bf16, singly or in packed pairs. Every result is rounded once, to nearest even."""

from typing import Literal, TypeVar

import tirx_cuda as tc
from tirx_cuda.intrinsics.snippets import extremum, for_type, in_float32, narrow_pair, widen_pair

Half = TypeVar("Half", tc.f16, tc.bf16, tc.f16x2, tc.bf16x2)
Pair = TypeVar("Pair", tc.f16x2, tc.bf16x2)

# An operation as a multiply-add with a bf16 constant: 1, -1 or -0.
_AS_FMA = {
    "add": ("3F80", "$a, constant, $b"),
    "sub": ("BF80", "$b, constant, $a"),
    "mul": ("8000", "$a, $b, constant"),
}


def _binary(arch: tc.Arch, op: Literal["add", "sub", "mul"], name: str) -> str:
    if name.startswith("f16") or arch.has("sm_90"):
        return f"{op}.rn.{name} $out, $a, $b;"
    if not arch.has("sm_80"):  # float32 has over twice the digits, so rounding twice is harmless
        return in_float32(arch, name, lambda *names: f"{op}.rn.f32 {', '.join(names)};", "$out", "$a", "$b")
    (constant, operands), lanes = _AS_FMA[op], 2 if name.endswith("x2") else 1
    return f""".reg .b{16 * lanes} constant;
        mov.b{16 * lanes} constant, 0x{constant * lanes};
        fma.rn.{name} $out, {operands};"""


def _fma_to_odd(result: str, *operands: str) -> str:
    """Truncate, and set the last bit if that lost anything: a second rounding is then as good as a first."""
    return f"""{{ .reg .f32 down, up; .reg .b32 odd; .reg .pred inexact;
        fma.rm.f32 down, {", ".join(operands)};
        fma.rp.f32 up, {", ".join(operands)};
        fma.rz.f32 odd, {", ".join(operands)};
        setp.ne.f32 inexact, down, up;
        @inexact or.b32 odd, odd, 1;
        mov.b32 {result}, odd; }}"""


def _fma(arch: tc.Arch, name: str, relu: bool) -> str:
    if arch.has("sm_80") or (name.startswith("f16") and not relu):
        return f"fma.rn{'.relu' * relu}.{name} $out, $a, $b, $c;"

    def compute(result: str, *operands: str) -> str:
        return _fma_to_odd(result, *operands) + relu * extremum(arch, "max", "f32", result, result, "0.0")

    return in_float32(arch, name, compute, "$out", "$a", "$b", "$c")


@tc.register_codegen("cuda.tc.half_add", pure=True)
def half_add(a: Half, b: Half, arch: tc.Arch) -> Half:
    """a + b, never fused with a multiplication."""
    return for_type(a.type, lambda name: _binary(arch, "add", name))


@tc.register_codegen("cuda.tc.half_sub", pure=True)
def half_sub(a: Half, b: Half, arch: tc.Arch) -> Half:
    """a - b, never fused with a multiplication."""
    return for_type(a.type, lambda name: _binary(arch, "sub", name))


@tc.register_codegen("cuda.tc.half_mul", pure=True)
def half_mul(a: Half, b: Half, arch: tc.Arch) -> Half:
    """a * b, never fused with an addition."""
    return for_type(a.type, lambda name: _binary(arch, "mul", name))


@tc.register_codegen("cuda.tc.half_fma", pure=True)
def half_fma(a: Half, b: Half, c: Half, relu: bool = False, *, arch: tc.Arch) -> Half:
    """a * b + c, rounded once. With `relu`, a negative result becomes zero, and NaN stays."""
    return for_type(a.type, lambda name: _fma(arch, name, relu))


@tc.register_codegen("cuda.tc.pack_f16x2", pure=True)
def pack_f16x2(low: tc.f32, high: tc.f32, arch: tc.Arch) -> tc.f16x2:
    """Two float32 values, rounded to a pair of f16. In memory, `low` comes first."""
    return tc.asm(narrow_pair(arch, "f16", "$out", "$low", "$high"))


@tc.register_codegen("cuda.tc.pack_bf16x2", pure=True)
def pack_bf16x2(low: tc.f32, high: tc.f32, arch: tc.Arch) -> tc.bf16x2:
    """Two float32 values, rounded to a pair of bf16. In memory, `low` comes first."""
    return tc.asm(narrow_pair(arch, "bf16", "$out", "$low", "$high"))


@tc.register_codegen("cuda.tc.unpack_pair", pure=True)
def unpack_pair(pair: Pair) -> tuple[tc.f32, tc.f32]:
    """The low and the high half of a pair, as float32."""
    return tc.asm(widen_pair(pair.type.name.removesuffix("x2"), "$out0", "$out1", "$pair"))
