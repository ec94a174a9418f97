"""The element types, and what PTX, TVM and CUDA C++ call them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DType:
    name: str  # as in PTX
    tvm: str  # torch and NumPy use the same word for every unpacked type
    cuda: str
    kind: Literal["float", "int", "uint", "bool"]
    bits: int
    header: str | None = None  # the CUDA header that declares `cuda`
    lanes: int = 1

    @property
    def itemsize(self) -> int:
        return self.bits // 8


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("pred", "bool", "bool", "bool", 8),
        DType("i8", "int8", "signed char", "int", 8),
        DType("i16", "int16", "short", "int", 16),
        DType("i32", "int32", "int", "int", 32),
        DType("i64", "int64", "int64_t", "int", 64),
        DType("u8", "uint8", "unsigned char", "uint", 8),
        DType("u16", "uint16", "unsigned short", "uint", 16),
        DType("u32", "uint32", "unsigned", "uint", 32),
        DType("u64", "uint64", "uint64_t", "uint", 64),
        DType("e4m3", "float8_e4m3fn", "__nv_fp8_e4m3", "float", 8, "cuda_fp8.h"),
        DType("e5m2", "float8_e5m2", "__nv_fp8_e5m2", "float", 8, "cuda_fp8.h"),
        DType("e8m0", "float8_e8m0fnu", "__nv_fp8_e8m0", "float", 8, "cuda_fp8.h"),
        DType("f16", "float16", "__half", "float", 16, "cuda_fp16.h"),
        DType("bf16", "bfloat16", "__nv_bfloat16", "float", 16, "cuda_bf16.h"),
        DType("f32", "float32", "float", "float", 32),
        DType("f64", "float64", "double", "float", 64),
        DType("f16x2", "float16x2", "__half2", "float", 32, "cuda_fp16.h", lanes=2),
        DType("bf16x2", "bfloat16x2", "__nv_bfloat162", "float", 32, "cuda_bf16.h", lanes=2),
        DType("e4m3x2", "float8_e4m3fnx2", "__nv_fp8x2_e4m3", "float", 16, "cuda_fp8.h", lanes=2),
        DType("e5m2x2", "float8_e5m2x2", "__nv_fp8x2_e5m2", "float", 16, "cuda_fp8.h", lanes=2),
        DType("e2m1x2", "float4_e2m1fnx2", "__nv_fp4x2_e2m1", "float", 8, "cuda_fp4.h", lanes=2),
    )
}

BY_TVM_NAME = {dtype.tvm: dtype for dtype in DTYPES.values()}


def name_of(dtype: object) -> str:
    """The word that TVM and NumPy use for a torch dtype. `getattr(torch, name)` is its inverse."""
    return str(dtype).removeprefix("torch.")
