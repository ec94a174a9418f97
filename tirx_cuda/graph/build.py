"""Makes nodes. Each is checked by its type rule, constants are folded, and chains of views are merged."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from tirx_cuda.errors import GraphError
from tirx_cuda.graph import elements
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node, Shape
from tirx_cuda.graph.ops import OPS, evaluate, value_of
from tirx_cuda.graph.rules import NUMBERS
from tirx_cuda.graph.sizes import Symbolic

_MOST_PARTS = 8  # of one `cat`, since a kernel evaluates every part for each element


def typed(op: str, inputs: tuple[Node, ...], attrs: Any = None, data: Any = None) -> Node:
    """Exactly this node."""
    try:
        return Node(op, inputs, attrs, *OPS[op].rule(inputs, attrs), data)
    except GraphError as error:
        raise GraphError(f"{op} {error}") from None


def make(op: str, *inputs: Node, attrs: Any = None) -> Node:
    """This node, or a simpler one with the same value."""
    node = typed(op, inputs, attrs)
    if node.size == 0:
        return full(node.shape, const(0, node.dtype))
    if OPS[op].kind != "elementwise" or op in ("intrinsic", "copy"):
        return node
    numbers = [number_in(x) for x in inputs]
    known = [number for number in numbers if number and value_of(number) is not None]
    if len(known) < len(inputs) or (op == "check" and not value_of(known[0])):
        return node
    value = evaluate(node, [evaluate(number, []) for number in known])
    return full(node.shape, (const if all(x.op == "const" for x in known) else scalar)(value, node.dtype))


def source(shape: Shape, dtype: str, data: Any = None, is_aligned: bool = True) -> Node:
    return typed("input", (), (shape, dtype, is_aligned), data)


def scalar(value: Any, dtype: str) -> Node:
    """A number that may change from run to run with no new kernel. None if it is not known yet."""
    is_known = not (value is None or isinstance(value, Symbolic))
    return Node("scalar", (), ((), dtype), (), dtype, elements.number(value, dtype) if is_known else value)


def const(value: Any, dtype: str) -> Node:
    """A number that is compiled in."""
    return Node("const", (), ((), dtype, json.dumps(elements.number(value, dtype))), (), dtype)


def full(shape: Shape, number: Node) -> Node:
    return view(number, Layout(shape, (0,) * len(shape)))


def number_in(node: Node) -> Node | None:
    """The scalar or constant that fills it, if there is one."""
    base = node.inputs[0] if node.op == "view" else node
    return base if base.op in NUMBERS else None


def arange(size: int) -> Node:
    return make("arange", attrs=((size,), "int64"))


def cast(node: Node, dtype: str) -> Node:
    return node if node.dtype == dtype else make("cast", node, attrs=dtype)


def view(node: Node, layout: Layout) -> Node:
    if node.op == "view":
        inner: Layout = node.attrs
        if inner.is_dense:
            node, layout = node.inputs[0], layout._replace(offset=layout.offset + inner.offset)
        elif node.inputs[0].size == 1:
            node, layout = node.inputs[0], Layout(layout.shape, (0,) * len(layout.shape))
        elif layout.is_dense and layout.size == node.size and (merged := inner.reshape(layout.shape)):
            node, layout = node.inputs[0], merged
    if len(layout.shape) == len(node.shape) and layout.is_dense and layout.shape == node.shape:
        return node
    if layout.size == 0:
        node, layout = const(0, node.dtype), Layout(layout.shape, (0,) * len(layout.shape))
    return typed("view", (node,), layout)


def viewed(node: Node) -> tuple[Node, Layout]:
    """What a node views, and how."""
    return (node.inputs[0], node.attrs) if node.op == "view" else (node, Layout.dense(node.shape))


def reshape(node: Node, shape: Shape) -> Node:
    return node if shape == node.shape else view(node, Layout.dense(shape))


def permute(node: Node, axes: Sequence[int]) -> Node:
    base, layout = viewed(node)
    return view(base, layout.permute(axes))


def move_axis(node: Node, axis: int, to: int) -> Node:
    axes = list(range(len(node.shape)))
    moved = axes.pop(axis)
    axes.insert(to % len(node.shape), moved)
    return permute(node, axes)


def expand(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    base, layout = viewed(node)
    return view(base, layout.expand(shape))


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(shape in (shapes[0], ()) for shape in shapes):
        return shapes[0]
    axes = [
        {size for size in sizes if size != 1}
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    ]
    if any(len(sizes) > 1 for sizes in axes):
        raise GraphError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(sizes.pop() if sizes else 1 for sizes in reversed(axes))


def elementwise(op: str, *inputs: Node, attrs: Any = None) -> Node:
    """With broadcasting."""
    shape = broadcast_shapes(*(x.shape for x in inputs))
    return make(op, *(x if x.op in NUMBERS else expand(x, shape) for x in inputs), attrs=attrs)


def cat(parts: Sequence[Node], axis: int) -> Node:
    typed("cat", tuple(parts), axis)
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    while len(parts) > 1:
        groups = [parts[first : first + _MOST_PARTS] for first in range(0, len(parts), _MOST_PARTS)]
        parts = [make("cat", *group, attrs=axis) if len(group) > 1 else group[0] for group in groups]
    return parts[0]


def pad(node: Node, axis: int, before: int, after: int, number: Node) -> Node:
    def margin(size: int) -> Node:
        return full((*node.shape[:axis], size, *node.shape[axis + 1 :]), number)

    return cat([margin(before), node, margin(after)], axis)


def identity(op: str, dtype: str) -> Any:
    """What leaves a reduction unchanged."""
    lowest, highest = elements.limits(dtype)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[op]
