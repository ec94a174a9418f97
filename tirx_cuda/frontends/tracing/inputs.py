"""Stand-ins for the tensors that a traced function reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.data import ALIGNMENT
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.compat import FakeTensor
from tirx_cuda.frontends.tracing.memory import Held, Memory, layout_of
from tirx_cuda.frontends.tracing.refusals import refusal
from tirx_cuda.frontends.tracing.varying import Varying, numbers_of, ours
from tirx_cuda.graph import build
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node

_READERS = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__"}  # they reach memory without an op


class Shared(NamedTuple):
    """Where a tensor lies in memory that it shares with others, counted in elements."""

    first: int  # the number of the tensor that starts lowest
    offset: int
    span: int


class Inputs:
    """Tensors are numbered as they are met: the arguments, and then those that the function closes over."""

    def __init__(self, memory: Memory, sharing: Mapping[int, Shared], varying: Varying) -> None:
        self.memory, self._sharing = memory, sharing
        self.fake = compat.fake_mode(varying.environment)
        self.tensors: list[torch.Tensor] = []
        self.standins: list[torch.Tensor] = []
        self.sources: dict[Node, int] = {}  # the tensor at which each starts
        self._places: list[tuple[Held, Layout]] = []  # where each stand-in started
        self._bases: dict[int, torch.Tensor] = {}
        self._captured: dict[int, torch.Tensor] = {}

    def add(self, tensor: torch.Tensor, numbers: Sequence[Any] | None = None) -> torch.Tensor:
        """A stand-in for one more input. `numbers` are its sizes and strides, if some are symbolic."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise GraphError("a tensor is sparse, nested or lazily negated; pass a plain one")
        number, dtype = len(self.tensors), dtype_name(tensor.dtype)
        numbers = numbers or numbers_of(tensor)
        shape, strides = numbers[: tensor.ndim], numbers[tensor.ndim :]
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        first, offset, span = self._sharing.get(number) or (number, 0, reach if tensor.numel() else 0)
        layout = Layout(tuple(map(ours, shape)), tuple(map(ours, strides)))
        is_aligned = (compat.address_of(tensor) - offset * tensor.itemsize) % ALIGNMENT == 0
        with torch.inference_mode(), self.fake:
            if first not in self._bases:
                self._bases[first] = torch.empty(span, dtype=tensor.dtype, device=self.placed(tensor.device))
                is_whole = layout.is_dense and layout.size == ours(span)
                source = build.source(layout.shape if is_whole else (ours(span),), dtype, None, is_aligned)
                self.sources[source] = first
                self.memory.declare(self._bases[first], source)
            self.standins.append(self._bases[first].as_strided(shape, strides, offset))
        self.tensors.append(tensor)
        self._places.append(self._place_of(self.standins[-1]))
        return self.standins[-1]

    def standin(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self.add(tensor)
        return self._captured[id(tensor)]

    def placed(self, device: torch.device) -> torch.device:
        return self.memory.device.memory if device.type == "meta" else device

    def check_unmoved(self) -> None:
        """A run can write an input's elements, but cannot change the tensor itself."""
        if self._places != list(map(self._place_of, self.standins)):
            raise GraphError("it changes an input's shape or strides in place, or replaces its .data")

    def _place_of(self, standin: torch.Tensor) -> tuple[Held, Layout]:
        return self.memory.held(standin), layout_of(standin)

    def check_restriding(self, func: Any, args: Any, kwargs: Any) -> None:
        """An input's stand-in has only the memory that the input spans, counted from its first element."""
        names = (argument.name for argument in compat.schema_of(func).arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        storage = self.memory.held(args[0]).storage
        shape, strides = (tuple(map(ours, given[name])) for name in ("size", "stride"))
        reach = Layout(shape, strides, ours(args[0].storage_offset())).reach[1]
        is_outside = 0 not in shape and reach >= storage.node.size
        if storage.is_bound and (given.get("storage_offset") is not None or is_outside):
            raise GraphError("on an input it can have no storage_offset, and cannot reach past the end")


class OpsOnly(TorchFunctionMode):
    """Refuses what reads or changes a tensor without an op, which a trace would miss."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READERS and not compat.is_literal(args[0]):
            raise refusal(f"cannot compile {name}(): it reads a tensor's values", data_dependent=True)
        if name == "__set__" and not isinstance(args[0], FakeTensor) and isinstance(args[1], torch.Tensor):
            raise refusal("cannot compile this call: it replaces a tensor's .data or .grad; use copy_()")
        return func(*args, **kwargs or {})
