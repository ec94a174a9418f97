"""Halves in pairs, as 32-bit words. One instruction adds or multiplies a pair, and rounds as torch does."""

from tvm.tirx.script import builder as T

from tirx_cuda.intrinsics.halves import half_add, half_mul, half_sub, pack_bf16x2, pack_f16x2, unpack_pair
from tirx_cuda.tile.language import Expr

HALVES = ("float16", "bfloat16")
ARITHMETIC = {"add": half_add, "sub": half_sub, "mul": half_mul}
SIGNS = 0x80008000


def pack(dtype: str, low: Expr, high: Expr) -> Expr:
    return T.reinterpret("uint32", (pack_f16x2 if dtype == "float16" else pack_bf16x2)(low, high))


def unpack(dtype: str, word: Expr) -> tuple[Expr, Expr]:
    low, high = unpack_pair(T.reinterpret(f"{dtype}x2", word))
    return low, high


def apply(op: str, dtype: str, *words: Expr) -> Expr:
    return T.reinterpret("uint32", ARITHMETIC[op](*(T.reinterpret(f"{dtype}x2", word) for word in words)))
