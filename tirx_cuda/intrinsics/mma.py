"""Warp-wide matrix instructions and their fragments (PTX ISA, "Warp Level Matrix Multiply-Accumulate").

A shared address is an `i32` from `shared_address`, so that swizzles are plain 32-bit arithmetic.
"""

from typing import Any, Literal, TypeVar

import tirx_cuda as tc
from tirx_cuda.intrinsics.memory import Access

FloatInput = Literal["f16", "bf16", "tf32", "e4m3", "e5m2"]
Word = TypeVar("Word", tc.f32, tc.i32, tc.u32)

AnyWords: Any = tc.array(Word, ...)
AnyLoadedWords: Any = tc.out[AnyWords]
Shared: Any = tc.ptr("shared")
Words: Any = tc.u32[...]
LoadedWords: Any = tc.out[Words]
FragmentA: Any = tc.u32[4]
FragmentB: Any = tc.u32[2]
FloatSums: Any = tc.inout[tc.f32[4]]
IntegerSums: Any = tc.inout[tc.i32[4]]

DEPTH = {"f16": 16, "bf16": 16, "tf32": 8, "e4m3": 32, "e5m2": 32}  # elements in 32 bytes of K


def input_types(a_type: str, b_type: str) -> str:
    if a_type != b_type and {a_type, b_type} != {"e4m3", "e5m2"}:
        raise tc.OperandError(f"tensor cores cannot multiply {a_type} by {b_type}")
    return f"{a_type}.{b_type}"


def _matrices(registers: Any, transpose: bool) -> str:
    if len(registers) not in (1, 2, 4):
        raise tc.OperandError(f"moves 1, 2 or 4 matrices, not {len(registers)}")
    return f"sync.aligned.m8n8.x{len(registers)}{'.trans' * transpose}.shared.b16"


@tc.register_codegen("cuda.tc.shared_address")
def shared_address(pointer: Shared) -> tc.i32:
    """A pointer's offset in the block's shared memory."""
    return tc.asm("mov.b32 $out, $pointer;")


@tc.register_codegen("cuda.tc.load_shared_floats")
def load_shared_floats(values: AnyLoadedWords, address: tc.i32) -> None:
    """One, two or four 32-bit values, from a shared address that is a multiple of their size."""
    access = Access.of(tc.f32, len(values))
    return tc.asm(f"ld.shared.{access.shape} {access.registers}, [$address];")


@tc.register_codegen("cuda.tc.store_shared")
def store_shared(address: tc.i32, values: AnyWords) -> None:
    """One, two or four words, to a shared address that is a multiple of their size."""
    access = Access.of(tc.u32, len(values))
    return tc.asm(f"st.shared.{access.shape} [$address], {access.registers};")


@tc.register_codegen("cuda.tc.store_in_block", arch="sm_90")
def store_in_block(address: tc.i32, rank: tc.i32, values: AnyWords) -> None:
    """`store_shared` to block `rank` of the cluster, which must have started."""
    access = Access.of(tc.u32, len(values))
    return tc.asm(f"""
        .reg .b32 remote;
        mapa.shared::cluster.u32 remote, $address, $rank;
        st.shared::cluster.{access.shape} [remote], {access.registers};""")


@tc.register_codegen("cuda.tc.ldmatrix", arch="sm_75")
def ldmatrix(fragments: LoadedWords, row: tc.i32, transpose: bool = False) -> None:
    """Load 8 x 8 matrices of 16-bit elements. Lane `8 * m + r` gives the address of row `r` of matrix `m`.

    Lane `l` gets elements `2 * (l % 4)` and the next of row `l // 4`, or of that column if transposed.
    An address is a multiple of 16. On sm_75 every lane must give a valid one, even for one or two matrices.
    """
    return tc.asm(f"ldmatrix.{_matrices(fragments, transpose)} $fragments, [$row];")


@tc.register_codegen("cuda.tc.stmatrix", arch="sm_90")
def stmatrix(row: tc.i32, fragments: Words, transpose: bool = False) -> None:
    """The inverse of `ldmatrix`."""
    return tc.asm(f"stmatrix.{_matrices(fragments, transpose)} [$row], $fragments;")


@tc.register_codegen("cuda.tc.pack_fragment", arch="sm_80", pure=True)
def pack_fragment(low: tc.f32, high: tc.f32, dtype: Literal["f16", "bf16"]) -> tc.u32:
    """Two neighbouring sums, rounded to nearest even, as one register of a fragment."""
    return tc.asm("cvt.rn.${dtype}x2.f32 $out, $high, $low;")


@tc.register_codegen("cuda.tc.round_tf32", arch="sm_80")
def round_tf32(bits: tc.u32) -> tc.u32:
    """A float32's bits rounded to 10 bits of mantissa, ties away from zero. Tensor cores would truncate."""
    return tc.asm("cvt.rna.tf32.f32 $out, $bits;")


@tc.register_codegen("cuda.tc.mma", arch="sm_80")
def mma(
    sums: FloatSums, a: FragmentA, b: FragmentB, a_type: FloatInput, b_type: FloatInput, arch: tc.Arch
) -> None:
    """`sums += a @ b` for a 16 x 8 tile and 32 bytes of K, across a warp. fp8 needs sm_89."""
    types = input_types(a_type, b_type)
    if DEPTH[a_type] == 32 and not arch.has("sm_89"):
        raise tc.ArchError(f"needs sm_89 or later for {a_type}, but the target is {arch}")
    return tc.asm(f"mma.sync.aligned.m16n8k{DEPTH[a_type]}.row.col.f32.{types}.f32 $sums, $a, $b, $sums;")


@tc.register_codegen("cuda.tc.mma_int8", arch="sm_80")
def mma_int8(sums: IntegerSums, a: FragmentA, b: FragmentB) -> None:
    """`mma` for signed bytes."""
    return tc.asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 $sums, $a, $b, $sums;")
