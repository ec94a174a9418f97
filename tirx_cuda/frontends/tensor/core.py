"""Data in and out, and elementwise ops in general."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch as pt

from tirx_cuda.devices.arrays import from_numpy, to_numpy
from tirx_cuda.devices.device import TORCH_TYPES, Device
from tirx_cuda.devices.steps import viewing
from tirx_cuda.devices.table import DEVICES, device_for
from tirx_cuda.errors import Error, GraphError, IndexingError
from tirx_cuda.frontends.tensor import storage
from tirx_cuda.frontends.tensor.promotion import DTypeLike, Fixed, Number, Unknown, dtype_name, result_type
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, computed_in
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.plan.plan import Plan

Operand = Any  # a lazy tensor, a number, or data for a tensor

# Where to say that a run-time error comes from, if a front end is replaying a user's code.
origin: ContextVar[str | None] = ContextVar("tirx_cuda_origin", default=None)

_PACKAGE = str(Path(__file__).parents[2])


class Core:
    __slots__ = ("_layout", "_seen", "_storage")
    __array_ufunc__ = None  # so that NumPy leaves `array + tensor` to us

    _layout: Layout  # over the storage's elements
    _seen: tuple[Node, Node] | None  # a value of the storage, and this view of it
    _storage: Storage

    def __init__(self, data: Any, device: str | None = None, *, arch: str | None = None) -> None:
        """`data` is a torch tensor or a NumPy array, whose memory it shares, or what `torch.tensor` takes.

        device: "interpreter", "cpu", "emulator" or "cuda". By default, where the data is.
        arch: what to build for. By default the GPU present, or else sm_90a.
        """
        if isinstance(data, Core):
            device, arch, data = device or data.device, arch or data._device.arch.name, data.torch()
        memory = _as_torch(data)
        chosen = device_for(memory.device if device is None else device, arch)
        is_writable = not isinstance(data, np.ndarray) or data.flags.writeable
        if memory.device != chosen.memory:
            memory, is_writable = chosen.copy(memory), True
        layout = Layout(tuple(memory.shape), memory.stride())
        if layout.is_dense:
            layout = Layout.dense(layout.shape)
        else:
            memory = memory.as_strided((layout.reach[1] + 1,), (1,))
        self._storage = Storage(storage.input_of(memory), chosen, True, is_writable)
        self._layout, self._seen = layout, None

    @classmethod
    def _of(cls, held: Storage, layout: Layout | None = None) -> Self:
        tensor = object.__new__(cls)
        tensor._storage, tensor._layout, tensor._seen = held, layout or Layout.dense(held.node.shape), None
        return tensor

    def _new(self, node: Node) -> Self:
        """A tensor that shares nothing with any other."""
        return self._of(Storage(storage.separate(node), self._device))

    def _holding(self, node: Node) -> Self:
        """For an op's own use, so it may be another tensor's memory."""
        return self._of(Storage(node, self._device))

    @property
    def _device(self) -> Device:
        return self._storage.device

    @property
    def _node(self) -> Node:
        """Its value now."""
        base = self._storage.node
        if self._seen is None or self._seen[0] is not base:
            self._seen = base, build.view(base, self._layout)
        return self._seen[1]

    @property
    def _dtype(self) -> str:
        return self._storage._node.dtype

    @property
    def shape(self) -> pt.Size:
        return pt.Size(self._layout.shape)

    @property
    def dtype(self) -> pt.dtype:
        return TORCH_TYPES[self._dtype]

    @property
    def device(self) -> str:
        return str(self._device)

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        if dim is not None and not self.ndim:
            raise IndexingError(f"a tensor of shape [] has no dimension {dim!r}")
        return self.shape if dim is None else self.shape[self._axis(dim)]

    def numel(self) -> int:
        return self._layout.size

    def is_floating_point(self) -> bool:
        return self._dtype in FLOATS

    def realize(self, *others: Core, fuse: bool = True) -> Self:
        """Compute it, and `others` in the same plan. With `fuse=False` each op is a launch of its own."""
        storage.realise(storages_of([self, *others]), fuse)
        return self

    def plan(self, *others: Core, fuse: bool = True) -> Plan:
        """What `realize` would run."""
        return storage.prepare(storages_of([self, *others]), fuse)[1].plan

    def torch(self) -> pt.Tensor:
        """Its values, in its own memory."""
        return viewing(self.realize()._storage.node.data, self._layout)

    def numpy(self) -> np.ndarray[Any, Any]:
        """As `torch`, but copied from a GPU. Narrow floats have the dtypes of ml_dtypes."""
        array = to_numpy(self.torch().cpu())
        array.flags.writeable = self._storage.is_writable
        return array

    def item(self) -> Any:
        if self.numel() != 1:
            raise GraphError(f"a tensor of shape {list(self.shape)} is not one number")
        return self.torch().item()

    def tolist(self) -> Any:
        return self.torch().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.torch().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.torch().__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise GraphError("a tensor with no dimensions has no length")
        return self._layout.shape[0]

    def __repr__(self) -> str:
        state = "" if self._storage.is_realised else ", pending"
        return f"<Tensor {self._dtype}{list(self.shape)} on {self.device}{state}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), arch=self._device.arch.name), (self.torch(), self.device)

    def to(self, dtype: DTypeLike) -> Self:
        """Cast to a dtype."""
        if str(dtype).partition(":")[0] in DEVICES:
            raise GraphError(f"to() takes a dtype; to change device, use tc.Tensor(tensor, {str(dtype)!r})")
        name = dtype_name(dtype)
        return self if name == self._dtype else self._new(build.cast(self._node, name))

    def _widened(self) -> Self:
        """In the type that torch's own kernels work in."""
        return self.to(computed_in(self._dtype) if self.is_floating_point() else "float32")

    def _axis(self, dim: Any, extra: int = 0) -> int:
        rank = max(self.ndim + extra, 1)
        if isinstance(dim, bool) or not isinstance(dim, numbers.Integral) or not -rank <= int(dim) < rank:
            raise IndexingError(f"a tensor of shape {list(self.shape)} has no dimension {dim!r}")
        return int(dim) % rank

    def _lift(self, value: Operand) -> Self:
        """As a tensor on this one's device."""
        if not isinstance(value, Core):
            return type(self)(value, self.device, arch=self._device.arch.name)
        if value._device is not self._device:
            ours, theirs = (f"{x.device} ({x._device.arch})" for x in (self, value))
            raise GraphError(f"one tensor is on {ours} and another on {theirs}")
        return value  # type: ignore[return-value]

    def _operand(self, value: Operand) -> Node | Number | Fixed | Unknown:
        value = value.item() if isinstance(value, np.generic) else value
        return value if isinstance(value, int | float | Fixed | Unknown) else self._lift(value)._node

    def _as(self, value: Operand, dtype: str) -> Node:
        return converted(self._operand(value), dtype)

    def _apply(
        self, op: str, *values: Operand, kind: Literal["exact", "arithmetic", "float"] = "exact"
    ) -> Self:
        """Promote and broadcast. Arithmetic uses a number in float32 where its tensors are narrower."""
        operands = [self._operand(value) for value in values]
        dtype = result_type(operands)
        dtype = "float32" if kind == "float" and dtype not in FLOATS else dtype
        held = dtype if kind == "exact" else computed_in(dtype)
        nodes = [converted(x, dtype if isinstance(x, Node) else held) for x in operands]
        return self._new(build.elementwise(op, *nodes))

    def _checked(self, is_valid: Core, fallback: int, problem: str, is_index: bool = False) -> Self:
        """Itself, but a run raises an error if it is not valid everywhere."""
        operands = (is_valid._node, self._node, build.const(fallback, self._dtype))
        return self._new(
            build.elementwise("check", *operands, attrs=(is_index, f"{_user_line()}: {problem}"))
        )


def converted(operand: Node | Number | Fixed | Unknown, dtype: str) -> Node:
    if isinstance(operand, Node | Unknown):
        return build.cast(operand if isinstance(operand, Node) else operand.node, dtype)
    if isinstance(operand, int) and not -(2**63) <= operand < 2**64:
        raise GraphError(f"{operand} does not fit in 64 bits")
    return build.const(operand.value, dtype) if isinstance(operand, Fixed) else build.scalar(operand, dtype)


def storages_of(tensors: Sequence[Any]) -> list[Storage]:
    for tensor in tensors:
        if not isinstance(tensor, Core):
            raise GraphError(f"expected a tc.Tensor, not {type(tensor).__name__}")
    return [tensor._storage for tensor in tensors]


def _as_torch(data: Any) -> pt.Tensor:
    try:
        if isinstance(data, np.ndarray | np.generic):
            array = np.asarray(data)
            dtype_name(array.dtype.name)
            is_plain = array.dtype.isnative and array.flags.aligned and min(array.strides, default=0) >= 0
            return from_numpy(array if is_plain else array.astype(array.dtype.name, order="C"))
        tensor = data.detach().resolve_neg() if isinstance(data, pt.Tensor) else pt.tensor(data)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise GraphError(f"cannot make a tensor of {type(data).__name__}: {error}") from None
    dtype_name(tensor.dtype)
    if tensor.layout != pt.strided or tensor.device.type not in ("cpu", "cuda"):
        raise GraphError("the data must be a dense tensor on the CPU or a CUDA GPU")
    return tensor if tensor.data_ptr() % tensor.itemsize == 0 else tensor.clone()


def _user_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return origin.get() or f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
