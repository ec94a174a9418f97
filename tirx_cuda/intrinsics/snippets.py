"""Pieces of PTX that several intrinsics share. Each takes the names of its registers, result first."""

from collections.abc import Callable
from typing import Any, Literal

import tirx_cuda as tc

Snippet = Callable[..., str]


def ptx_type(scalar: Any) -> str:
    """As an arithmetic instruction spells it: `s32` for `tc.i32`."""
    return scalar.name.replace("i", "s")


def for_type(scalar: Any, template: Callable[[str], str]) -> Any:
    """The body `template(name of the type)`. One over single halves gets its packed form too."""
    is_half = scalar in (tc.f16, tc.bf16)
    return tc.asm(template(scalar.name), packed=template(f"{scalar.name}x2") if is_half else None)


def wait_for_groups(opcode: str, pending: int) -> Any:
    """ptxas would take a negative count for a large one, and so wait for nothing."""
    if pending < 0:
        raise tc.OperandError(f"pending is a number of groups, so it cannot be {pending}")
    return tc.asm(f"{opcode} {pending};")


def widen(half: str, result: str, value: str) -> str:
    """From `half`, which is "f16" or "bf16", to float32."""
    if half == "f16":
        return f"cvt.f32.f16 {result}, {value};"
    # A bf16 is the upper half of a float32.
    return f"{{ .reg .b32 bits; cvt.u32.u16 bits, {value}; shl.b32 {result}, bits, 16; }}"


def narrow(arch: tc.Arch, half: str, result: str, value: str) -> str:
    """From float32 to `half`, rounded to nearest even."""
    if half == "f16" or arch.has("sm_80"):
        return f"cvt.rn.{half}.f32 {result}, {value};"
    # Add just under half a unit, plus the last kept bit so that ties go to even, and truncate.
    return f"""{{ .reg .b32 bits, odd; .reg .pred nan;
        mov.b32 bits, {value};
        bfe.u32 odd, bits, 16, 1;
        add.u32 bits, bits, 0x7fff;
        add.u32 bits, bits, odd;
        shr.u32 bits, bits, 16;
        cvt.u16.u32 {result}, bits;
        setp.nan.f32 nan, {value}, {value};
        @nan mov.b16 {result}, 0x7fff; }}"""


def narrow_pair(arch: tc.Arch, half: str, result: str, low: str, high: str) -> str:
    if arch.has("sm_80"):
        return f"cvt.rn.{half}x2.f32 {result}, {high}, {low};"
    return f"""{{ .reg .b16 narrow<2>;
        {narrow(arch, half, "narrow0", low)}
        {narrow(arch, half, "narrow1", high)}
        mov.b32 {result}, {{narrow0, narrow1}}; }}"""


def widen_pair(half: str, low: str, high: str, pair: str) -> str:
    if half == "bf16":
        return f"shl.b32 {low}, {pair}, 16;\nand.b32 {high}, {pair}, 0xffff0000;"
    return f"""{{ .reg .b16 narrow<2>;
        mov.b32 {{narrow0, narrow1}}, {pair};
        {widen(half, low, "narrow0")}
        {widen(half, high, "narrow1")} }}"""


def in_float32(arch: tc.Arch, name: str, compute: Snippet, result: str, *operands: str) -> str:
    """Apply the float32 `compute` to operands of type `name`, which may be halves or pairs of them."""
    if name == "f32":
        return compute(result, *operands)
    half, count = name.removesuffix("x2"), len(operands) + 1
    low, high = ([f"{side}{i}" for i in range(count)] for side in ("wide_low", "wide_high"))
    if half == name:
        lines = [widen(half, *names) for names in zip(low[1:], operands, strict=True)]
        lines += [compute(*low), narrow(arch, half, result, low[0])]
    else:
        lines = [widen_pair(half, *names) for names in zip(low[1:], high[1:], operands, strict=True)]
        lines += [compute(*low), compute(*high), narrow_pair(arch, half, result, low[0], high[0])]
    return "\n".join([f"{{ .reg .f32 wide_low<{count}>, wide_high<{count}>;", *lines, "}"])


def extremum(arch: tc.Arch, op: Literal["max", "min"], name: str, result: str, a: str, b: str) -> str:
    """The larger or smaller of two floats of type `name`, or NaN if either is."""
    if arch.has("sm_80") and name != "f64":
        return f"{op}.NaN.{name} {result}, {a}, {b};"
    if name not in ("f32", "f64"):
        return in_float32(arch, name, lambda *names: extremum(arch, op, "f32", *names), result, a, b)
    return f"""{{ .reg .pred nan;
        setp.nan.{name} nan, {a}, {b};
        {op}.{name} {result}, {a}, {b};
        @nan mov.{name} {result}, {"0f7FFFFFFF" if name == "f32" else "0d7FFFFFFFFFFFFFFF"}; }}"""


def matrix_descriptor(leading_bytes: int, stride_bytes: int, swizzle: int, version: int = 0) -> Any:
    """Of the matrix at `$address`. wgmma's and tcgen05's differ only in their version."""
    if any(size % 16 or not 0 <= size < 1 << 18 for size in (leading_bytes, stride_bytes)):
        raise tc.OperandError("its byte offsets are multiples of 16, below 2**18")
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    return tc.asm(f"""
        .reg .b32 low;
        bfe.u32 low, $address, 4, 14;
        or.b32 low, low, {leading_bytes >> 4 << 16};
        mov.b64 $out, {{low, {stride_bytes >> 4 | version << 14 | mode << 30}}};""")


def multicast_mask(multicast: int) -> tuple[str, str, str]:
    """The lines that move a mask of blocks to `$first_rank`, then an instruction's modifier and operand."""
    if not 0 <= multicast < 2**16:
        raise tc.OperandError(f"multicast is a mask of 16 bits, not {multicast:#x}")
    lines = f".reg .b16 mask; shl.b16 mask, {multicast}, $first_rank;"
    return (lines, ".multicast::cluster", ", mask") if multicast else ("", "", "")
