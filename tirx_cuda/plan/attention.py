"""Recognises softmax(scale * Q @ K) @ V, with no mask or a causal one, however it was written."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

import ml_dtypes

from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, itemsize, numpy_type
from tirx_cuda.graph.graph import Graph, reachable
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import is_aligned, value_of
from tirx_cuda.plan.index import Index, located, total
from tirx_cuda.plan.operands import strided

_DTYPES, _HEAD_DIMS = ("float16", "bfloat16"), (64, 128)  # what the attention kernel takes
_DEEPEST_MASK = 10  # ops
_CHUNK = 8  # elements in one of its copies


@dataclass(frozen=True)
class Attention:
    ops: tuple[Node, ...]
    masks: tuple[Node, ...]  # the kernel masks by itself, and never reads these
    operands: tuple[Node, Node, Node]  # as the two matmuls take them
    queries: int  # of one head; a matmul's rows may be those of several
    scale: float

    def tensors(self, stored: Container[Node] = ()) -> list[tuple[Node, Layout]] | None:
        """Q, K and V as [batch, heads, length, head_dim], if the kernel can read them where they are."""
        q, k, v = self.operands
        (count, rows, head_dim), keys = q.shape, k.shape[2]
        for batch in _divisors(count):
            for repeats in _divisors(count // batch):
                heads = count // batch // repeats
                found = [
                    strided(
                        q, (batch, heads * repeats * rows // self.queries, 1, self.queries, head_dim), stored
                    ),
                    strided(k, (batch, heads, repeats, head_dim, keys), stored),
                    strided(v, (batch, heads, repeats, keys, head_dim), stored),
                ]
                orders = ((0, 1, 3, 4), (0, 1, 4, 3), (0, 1, 3, 4))
                views = [
                    (f[0], f[1].permute(o))
                    for f, o in zip(found, orders, strict=True)
                    if f and not f[1].strides[2]
                ]
                if len(views) == 3 and all(_is_in_chunks(*view) for view in views):
                    return views
        return None


class _Mismatch(Exception):
    pass


def match(graph: Graph, product: Node) -> Attention | None:
    """`product` is the second matmul. Nothing else may use the scores or the weights."""
    weights, v = product.inputs
    if v.dtype not in _DTYPES or product.dtype != v.dtype or v.shape[2] not in _HEAD_DIMS:
        return None
    walk = _Walk(weights.shape[2])
    try:
        found = walk.attention(product)
    except _Mismatch:
        return None
    inside = {product, *walk.seen}
    is_private = all(inside.issuperset(graph.readers[node]) for node in walk.seen)
    q, k, _ = found.operands
    fits = (q.dtype, k.dtype, q.shape) == (v.dtype, v.dtype, product.shape) and 1e-30 < found.scale < 1e30
    return found if is_private and fits and walk.seen.isdisjoint(graph.outputs) and found.tensors() else None


def assumptions(graph: Graph, product: Node) -> list[Node]:
    """The scalars whose values the match depends on."""
    found = match(graph, product)
    assert found is not None
    numbers = [build.number_in(x) for node in found.ops for x in node.inputs]
    return [node for node in (*numbers, *reachable(found.masks)) if node and node.op == "scalar"]


class _Walk:
    """Goes from the weights back to the first matmul."""

    def __init__(self, keys: int) -> None:
        self.keys = keys
        self.seen: set[Node] = set()

    def attention(self, product: Node) -> Attention:
        node, scale, queries = self.scores(product.inputs[0]), 1.0, product.shape[1]
        masks: list[Node] = []
        while node.op != "matmul":
            self.seen.add(node)
            numbers = [_number(x) for x in node.inputs]
            if node.op in ("mul", "div") and numbers[1] and numbers[1] > 0:
                scale, node = scale * numbers[1] ** (1 if node.op == "mul" else -1), node.inputs[0]
            elif node.op == "mul" and numbers[0] and numbers[0] > 0:
                scale, node = scale * numbers[0], node.inputs[1]
            elif node.op == "where" and any(map(_hides, node.inputs[1:])) and not masks:
                keeps = _hides(node.inputs[2])
                queries = _causal_period(node.inputs[0], keeps, self.keys)
                masks.append(node.inputs[0])
                node = node.inputs[1 if keeps else 2]
            elif node.op == "add" and not masks:
                queries = _causal_period(node.inputs[1], True, self.keys)
                masks.append(node.inputs[1])
                node = node.inputs[0]
            else:
                raise _Mismatch
            node = self.through(node)
        self.seen.add(node)
        if product.shape[1] % queries or node.shape != product.inputs[0].shape:
            raise _Mismatch
        ops = (*(node for node in self.seen if node.op != "view"), product)
        return Attention(
            ops, tuple(masks), (node.inputs[0], node.inputs[1], product.inputs[1]), queries, scale
        )

    def scores(self, weights: Node) -> Node:
        """What `weights` is the softmax of."""
        if self.through(weights).op == "mul":
            powers, inverse = self.take(weights, "mul")
            one, total = self.take(inverse, "div", by_row=True)
            if _number(one) != 1:
                raise _Mismatch
        else:
            powers, total = self.take(weights, "div")
        scores, top = self.take(self.take(powers, "exp")[0], "sub")
        for reduced, op, of in ((total, "sum", powers), (top, "max", scores)):
            (operand,) = self.take(reduced, op, by_row=True)
            if operand.shape[-1] != self.keys or self.through(operand) is not self.through(of):
                raise _Mismatch
        return self.through(scores)

    def take(self, node: Node, op: str, by_row: bool = False) -> tuple[Node, ...]:
        node = self.through(node, by_row)
        if node.op != op:
            raise _Mismatch
        self.seen.add(node)
        return node.inputs

    def through(self, node: Node, by_row: bool = False) -> Node:
        """Past reshapes and changes of precision, and if `by_row`, past a broadcast along the row."""
        while node.op in ("view", "cast"):
            (source,) = node.inputs
            if node.op == "cast":
                if not all(x.dtype in FLOATS and itemsize(x.dtype) in (2, 4) for x in (node, source)):
                    break
            elif not (node.attrs.is_aligned_with(source.size) and (by_row or node.size == source.size)):
                break
            self.seen.add(node)
            node = source
        return node


def _number(node: Node) -> float | None:
    number = build.number_in(node)
    return value_of(number) if number else None


def _hides(node: Node) -> bool:
    """Whether it is -inf, or the lowest finite number, which many models write for it."""
    value = _number(node)
    is_wide = node.dtype in FLOATS and itemsize(node.dtype) > 1
    return is_wide and value is not None and value <= float(ml_dtypes.finfo(numpy_type(node.dtype)).min)


def _causal_period(mask: Node, keeps: bool, keys: int) -> int:
    """The number of queries, if the mask keeps just the keys up to each query's own number."""
    rows, column = Index.variable("row"), Index.variable("column", keys)
    margin = _margin(mask, rows * keys + column)
    margin = margin if keeps else margin * -1 + -1
    row = margin + column
    periods = [atom.extent or mask.size // keys for atom, _ in row.terms]
    if len(periods) != 1 or row not in (rows % periods[0], rows):
        raise _Mismatch
    return periods[0]


def _margin(node: Node, element: Index, depth: int = 0) -> Index:
    """An integer's value; for a mask, something that is negative just where it is false or -inf."""
    is_integer = node.dtype in ("int64", "int32")
    if depth > _DEEPEST_MASK or not (is_integer or node.dtype == "bool" or node.dtype in FLOATS):
        raise _Mismatch
    if (value := _number(node)) is not None and is_integer:
        return Index((), int(value))
    if node.op == "arange":
        return element
    operands = list(node.inputs)
    if node.op == "view":
        element = located(element, *node.attrs)
    elif node.op == "and" and node.dtype == "bool":
        operands = [x for x in operands if _number(x) is not True]
    elif node.op == "where" and not is_integer:
        choices = [-math.inf if _hides(x) else _number(x) for x in operands[1:]]
        kept = [True, False] if node.dtype == "bool" else [0, -math.inf]
        if choices not in (kept, kept[::-1]):
            raise _Mismatch
        margin = _margin(operands[0], element, depth + 1)
        return margin if choices == kept else margin * -1 + -1
    parts = [_margin(x, element, depth + 1) for x in operands]
    if node.op == "view" or (node.op == "and" and len(parts) == 1):
        return parts[0]
    if node.op == "not" and node.dtype == "bool":
        return parts[0] * -1 + -1
    signs = {"add": (1, 1), "sub": (1, -1), "le": (-1, 1), "lt": (-1, 1)}
    if node.op not in signs or operands[0].dtype not in ("int64", "int32"):
        raise _Mismatch
    return total(part * sign for part, sign in zip(parts, signs[node.op], strict=True)) + -(node.op == "lt")


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _is_in_chunks(base: Node, layout: Layout) -> bool:
    strides = [stride for size, stride in zip(layout.shape[:-1], layout.strides, strict=False) if size > 1]
    return (
        is_aligned(base)
        and layout.offset % _CHUNK == 0
        and layout.strides[-1] == 1
        and all(s >= layout.shape[-1] and s % _CHUNK == 0 for s in strides)
    )
