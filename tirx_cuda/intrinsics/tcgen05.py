"""Blackwell's tensor memory and matrix instructions (PTX ISA, "TensorCore 5th Generation Family ...").

An address in tensor memory is `lane << 16 | column`. Warp `w` reaches the 32 lanes from `32 * (w % 4)` on.
One thread multiplies for its whole block, and commits; others wait on that mbarrier, and then load.
"""

from typing import Any, Literal, TypeVar

import tirx_cuda as tc
from tirx_cuda.intrinsics.mma import input_types
from tirx_cuda.intrinsics.snippets import matrix_descriptor

Word = TypeVar("Word", tc.f32, tc.i32, tc.u32)
Input = Literal["f16", "bf16", "tf32", "e4m3", "e5m2", "s8"]
Shape = Literal["16x256b", "16x128b", "32x32b"]

Words: Any = tc.array(Word, ...)
LoadedWords: Any = tc.out[Words]

TARGETS = ["sm_100f", "sm_110f"]
INT8_TARGETS = ("sm_100a", "sm_110a")

# For each type of input: its kind, and its code in an instruction descriptor.
_KINDS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "tf32": ("tf32", 2),
    "e4m3": ("f8f6f4", 0),
    "e5m2": ("f8f6f4", 1),
    "s8": ("i8", 1),
}


def _columns(count: int) -> int:
    if count not in (32, 64, 128, 256, 512):
        raise tc.OperandError(f"an allocation is a power of two from 32 to 512 columns, not {count}")
    return count


def _fragment(shape: str, values: Any) -> str:
    each = {"16x256b": 4, "16x128b": 2, "32x32b": 1}[shape]
    if len(values) not in [each << power for power in range(8)] or len(values) > 128:
        raise tc.OperandError(f"{shape} moves a power of two from {each} to 128 registers, not {len(values)}")
    return f"sync.aligned.{shape}.x{len(values) // each}.b32"


def _product(arch: tc.Arch, a: str, m: int, n: int, types: tuple[str, str], majors: tuple[bool, bool]) -> Any:
    input_types(*types)
    (kind, a_code), (_, b_code) = _KINDS[types[0]], _KINDS[types[1]]
    if kind == "i8" and arch.name not in INT8_TARGETS:
        raise tc.ArchError(f"needs {' or '.join(INT8_TARGETS)} for s8, but the target is {arch}")
    if m not in (64, 128) or n not in range(16, 257, 16):
        raise tc.OperandError(f"M is 64 or 128, and N a multiple of 16 up to 256; not {m} and {n}")
    if any(majors) and kind != "f16":
        raise tc.OperandError(f"only 16-bit operands can be transposed, not {types[0]}")
    fields = {
        4: 1 + (kind == "i8"),
        7: a_code,
        10: b_code,
        15: majors[0],
        16: majors[1],
        17: n // 8,
        24: m // 16,
    }
    descriptor = sum(value << bit for bit, value in fields.items())
    return tc.asm(f"""
        .reg .b32 shape; mov.b32 shape, {descriptor};
        tcgen05.mma.cta_group::1.kind::{kind} [$sums], {a}, $b, shape, $accumulate;""")


@tc.register_codegen("cuda.tc.tmem_alloc", arch=TARGETS)
def tmem_alloc(result: tc.i32, columns: int = 512) -> None:
    """One warp makes its block's only allocation, and writes its address to the shared address `result`."""
    return tc.asm(f"""
        tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$result], {_columns(columns)};
        tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;""")


@tc.register_codegen("cuda.tc.tmem_free", arch=TARGETS)
def tmem_free(address: tc.i32, columns: int = 512) -> None:
    """One warp frees the allocation, which a block must do before it exits."""
    return tc.asm(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $address, {_columns(columns)};")


@tc.register_codegen("cuda.tc.tmem_load", arch=TARGETS)
def tmem_load(values: LoadedWords, address: tc.i32, shape: Shape = "16x256b") -> None:
    """A warp loads from tensor memory, and waits.

    `"16x256b"` is 16 lanes, held as `mma` holds its sums. `"16x128b"` is 16 lanes of pairs of halves, held as
    `mma` holds A. With `"32x32b"` each thread has neighbouring columns of its own lane.
    """
    return tc.asm(
        f"tcgen05.ld.{_fragment(shape, values)} $values, [$address]; tcgen05.wait::ld.sync.aligned;"
    )


@tc.register_codegen("cuda.tc.tmem_store", arch=TARGETS)
def tmem_store(address: tc.i32, values: Words, shape: Shape = "16x256b") -> None:
    """The inverse of `tmem_load`."""
    return tc.asm(
        f"tcgen05.st.{_fragment(shape, values)} [$address], $values; tcgen05.wait::st.sync.aligned;"
    )


@tc.register_codegen("cuda.tc.tcgen05_descriptor", arch=TARGETS, pure=True)
def tcgen05_descriptor(
    address: tc.i32, leading_bytes: int, stride_bytes: int, swizzle: Literal[128, 64, 32, 0] = 128
) -> tc.u64:
    """As `wgmma_descriptor`, for `tcgen05_mma`."""
    return matrix_descriptor(leading_bytes, stride_bytes, swizzle, version=1)


@tc.register_codegen("cuda.tc.tcgen05_mma", arch=TARGETS)
def tcgen05_mma(
    sums: tc.i32,
    a: tc.u64,
    b: tc.u64,
    accumulate: tc.pred,
    m: int,
    n: int,
    a_type: Input,
    b_type: Input,
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    arch: tc.Arch,
) -> None:
    """One thread starts `sums = a @ b + sums * accumulate`, for 32 bytes of K. The operands are as `wgmma`'s.

    `sums` is an address in tensor memory, where they are float32, or int32 for `"s8"`.
    """
    return _product(arch, "$a", m, n, (a_type, b_type), (transpose_a, transpose_b))


@tc.register_codegen("cuda.tc.tcgen05_mma_from_tmem", arch=TARGETS)
def tcgen05_mma_from_tmem(
    sums: tc.i32,
    a: tc.i32,
    b: tc.u64,
    accumulate: tc.pred,
    m: int,
    n: int,
    dtype: Literal["f16", "bf16"],
    transpose_b: bool = False,
    *,
    arch: tc.Arch,
) -> None:
    """`tcgen05_mma` where `a` is 8 columns of tensor memory, with a row in each lane."""
    return _product(arch, "[$a]", m, n, (dtype, dtype), (False, transpose_b))


@tc.register_codegen("cuda.tc.tcgen05_commit", arch=TARGETS)
def tcgen05_commit(barrier: tc.i32, multicast: int = 0) -> None:
    """Arrive at an mbarrier once this thread's products so far are done. `multicast` is as in `tma_load`."""
    opcode = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster"
    if not 0 <= multicast < 2**16:
        raise tc.OperandError(f"multicast is a mask of 16 bits, not {multicast:#x}")
    if not multicast:
        return tc.asm(f"{opcode}.b64 [$barrier];")
    return tc.asm(
        f".reg .b16 mask; mov.b16 mask, $multicast; {opcode}.multicast::cluster.b64 [$barrier], mask;"
    )


@tc.register_codegen("cuda.tc.tcgen05_fence", arch=TARGETS)
def tcgen05_fence(side: Literal["before", "after"]) -> None:
    """Stands before and after a barrier that is to order two threads' uses of tensor memory."""
    return tc.asm(f"tcgen05.fence::{side}_thread_sync;")
