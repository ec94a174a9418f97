"""A strided tensor as a kernel's parameters: the memory that it spans, and its strides."""

from collections.abc import Sequence
from typing import Any

import torch
from tvm import ir, tirx
from tvm.tirx.script import builder as T

from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.graph.layout import Layout
from tirx_cuda.kernels.parts.language import Expr, do, flat_parameter, wide
from tirx_cuda.plan.abilities import CHUNK

PANEL = 128  # bytes: one swizzled row of a shared tile

_SWIZZLE_128_BYTES = 3
_L2_PROMOTION_256_BYTES = 3


class Matrices:
    """Declares the parameters that `arguments` fills. Unless `any_strides`, the last axis is contiguous."""

    def __init__(self, name: str, dtype: str, rank: int, any_strides: bool = False) -> None:
        self.name, self.dtype, self.itemsize = name, dtype, BY_TVM_NAME[dtype].itemsize
        self._memory = flat_parameter(name, dtype)
        self.strides = [T.arg(f"{name}_stride{axis}", T.int64()) for axis in range(rank)]
        if not any_strides:
            self.strides[-1] = 1

    def offset(self, *index: Expr) -> Expr:
        return sum(wide(i) * stride for i, stride in zip(index, self.strides, strict=True))

    def at(self, offset: Expr) -> Expr:
        return self._memory[offset]

    def __getitem__(self, index: tuple[Expr, ...]) -> Expr:
        return self.at(self.offset(*index))

    def tensor_map(self, shape: Sequence[Expr], box_rows: int) -> Expr:
        """In host code: a map for swizzled boxes of `box_rows` rows and one panel."""
        handle = T.Bind(
            T.tvm_stack_alloca("tensormap", 1),
            var=tirx.Var(f"{self.name}_map", ir.PointerType(tirx.TensorMapType(), "global")),
        )
        rank = len(shape)
        byte_strides = [stride * self.itemsize for stride in reversed(self.strides[:-1])]
        box = [PANEL // self.itemsize, box_rows, *[1] * (rank - 2)]
        do(
            T.tensormap_encode_tiled(
                *(handle, self._memory.data, *reversed(shape), *byte_strides, *box, *[1] * rank),
                descriptor_dtype=self.dtype,
                rank=rank,
                swizzle=_SWIZZLE_128_BYTES,
                l2_promotion=_L2_PROMOTION_256_BYTES,
            )
        )
        return T.address_of(handle)


def arguments(tensor: torch.Tensor) -> list[Any]:
    """What a kernel's `Matrices` takes. An axis of length 1 gets a stride that every copy accepts."""
    pairs = list(zip(tensor.shape, tensor.stride(), strict=True))
    span = 1 + sum((size - 1) * stride for size, stride in pairs)
    unused = -(-span // CHUNK) * CHUNK
    return [
        tensor.detach().as_strided((span,), (1,)),
        *(stride if size > 1 else unused for size, stride in pairs),
    ]


def is_in_chunks(tensor: torch.Tensor) -> bool:
    """Whether each row is whole, aligned chunks, as `cp.async` and TMA need."""
    layout = Layout(tuple(tensor.shape), tensor.stride())
    return tensor.data_ptr() % CHUNK == 0 and layout.has_rows_in_chunks(CHUNK // tensor.itemsize)
