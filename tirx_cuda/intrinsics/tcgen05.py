"""Blackwell's tensor memory and matrix instructions (PTX ISA, "TensorCore 5th Generation Family ...").

An address in tensor memory is `lane << 16 | column`. Warp `w` reaches the 32 lanes from `32 * (w % 4)` on.
One thread multiplies for its whole block, and commits; others wait on that mbarrier, and then load.

With `paired`, which all of a kernel's calls or none must have, blocks `2 * n` and `2 * n + 1` of a cluster
work as one. Each holds its own rows of A and of the sums, and half of B. Only the first multiplies.
"""

from typing import Any, Literal

import tirx_cuda as tc
from tirx_cuda.intrinsics.mma import AnyLoadedWords, AnyWords, input_types
from tirx_cuda.intrinsics.snippets import matrix_descriptor, multicast_mask

Input = Literal["f16", "bf16", "tf32", "e4m3", "e5m2", "s8"]
ScaledInput = Literal["e4m3", "e5m2", "e2m1"]
Shape = Literal["16x256b", "16x128b", "32x32b"]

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


def _group(paired: bool) -> str:
    return f"cta_group::{1 + paired}"


def _multiply(opcode: str, fields: dict[int, int], operands: str) -> Any:
    """`fields` are those of the instruction descriptor, by their first bits."""
    descriptor = sum(value << bit for bit, value in fields.items())
    return tc.asm(f".reg .b32 shape; mov.b32 shape, {descriptor};\ntcgen05.mma.{opcode} [$sums], {operands};")


def _shape(m: int, n: int, heights: tuple[int, ...], step: int = 16) -> dict[int, int]:
    if m not in heights or n not in range(step, 257, step):
        rule = f"M is {' or '.join(map(str, heights))}, and N a multiple of {step} up to 256"
        raise tc.OperandError(f"{rule}; not {m} and {n}")
    return {17: n // 8, 24: m // 16}


def _product(
    arch: tc.Arch, a: str, m: int, n: int, types: tuple[str, str], majors: tuple[bool, bool], paired: bool
) -> Any:
    input_types(*types)
    (kind, a_code), (_, b_code) = _KINDS[types[0]], _KINDS[types[1]]
    if kind == "i8" and arch.name not in INT8_TARGETS:
        raise tc.ArchError(f"needs {' or '.join(INT8_TARGETS)} for s8, but the target is {arch}")
    fields = _shape(m, n, (128, 256), 32 if kind == "i8" else 16) if paired else _shape(m, n, (64, 128))
    if any(majors) and kind != "f16":
        raise tc.OperandError(f"only 16-bit operands can be transposed, not {types[0]}")
    fields |= {4: 1 + (kind == "i8"), 7: a_code, 10: b_code, 15: majors[0], 16: majors[1]}
    return _multiply(f"{_group(paired)}.kind::{kind}", fields, f"{a}, $b, shape, $accumulate")


@tc.register_codegen("cuda.tc.tmem_alloc", arch=TARGETS)
def tmem_alloc(result: tc.i32, columns: int = 512, paired: bool = False) -> None:
    """One warp makes its block's only allocation, and writes its address to the shared address `result`."""
    return tc.asm(f"""
        tcgen05.alloc.{_group(paired)}.sync.aligned.shared::cta.b32 [$result], {_columns(columns)};
        tcgen05.relinquish_alloc_permit.{_group(paired)}.sync.aligned;""")


@tc.register_codegen("cuda.tc.tmem_free", arch=TARGETS)
def tmem_free(address: tc.i32, columns: int = 512, paired: bool = False) -> None:
    """One warp frees the allocation, which a block must do before it exits."""
    return tc.asm(f"tcgen05.dealloc.{_group(paired)}.sync.aligned.b32 $address, {_columns(columns)};")


@tc.register_codegen("cuda.tc.tmem_load", arch=TARGETS)
def tmem_load(values: AnyLoadedWords, address: tc.i32, shape: Shape = "16x256b") -> None:
    """A warp loads from tensor memory, and waits.

    `"16x256b"` is 16 lanes, held as `mma` holds its sums. `"16x128b"` is 16 lanes of pairs of halves, held as
    `mma` holds A. With `"32x32b"` each thread has neighbouring columns of its own lane.
    """
    return tc.asm(
        f"tcgen05.ld.{_fragment(shape, values)} $values, [$address]; tcgen05.wait::ld.sync.aligned;"
    )


@tc.register_codegen("cuda.tc.tmem_store", arch=TARGETS)
def tmem_store(address: tc.i32, values: AnyWords, shape: Shape = "16x256b") -> None:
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
    paired: bool = False,
    *,
    arch: tc.Arch,
) -> None:
    """One thread starts `sums = a @ b + sums * accumulate`, for 32 bytes of K. The operands are as `wgmma`'s.

    `sums` is an address in tensor memory, where they are float32, or int32 for `"s8"`.
    """
    return _product(arch, "$a", m, n, (a_type, b_type), (transpose_a, transpose_b), paired)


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
    return _product(arch, "[$a]", m, n, (dtype, dtype), (False, transpose_b), False)


@tc.register_codegen("cuda.tc.tcgen05_copy_scales", arch=TARGETS)
def tcgen05_copy_scales(destination: tc.i32, source: tc.u64) -> None:
    """One thread starts copying a word of scales for each of 128 rows to 4 columns of tensor memory.

    Row `r` has word `r % 32 * 4 + r // 32` at `source`, an unswizzled descriptor with a stride of 128 bytes.
    The thread's later products need no wait.
    """
    return tc.asm("tcgen05.cp.cta_group::1.32x128b.warpx4 [$destination], $source;")


@tc.register_codegen("cuda.tc.tcgen05_mma_scaled", arch=TARGETS)
def tcgen05_mma_scaled(
    sums: tc.i32,
    a: tc.u64,
    b: tc.u64,
    scales_a: tc.i32,
    scales_b: tc.i32,
    accumulate: tc.pred,
    n: int,
    a_type: ScaledInput,
    b_type: ScaledInput,
    block: Literal[32, 16] = 32,
    first_scale: int = 0,
) -> None:
    """`tcgen05_mma` for 128 rows, where each `block` elements along K have a scale in tensor memory.

    Blocks of 32 have e8m0 scales. Those of 16 have e4m3 scales, and need `"e2m1"`, two to a byte.
    `first_scale` is the first byte that it takes of each word that `tcgen05_copy_scales` has copied.
    """
    is_fp4 = "e2m1" in (a_type, b_type)
    count = (64 if is_fp4 else 32) // block
    if (is_fp4 and a_type != b_type) or (block == 16 and not is_fp4):
        raise tc.OperandError(f"cannot multiply {a_type} by {b_type} in blocks of {block}")
    if first_scale not in range(0, 4, count):
        raise tc.OperandError(f"first_scale is a multiple of {count} under 4, not {first_scale}")
    a_code, b_code = (int(name != "e4m3") for name in (a_type, b_type))
    fields = _shape(128, n, (128,)) | {
        4: first_scale,
        7: a_code,
        10: b_code,
        23: block == 32,
        29: first_scale,
    }
    opcode = f"cta_group::1.kind::{'mxf4nvf4' if is_fp4 else 'mxf8f6f4'}.block_scale.block{block}"
    return _multiply(opcode, fields, "$a, $b, shape, [$scales_a], [$scales_b], $accumulate")


@tc.register_codegen("cuda.tc.tcgen05_commit", arch=TARGETS)
def tcgen05_commit(barrier: tc.i32, multicast: int = 0, first_rank: tc.i32 = 0, paired: bool = False) -> None:
    """Arrive at an mbarrier once this thread's products so far are done. `multicast` is as in `tma_load`."""
    lines, modifier, mask = multicast_mask(multicast)
    opcode = f"tcgen05.commit.{_group(paired)}.mbarrier::arrive::one.shared::cluster{modifier}.b64"
    return tc.asm(f"{lines}\n{opcode} [$barrier]{mask};")


@tc.register_codegen("cuda.tc.tcgen05_fence", arch=TARGETS)
def tcgen05_fence(side: Literal["before", "after"]) -> None:
    """Stands before and after a barrier that is to order two threads' uses of tensor memory."""
    return tc.asm(f"tcgen05.fence::{side}_thread_sync;")
