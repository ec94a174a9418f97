"""Atomic addition of a vector to global memory."""

from typing import Any

import tirx_cuda as tc
from tirx_cuda.intrinsics.memory import Access, Float, GlobalFloats
from tirx_cuda.intrinsics.snippets import in_float32

Addends: Any = tc.array(Float)


def _add_piece(arch: tc.Arch, name: str, address: str, value: str) -> str:
    if name == "f32":
        return f"red.global.add.f32 {address}, {value};"
    if name.startswith("f16") or arch.has("sm_90"):
        return f"red.global.add.noftz.{name} {address}, {value};"
    bits = "b32" if name.endswith("x2") else "b16"
    add = in_float32(arch, name, lambda *names: f"add.rn.f32 {', '.join(names)};", "sum", "expected", value)
    return f"""{{ .reg .{bits} found, expected, sum; .reg .pred lost;
        ld.relaxed.gpu.global.{bits} found, {address};
        again:
        mov.{bits} expected, found;
        {add}
        atom.global.cas.{bits} found, {address}, expected, sum;
        setp.ne.{bits} lost, found, expected;
        @lost bra again; }}"""


@tc.register_codegen("cuda.tc.atomic_add")
def atomic_add(destination: GlobalFloats, values: Addends, arch: tc.Arch) -> None:
    """Add 2, 4, 8 or 16 bytes of `values` to memory that is aligned to that size, each element atomically.

    It takes one instruction from sm_90, and before that one for each 32 bits, or for bf16 a loop. As with
    CUDA's `atomicAdd`, subnormal float32 operands and results count as zero.
    """
    element = destination.type.element
    access = Access.of(element, len(values))
    name = f"{element.name}x2" if access.words else element.name
    pieces = [f"word{i}" for i in range(access.words)] or [f"$values[{i}]" for i in range(len(values))]
    if len(pieces) > 1 and arch.has("sm_90"):
        opcode = f"red.global.add{'.noftz' * (element != tc.f32)}.v{len(pieces)}.{name}"
        lines = [f"{opcode} [$destination], {access.registers};"]
    else:
        lines = [_add_piece(arch, name, f"[$destination+{4 * i}]", piece) for i, piece in enumerate(pieces)]
    return tc.asm("\n".join([*access.pack(), *lines]))
