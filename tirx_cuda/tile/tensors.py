"""Tensors in global memory, and the boxes that copies take of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK
from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.errors import OperandError
from tirx_cuda.tile.language import Expr, as_it_is_now, do, flat_parameter, wide
from tirx_cuda.tile.layouts import SLAB_ROWS
from tirx_cuda.tile.tracing import is_in_device_code, static, static_shape, target
from tirx_cuda.tvm_compat.nodes import is_row_major
from tirx_cuda.tvm_compat.parsing.objects import KernelObject

PANEL = 128  # bytes: one swizzled row of a shared tile

_MOST_BOX_ROWS, _MOST_AXES = 256, 5  # of a tensor map
_SWIZZLE_128_BYTES = 3
_L2_PROMOTION_256_BYTES = 3


@dataclass(frozen=True, eq=False)
class GlobalTensor(KernelObject):
    """Its last two axes are rows and columns."""

    name: str
    dtype: str
    shape: Sequence[Expr]
    strides: Sequence[Expr]
    buffer: Any
    is_flat: bool  # whether `buffer` is
    vector: int  # so many columns, from a multiple of it on, are aligned and all inside or all outside
    store_map: Expr = field(default=None, repr=False)  # see `staged`

    @staticmethod
    def of(tensor: Any) -> GlobalTensor:
        """From a kernel's own buffer. One with a single axis is a row."""
        if isinstance(tensor, GlobalTensor | Boxes):
            return tensor if isinstance(tensor, GlobalTensor) else tensor.tensor
        if not tirx.is_buffer_var(tensor) or tensor.ty.storage_scope != "global":
            raise OperandError(f"takes a buffer in global memory, not {tensor}")
        dtype, shape = str(tensor.ty.dtype), list(tensor.ty.shape)
        if not (
            shape and dtype in BY_TVM_NAME and is_row_major(tensor) and _divisor(tensor.ty.elem_offset) == 0
        ):
            raise OperandError(
                f"{tensor.name} needs a scalar type, an axis, and no layout or offset of its own"
            )
        dense = [math.prod(map(wide, shape[axis + 1 :]), start=T.int64(1)) for axis in range(len(shape))]
        strides = [wide(stride) for stride in tensor.ty.strides] or dense
        shape, strides = ([1, *shape], [T.int64(0), *strides]) if len(shape) == 1 else (shape, strides)
        sizes = [shape[-1], *strides[:-1]]
        vector = math.gcd(CHUNK, *map(_divisor, sizes)) if _constant(strides[-1]) == 1 else 1
        return GlobalTensor(tensor.name, dtype, shape, strides, tensor, False, vector)

    @staticmethod
    def parameter(
        name: str, dtype: str, shape: Sequence[Expr], vector: int = CHUNK, any_strides: bool = False
    ) -> GlobalTensor:
        """Declares a tensor, and then each of its strides. Unless `any_strides`, the last counts as 1."""
        memory = flat_parameter(name, dtype)
        strides = [T.arg(f"{name}_stride{axis}", T.int64()) for axis in range(len(shape))]
        return GlobalTensor(
            name, dtype, shape, strides if any_strides else [*strides[:-1], 1], memory, True, vector
        )

    def __repr__(self) -> str:
        return f"the tensor {self.name}"

    def __getitem__(self, index: tuple[Expr, ...]) -> Expr:
        return self.memory()[self.offset(*index)]

    @property
    def itemsize(self) -> int:
        return BY_TVM_NAME[self.dtype].itemsize

    def memory(self) -> Any:
        """As one long row."""
        if self.is_flat:
            return self.buffer
        return T.decl_buffer((T.int64(2**62),), self.dtype, self.buffer.data, layout=None)

    def offset(self, *index: Expr) -> Expr:
        return sum(wide(i) * stride for i, stride in zip(index, self.strides, strict=True))

    def corner(self, index: Any) -> tuple[Expr, ...]:
        """A tile's first element, with a coordinate for each axis."""
        index = tuple(index) if isinstance(index, tuple | list) else (index,)
        rank = len(self.shape) if self.is_flat else len(self.buffer.ty.shape)
        is_whole = all(isinstance(i, int) or (ir.is_prim_expr(i) and "int" in str(i.ty.dtype)) for i in index)
        if len(index) != rank or not is_whole:
            raise OperandError(f"a corner in {self.name} is {rank} integers, not {index}")
        if any((_constant(i) or 0) < 0 for i in index):
            raise OperandError(f"a corner in {self.name} cannot be negative")
        return (*[0] * (len(self.shape) - rank), *index)

    def place(self, index: Any, shape: tuple[int, int]) -> tuple[GlobalTensor, tuple[Expr, ...]]:
        """The tensor and the corner for a tile of this shape. One axis serves as a row or as a column."""
        corner = self.corner(index)
        if self.is_flat or len(self.buffer.ty.shape) > 1 or shape[0] == 1:
            return self, corner
        if shape[1] > 1:
            raise OperandError(f"{self.name} has one axis, so it takes a row or a column, not {list(shape)}")
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1], vector=1), corner[::-1]

    def require_chunks(self) -> None:
        """In host code: its rows must be whole, aligned chunks."""
        if is_in_device_code():
            raise OperandError("this prepares copies on the host, so it stands before T.device_entry()")
        problem = (
            f"each row of {self.name} must be contiguous, and start and end at a multiple of {CHUNK} bytes"
        )
        count = CHUNK // self.itemsize
        if _constant(self.strides[-1]) != 1:
            raise OperandError(problem)
        for size in () if self.vector % count == 0 else (self.shape[-1], *self.strides[:-1]):
            if _constant(size) is None:
                with T.Assert(size % count == 0, problem, "ValueError"):
                    pass
            elif _constant(size) % count:
                raise OperandError(problem)

    def tensor_map(self, box_rows: int) -> Expr:
        """In host code: a map for swizzled boxes of `box_rows` rows and one panel."""
        if (rank := len(self.shape)) > _MOST_AXES:
            raise OperandError(f"{self.name} has {rank} axes, but copies take at most {_MOST_AXES}")
        handle = T.Bind(
            T.tvm_stack_alloca("tensormap", 1),
            var=tirx.Var(f"{self.name}_map", ir.PointerType(tirx.TensorMapType(), "global")),
        )
        byte_strides = [stride * self.itemsize for stride in reversed(self.strides[:-1])]
        box = [PANEL // self.itemsize, box_rows, *[1] * (rank - 2)]
        do(
            T.tensormap_encode_tiled(
                *(handle, self.buffer.data, *reversed(self.shape), *byte_strides, *box, *[1] * rank),
                descriptor_dtype=self.dtype,
                rank=rank,
                swizzle=_SWIZZLE_128_BYTES,
                l2_promotion=_L2_PROMOTION_256_BYTES,
            )
        )
        return T.address_of(handle)


def _constant(value: Any) -> Any:
    """None if it is not one."""
    value = value.value if isinstance(value, tirx.Cast) else value
    return int(value) if isinstance(value, int | tirx.IntImm) else None


def _divisor(value: Any) -> int:
    """A number that always divides it."""
    if isinstance(value, tirx.Cast):
        return _divisor(value.value)
    if isinstance(value, tirx.Mul):
        return _divisor(value.a) * _divisor(value.b)
    return int(value) if isinstance(value, int | tirx.IntImm) else 1


def check_panels(shape: tuple[int, int], dtype: str) -> None:
    width = PANEL // BY_TVM_NAME[dtype].itemsize
    if shape[0] % 8 or shape[1] % width:
        raise OperandError(
            f"a shared tile of {dtype} has a multiple of 8 rows and of {width} columns, "
            f"not {shape[0]} x {shape[1]}"
        )


class Box(NamedTuple):
    boxes: Boxes
    corner: tuple[Expr, ...]


class Boxes(KernelObject):
    """A tensor as asynchronous copies take it. It stands before `T.device_entry()`.

    `boxes[..., row, column]` is the box of `shape` with that first element. What lies past an edge is zero.

    shared_by: so many blocks of a cluster load the same boxes, and each fetches its share for all.
    apart: the distance between the ranks of those blocks.
    """

    def __init__(self, tensor: Any, shape: Sequence[int], shared_by: int = 1, apart: int = 1) -> None:
        self.tensor, self.shape = GlobalTensor.of(tensor), static_shape(shape)
        self.shared_by, self.dtype = static("shared_by", shared_by), self.tensor.dtype
        self.apart = static("apart", apart) if self.shared_by > 1 else 1
        self.kind = self.shape, self.dtype, self.shared_by, self.apart
        check_panels(self.shape, self.dtype)
        self.tensor.require_chunks()
        # Blocks share a box by panels if there are enough, and otherwise by rows.
        self.panels = self.shape[1] * self.tensor.itemsize // PANEL
        self.by_rows = self.panels % self.shared_by > 0
        self.copy_rows = self.shape[0] // self.shared_by if self.by_rows else self.shape[0]
        if self.shape[0] > _MOST_BOX_ROWS or (self.by_rows and self.shape[0] % (8 * self.shared_by)):
            raise OperandError(
                f"a box has at most {_MOST_BOX_ROWS} rows, and each block's share a multiple of 8"
            )
        self.map = self.tensor.tensor_map(self.copy_rows) if target().has("sm_90") else None

    def __repr__(self) -> str:
        return f"boxes of {self.tensor.name}"

    def __getitem__(self, index: Any) -> Box:
        corner = self.tensor.corner(index)
        if (_constant(corner[-1]) or 0) * self.tensor.itemsize % CHUNK:
            raise OperandError(f"a box starts at a multiple of {CHUNK} bytes, not at column {corner[-1]}")
        return Box(self, tuple(map(as_it_is_now, corner)))


def staged(tensor: Any) -> GlobalTensor:
    """A tensor of halves, for `store` to write through shared memory and TMA where the target has that.

    It stands before `T.device_entry()`.
    """
    found = GlobalTensor.of(tensor)
    if found.dtype not in ("float16", "bfloat16"):
        raise OperandError(
            f"only halves can be staged, but {found.name} is {found.dtype}; store to it as it is"
        )
    found.require_chunks()
    with_map = functools.partial(replace, found, vector=max(found.vector, CHUNK // 2))
    return with_map(store_map=found.tensor_map(SLAB_ROWS)) if target().has("sm_90") else with_map()
