"""Which tiles tensor cores can multiply, and as which types."""

from typing import Any

from tirx_cuda.errors import ArchError, OperandError
from tirx_cuda.tile.block import Block
from tirx_cuda.tile.shared import STEP, SharedTile

KINDS = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}

_FP8 = {"e4m3", "e5m2"}


def kinds_of(sums: Any, a: Any, b: Any, tf32: bool) -> tuple[str, str]:
    """The instruction's types for adding `a @ b` to `sums`, once that is known to be possible."""
    block = Block.current()
    if not isinstance(b, SharedTile):
        raise OperandError(f"multiplies a tile by a shared tile, not {a!r} by {b!r}")
    if a.shape[1] != b.shape[0] or (a.shape[0], b.shape[1] << block.is_paired) != sums.shape:
        hint = "; is b.T meant?" * (a.shape[1] == b.shape[1] and b.shape[0] == sums.shape[1])
        raise OperandError(f"cannot add {list(a.shape)} @ {list(b.shape)} to {sums!r}{hint}")
    kinds = [KINDS.get(x.dtype, "") for x in (a, b)]
    if not all(kinds) or (kinds[0] != kinds[1] and not _FP8.issuperset(kinds)):
        raise OperandError(f"cannot multiply {a.dtype} by {b.dtype}; convert one with .to()")
    if sums.dtype != (wanted := "int32" if kinds[0] == "s8" else "float32"):
        raise OperandError(f"products of {a.dtype} need an accumulator of {wanted}")
    if not block.arch.has("sm_80"):
        raise ArchError(f"a product needs sm_80 or later, but the target is {block.arch}")
    kinds = ["tf32"] * 2 if tf32 and kinds[0] == "f32" else kinds
    if b.shape[0] * b.itemsize % STEP:
        raise OperandError(f"K must be a multiple of {STEP // b.itemsize}, not {b.shape[0]}")
    can_transpose = kinds[0] in ("f16", "bf16", "f32") or not isinstance(a, SharedTile)
    if not (can_transpose or (a.is_k_major("a") and b.is_k_major("b"))):
        raise OperandError(
            f"for {kinds[0]}, K must be the contiguous axis of both: store b as [N, K], and pass b.T"
        )
    return kinds[0], kinds[1]
