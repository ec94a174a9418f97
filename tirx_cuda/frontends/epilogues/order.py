"""Fits a graph to the order in which a GEMM meets its sums, so that they need not be stored.

An op on permuted sums is applied to the sums as they are, with its other operands permuted the opposite
way. That moves the permutation to an output, where the store makes it. A reduction of the sums starts in
the GEMM, as a `partial`.
"""

import math

from tirx_cuda.graph import build
from tirx_cuda.graph.graph import reachable
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node, Shape
from tirx_cuda.graph.ops import OPS
from tirx_cuda.graph.rules import NUMBERS, PART
from tirx_cuda.plan.operands import reorders, strided


def with_permutations_last(outputs: list[Node]) -> list[Node]:
    new: dict[Node, Node] = {}
    in_order: set[Node] = set()
    for node in reachable(outputs):
        inputs = tuple(new[x] for x in node.inputs)
        layout = next((x.attrs for x in inputs if reorders(x) and x.inputs[0] in in_order), None)
        if layout and OPS[node.op].kind == "elementwise":
            moved = build.typed(node.op, tuple(_undone(x, layout) for x in inputs), node.attrs)
            in_order.add(moved)
            new[node] = build.typed("view", (moved,), layout)
        else:
            new[node] = _merged(_rebuilt(node, inputs))
            if _follows_product(new[node], in_order):
                in_order.add(new[node])
    return [new[node] for node in outputs]


def with_partials(outputs: list[Node]) -> list[Node]:
    """Unchanged if a reduction's result returns to the sums' size, since they are then stored anyway."""
    nodes = reachable(outputs)
    shape = next((node.shape for node in nodes if node.op == "matmul"), ())
    in_order: set[Node] = set()
    late: set[Node] = set()  # the reductions of the sums, and what comes of them
    parts: dict[Node, Node] = {}
    for node in nodes:
        if _follows_product(node, in_order):
            in_order.add(node)
        if not late.isdisjoint(node.inputs):
            late.add(node)
        elif OPS[node.op].kind == "reduce" and (found := _parts(node, shape, in_order)):
            late.add(node)
            parts[node] = found
    if any(node.size >= math.prod(shape) for node in late):
        return outputs
    new: dict[Node, Node] = {}
    for node in nodes:  # made anew, so that they run after all that the GEMM stores
        if node in late:
            new[node] = _rebuilt(
                node, (parts[node],) if node in parts else tuple(new.get(x, x) for x in node.inputs)
            )
    return [new.get(node, node) for node in outputs]


def _follows_product(node: Node, in_order: set[Node]) -> bool:
    keeps = OPS[node.op].kind == "elementwise" or (node.op == "view" and node.attrs.is_dense)
    return node.op == "matmul" or (keeps and any(x in in_order and x.size == node.size for x in node.inputs))


def _rebuilt(node: Node, inputs: tuple[Node, ...]) -> Node:
    return build.typed(node.op, inputs, node.attrs) if inputs else node


def _merged(node: Node) -> Node:
    """A view of a view as one, if strides can say it."""
    found = strided(node, node.shape) if node.op == "view" and node.inputs[0].op == "view" else None
    return build.view(*found) if found else node


def _undone(x: Node, layout: Layout) -> Node:
    """`x`, whose elements are in the order that `layout` gives, in the product's."""
    if x.op in NUMBERS:
        return x
    return build.reshape(_merged(build.typed("view", (x,), layout.inverse)), (x.size,))


def _parts(reduction: Node, shape: Shape, in_order: set[Node]) -> Node | None:
    """A shorter operand with the same result, if each 16 columns or rows of the sums are reduced together."""
    x = reduction.inputs[0]
    while x not in in_order and x.op == "view" and x.attrs.is_dense and x.size == x.inputs[0].size:
        x = x.inputs[0]
    x, layout = build.viewed(x) if reorders(x) else (x, Layout.dense(x.shape))
    if x not in in_order:
        return None
    runs, left, reduced = layout.runs, reduction.inputs[0].shape[-1], list[tuple[int, int]]()
    while left > 1:  # the last runs are reduced, and perhaps part of one more
        size, stride = runs.pop()
        if size % left and left % size:
            return None
        reduced.insert(0, (min(size, left), stride))
        if size > left:
            runs.append((size // left, stride * left))
        left //= min(size, left)
    for axis, unit in ((2, 1), (1, shape[2])):
        extent, count = shape[axis], -(-shape[axis] // PART)
        if any(at == unit and size % (extent if extent % PART else PART) == 0 for size, at in reduced):
            shrunk = [
                (size * count // extent if at == unit else size, at * count // extent if at > unit else at)
                for size, at in (*runs, *reduced)
            ]
            partial = build.typed("partial", (build.reshape(x, shape),), (reduction.op, axis))
            sizes, strides = zip(*shrunk, strict=True)
            viewed = build.view(partial, Layout(sizes, strides))
            return build.reshape(viewed, (*reduction.shape, partial.size // reduction.size))
    return None
