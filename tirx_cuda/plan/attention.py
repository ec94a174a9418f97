"""Recognises softmax(scale * Q @ K) @ V, with no mask or a causal one, however it was written."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

from tirx_cuda.arch import CHUNK
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, itemsize
from tirx_cuda.graph.graph import Graph, reachable
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import is_aligned
from tirx_cuda.plan.abilities import ATTENTION_DTYPES, HEAD_DIMS, LEAST_SCALE, MOST_SCALE
from tirx_cuda.plan.masks import Mismatch, causal_period, hides, known_number
from tirx_cuda.plan.operands import place_in, strided

_HIDDEN = -4096  # a score that no other of a row comes near. float16's lowest, over the root of 128, is less.
_LARGE_GROUP = 16  # query heads for one key head


@dataclass(frozen=True)
class Attention:
    ops: tuple[Node, ...]  # the second matmul is the last
    masks: tuple[Node, ...]  # the kernel masks by itself, and never reads these
    operands: tuple[Node, Node, Node]  # as the two matmuls take them
    queries: int  # after which the mask repeats; a matmul's rows may be those of several heads
    scale: float
    result: Node  # what it stores: the second matmul, or a view that reorders it

    def tensors(self, stored: Container[Node] = ()) -> list[tuple[Node, Layout]] | None:
        """Q, K, V and the result as [batch, heads, length, head_dim], if the kernel can use them so."""
        q, k, v = self.operands
        (count, rows, head_dim), keys = q.shape, k.shape[2]
        if (place := place_in(self.result, self.ops[-1])) is None:
            return None
        for queries, batch, repeats in self._cuts():
            heads = count // batch // repeats
            shape = (batch, heads * repeats * rows // queries, 1, queries, head_dim)
            out = place.reshape(shape)
            found = [
                strided(q, shape, stored),
                strided(k, (batch, heads, repeats, head_dim, keys), stored),
                strided(v, (batch, heads, repeats, keys, head_dim), stored),
                (self.result, out) if out else None,
            ]
            orders = ((0, 1, 3, 4), (0, 1, 4, 3), (0, 1, 3, 4), (0, 1, 3, 4))
            views = [
                (f[0], f[1].permute(o))
                for f, o in zip(found, orders, strict=True)
                if f and (f[1].shape[2] == 1 or not f[1].strides[2])
            ]
            if len(views) == len(found) and all(_is_in_chunks(*view) for view in views):
                return views
        return None

    def _cuts(self) -> Iterator[tuple[int, int, int]]:
        """What the matmuls' sizes may stand for: a head's queries, the batch, and repeats of a key head.

        With no mask to tell, the rows may be those of any group of heads. Each head reads the keys again.
        """
        count = self.operands[0].shape[0]
        for group in [1] if self.masks else _divisors(self.queries):
            if group <= max(_LARGE_GROUP, queries := self.queries // group):
                for batch in _divisors(count):
                    yield from ((queries, batch, repeats) for repeats in _divisors(count // batch))


def match(graph: Graph, product: Node, result: Node | None = None) -> Attention | None:
    """`product` is the second matmul. Nothing else may use the scores or the weights."""
    weights, v = product.inputs
    if v.dtype not in ATTENTION_DTYPES or product.dtype != v.dtype or v.shape[2] not in HEAD_DIMS:
        return None
    walk = _Walk(weights.shape[2])
    try:
        found = walk.attention(product, result or product)
    except Mismatch:
        return None
    inside = {product, *walk.seen}
    is_private = all(inside.issuperset(graph.readers[node]) for node in walk.seen)
    q, k, _ = found.operands
    fits = q.dtype == k.dtype == v.dtype and q.shape == product.shape
    fits = fits and LEAST_SCALE < found.scale < MOST_SCALE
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

    def attention(self, product: Node, result: Node) -> Attention:
        node, scale, queries = self.scores(product.inputs[0]), 1.0, product.shape[1]
        masks: list[Node] = []
        while node.op != "matmul":
            self.seen.add(node)
            numbers = [known_number(x) for x in node.inputs]
            if node.op in ("mul", "div") and numbers[1] and numbers[1] > 0:
                scale, node = scale * numbers[1] ** (1 if node.op == "mul" else -1), node.inputs[0]
            elif node.op == "mul" and numbers[0] and numbers[0] > 0:
                scale, node = scale * numbers[0], node.inputs[1]
            elif node.op == "where" and any(map(hides, node.inputs[1:])) and not masks:
                keeps = hides(node.inputs[2])
                queries = causal_period(node.inputs[0], keeps, self.keys)
                _check_hidden([node.inputs[2 if keeps else 1]], scale)
                masks.append(node.inputs[0])
                node = node.inputs[1 if keeps else 2]
            elif node.op == "add" and not masks:
                queries = causal_period(node.inputs[1], True, self.keys)
                _check_hidden(reachable([node.inputs[1]]), scale)
                masks.append(node.inputs[1])
                node = node.inputs[0]
            else:
                raise Mismatch
            node = self.through(node)
        self.seen.add(node)
        if product.shape[1] % queries or node.shape != product.inputs[0].shape:
            raise Mismatch
        ops = (*(node for node in self.seen if node.op != "view"), product)
        operands = (node.inputs[0], node.inputs[1], product.inputs[1])
        return Attention(ops, tuple(masks), operands, queries, scale, result)

    def scores(self, weights: Node) -> Node:
        """What `weights` is the softmax of."""
        if self.through(weights).op == "mul":
            powers, inverse = self.take(weights, "mul")
            one, total = self.take(inverse, "div", by_row=True)
            if known_number(one) != 1:
                raise Mismatch
        else:
            powers, total = self.take(weights, "div")
        scores, top = self.take(self.take(powers, "exp")[0], "sub")
        for reduced, op, of in ((total, "sum", powers), (top, "max", scores)):
            (operand,) = self.take(reduced, op, by_row=True)
            if operand.shape[-1] != self.keys or self.through(operand) is not self.through(of):
                raise Mismatch
        return self.through(scores)

    def take(self, node: Node, op: str, by_row: bool = False) -> tuple[Node, ...]:
        node = self.through(node, by_row)
        if node.op != op:
            raise Mismatch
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


def _check_hidden(nodes: list[Node], scale: float) -> None:
    """A finite mask hides nothing once it has been scaled down far enough."""
    if any((known_number(x) or 0) * scale > _HIDDEN for x in nodes if hides(x)):
        raise Mismatch


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _is_in_chunks(base: Node, layout: Layout) -> bool:
    return is_aligned(base) and layout.has_rows_in_chunks(CHUNK // itemsize(base.dtype))
