"""Recognises softmax(f(Q @ K)) @ V for an elementwise `f`, however it was written.

The kernel itself scales, and masks causally. Any other `f` is compiled into it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

from tirx_cuda.arch import CHUNK
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, itemsize
from tirx_cuda.graph.graph import Graph, reachable
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, is_aligned
from tirx_cuda.graph.sizes import coefficient, divides, fixed, hint_of, is_symbolic
from tirx_cuda.plan.abilities import ATTENTION_DTYPES, HEAD_DIMS, LEAST_SCALE, MOST_SCALE
from tirx_cuda.plan.masks import Mismatch, causal_period, hides, known_number
from tirx_cuda.plan.operands import place_in, strided

_HIDDEN = -4096  # a score that no other of a row comes near. float16's lowest, over the root of 128, is less.
_MOST_OPS = 64  # in a rewrite
_LONG = 16  # queries. A head may have fewer than a matmul has rows.
_LARGE_GROUP = 16  # query heads for one key head


@dataclass(frozen=True)
class Rewrite:
    """The part of `f` that is compiled into the kernel."""

    scores: Node
    ops: tuple[Node, ...]  # with the first matmul
    inputs: tuple[Node, ...]  # besides that


@dataclass(frozen=True)
class Attention:
    ops: tuple[Node, ...]  # the second matmul is the last
    masks: tuple[Node, ...]  # the kernel masks by itself, and never reads these
    operands: tuple[Node, Node, Node]  # as the two matmuls take them
    queries: int  # after which the mask repeats; a matmul's rows may be those of several heads
    scale: float
    result: Node  # what it stores: the second matmul, or a view that reorders it
    rewrite: Rewrite | None
    is_guarded: bool  # whether a query that sees no key gives zeros

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*self.operands, *(self.rewrite.inputs if self.rewrite else ()))

    def tensors(self, stored: Container[Node] = ()) -> list[tuple[Node, Layout]] | None:
        """Q, K, V and the result as [batch, heads, length, head_dim], if the kernel can use them so."""
        q, k, v = self.operands
        (count, rows, head_dim), (_, keys, width) = q.shape, v.shape
        if (place := place_in(self.result, self.ops[-1])) is None:
            return None
        for queries, batch, repeats in self._cuts():
            heads = count // batch // repeats
            shape = (batch, heads * repeats * rows // queries, 1, queries)
            out = place.reshape((*shape, width))
            found = [
                strided(q, (*shape, head_dim), stored),
                strided(k, (batch, heads, repeats, head_dim, keys), stored),
                strided(v, (batch, heads, repeats, keys, width), stored),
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
        for group in [1] if self.masks else _divisors(coefficient(self.queries)):
            if group <= max(_LARGE_GROUP, hint_of(queries := self.queries // group)):
                for batch in _divisors(count):
                    yield from ((queries, batch, repeats) for repeats in _divisors(count // batch))


def match(graph: Graph, product: Node, result: Node | None = None) -> Attention | None:
    """`product` is the second matmul. Nothing else may use the scores or the weights."""
    weights, v = product.inputs
    if v.dtype not in ATTENTION_DTYPES or product.dtype != v.dtype or hint_of(v.shape[2]) not in HEAD_DIMS:
        return None
    for is_plain in (True, False):
        walk = _Walk(graph, weights.shape[2])
        try:
            found = walk.attention(product, result or product, is_plain)
        except Mismatch:
            continue
        inside, (q, k, _) = {product, *walk.seen}, found.operands
        is_private = walk.seen.isdisjoint(graph.outputs) and all(
            inside.issuperset(graph.readers[node]) for node in walk.seen
        )
        fits = q.dtype == k.dtype == v.dtype and all(fixed(x.shape[2]) in HEAD_DIMS for x in (q, v))
        return found if is_private and fits and found.tensors() else None
    return None


def assumptions(graph: Graph, product: Node) -> list[Node]:
    """The scalars whose values the match depends on."""
    found = match(graph, product)
    assert found is not None
    compiled = found.rewrite.ops if found.rewrite else ()
    numbers = [build.number_in(x) for node in found.ops if node not in compiled for x in node.inputs]
    return [node for node in (*numbers, *reachable(found.masks)) if node and node.op == "scalar"]


class _Walk:
    """Goes from the weights back to the first matmul."""

    def __init__(self, graph: Graph, keys: int) -> None:
        self.graph, self.keys = graph, keys
        self.seen: set[Node] = set()

    def attention(self, product: Node, result: Node, is_plain: bool) -> Attention:
        weights, masks, rewrite, scale = product.inputs[0], list[Node](), None, 1.0
        guard, weights = self.guard(weights)
        node, top = self.scores(weights)
        if guard not in (None, top):
            raise Mismatch
        queries = product.shape[1]
        if is_plain:
            first, scale, queries = self.scaled(self.through(node), masks, queries)
        else:
            node, queries = self.past_causal_mask(node, masks, queries)
            first, rewrite = self.rewritten(node, queries)
        if not divides(queries, product.shape[1]) or first.shape != product.inputs[0].shape:
            raise Mismatch
        ops = (*(node for node in self.seen if node.op != "view"), product)
        operands = (first.inputs[0], first.inputs[1], product.inputs[1])
        return Attention(ops, tuple(masks), operands, queries, scale, result, rewrite, guard is not None)

    def scaled(self, node: Node, masks: list[Node], queries: int) -> tuple[Node, float, int]:
        """Past factors and a causal mask: the first matmul, the scale and the number of queries."""
        scale = 1.0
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
        if not LEAST_SCALE < scale < MOST_SCALE:
            raise Mismatch
        return node, scale, queries

    def past_causal_mask(self, node: Node, masks: list[Node], queries: int) -> tuple[Node, int]:
        """If there is one that makes -inf, whatever the scores are."""
        trial = _Walk(self.graph, self.keys)
        where = trial.through(node)
        for place in (1, 2) if where.op == "where" else ():
            with contextlib.suppress(Mismatch):
                if known_number(where.inputs[place]) == -math.inf:
                    queries = causal_period(where.inputs[0], place == 2, self.keys)
                    masks.append(where.inputs[0])
                    self.seen |= {where, *trial.seen}
                    return where.inputs[3 - place], queries
        return node, queries

    def rewritten(self, scores: Node, queries: int) -> tuple[Node, Rewrite]:
        """It takes in what else only it uses, if that would be as large as a head's scores."""

        def is_alike(node: Node) -> bool:
            is_reshape = node.op == "view" and node.attrs.is_dense and node.size == node.inputs[0].size
            return is_reshape or OPS[node.op].kind == "elementwise"

        ancestors = reachable([scores], lambda node: not is_alike(node))
        first = next((node for node in ancestors if node.op == "matmul"), None)
        own = {first}
        for node in ancestors:
            if is_alike(node) and not own.isdisjoint(node.inputs):
                own.add(node)
        if first is None or any(node.op == "check" for node in own if node):
            raise Mismatch
        taken = {node for node in own if node}
        large = min(hint_of(queries), _LONG) * hint_of(self.keys)
        for node in reversed(
            reachable([scores], lambda x: x is first or not (x.op == "view" or is_alike(x)))
        ):
            is_light = node.op == "view" or (
                is_alike(node) and node.op != "check" and hint_of(node.size) >= large
            )
            is_own = taken.issuperset(self.graph.readers[node]) and node not in self.graph.outputs
            if is_light and is_own and own.isdisjoint(node.inputs) and len(taken) < _MOST_OPS:
                taken.add(node)
        if len(taken) > _MOST_OPS:
            raise Mismatch
        self.seen |= taken
        inputs = {
            x: None
            for node in sorted(taken - {first}, key=lambda node: node.serial)
            for x in node.inputs
            if x not in taken
        }
        return first, Rewrite(scores, tuple(node for node in taken if node.op != "view"), tuple(inputs))

    def guard(self, weights: Node) -> tuple[Node | None, Node]:
        """If they become zeros where a row's maximum is -inf: that maximum, and what they were."""
        if self.through(weights).op != "where":
            return None, weights
        is_unseen, zero, weights = self.take(weights, "where")
        top, lowest = self.take(is_unseen, "eq", by_row=True)
        if (known_number(zero), known_number(lowest)) != (0, -math.inf):
            raise Mismatch
        return self.through(top, by_row=True), weights

    def scores(self, weights: Node) -> tuple[Node, Node]:
        """What `weights` is the softmax of, and its rows' maxima."""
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
        return scores, self.through(top, by_row=True)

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
    plain = coefficient(number)
    small = [d for d in range(1, math.isqrt(plain) + 1) if plain % d == 0]
    found = sorted({*small, *(plain // d for d in small)})
    return found + [d * (number // plain) for d in found if is_symbolic(number)]


def _is_in_chunks(base: Node, layout: Layout) -> bool:
    return is_aligned(base) and layout.has_rows_in_chunks(CHUNK // itemsize(base.dtype))
