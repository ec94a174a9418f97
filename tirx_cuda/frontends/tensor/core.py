"""A view of a storage: making one from data, and reading it."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch as pt

from tirx_cuda.devices.arrays import to_numpy
from tirx_cuda.devices.device import TORCH_TYPES, Device
from tirx_cuda.devices.steps import viewing
from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import GraphError, IndexingError
from tirx_cuda.frontends.tensor import storage
from tirx_cuda.frontends.tensor.arguments import flag
from tirx_cuda.frontends.tensor.data import as_torch, layout_over_input
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.plan.plan import Plan
from tirx_cuda.runtime import gradients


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
            arch = arch or data._device.named_arch
            device, data = device or data.device, data.torch()
        memory = as_torch(data)
        chosen = device_for(memory.device if device is None else device, arch)
        is_moved = memory.device != chosen.memory
        memory = chosen.copy(memory) if is_moved else memory
        held = self._storage = storage.holding(memory, chosen, gradients.tracked([data]))
        if isinstance(data, pt.Tensor | np.ndarray) and not is_moved:
            is_array = isinstance(data, np.ndarray)
            start = data.ctypes.data if isinstance(data, np.ndarray) else data.data_ptr()
            held.is_shared = not memory.numel() or memory.data_ptr() == start
            held.is_writable = held.is_shared and (not is_array or data.flags.writeable)  # type: ignore[union-attr]
            held.owner = data if isinstance(data, pt.Tensor) else None
        self._layout, self._seen = layout_over_input(memory), None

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
        base = self._storage.read()
        if self._seen is None or self._seen[0] is not base:
            self._seen = base, build.view(base, self._layout)
        return self._seen[1]

    @property
    def _dtype(self) -> str:
        return self._storage.dtype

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
        return self.shape if dim is None else self._length(dim)

    def numel(self) -> int:
        return self._layout.size

    def is_floating_point(self) -> bool:
        return self._dtype in FLOATS

    def realize(self, *others: Core, fuse: bool = True) -> Self:
        """Compute it, and `others` in the same plan. With `fuse=False` each op is a launch of its own."""
        storage.realise(storages_of([self, *others]), flag("fuse", fuse))
        return self

    def plan(self, *others: Core, fuse: bool = True) -> Plan:
        """What `realize` would run."""
        return storage.prepare(storages_of([self, *others]), flag("fuse", fuse))[1].plan

    def torch(self) -> pt.Tensor:
        """Its values, in its own memory. If they come of a tensor that requires grad, `backward()` raises."""
        values = self._shared()
        return gradients.computed(storage.NAME, values, gradients.tracked(self._storage.node.origin.tracked))

    def _values(self) -> pt.Tensor:
        """To read, and not to keep."""
        return viewing(self.realize()._storage.node.data, self._layout)

    def _shared(self) -> pt.Tensor:
        values = self._values()
        self._storage.share()
        return values

    def numpy(self) -> np.ndarray[Any, Any]:
        """As `torch`, but copied from a GPU. Narrow floats have the dtypes of ml_dtypes."""
        array = to_numpy(self._shared().cpu())
        array.flags.writeable = self._storage.is_writable
        return array

    def item(self) -> Any:
        if self.numel() != 1:
            raise GraphError(f"a tensor of shape {list(self.shape)} is not one number")
        return self._values().item()

    def tolist(self) -> Any:
        return self._values().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._shared().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._values().__dlpack_device__()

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
        return functools.partial(type(self), arch=self._device.named_arch), (self._shared(), self.device)

    def _length(self, dim: Any) -> int:
        if not self.ndim:
            raise IndexingError(f"a tensor of shape [] has no dimension {dim!r}")
        return self._layout.shape[self._axis(dim)]

    def _axis(self, dim: Any, extra: int = 0) -> int:
        rank = max(self.ndim + extra, 1)
        if isinstance(dim, bool) or not isinstance(dim, numbers.Integral) or not -rank <= int(dim) < rank:
            raise IndexingError(f"a tensor of shape {list(self.shape)} has no dimension {dim!r}")
        return int(dim) % rank


def storages_of(tensors: Sequence[Any]) -> list[Storage]:
    if not isinstance(tensors, Sequence):
        raise GraphError(f"expected a list of tensors, not {type(tensors).__name__}")
    for tensor in tensors:
        if not isinstance(tensor, Core):
            raise GraphError(f"expected a tc.Tensor, not {type(tensor).__name__}")
    return [tensor._storage for tensor in tensors]
