"""Hopper's warpgroup matrix instructions (PTX ISA, "Asynchronous Warpgroup Level Matrix ...").

The order is: `pin` on each sum and fragment, `wgmma_fence`, some multiplications, `wgmma_commit`, then
`wgmma_wait`, and `pin` on each sum before it is read. All four warps of a warpgroup make the same calls.
"""

from typing import Any, Literal

import tirx_cuda as tc
from tirx_cuda.intrinsics.mma import DEPTH, FloatInput, FragmentA, Word, input_types
from tirx_cuda.intrinsics.snippets import matrix_descriptor, wait_for_groups

FloatSums: Any = tc.inout[tc.f32[...]]
IntegerSums: Any = tc.inout[tc.i32[...]]
Register: Any = tc.inout[Word]


def _opcode(sums: Any, depth: int) -> str:
    if len(sums) % 4 or len(sums) > 128:
        raise tc.OperandError(f"a thread holds a multiple of 4 sums, up to 128, not {len(sums)}")
    return f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}k{depth}"


@tc.register_codegen("cuda.tc.wgmma_descriptor", arch="sm_90a", pure=True)
def wgmma_descriptor(
    address: tc.i32, leading_bytes: int, stride_bytes: int, swizzle: Literal[128, 64, 32, 0] = 128
) -> tc.u64:
    """Describes a matrix at a shared address. Adding `n // 16` to the result moves it by `n` bytes.

    Its base offset is zero, so the swizzle's pattern must start at a multiple of `8 * swizzle` bytes.
    """
    return matrix_descriptor(leading_bytes, stride_bytes, swizzle)


@tc.register_codegen("cuda.tc.wgmma", arch="sm_90a")
def wgmma(
    sums: FloatSums,
    a: tc.u64,
    b: tc.u64,
    accumulate: tc.pred,
    a_type: FloatInput,
    b_type: FloatInput,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> None:
    """Start `sums = a @ b + sums * accumulate` for 64 rows and 32 bytes of K, across a warpgroup.

    `a` and `b` are descriptors. K is the contiguous axis of each, unless it is transposed (16-bit only).
    """
    is_half = DEPTH[a_type] == 16
    if (transpose_a or transpose_b) and not is_half:
        raise tc.OperandError(f"only 16-bit operands can be transposed, not {a_type}")
    opcode = f"{_opcode(sums, DEPTH[a_type])}.f32.{input_types(a_type, b_type)}"
    return tc.asm(f"{opcode} $sums, $a, $b, $accumulate, 1, 1{', $transpose_a, $transpose_b' * is_half};")


@tc.register_codegen("cuda.tc.wgmma_from_registers", arch="sm_90a")
def wgmma_from_registers(
    sums: FloatSums,
    a: FragmentA,
    b: tc.u64,
    accumulate: tc.pred,
    dtype: Literal["f16", "bf16"],
    transpose_b: bool = False,
) -> None:
    """`wgmma` where each warp holds its 16 rows of `a` as it would for `mma`."""
    return tc.asm(f"{_opcode(sums, 16)}.f32.$dtype.$dtype $sums, $a, $b, $accumulate, 1, 1, $transpose_b;")


@tc.register_codegen("cuda.tc.wgmma_int8", arch="sm_90a")
def wgmma_int8(sums: IntegerSums, a: tc.u64, b: tc.u64, accumulate: tc.pred) -> None:
    """`wgmma` for signed bytes. Beyond 16 sums in a thread, their number is a multiple of 8."""
    if len(sums) > 16 and len(sums) % 8:
        raise tc.OperandError(f"beyond 16, a thread holds a multiple of 8 integer sums, not {len(sums)}")
    return tc.asm(f"{_opcode(sums, 32)}.s32.s8.s8 $sums, $a, $b, $accumulate;")


@tc.register_codegen("cuda.tc.wgmma_fence", arch="sm_90a")
def wgmma_fence() -> None:
    """Orders this warpgroup's register accesses before its next multiplications."""
    return tc.asm("wgmma.fence.sync.aligned;")


@tc.register_codegen("cuda.tc.wgmma_commit", arch="sm_90a")
def wgmma_commit() -> None:
    """Makes one group of the multiplications started since the last commit."""
    return tc.asm("wgmma.commit_group.sync.aligned;")


@tc.register_codegen("cuda.tc.wgmma_wait", arch="sm_90a")
def wgmma_wait(pending: int = 0) -> None:
    """Waits until at most `pending` of the latest groups are unfinished."""
    return wait_for_groups("wgmma.wait_group.sync.aligned", pending)


@tc.register_codegen("cuda.tc.pin")
def pin(value: Register) -> None:
    """Emits nothing, but keeps the compiler from moving a register's uses across this point."""
    return tc.asm("")
