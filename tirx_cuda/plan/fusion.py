"""Groups ops into launches, in one pass from the last op to the first.

An op joins the earliest group that uses it. If later groups use it too, that group also stores it. A group
runs where its last op stands, so groups never depend on each other in a circle.

An op is *aligned* with a group if the group's loop meets its elements in order: once each, or once for each
row. Only then can it be stored or be a reduction. Any other op is computed again for each *path* by which
the group reaches it.

An intrinsic that takes register arrays keeps its operands aligned: the loop goes over their elements,
and meets each result once for each of those.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container

from tirx_cuda.graph.build import number_in
from tirx_cuda.graph.elements import itemsize
from tirx_cuda.graph.graph import Graph
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, elements_met
from tirx_cuda.graph.rewrites import runs_down_columns
from tirx_cuda.plan import attention
from tirx_cuda.plan.abilities import Abilities
from tirx_cuda.plan.groups import MOST_STEPS, Group
from tirx_cuda.plan.operands import array_length, keeps_order, reorders, strided
from tirx_cuda.plan.prologues import FOLDS
from tirx_cuda.plan.traits import Traits

_MOST_TERMS = 64  # in an index, which each view on the way may multiply

# Paths. Numbers above these tell a group's other paths apart.
_ALIGNED = 0
_MEMORY = -1  # it must be stored
_STRIDED = -2  # it, or what it views, must be stored
_UNREAD = -3  # the kernel does without it


Use = tuple[Group | None, int]  # a group and a path; with no group, it is an output


def groups_of(graph: Graph, abilities: Abilities, fuse: bool, plain: Container[Node]) -> list[Group]:
    """In the order in which they run. An op in none of them is elided. No `plain` product is attention."""
    fusion = _Fusion(graph, abilities, fuse, plain)
    for node in reversed(graph.nodes):
        fusion.place(node)
    return [group for group in reversed(fusion.groups) if not group.merged]


class _Fusion:
    def __init__(self, graph: Graph, abilities: Abilities, fuse: bool, plain: Container[Node]) -> None:
        self.graph, self.abilities, self.fuse, self.plain = graph, abilities, fuse, plain
        self.groups: list[Group] = []
        self.placed: set[Node] = set()
        self.terms = [1]  # at most how many each path's index has
        self.uses: defaultdict[Node, set[Use]] = defaultdict(set)
        for output in graph.outputs:
            self.uses[output].add((None, _MEMORY))
        self.traits = Traits(graph, fuse)

    def place(self, node: Node) -> None:
        uses = {(group and group.final, path) for group, path in self.uses.pop(node, ())}
        kind = OPS[node.op].kind
        if node.op == "input" and self.fuse:  # groups that go through it alike may as well read it once
            alike = sorted(
                (group for group, path in uses if group and path == _ALIGNED), key=lambda g: g.position
            )
            for early, late in itertools.pairwise(alike):
                early.merge_into(late, node.size)
        if kind in ("leaf", "result") or node in self.placed:
            return
        deadline = self.traits.deadline(node.inputs)
        if not self._elide(node, uses, deadline) and not self._join(node, uses, deadline):
            self._start(node, uses, deadline)

    def _stands_alone(self, node: Node) -> bool:
        return OPS[node.op].kind in ("scan", "call") or (
            node.op == "intrinsic" and not self.abilities.has_intrinsics
        )

    def _attention(self, node: Node) -> attention.Attention | None:
        if not (node.op == "matmul" and self.fuse and self.abilities.has_attention) or node in self.plain:
            return None
        found = attention.match(self.graph, node)
        return found if found and self.traits.deadline(found.inputs) > self.graph.ids[node] else None

    def _elide(self, node: Node, uses: set[Use], deadline: float) -> bool:
        paths = {path for _, path in uses}
        groups = {group for group, _ in uses if group}
        is_shared = len(groups) > 1 and _STRIDED not in paths
        if paths <= {_UNREAD}:
            if OPS[node.op].kind not in ("elementwise", "movement"):
                return False
        elif node not in self.traits.cheap or _MEMORY in paths or (node.op != "view" and not is_shared):
            return False
        if not all(group and self._is_in_time(node, group, path, deadline) for group, path in uses):
            return False
        for group, path in uses:
            assert group
            group.deadline = min(group.deadline, deadline)
            self._pass_on(node, group, path)
        return True

    def _is_in_time(self, node: Node, group: Group, path: int, deadline: float) -> bool:
        """Whether the group can read the node's inputs before an update overwrites them."""
        if group.position != deadline:
            return group.position < deadline
        update = self.graph.nodes[group.position]  # each element may read just the one that it replaces
        is_whole = update.op == "set" and update.attrs.is_dense and update.attrs.size == update.size
        return (
            is_whole
            and path == _ALIGNED
            and keeps_order(node)
            and node.size == group.count
            and all(x.size == node.size for x in node.inputs if x in self.traits.overwritten)
        )

    def _join(self, node: Node, uses: set[Use], deadline: float) -> bool:
        paths_of: defaultdict[Group, set[int]] = defaultdict(set)
        for user, path in uses:
            if user:
                paths_of[user].add(path)
        users = sorted(paths_of, key=lambda group: group.position)
        if not (self.fuse and users) or OPS[node.op].kind in ("update", "partial"):
            return False
        if self._stands_alone(node) or self._attention(node):
            return False
        group = users[0]
        for other in users[1:]:
            is_alike = paths_of[group] == paths_of[other] == {_ALIGNED}
            width = self.traits.widths.get(node, 0)
            if is_alike and other.position < deadline and group.merge_into(other, node.size, width):
                group = other
        others = [user for user in users if user.final is not group]
        paths = paths_of[group]
        is_stored = bool(others) or (None, _MEMORY) in uses
        if not group.is_open or min(paths) < 0 or group.steps + len(paths) > MOST_STEPS:
            return False
        if any(other.position < group.position for other in others):
            return False
        if not all(self._is_in_time(node, group, path, deadline) for path in paths):
            return False
        if not self._fits(node, group, paths, is_stored):
            return False
        group.ops.append(node)
        group.stored += [node] * is_stored
        group.deadline = min(group.deadline, deadline, *(other.position for other in others))
        for path in paths:
            self._pass_on(node, group, path)
        return True

    def _fits(self, node: Node, group: Group, paths: set[int], is_stored: bool) -> bool:
        """Whether the group's loop suits the node. If so, the loop takes the shape that the node needs."""
        kind = OPS[node.op].kind
        widths = (0, *FOLDS) if self.abilities.fuses_around_products else (0,)
        is_epilogue = (
            paths == {_ALIGNED} and node.size == group.count and group.width in widths and not group.anchor
        )
        if kind == "dot":
            if is_epilogue := is_epilogue and node.shape[-1] % (grain := max(group.grain, group.width)) == 0:
                group.anchor, group.grain, group.width = node, grain, 0
            return is_epilogue
        if node in self.traits.after_dot and itemsize(node.dtype) < 4 and not is_epilogue:
            return False  # let the product's own kernel round it, and store half as much
        if kind != "reduce" and (not is_stored or (_ALIGNED in paths and group.meets(node.size))):
            return True
        width = self.traits.widths.get(node, 0)
        if not width or paths != {_ALIGNED} or group.anchor or group.width not in (0, width):
            return False
        if width % group.grain:
            return False
        if kind == "reduce" and not group.width and group.grain == 1 and group.count == node.size:
            group.count *= width
        elif group.count != node.size * width or (kind == "reduce" and runs_down_columns(node.inputs[0])):
            return False
        group.width = width
        return True

    def _start(self, node: Node, uses: set[Use], deadline: float) -> None:
        kind = OPS[node.op].kind
        group = Group(self.graph.ids[node], elements_met(node), not self._stands_alone(node), [node], [node])
        self.groups.append(group)
        group.width = node.inputs[0].shape[-1] if kind == "reduce" else 0
        group.anchor = node if kind in ("dot", "update") else None
        group.deadline = min([deadline, *(user.position for user, _ in uses if user)])
        if kind == "call":
            group.stored = self.graph.readers[node]
            group.ops += group.stored
        if found := self._attention(node):
            group.ops, group.is_open = list(found.ops), False
            self.placed.update(found.ops)
            self._take_reordering(node, group, uses)
            for x in (*found.inputs, *found.masks):
                self.uses[x].add((group, _UNREAD if x in found.masks else _STRIDED))
        elif kind == "partial" or (reorders(node) and node.inputs[0] in self.traits.after_dot):
            self.uses[node.inputs[0]].add((group, _ALIGNED))  # the loop follows the sums; its store does not
        else:
            self._pass_on(node, group, _ALIGNED)

    def _take_reordering(self, product: Node, group: Group, uses: set[Use]) -> None:
        """If attention's one user only puts it in another order, as when heads merge, it stores it so."""
        (user, _), *others = uses
        if user and not others and len(user.ops) == 1 and attention.match(self.graph, product, user.ops[0]):
            user.merged, group.stored = group, user.stored
            group.ops += user.ops

    def _pass_on(self, node: Node, group: Group, path: int) -> None:
        """Record how the group, reaching the node by `path`, reaches the node's inputs."""
        kind = OPS[node.op].kind
        group.steps += 1
        for slot, x in enumerate(node.inputs):
            if kind == "dot":
                inner = _STRIDED if strided(x, x.shape) and strided(x, x.shape, x.inputs) else _MEMORY
            elif kind in ("scan", "call") or (kind == "update" and slot == 0):
                inner = _MEMORY
            elif path == _ALIGNED and self._is_register(node) and group.spread(x.size, array_length(node)):
                inner = _ALIGNED
            elif path < 0 or keeps_order(node) or kind == "reduce" or (kind == "update" and slot == 1):
                is_same = path <= 0 or node.op != "view" or node.size == x.size
                inner = path if is_same else self._branch(path, node, x)
            else:
                inner = self._branch(path, node, x)
            self.uses[x].add((group, inner))

    def _is_register(self, node: Node) -> bool:
        """Whether it is one element of the arrays that an intrinsic takes."""
        return array_length(node) > 1 and all(x.op == "intrinsic" for x in self.graph.readers[node])

    def _branch(self, path: int, node: Node, operand: Node) -> int:
        """A new path to the operand, or `_MEMORY` if the index is growing too long."""
        parts = sum(stride != 0 for _, stride in node.attrs.runs) if node.op == "view" else 2
        self.terms.append(self.terms[path] * parts)
        return len(self.terms) - 1 if self.terms[-1] <= _MOST_TERMS or number_in(operand) else _MEMORY
