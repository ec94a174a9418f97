"""Elementwise work that makes a product's operand runs in the product's kernel, and is never stored.

Each tile of the result then repeats it. That pays if few do, or if the operand is larger than what it is made
of, as dequantised weights are. A user's intrinsic is always taken in.
"""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from tirx_cuda.graph.elements import itemsize
from tirx_cuda.graph.graph import Graph, reachable
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.operands import strided

FOLDS = (2, 4, 8, 16, 32)  # columns that an epilogue can reduce, and use again

_DTYPES = ("float16", "bfloat16", "float32")
_CHUNK = 16  # bytes
_FEW = 256  # rows or columns, which one tile covers
_MOST_OPS = 64


class Operand(NamedTuple):
    base: Node
    layout: Layout
    prologue: Task | None  # what makes `base`, unless that is in memory


def operands_of(task: Task) -> list[Operand] | None:
    """Of a work item with one product. None if no kernel can take them."""
    operands = []
    for x in task.root.inputs:
        if not (found := strided(x, x.shape, task.reads)):
            return None
        prologue = None if found[0] in task.reads else Task.of(found[:1], found[:1], task.computed)
        if prologue and not _can_be_made(*found, prologue):
            return None
        operands.append(Operand(*found, prologue))
    return operands


def epilogue_of(task: Task) -> Task:
    before = set(reachable(task.root.inputs, task.reads.__contains__))
    return replace(task, ops=[node for node in task.ops if node not in before])


def with_prologues(graph: Graph, tasks: Sequence[Task], elided: Container[Node]) -> list[Task]:
    makers = {task.writes[0]: task for task in tasks if len(task.writes) == 1}
    readers = Counter([*graph.outputs, *(node for task in tasks for node in task.reads)])
    updated = {node.inputs[0] for node in graph.nodes if OPS[node.op].kind == "update"}
    merged: list[Task] = []
    for task in tasks:
        operands = operands_of(task) if task.kind == "dot_general" else None
        for place, (base, layout, _) in enumerate(operands or ()):
            maker, product = makers.get(base), task.root
            others = [product.inputs[1 - place]]
            others += [
                x
                for node in epilogue_of(task).ops
                if node is not product
                for x in node.inputs
                if x is not product
            ]
            is_own = readers[base] == 1 and base not in reachable(others, lambda x: x not in elided)
            if not (maker and is_own and base.op != "view" and updated.isdisjoint(maker.reads)):
                continue
            if _can_be_made(base, layout, maker) and _pays(maker, product):
                task = Task.of([*maker.ops, *task.ops], task.writes, elided)
                merged = [each for each in merged if each is not maker]
        merged.append(task)
    return merged


def _can_be_made(base: Node, layout: Layout, maker: Task) -> bool:
    """Threads make it in chunks, along whichever axis is contiguous."""
    (batch, *sizes), (outer, *strides) = layout.shape, layout.strides
    turned = Layout((batch, *sizes[::-1]), (outer, *strides[::-1]), layout.offset)
    is_simple = all(
        OPS[x.op].kind in ("elementwise", "movement", "leaf") and x.op != "check" for x in maker.computed
    )
    return (
        is_simple
        and base.dtype in _DTYPES
        and len(maker.computed) <= _MOST_OPS
        and any(each.has_rows_in_chunks(_CHUNK // itemsize(base.dtype)) for each in (layout, turned))
    )


def _pays(maker: Task, product: Node) -> bool:
    (base,), ops = maker.writes, {node.op for node in maker.computed if OPS[node.op].kind == "elementwise"}
    if (
        not ops - {"copy"} or not maker.reads
    ):  # it only moves elements, in an order that would waste each load
        return False
    read = sum(x.size * itemsize(x.dtype) for x in maker.reads)
    return (
        "intrinsic" in ops
        or read < base.size * itemsize(base.dtype)
        or any(n <= _FEW for n in product.shape[1:])
    )
