"""What fusion, which goes from the last op to the first, must know of what comes before each op."""

import math

from tirx_cuda.graph.elements import itemsize
from tirx_cuda.graph.graph import Graph
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS
from tirx_cuda.plan.operands import keeps_order

_MOST_ELIDED = 8  # in a chain, since every group that uses them repeats them


class Traits:
    def __init__(self, graph: Graph, fuse: bool) -> None:
        self.overwritten = {x.inputs[0]: graph.ids[x] for x in graph.nodes if OPS[x.op].kind == "update"}
        self.cheap: dict[Node, int] = {}  # ops worth repeating, and how long a chain of them each ends
        self.widths: dict[Node, int] = {}  # of the rows, for a reduction and what follows at its size
        self.after_dot: set[Node] = set()  # a product, and what follows at its size from 32-bit values
        self._fuse = fuse
        self._sourceless: set[Node] = set()  # made of numbers alone
        for node in graph.nodes:
            self._note_cost(node)
            self._note_origin(node)

    def deadline(self, nodes: tuple[Node, ...]) -> float:
        """The position of the first update that overwrites one of these."""
        return min((self.overwritten.get(x, math.inf) for x in nodes), default=math.inf)

    def _note_cost(self, node: Node) -> None:
        kind = OPS[node.op].kind
        is_simple = kind in ("leaf", "elementwise", "movement")
        is_simple = is_simple and node.op not in ("input", "check", "intrinsic")
        if is_sourceless := is_simple and self._sourceless.issuperset(node.inputs):
            self._sourceless.add(node)
        widens = node.op == "cast" and itemsize(node.dtype) > itemsize(node.inputs[0].dtype)
        if node.op == "view" or (self._fuse and kind != "leaf" and (widens or is_sourceless)):
            depth = 1 + sum(self.cheap.get(x, 0) for x in node.inputs)
            if depth <= _MOST_ELIDED:
                self.cheap[node] = depth

    def _note_origin(self, node: Node) -> None:
        kind = OPS[node.op].kind
        if kind == "reduce":
            self.widths[node] = node.inputs[0].shape[-1]
        if kind == "dot":
            self.after_dot.add(node)
        for x in node.inputs:
            if x.size == node.size and keeps_order(node):
                if x in self.widths:
                    self.widths[node] = self.widths[x]
                if x in self.after_dot and itemsize(x.dtype) == 4:
                    self.after_dot.add(node)
