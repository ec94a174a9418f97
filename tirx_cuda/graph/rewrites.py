"""What makes a graph safe and parallel to run."""

import functools
import math
from collections.abc import Collection

from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, computed_in
from tirx_cuda.graph.graph import Graph, reachable
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, value_of
from tirx_cuda.graph.rules import NUMBERS

HELD_ROW = 2**18  # the longest that a cluster's registers hold

_FEW_ROWS = 128  # fewer blocks than a large GPU has processors
_LONG_ROW = 2**15  # for a reduction alone
_VERY_LONG_ROW = HELD_ROW + 1  # where its result returns to the row, so that splitting it reads the row again
_ROW_PART = 2**13
_FEW_COLUMNS = 2**19  # one thread takes several columns, from top to bottom
_LONG_COLUMN, _COLUMN_PART = 256, 64


def prepared(graph: Graph, matmul_dtypes: Collection[str]) -> Graph:
    if any(node.op == "matmul" and node.inputs[0].dtype not in matmul_dtypes for node in graph.nodes):
        graph = graph.rewritten(lambda node, inputs: _product_as_sum(node, inputs, matmul_dtypes))
    if {"check", "update"} <= {node.op if node.op == "check" else OPS[node.op].kind for node in graph.nodes}:
        graph = _guard_updates(graph)
    if any(OPS[node.op].kind == "reduce" and _is_long(node.inputs[0]) for node in graph.nodes):
        graph = _split_reductions(graph)
    if any(OPS[node.op].kind == "update" for node in graph.nodes):
        graph = _copy_before_updates(graph)
    return _separate_outputs(graph)


def runs_down_columns(operand: Node) -> bool:
    """Whether neighbouring results of a reduction, and not the terms of one, are neighbours in memory."""
    while operand.op == "view" and operand.attrs.is_dense:
        operand = operand.inputs[0]
    strides = [stride for _, stride in operand.attrs.runs] if operand.op == "view" else []
    return 1 in strides[:-1] and strides[-1] != 1


def _product_as_sum(node: Node, inputs: tuple[Node, ...], matmul_dtypes: Collection[str]) -> Node | None:
    """For the types that the device has no matrix multiplication of."""
    if node.op != "matmul" or inputs[0].dtype in matmul_dtypes:
        return None
    dtype = computed_in(inputs[0].dtype) if node.dtype in FLOATS else "int64"
    (batch, m, k), n = inputs[0].shape, node.shape[-1]
    # The copy keeps a scalar from being folded: its value is only that of the first run.
    a, b = (build.cast(build.typed("copy", (x,)) if build.number_in(x) else x, dtype) for x in inputs)
    terms = build.elementwise(
        "mul", build.reshape(a, (batch, m, 1, k)), build.reshape(build.move_axis(b, 1, 2), (batch, 1, n, k))
    )
    return build.cast(build.make("sum", terms), node.dtype)


def _guard_updates(graph: Graph) -> Graph:
    """A check that fails gives an arbitrary value, so no write to an input that depends on one is made.

    The device decides, since neither a CUDA graph nor an artifact can stop between two launches.
    """
    behind: dict[Node, frozenset[Node]] = {}  # the checks that each value depends on
    conditions: dict[Node, Node] = {}
    verdicts: dict[frozenset[Node], Node] = {}
    of_inputs = {node for node in graph.nodes if node.op == "input"}

    def passed(checks: frozenset[Node]) -> Node:
        if checks not in verdicts:
            if len(checks) == 1:
                verdicts[checks] = _everywhere(conditions[next(iter(checks))])
            else:
                parts = (passed(frozenset([check])) for check in sorted(checks, key=lambda x: x.serial))
                verdicts[checks] = functools.reduce(lambda a, b: build.typed("and", (a, b)), parts)
        return verdicts[checks]

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        behind[node] = frozenset([node] * (node.op == "check")).union(*map(behind.get, node.inputs))  # type: ignore[arg-type]
        if node.op == "check":
            conditions[node] = inputs[0]
        if OPS[node.op].kind != "update" or node.inputs[0] not in of_inputs:
            return None
        of_inputs.add(node)
        indices = [build.viewed(x)[0] for x in node.inputs[2:]]  # a scatter skips its own bad ones
        used = [
            node.inputs[1],
            *(x for index in indices for x in (index.inputs if _skips(index) else [index])),
        ]
        if not (checks := frozenset().union(*(behind[x] for x in used))):
            return None
        base, value, *places = inputs
        if places:
            places[0] = build.elementwise(
                "where", passed(checks), places[0], build.const(-1, places[0].dtype)
            )
        else:
            value = build.elementwise("where", passed(checks), value, build.view(base, node.attrs))
        return build.typed(node.op, (base, value, *places), node.attrs)

    return graph.rewritten(rule)


def _skips(index: Node) -> bool:
    return index.op == "check" and index.inputs[2].op == "const" and value_of(index.inputs[2]) == -1


def _everywhere(condition: Node) -> Node:
    """The copy keeps a scalar from being folded: its value is only that of the first run."""
    flat = build.typed("copy", (condition,)) if build.number_in(condition) else condition
    if flat.size == 1:
        return build.reshape(flat, ())
    return build.cast(build.make("min", build.reshape(build.cast(flat, "int32"), (flat.size,))), "bool")


def _is_long(operand: Node, is_alone: bool = True) -> bool:
    *outer, length = operand.shape
    if runs_down_columns(operand):
        return length > _LONG_COLUMN and math.prod(outer) < _FEW_COLUMNS
    return length >= (_LONG_ROW if is_alone else _VERY_LONG_ROW) and math.prod(outer) < _FEW_ROWS


def _split_reductions(graph: Graph) -> Graph:
    """A long reduction with few results first reduces parts of each, in parallel."""
    widest: dict[Node, int] = {}  # the largest of the broadcasts that a value leads to at its own size
    for node in reversed(graph.nodes):
        for operand in node.inputs:
            reach = max(node.size, widest.get(node, 0)) if node.size >= operand.size else 0
            widest[operand] = max(widest.get(operand, 0), reach)

    def split(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if OPS[node.op].kind != "reduce" or not _is_long(inputs[0], widest.get(node, 0) < inputs[0].size):
            return None
        operand = _parts(node.op, inputs[0])
        while _is_long(operand):
            operand = _parts(node.op, operand)
        return build.make(node.op, operand)

    return graph.rewritten(split)


def _parts(op: str, x: Node) -> Node:
    (*outer, length), filler = x.shape, build.const(build.identity(op, x.dtype), x.dtype)
    if not runs_down_columns(x):
        padded = build.pad(x, len(outer), 0, -length % _ROW_PART, filler)
        return build.make(op, build.reshape(padded, (*outer, padded.shape[-1] // _ROW_PART, _ROW_PART)))
    padded = build.pad(build.move_axis(x, -1, 0), 0, 0, -length % _COLUMN_PART, filler)
    parts = build.reshape(padded, (padded.shape[0] // _COLUMN_PART, _COLUMN_PART, *outer))
    return build.move_axis(build.make(op, build.move_axis(parts, 1, -1)), 0, -1)


def _copy_before_updates(graph: Graph) -> Graph:
    """An update writes in place, so whatever wants the old value afterwards gets a copy made before."""
    wanted_after = set(graph.outputs)
    copies: dict[Node, Node] = {}

    def latest(node: Node) -> Node:
        while node in copies:
            node = copies[node]
        return node

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        inputs = tuple(map(latest, inputs))
        if OPS[node.op].kind == "update":
            base, old = inputs[0], node.inputs[0]
            if base.op in NUMBERS:
                inputs = (build.typed("copy", (base,)), *inputs[1:])
            elif graph.readers[old][-1] is not node or old in wanted_after or base in inputs[1:]:
                copies[base] = build.typed("copy", (base,))
                inputs = (base, *map(latest, inputs[1:]))
        return build.typed(node.op, inputs, node.attrs, node.data)

    safe = graph.rewritten(rule)
    outputs = tuple(map(latest, safe.outputs))
    return Graph(tuple(reachable([*outputs, *safe.nodes])), outputs)


def _separate_outputs(graph: Graph) -> Graph:
    """Each output gets memory of its own, unless it is an input that was updated."""
    outputs: dict[Node, None] = {}
    copies = []
    for node in graph.outputs:
        if node in outputs or OPS[node.op].kind == "leaf":
            node = build.typed("copy", (node,))
            copies.append(node)
        outputs[node] = None
    return Graph((*graph.nodes, *copies), tuple(outputs)) if copies else graph
