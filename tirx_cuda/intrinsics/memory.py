"""One global access of up to 16 bytes, to or from float32 registers.

Halves stay packed in 32-bit words, so the code is the same on a target with no bf16 arithmetic.
"""

from typing import Any, Literal, TypeVar

import tirx_cuda as tc

Float = TypeVar("Float", tc.f32, tc.f16, tc.bf16)

GlobalFloats: Any = tc.ptr(Float, "global")
Values: Any = tc.f32[...]
Loaded: Any = tc.out[Values]


def _access(element: Any, count: int) -> tuple[str, str]:
    """The access's vector and type modifiers, and its register operand."""
    size = count * element.bits // 8
    if size not in (2, 4, 8, 16):
        raise tc.OperandError(f"one access moves 2, 4, 8 or 16 bytes, not {count} of {element.name}")
    if element == tc.f32:
        return (f"v{count}.f32", "$values") if count > 1 else ("f32", "$values[0]")
    if count <= 2:
        return ("b32", "word0") if count == 2 else ("b16", "low")
    return f"v{count // 2}.b32", "{" + ", ".join(f"word{i}" for i in range(count // 2)) + "}"


def _temporaries(element: Any) -> list[str]:
    return [] if element == tc.f32 else [".reg .b32 word<4>;", ".reg .b16 low, high;"]


@tc.register_codegen("cuda.tc.load_floats")
def load_floats(values: Loaded, source: GlobalFloats, reuse: Literal["once", "often"] = "once") -> None:
    """Fill `values` from memory that the kernel does not write, aligned to the size of the access.

    Data that is read `"once"` bypasses L1, which then keeps what is read `"often"`.
    """
    element, count = source.type.element, len(values)
    shape, registers = _access(element, count)
    hint = ".L1::no_allocate" if reuse == "once" else ""
    lines = [*_temporaries(element), f"ld.global.nc{hint}.{shape} {registers}, [$source];"]
    for i in range(count if element != tc.f32 else 0):
        word, value = f"word{i // 2}", f"$values[{i}]"
        if element == tc.f16:
            lines += [f"mov.b32 {{low, high}}, {word};"] * (count > 1 and i % 2 == 0)
            lines.append(f"cvt.f32.f16 {value}, {'high' if i % 2 else 'low'};")
        elif count == 1:  # a bf16 is the upper half of a float32
            lines += ["cvt.u32.u16 word0, low;", f"shl.b32 {value}, word0, 16;"]
        else:
            lines.append(
                f"and.b32 {value}, {word}, 0xffff0000;" if i % 2 else f"shl.b32 {value}, {word}, 16;"
            )
    return tc.asm("\n".join(lines))


@tc.register_codegen("cuda.tc.store_floats")
def store_floats(destination: GlobalFloats, values: Values, arch: tc.Arch) -> None:
    """Round `values` to nearest even and store them, aligned to the size of the access."""
    element, count = destination.type.element, len(values)
    shape, registers = _access(element, count)
    lines = _temporaries(element)
    if element != tc.f32 and count == 1:
        lines.append(_round(arch, element, "low", "$values[0]"))
    for pair in range(count // 2 if element != tc.f32 else 0):
        low, high = f"$values[{2 * pair}]", f"$values[{2 * pair + 1}]"
        if arch.has("sm_80"):
            lines.append(f"cvt.rn.{element.name}x2.f32 word{pair}, {high}, {low};")
        else:
            lines += [_round(arch, element, "low", low), _round(arch, element, "high", high)]
            lines.append(f"mov.b32 word{pair}, {{low, high}};")
    return tc.asm("\n".join([*lines, f"st.global.{shape} [$destination], {registers};"]))


def _round(arch: tc.Arch, element: Any, half: str, value: str) -> str:
    if element == tc.f16 or arch.has("sm_80"):
        return f"cvt.rn.{element.name}.f32 {half}, {value};"
    # Add just under half a unit, plus the last kept bit so that ties go to even, and truncate.
    return f"""{{ .reg .b32 bits, odd; .reg .pred nan;
        mov.b32 bits, {value};
        bfe.u32 odd, bits, 16, 1;
        add.u32 bits, bits, 0x7fff;
        add.u32 bits, bits, odd;
        shr.u32 bits, bits, 16;
        cvt.u16.u32 {half}, bits;
        setp.nan.f32 nan, {value}, {value};
        @nan mov.b16 {half}, 0x7fff; }}"""
