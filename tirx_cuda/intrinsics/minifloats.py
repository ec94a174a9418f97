"""fp8 and fp4, packed in 32-bit words with the first value in the lowest bits.

Older targets get the same bits from integer and float32 instructions.
"""

import struct
from typing import Any, Literal, NamedTuple

import tirx_cuda as tc
from tirx_cuda.intrinsics.snippets import widen_pair

Fp8 = Literal["e4m3", "e5m2"]
Four: Any = tc.f32[4]
Eight: Any = tc.f32[8]
TwoWords: Any = tc.u32[2]

# Adding one unit to a NaN's code, and to no other, carries into the exponent's top bit.
_FROM_E4M3 = """{ .reg .b32 carries, factor;
    and.b32 signs, halves, 0x80008000; xor.b32 halves, halves, signs; shr.u32 halves, halves, 1;
    add.u32 carries, halves, 0x00800080; and.b32 carries, carries, 0x40004000;
    lop3.b32 halves, halves, signs, carries, 0xFE;
    mov.b32 factor, 0x5C005C00; mul.rn.f16x2 halves, halves, factor; }"""


class _Format(NamedTuple):
    bits: int
    fraction: int  # bits
    bias: int
    largest: float
    for_nan: int  # the code that NaN converts to


_FORMATS = {
    "e4m3": _Format(8, 3, 7, 448.0, 0x7F),
    "e5m2": _Format(8, 2, 15, 57344.0, 0x7F),
    "e2m1": _Format(4, 1, 1, 6.0, 0x7),
}


def _is_native(arch: tc.Arch, name: str) -> bool:
    """PTX ISA, 9.7.9.21: fp4 needs one of Blackwell's chip or family targets."""
    return any(map(arch.has, ("sm_100f", "sm_110f", "sm_120f") if name == "e2m1" else ("sm_89",)))


def _bits_of(value: float) -> str:
    return f"0x{struct.pack('>f', value).hex()}"


def _encode(format: _Format, index: int) -> str:
    """Adding a large power of two rounds the value, and leaves its count of units in the low bits."""
    value, least_normal = f"$values[{index}]", _bits_of(2.0 ** (1 - format.bias))
    dropped = 23 - format.fraction
    return f"""abs.f32 code, {value};
        min.f32 code, code, {format.largest};
        and.b32 exponent, code, 0x7f800000;
        max.u32 exponent, exponent, {least_normal};
        add.u32 large, exponent, {dropped << 23};
        add.rn.f32 code, code, large;
        sub.u32 code, code, large;
        sub.u32 exponent, exponent, {least_normal};
        shr.u32 exponent, exponent, {dropped};
        add.u32 code, code, exponent;
        mov.b32 sign, {value};
        shr.u32 sign, sign, 31;
        mad.lo.u32 code, sign, {1 << format.bits - 1}, code;
        setp.nan.f32 nan, {value}, {value};
        @nan mov.b32 code, {format.for_nan};
        mad.lo.u32 $out, code, {1 << index * format.bits}, $out;"""


def _decode(name: str, index: int) -> str:
    """The code's fields, moved to where f16 has them, are the value times a power of two."""
    format, result = _FORMATS[name], f"$out[{index}]"
    lines = f"""bfe.u32 code, $word, {index * format.bits}, {format.bits - 1};
        bfe.u32 sign, $word, {(index + 1) * format.bits - 1}, 1;
        shl.b32 sign, sign, 15;
        mad.lo.u32 sign, code, {1 << 10 - format.fraction}, sign;
        cvt.u16.u32 half, sign;
        cvt.f32.f16 {result}, half;
        mul.f32 {result}, {result}, {2.0 ** (15 - format.bias)};"""
    if name == "e4m3":  # it has no infinity, and one NaN
        lines += f"\nsetp.eq.u32 nan, code, 0x7f;\n@nan mov.f32 {result}, 0f7FFFFFFF;"
    return lines


def _pairs(name: str) -> tuple[str, list[str]]:
    """The declaration of a register for each pair in a word, and their names."""
    bits = 2 * _FORMATS[name].bits
    return f".reg .b{bits} pair<{32 // bits}>;", [f"pair{i}" for i in range(32 // bits)]


def _pack(arch: tc.Arch, name: str) -> Any:
    declaration, pairs = _pairs(name)
    if not _is_native(arch, name):
        lines = [".reg .b32 code, exponent, large, sign; .reg .pred nan;", "mov.b32 $out, 0;"]
        return tc.asm("\n".join([*lines, *(_encode(_FORMATS[name], i) for i in range(2 * len(pairs)))]))
    lines = [
        f"cvt.rn.satfinite.{name}x2.f32 {pair}, $values[{2 * i + 1}], $values[{2 * i}];"
        for i, pair in enumerate(pairs)
    ]
    return tc.asm("\n".join([declaration, *lines, f"mov.b32 $out, {{{', '.join(pairs)}}};"]))


def _unpack(arch: tc.Arch, name: str) -> Any:
    declaration, pairs = _pairs(name)
    if not _is_native(arch, name):
        lines = [".reg .b32 code, sign; .reg .b16 half; .reg .pred nan;"]
        return tc.asm("\n".join([*lines, *(_decode(name, i) for i in range(2 * len(pairs)))]))
    lines = [declaration, ".reg .b32 halves;", f"mov.b32 {{{', '.join(pairs)}}}, $word;"]
    for i, pair in enumerate(pairs):
        lines.append(f"cvt.rn.f16x2.{name}x2 halves, {pair};")
        lines.append(widen_pair("f16", f"$out[{2 * i}]", f"$out[{2 * i + 1}]", "halves"))
    return tc.asm("\n".join(lines))


@tc.register_codegen("cuda.tc.pack_fp8", pure=True)
def pack_fp8(values: Four, format: Fp8 = "e4m3", *, arch: tc.Arch) -> tc.u32:
    """Four values rounded to nearest even, in two instructions from sm_89.

    What is too large, infinity included, becomes the largest finite value: 448 or 57344. NaN stays.
    """
    return _pack(arch, format)


@tc.register_codegen("cuda.tc.unpack_fp8", pure=True)
def unpack_fp8(word: tc.u32, format: Fp8 = "e4m3", *, arch: tc.Arch) -> Four:
    """The four fp8 values in a word."""
    return _unpack(arch, format)


@tc.register_codegen("cuda.tc.widen_fp8", pure=True, arch="sm_80")
def widen_fp8(
    word: tc.u32, format: Fp8 = "e4m3", dtype: Literal["f16", "bf16"] = "f16", *, arch: tc.Arch
) -> TwoWords:
    """The four fp8 values in a word, as the bits of two pairs of halves."""
    lines = [".reg .b16 pair<2>; .reg .b32 halves, signs; .reg .f32 x, y;"]
    for n in range(2):
        if arch.has("sm_89"):
            lines += [f"mov.b32 {{pair0, pair1}}, $word; cvt.rn.f16x2.{format}x2 halves, pair{n};"]
        else:  # e5m2 is the upper byte of an f16. One place lower, e4m3 is an f16 times 2**-8.
            lines += [f"prmt.b32 halves, $word, 0, {0x1404 + 0x2020 * n};"]
            lines += [_FROM_E4M3] * (format == "e4m3")
        through_floats = f"{widen_pair('f16', 'x', 'y', 'halves')} cvt.rn.bf16x2.f32 $out[{n}], y, x;"
        lines.append(f"mov.b32 $out[{n}], halves;" if dtype == "f16" else through_floats)
    return tc.asm("\n".join(lines))


@tc.register_codegen("cuda.tc.pack_fp4", pure=True)
def pack_fp4(values: Eight, arch: tc.Arch) -> tc.u32:
    """Eight values rounded to nearest even in e2m1, in four instructions on Blackwell's a and f targets.

    What is too large becomes 6 or -6. NaN becomes 6, since the format has none.
    """
    return _pack(arch, "e2m1")


@tc.register_codegen("cuda.tc.unpack_fp4", pure=True)
def unpack_fp4(word: tc.u32, arch: tc.Arch) -> Eight:
    """The eight e2m1 values in a word."""
    return _unpack(arch, "e2m1")
