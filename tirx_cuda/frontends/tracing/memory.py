"""The lazy value behind each stand-in's storage.

A stand-in is a fake tensor with eager's strides, so torch itself works out every view and what it aliases.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.calls import Reinterpreted
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.frontends.tensor.storage import Storage, separate
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.frontends.tracing.compat import storage_key
from tirx_cuda.frontends.tracing.varying import ours
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import itemsize
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node, Shape


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(shape_of(tensor), tuple(map(ours, tensor.stride())), ours(tensor.storage_offset()))


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(ours, tensor.shape))


def bytes_in(tensor: torch.Tensor) -> int:
    """Of its whole storage."""
    return ours(tensor.untyped_storage().nbytes())  # type: ignore[no-any-return]


@dataclass(eq=False)
class Held:
    """A result stays in row-major order, whatever strides eager gives it, so that patterns still match."""

    storage: Storage
    order: Layout | None = None  # of its elements as eager has them in memory, if that differs

    def in_eager_order(self) -> Node:
        return self.storage.node if self.order is None else build.view(self.storage.node, self.order)

    def translated(self, layout: Layout) -> Layout | None:
        """The same view of our storage. None if one of its axes runs across several of ours."""
        if self.order is None or not layout.size:
            return layout
        steps = [layout.offset, *(s * (n > 1) for n, s in zip(layout.shape, layout.strides, strict=True))]
        counts, found = (2, *layout.shape), [0] * len(steps)
        for size, stride in reversed(self.order.runs):
            digits, steps = [step % size for step in steps], [step // size for step in steps]
            if sum(digit * (count - 1) for digit, count in zip(digits, counts, strict=True)) >= size:
                return None
            found = [step + digit * stride for step, digit in zip(found, digits, strict=True)]
        return Layout(layout.shape, tuple(found[1:]), found[0])


class Memory:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.unwritten: set[Node] = set()  # what `torch.empty` gave
        self._held: dict[object, Held] = {}

    def held(self, standin: torch.Tensor) -> Held:
        if (found := self._held.get(storage_key(standin))) is None:
            raise GraphError("it uses a tensor that is left over from another trace")
        return found

    def is_unwritten(self, standin: torch.Tensor) -> bool:
        return self.held(standin).storage.node in self.unwritten

    def declare(self, standin: torch.Tensor, source: Node) -> None:
        """Its storage is an input's memory."""
        self._held[storage_key(standin)] = Held(Storage(source, self.device, is_bound=True))

    def blank(self, standin: torch.Tensor) -> Tensor:
        """Zeros of its shape and dtype."""
        zeros = build.full(shape_of(standin), build.const(0, dtype_name(standin.dtype)))
        return Tensor._of(Storage(zeros, self.device))

    def bind(self, standin: torch.Tensor, value: Tensor) -> None:
        """Its storage is new, and holds `value`."""
        layout, value = layout_of(standin), value.to(standin.dtype)
        if value.shape != layout.shape:
            raise GraphError(f"our result has shape {list(value.shape)}, and torch's {list(standin.shape)}")
        axes = sorted(range(value.ndim), key=lambda axis: -layout.strides[axis])
        size = bytes_in(standin) // standin.itemsize
        if layout.size == size and layout.permute(axes).is_dense:
            order = None if layout.is_dense else Layout.dense(layout.shape).permute(axes)
            self._held[storage_key(standin)] = Held(Storage(separate(value._node), self.device), order)
        else:
            number = build.number_in(value._node)
            storage = Storage(build.full((size,), number or build.const(0, value._dtype)), self.device)
            if number is None:
                Tensor._of(storage, layout).set(value)
            self._held[storage_key(standin)] = Held(storage)

    def read(self, standin: torch.Tensor) -> Tensor:
        held, layout = self.held(standin), layout_of(standin)
        if itemsize(held.storage.node.dtype) != standin.itemsize:
            whole = Tensor._of(Storage(held.in_eager_order(), self.device))
            held = Held(Storage(_regrouped(whole.flatten(), standin.itemsize)._node, self.device))
        own = held.translated(layout)
        storage = held.storage if own else Storage(held.in_eager_order(), self.device)
        value = Tensor._of(storage, own or layout)
        if torch.bool in (value.dtype, standin.dtype):
            return value.to(standin.dtype)
        return value.view(standin.dtype)

    def bytes_of(self, standin: torch.Tensor) -> Tensor | Reinterpreted:
        """As `read`, for a kernel, which can take a whole storage in elements of another width."""
        held = self.held(standin)
        node, dtype = held.storage.node, dtype_name(standin.dtype)
        is_whole = (
            held.order is None
            and node.size * itemsize(node.dtype) == ours(standin.numel()) * standin.itemsize > 0
        )
        if is_whole and itemsize(node.dtype) != standin.itemsize and "bool" not in (dtype, node.dtype):
            return Reinterpreted(Tensor._of(held.storage), shape_of(standin), dtype)
        return self.read(standin)

    def target(self, standin: torch.Tensor) -> Tensor:
        """A view to write through."""
        held = self.held(standin)
        if held.storage.node.dtype != dtype_name(standin.dtype):
            raise GraphError("it writes through a view of another dtype")
        if held.translated(layout_of(standin)) is None:
            held.storage, held.order = Storage(held.in_eager_order(), self.device), None
        return self.read(standin)


def _regrouped(flat: Tensor, width: int) -> Tensor:
    """The same little-endian bytes, as unsigned integers of `width` bytes."""
    own, dtype = flat.dtype.itemsize, f"uint{8 * width}"
    bits = flat.to("uint8") if flat.dtype == torch.bool else flat.view(f"uint{8 * own}")
    count = max(own, width) // min(own, width)
    shifts = flat._new(build.arange(count)) * (8 * min(own, width))
    if width < own:
        return (bits[:, None] >> shifts.to(bits.dtype)).to(dtype).flatten()
    groups = len(bits) // count
    parts = bits[: groups * count].reshape(groups, count).to(dtype) << shifts.to(dtype)
    return functools.reduce(Tensor.bitwise_or, parts.unbind(1))
