"""Matrix kernels reach memory through strides, so their operands and results must be strided views of it."""

from collections.abc import Container

from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node, Shape
from tirx_cuda.graph.ops import OPS
from tirx_cuda.plan.index import Index, located, total

_MOST_VIEWS = 2  # so that, whichever of them is stored, the rest is one view
_ARRAY_LENGTHS = (2, 4, 8, 16)


def keeps_order(node: Node) -> bool:
    """Whether it takes all of its inputs' elements in order, each perhaps repeated."""
    return OPS[node.op].kind == "elementwise" or (
        node.op == "view" and node.attrs.is_aligned_with(node.inputs[0].size)
    )


def array_length(node: Node) -> int:
    """If it views one register of each of its input's arrays, perhaps repeated, their length. Otherwise 1.

    A kernel can hold such an array in neighbouring lanes, and so still meet the input in order.
    """
    runs = node.attrs.runs if node.op == "view" else []
    runs = runs[:-1] if runs and runs[-1][1] == 0 else runs
    count, length = runs[0] if len(runs) == 1 else (0, 0)
    return length if length in _ARRAY_LENGTHS and count * length == node.inputs[0].size else 1


def reorders(node: Node) -> bool:
    """Whether it views each element of its input once, in another order."""
    is_whole = node.op == "view" and node.size == node.inputs[0].size
    return is_whole and not node.attrs.is_dense and node.attrs.inverse is not None


def strided(node: Node, shape: Shape, stored: Container[Node] = ()) -> tuple[Node, Layout] | None:
    """What `node` views, and how if it is reshaped to `shape`. None if no strides describe that."""
    names = [f"i{axis}" for axis in range(len(shape))]
    axes = zip(names, shape, Layout.dense(shape).strides, strict=True)
    element = total(Index.variable(name, size) * stride for name, size, stride in axes)
    for _ in range(_MOST_VIEWS):
        if node.op == "view" and node not in stored:
            node, element = node.inputs[0], located(element, *node.attrs)
    is_memory = node in stored or node.op not in ("view", "scalar", "const")
    if not is_memory or any(atom.inner or stride < 0 for atom, stride in element.terms):
        return None
    return node, Layout(shape, tuple(element.stride(name) or 0 for name in names), element.constant)


def place_in(stored: Node, value: Node) -> Layout | None:
    """Where `stored` has each element of `value`, if it is that value reshaped and at most once reordered."""
    places = []
    while stored is not value:
        if reorders(stored):
            places.append(stored.attrs.inverse)
        elif not (stored.op == "view" and stored.attrs.is_dense and stored.size == stored.inputs[0].size):
            return None
        stored = stored.inputs[0]
    return None if places[1:] else places[0] if places else Layout.dense(value.shape)
