"""What follows from a group of ops. The planner fills a plan from these, and validation counts again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

from tirx_cuda.graph.elements import itemsize
from tirx_cuda.graph.graph import Graph, reachable
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, stored_part, work
from tirx_cuda.plan import records
from tirx_cuda.plan.records import Buffer, Cluster, Fusion, Resources, Schedule, WorkItem, WorkKind, Write


@dataclass(frozen=True)
class Task:
    """A work item as nodes, each list in the graph's order."""

    ops: list[Node]
    computed: list[Node]  # its ops, the elided ops that it repeats, and its numbers
    reads: list[Node]
    writes: list[Node]

    @staticmethod
    def of(ops: Sequence[Node], writes: Sequence[Node], elided: Container[Node]) -> Task:
        own = set(ops)

        def is_read(node: Node) -> bool:
            return node not in own and node not in elided and node.op not in ("scalar", "const")

        nodes = reachable(ops, is_read)
        return Task(
            [node for node in nodes if node in own],
            [node for node in nodes if not is_read(node)],
            [node for node in nodes if is_read(node)],
            sorted(writes, key=lambda node: node.serial),
        )

    def of_kind(self, *kinds: str) -> list[Node]:
        return [node for node in self.ops if OPS[node.op].kind in kinds]

    @property
    def root(self) -> Node:
        return (
            self.of_kind("dot", "call") or (self.kind == "reduction" and self.of_kind("reduce")) or self.ops
        )[-1]

    @property
    def kind(self) -> WorkKind:
        last, reductions = self.ops[-1], self.of_kind("reduce")
        if calls := self.of_kind("call"):
            return "iterate" if calls[0].op == "iterate" else "kernel_call"
        if dots := self.of_kind("dot"):
            return "flash_attention" if len(dots) > 1 else "dot_general"
        if reductions:
            is_plain = len(reductions) == 1 and all(x.size == reductions[0].size for x in self.writes)
            return "reduction" if is_plain else "row_pipeline"
        if OPS[last.op].kind == "scan":
            return "scan"
        if len(self.ops) > 1:
            return "elementwise_fusion"
        return "elementwise_single" if OPS[last.op].kind == "elementwise" and last.op != "copy" else "shape"


def work_item(graph: Graph, number: int, task: Task, buffers: Sequence[int]) -> WorkItem:
    ids, output = graph.ids, task.writes[-1]
    return WorkItem(
        number,
        task.kind,
        ids[task.root],
        tuple(ids[node] for node in task.ops),
        ids[output],
        output.dtype,
        len(output.shape),
        output.size,
        _resources(task),
        tuple(ids[node] for node in task.reads),
        tuple(Write(ids[node], buffer) for node, buffer in zip(task.writes, buffers, strict=True)),
    )


def fusion(items: Sequence[WorkItem], elided: Sequence[int]) -> Fusion:
    fused = [item for item in items if len(item.ops) > 1 and item.kind in records.CLUSTER_OF]
    clusters = tuple(Cluster(item.ops, records.CLUSTER_OF[item.kind]) for item in fused)
    lengths = [len(cluster.ops) for cluster in clusters]
    return Fusion(clusters, tuple(elided), sum(lengths), max(lengths, default=0))


def schedule(items: Sequence[WorkItem], buffers: Sequence[Buffer]) -> Schedule:
    fused = sum(item.kind in records.FUSION_KINDS for item in items)
    calls = sum(item.kind == "kernel_call" for item in items)
    ops, elements = sum(len(item.ops) for item in items), sum(item.element_count for item in items)
    return Schedule(tuple(items), len(items) - fused - calls, fused, calls, ops, elements, tuple(buffers))


def _resources(task: Task) -> Resources:
    own, output, touched = set(task.ops), task.writes[-1], _touched(task)
    operands = [x for node in task.ops for x in node.inputs]
    chained = sum(x in own for x in operands)
    read = sum(min(touched[x], x.size) * itemsize(x.dtype) for x in task.reads)
    written = sum(stored_part(x).size * itemsize(x.dtype) for x in task.writes)
    ops = sum(map(work, task.computed))
    is_complete = not any(
        node.op in ("gather", "scatter", "iterate", "kernel_call") for node in task.computed
    )
    return Resources(
        output.size,
        itemsize(output.dtype),
        len(task.ops),
        len(task.reads),
        len(operands) - chained,
        chained,
        read,
        written,
        read + written,
        ops,
        is_complete,
        ops * 1024 / (read + written) if read + written else 0.0,
    )


def _touched(task: Task) -> Counter[Node]:
    """At most how many elements of each value the item uses."""
    touched = Counter({node: node.size for node in task.writes})
    for node in reversed(task.computed):
        used, kind = min(touched[node], node.size), OPS[node.op].kind
        for slot, x in enumerate(node.inputs):
            if node.op == "view":
                touched[x] += min(used, node.attrs.distinct)
            elif kind == "update" and slot == 0:
                touched[x] += node.inputs[1].size if node.op == "scatter" and node.attrs[1] else 0
            elif kind in ("elementwise", "movement"):
                touched[x] = max(touched[x], used)
            else:
                touched[x] = x.size
    return touched
