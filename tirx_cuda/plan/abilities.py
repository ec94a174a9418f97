"""What a device has kernels for, as far as that shapes a plan."""

from dataclasses import dataclass

# What the attention kernel takes.
ATTENTION_DTYPES, HEAD_DIMS = ("float16", "bfloat16"), range(8, 257, 8)
LEAST_SCALE, MOST_SCALE = 1e-30, 1e30


@dataclass(frozen=True)
class Abilities:
    matmul_dtypes: frozenset[str]  # any other product is a sum of products
    has_attention: bool
    has_intrinsics: bool  # otherwise each is a launch of its own, which the emulator takes
    fuses_around_products: bool = False  # prologues, and reductions of a few columns in an epilogue
