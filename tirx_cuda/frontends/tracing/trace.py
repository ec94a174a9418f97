"""One trace: a plan, and how a call's tensors become its arguments and its outputs become the results."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.devices.executable import executable_for
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor import data
from tirx_cuda.frontends.tensor.storage import separate
from tirx_cuda.frontends.tracing.compat import pytree
from tirx_cuda.frontends.tracing.inputs import Inputs, Shared
from tirx_cuda.frontends.tracing.memory import Held, layout_of
from tirx_cuda.frontends.tracing.refusals import refusal
from tirx_cuda.frontends.tracing.tracer import Tracer
from tirx_cuda.frontends.tracing.varying import SYMBOLIC, Varying, numbers_of, ours
from tirx_cuda.graph.graph import structure_of
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.sizes import Values
from tirx_cuda.loader.history import increment_versions

# What may pass in and out besides tensors, and tuples, lists and dicts of these.
PLAIN = (
    numbers.Number,
    str,
    bytes,
    enum.Enum,
    type(None),
    type(...),
    slice,
    torch.Size,
    torch.dtype,
    torch.device,
    torch.memory_format,
)


def signature(tensor: torch.Tensor) -> tuple[Any, ...]:
    try:
        return data.signature(tensor)
    except RuntimeError:
        raise refusal("a tensor is sparse, nested or has no memory; pass a plain one") from None


class _Result(NamedTuple):
    """A view of one of the call's tensors, or of one of the plan's outputs, which are numbered after them."""

    number: int
    dtype: torch.dtype


class Changing(NamedTuple):
    """An argument of which a size, a stride or the value may differ in the next call."""

    value: Any


class Trace:
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        device: Device,
        sharing: Mapping[int, Shared],
        varying: Varying,
    ) -> None:
        """`function` returns a list. `varying` is of the `args` that are `Changing`, in order."""
        tracer, self.device, numbers = Tracer(device, sharing, varying), device, iter(varying.standins)
        given = tracer.inputs
        self._outputs: dict[Held, tuple[int, torch.device]] = {}
        try:
            standins = [_standin(given, arg, numbers) for arg in args]
            count = len(given.tensors)
            with tracer.running():
                returned = function(*standins)
            given.check_unmoved()
            leaves, self._spec = pytree.tree_flatten(returned)
            self._is_flat = all(map(pytree.tree_is_leaf, returned))
            for leaf in leaves:
                if not isinstance(leaf, (torch.Tensor, *PLAIN, *SYMBOLIC)):
                    kind = type(leaf).__name__
                    raise GraphError(f"it returns a {kind}; return tensors and numbers, in tuples or dicts")
            leaves = [given.standin(x) if isinstance(x, torch.Tensor) else x for x in leaves]
            results = [
                self._result(given, x) if isinstance(x, torch.Tensor) else (None, ours(x)) for x in leaves
            ]
        except GraphError as error:
            raise refusal(f"cannot compile this call: {error}") from None
        self.captured = given.tensors[count:]
        self._signatures = list(map(signature, self.captured))
        inputs = [given.memory.held(standin).storage for standin in given.standins]
        self.written = [number for number, storage in enumerate(inputs) if not storage.is_realised]
        nodes = [*map(_stored, self._outputs), *dict.fromkeys(inputs[n].node for n in self.written)]
        structure, arguments = structure_of(nodes + tracer.assertions)
        self.executable = executable_for(structure, arguments, device, symbols=varying.symbols)
        self.numbers = [node.data for node in arguments]  # with None in the place of each input
        self.inputs = [(at, given.sources[x], x) for at, x in enumerate(arguments) if x.op == "input"]
        homes = [home for _, home in self._outputs.values()]  # where eager would leave each
        self._homes = homes if set(homes) - {device.memory} else []
        self._outputs.clear()
        self._results = [result for result, _ in results]
        self._spans = varying.symbols.evaluator([source.size for _, _, source in self.inputs])
        self._parts = varying.symbols.evaluator([part for _, part in results], Layout)
        self.bind = varying.closed()

    def _result(self, given: Inputs, standin: torch.Tensor) -> tuple[_Result, Layout | None]:
        """With its layout, or with None if it is that tensor itself."""
        held = given.memory.held(standin)
        if not held.storage.is_bound:
            number, _ = self._outputs.setdefault(held, (len(self._outputs), standin.device))
            return _Result(len(given.tensors) + number, standin.dtype), layout_of(standin)
        if same := [number for number, x in enumerate(given.standins) if x is standin]:
            return _Result(same[0], standin.dtype), None
        aliases = [number for number, x in enumerate(given.standins) if given.memory.held(x) is held]
        first = min(aliases, key=lambda number: given.standins[number].storage_offset())
        return _Result(first, standin.dtype), layout_of(standin)

    def is_current(self) -> bool:
        """Whether the tensors that the function closes over are still as they were, but for their values."""
        return list(map(signature, self.captured)) == self._signatures

    def sharing(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, Shared], ...]:
        """The tensors that overlap one that is written. They must be traced as views of one memory."""
        spans = sorted((x.data_ptr(), n, x) for n, x in enumerate(tensors) if x.numel() and not x.is_meta)
        groups: list[list[int]] = []
        ends: list[int] = []
        for start, number, tensor in spans:
            if not ends or start >= ends[-1]:
                groups.append([])
                ends.append(start)
            groups[-1].append(number)
            ends[-1] = max(ends[-1], start + data.span_of(tensor) * tensor.itemsize)
        found = []
        for group, end in zip(groups, ends, strict=True):
            if len(group) > 1 and not set(group).isdisjoint(self.written):
                first = tensors[group[0]]
                if any(tensors[number].dtype != first.dtype for number in group):
                    raise refusal("cannot write a tensor that shares its memory with one of another dtype")
                start, size = first.data_ptr(), first.itemsize
                storage = first.untyped_storage()
                is_inside = end <= storage.data_ptr() + storage.nbytes()
                if not is_inside or any((tensors[number].data_ptr() - start) % size for number in group):
                    raise refusal(
                        "cannot write a tensor that overlaps another with a storage of its own, as from "
                        "NumPy; make one tensor of the whole array, and pass views of that"
                    )
                span = (end - start) // size
                found += [(n, Shared(group[0], (tensors[n].data_ptr() - start) // size, span)) for n in group]
        return tuple(sorted(found))

    def run(self, tensors: Sequence[torch.Tensor], values: Values = ()) -> Any:
        """On the arguments' tensors and then the captured ones, with the values that `bind` gave."""
        arguments, memory = self.numbers.copy(), self.device.memory
        moved: list[tuple[torch.Tensor, torch.Tensor]] = []
        for (place, number, _), span in zip(self.inputs, self._spans(values), strict=True):
            flat = arguments[place] = data.flat(tensors[number], span)
            if flat.device != memory:
                if flat.is_meta:
                    raise GraphError("a meta tensor has no values; only `plan` and `build` take one")
                arguments[place] = self.device.copy(flat)
                if number in self.written:
                    moved.append((flat, arguments[place]))
        if self.written:  # first, since a run that fails may have written
            increment_versions([tensors[number] for number in self.written])
        outputs = self.executable.run(arguments, values=values)
        for original, copy in moved:
            original.copy_(copy)
        if self._homes and not self.device.is_dry():
            outputs = [x.to(home) for x, home in zip(outputs, self._homes, strict=False)]
        known = [*tensors, *outputs]
        results = zip(self._results, self._parts(values), strict=True)
        leaves = [_viewed(known[x.number], x.dtype, part) if x else part for x, part in results]
        return leaves if self._is_flat else pytree.tree_unflatten(leaves, self._spec)


def _standin(given: Inputs, arg: Any, numbers: Iterator[Any]) -> Any:
    if not isinstance(arg, Changing):
        return given.add(arg) if isinstance(arg, torch.Tensor) else arg
    own = [next(numbers) for _ in numbers_of(arg.value)]
    return given.add(arg.value, own) if isinstance(arg.value, torch.Tensor) else own[0]


def _stored(held: Held) -> Node:
    """What a plan must give for this memory. A last reshape would cost a copy."""
    node = held.in_eager_order()
    if node.op == "view" and node.attrs.is_dense and node.size == node.inputs[0].size:
        return separate(node.inputs[0])
    return node


def _viewed(base: torch.Tensor, dtype: torch.dtype, layout: Layout | None) -> torch.Tensor:
    if layout is None:
        return base
    if base.dtype != dtype:
        count = data.span_of(base) * base.itemsize // dtype.itemsize * dtype.itemsize
        base = data.flat(base, data.span_of(base)).view(torch.uint8)[:count].view(dtype)
    return base.as_strided(layout.shape, layout.strides, base.storage_offset() + layout.offset)
