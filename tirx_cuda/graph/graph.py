"""Nodes in order, without common subexpressions or dead code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tirx_cuda.graph import build
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS

ARGUMENTS = ("input", "scalar")  # the ops whose values a run is given


class Structure(NamedTuple):
    """A graph with no data, as plain values: the key of its plan, and its stored form."""

    nodes: tuple[tuple[str, tuple[int, ...], Any], ...]  # op, inputs, attributes
    outputs: tuple[int, ...]


def reachable(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """In the order in which they were made. It does not look past a node at which to `stop`."""
    found = set(outputs)
    pending = list(found)
    while pending:
        node = pending.pop()
        for operand in () if stop and stop(node) else node.inputs:
            if operand not in found:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=lambda node: node.serial)


def structure_of(outputs: Sequence[Node]) -> tuple[Structure, list[Node]]:
    """The structure, and the nodes that are its arguments.

    Equal scalars stay apart unless the ops that use them merge, so their values rarely shape the graph.
    """
    records: list[tuple[str, tuple[int, ...], Any]] = []
    arguments: list[Node] = []
    ids: dict[Node, int] = {}
    seen: dict[Any, int] = {}

    def id_of(node: Node) -> int:
        if node not in ids:
            ids[node] = len(records)
            records.append((node.op, (), node.attrs))
            arguments.append(node)
        return ids[node]

    def name(node: Node) -> Any:
        return (node.dtype, repr(node.data)) if node.op == "scalar" and node.data is not None else id_of(node)

    for node in reachable(outputs):
        if node.op == "input":
            id_of(node)
        elif node.op != "scalar":
            key = node if OPS[node.op].kind == "update" else (node.op, node.attrs, *map(name, node.inputs))
            if key not in seen:
                records.append((node.op, tuple(map(id_of, node.inputs)), node.attrs))
                seen[key] = len(records) - 1
            ids[node] = seen[key]
    results = tuple(map(id_of, outputs))
    return Structure(tuple(records), results), arguments


@dataclass(frozen=True, eq=False)
class Graph:
    """A node's id is its place in `nodes`. Inputs hold no memory; scalars hold the values first seen."""

    nodes: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @staticmethod
    def of(structure: Structure, arguments: Iterable[Node] = ()) -> Graph:
        nodes: list[Node] = []
        given = iter(arguments)
        for op, inputs, attrs in structure.nodes:
            argument = next(given, None) if op in ARGUMENTS else None
            value = argument.data if argument and op == "scalar" else None
            nodes.append(build.typed(op, tuple(nodes[i] for i in inputs), attrs, value))
        return Graph(tuple(nodes), tuple(nodes[i] for i in structure.outputs))

    @functools.cached_property
    def ids(self) -> dict[Node, int]:
        return {node: number for number, node in enumerate(self.nodes)}

    @functools.cached_property
    def arguments(self) -> list[Node]:
        return [node for node in self.nodes if node.op in ARGUMENTS]

    @functools.cached_property
    def readers(self) -> dict[Node, list[Node]]:
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                readers[operand].append(node)
        return readers

    @property
    def structure(self) -> Structure:
        ids = self.ids
        nodes = tuple((node.op, tuple(ids[x] for x in node.inputs), node.attrs) for node in self.nodes)
        return Structure(nodes, tuple(ids[node] for node in self.outputs))

    def rewritten(self, rule: Callable[[Node, tuple[Node, ...]], Node | None]) -> Graph:
        """`rule` takes each node and its new inputs, and may give a replacement. Arguments are all kept."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(new[x] for x in node.inputs)
            new[node] = rule(node, inputs) or Node(
                node.op, inputs, node.attrs, node.shape, node.dtype, node.data
            )
        outputs = tuple(new[node] for node in self.outputs)
        return Graph(tuple(reachable([*outputs, *(new[node] for node in self.arguments)])), outputs)
