"""Loops, and users' kernels, as ops of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import ir, tirx

from tirx_cuda.compiler.lower import as_module, entry_of
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.arguments import integer, integers
from tirx_cuda.frontends.tensor.promotion import DTypeLike, dtype_name, dtype_of
from tirx_cuda.frontends.tensor.storage import Storage, loop_body
from tirx_cuda.frontends.tensor.tensor import Tensor, storages_of
from tirx_cuda.graph import build
from tirx_cuda.graph.graph import reachable, structure_of
from tirx_cuda.graph.node import Node, Shape
from tirx_cuda.graph.ops import OPS, Opaque, is_aligned
from tirx_cuda.graph.rules import NUMBERS
from tirx_cuda.runtime.kernel import Kernel


@dataclass(frozen=True)
class Output:
    """Stands in a `kernel_call`'s arguments for a tensor that the kernel fills."""

    shape: Sequence[int]
    dtype: DTypeLike


class Reinterpreted(NamedTuple):
    """Stands there for all of a tensor's bytes, with another shape and dtype."""

    tensor: Tensor
    shape: Shape
    dtype: str


@dataclass(frozen=True, eq=False)
class _Callee:
    function: Any  # a `Kernel`, or what to build
    operands: tuple[tuple[Shape, str], ...]  # as which it takes the memory of the node's inputs

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Callee) and self.function is other.function and self.operands == other.operands
        )

    def __hash__(self) -> int:
        return id(self.function)


def kernel_call(kernel: Any, *args: Any) -> Any:
    """Call a `Kernel`, or a `@T.prim_func`, as one launch of a plan. Returns its output, or a tuple of them.

    args: the kernel's own, in order: tensors, which it must only read; numbers; and an `Output` for each
        tensor that it writes in full. Tensors reach it contiguous.
    """
    if isinstance(kernel, Kernel):
        name, count = kernel.name, len(kernel._program.parameters)
    elif isinstance(kernel, tirx.PrimFunc | ir.IRModule):
        entry = entry_of(as_module(kernel))
        name, count = str(entry.attrs["global_symbol"]), len(entry.params)
    else:
        raise GraphError(f"kernel_call takes a tc.Kernel or a @T.prim_func, not {type(kernel).__name__}")
    has = [any(isinstance(arg, kind) for arg in args) for kind in (Output, Tensor | Reinterpreted)]
    if len(args) != count or not all(has):
        raise GraphError(f"{name} takes {count} arguments, among them a tc.Tensor and a tc.Output")
    return launches_of(name, kernel, *args)


def launches_of(name: str, kernel: Any, *args: Any) -> Any:
    """As `kernel_call`. It also takes a Python function that launches kernels, and gives that `arch=`."""
    outputs = {place: arg for place, arg in enumerate(args) if isinstance(arg, Output)}
    tensors = (arg.tensor if isinstance(arg, Reinterpreted) else arg for arg in args)
    first = next(arg for arg in tensors if isinstance(arg, Tensor))

    def operand(value: Any) -> tuple[Node, tuple[Shape, str]]:
        if isinstance(value, int | float):
            return build.scalar(value, "float64" if isinstance(value, float) else dtype_of(value)), ((), "")
        seen = first._lift(value.tensor if isinstance(value, Reinterpreted) else value)._node
        node = _bytes_of(seen)
        taken = value[1:] if isinstance(value, Reinterpreted) else (seen.shape, seen.dtype)
        return _in_memory(node) if is_aligned(node) else build.typed("copy", (node,)), taken

    types = tuple((integers(x.shape, least=0), dtype_name(x.dtype)) for x in outputs.values())
    inputs, operands = zip(*(operand(arg) for arg in args if not isinstance(arg, Output)), strict=True)
    opaque = Opaque(name, _Callee(kernel, operands))
    return _results(first, build.typed("kernel_call", inputs, (types, opaque, tuple(outputs))))


def iterate(
    body: Callable[..., Any], *carried: Tensor, steps: int, until: Callable[..., Tensor] | None = None
) -> Any:
    """Repeat `carried = body(*carried)` at most `steps` times, stopping once `until(*carried)` is true.

    `body` is traced once, and keeps each value's shape and dtype. It may read other tensors, but not
    write them.
    """
    if not storages_of(carried):
        raise GraphError("iterate needs at least one tensor to carry")
    if not callable(body) or not (until is None or callable(until)):
        raise GraphError("the body of iterate, and until, must be functions of the carried tensors")
    first, most = carried[0], integer(steps, least=0)
    starts = [_in_memory(first._lift(x)._node) for x in carried]
    holders = [build.source(x.shape, x.dtype, None, is_aligned(x)) for x in starts]
    token = loop_body.set(object())
    try:
        returned = body(*(Tensor._of(Storage(holder, first._device)) for holder in holders))
    finally:
        loop_body.reset(token)
    new = [first._lift(x) for x in (returned if isinstance(returned, tuple | list) else [returned])]
    if [(x.shape, x.dtype) for x in new] != [(x.shape, x.dtype) for x in carried]:
        raise GraphError(f"the body of iterate must return tensors like {list(carried)}, not {new}")

    def stops(values: Sequence[Tensor]) -> Node:
        verdict = first._as(False, "bool") if until is None else first._lift(until(*values))._node
        if verdict.size != 1 or verdict.dtype != "bool":
            raise GraphError(f"until must give one bool, not {verdict}")
        return verdict

    stop = _in_memory(stops(carried))
    outputs, captured = _hoisted([*(x._node for x in new), stops(new)], holders)
    structure, arguments = structure_of(outputs)
    inputs, sources = [*starts, stop], []
    for argument in arguments:
        if argument in holders:
            sources.append(holders.index(argument))
        else:
            sources.append(len(inputs))
            inputs.append(captured.get(argument, argument))
    types = tuple((x.shape, x.dtype) for x in starts)
    return _results(first, build.typed("iterate", tuple(inputs), (types, structure, tuple(sources), most)))


def _hoisted(outputs: list[Node], holders: list[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The body with inputs in place of what no step changes, and what those inputs stand for."""
    new, captured = {holder: holder for holder in holders}, {}
    varying = set(holders)
    for node in reachable(outputs):
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
    for node in reachable(outputs, lambda x: x not in varying and x.op != "view"):
        if node in holders or node.op in NUMBERS:
            new[node] = node
        elif node not in varying and node.op != "view":
            new[node] = build.source(node.shape, node.dtype, None, is_aligned(node))
            captured[new[node]] = node
        elif OPS[node.op].kind == "update" and node.inputs[0] not in varying:
            base = build.typed("copy", (new[node.inputs[0]],))
            new[node] = build.typed(node.op, (base, *(new[x] for x in node.inputs[1:])), node.attrs)
        else:
            new[node] = build.typed(node.op, tuple(new[x] for x in node.inputs), node.attrs)
    return [new[node] for node in outputs], captured


def _bytes_of(node: Node) -> Node:
    """The earliest value with the same bytes in the same order, so that a kernel reads them in place."""
    while node.op == "bitcast" or (
        node.op == "view" and node.attrs.is_dense and node.size == node.inputs[0].size
    ):
        node = node.inputs[0]
    return node


def _in_memory(node: Node) -> Node:
    return build.typed("copy", (node,)) if node.op in NUMBERS else node


def _results(like: Tensor, call: Node) -> Any:
    results = tuple(like._new(build.typed("result", (call,), number)) for number in range(len(call.attrs[0])))
    return results[0] if len(results) == 1 else results
