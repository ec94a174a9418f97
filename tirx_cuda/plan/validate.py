"""What every plan must satisfy, whether the planner made it or a file held it."""

import dataclasses
from collections import Counter
from typing import Any

from tirx_cuda.errors import InvalidPlan
from tirx_cuda.graph.graph import Graph
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, Kind
from tirx_cuda.plan import describe
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.operands import array_length, keeps_order, place_in, reorders
from tirx_cuda.plan.prologues import FOLDS, operands_of
from tirx_cuda.plan.records import Buffer, Fusion, Schedule, WorkItem


def validated_tasks(graph: Graph, fusion: Fusion, schedule: Schedule) -> list[Task]:
    """The work items as nodes, or an `InvalidPlan`."""
    items = schedule.work_items
    _require(
        sorted(item.id for item in items) == list(range(len(items))), "work item ids are not a permutation"
    )
    _check_coverage(graph, fusion, items)
    elided = {graph.nodes[i] for i in fusion.elided}
    tasks = [_task(graph, item, elided) for item in items]
    _check_memory(graph, schedule, tasks)
    for item, task in zip(items, tasks, strict=True):
        recount = describe.work_item(graph, item.id, task, [write.buffer for write in item.writes])
        _same(f"work item {item.id}", item, recount)
    _same("schedule", schedule, describe.schedule(items, schedule.buffers))
    by_ops = sorted(fusion.clusters, key=lambda cluster: cluster.ops)
    recounted = describe.fusion(sorted(items, key=lambda item: item.ops), fusion.elided)
    _same("fusion", dataclasses.replace(fusion, clusters=tuple(by_ops)), recounted)
    return tasks


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidPlan(problem)


def _same(where: str, given: Any, recount: Any) -> None:
    if given == recount:
        return
    if dataclasses.is_dataclass(given):
        for field in dataclasses.fields(given):
            _same(f"{where}.{field.name}", getattr(given, field.name), getattr(recount, field.name))
    raise InvalidPlan(f"{where} is {given!r:.200}, but a recount gives {recount!r:.200}")


def _check_coverage(graph: Graph, fusion: Fusion, items: tuple[WorkItem, ...]) -> None:
    counts = Counter([*fusion.elided, *(op for item in items for op in item.ops)])
    for number, node in enumerate(graph.nodes):
        found, wanted = counts.pop(number, 0), OPS[node.op].kind != "leaf"
        if found != wanted:
            raise InvalidPlan(f"op {number} ({node.op}) is scheduled or elided {found} times, not {wanted:d}")
    _require(not counts, f"the graph has no op {next(iter(counts), None)}")
    for number in fusion.elided:
        node = graph.nodes[number]
        _require(
            OPS[node.op].kind in ("elementwise", "movement"), f"op {number} ({node.op}) cannot be elided"
        )


def _task(graph: Graph, item: WorkItem, elided: set[Node]) -> Task:
    written = [write.value for write in item.writes]
    is_own = written and len(set(written)) == len(written) and set(item.ops).issuperset(written)
    _require(is_own, f"work item {item.id} must write some of its own ops, once each")
    task = Task.of([graph.nodes[i] for i in item.ops], [graph.nodes[i] for i in written], elided)
    heavy = {OPS[node.op].kind for node in task.ops} - {"elementwise", "movement", "result"}
    if parts := task.of_kind("partial"):
        shapes = {x.inputs[0].shape for x in parts}
        is_epilogue = shapes == {x.shape for x in task.of_kind("dot")} and set(task.writes).issuperset(parts)
        _require(is_epilogue, f"work item {item.id} has a partial reduction outside a product's store")
        heavy.remove("partial")
    _require(_is_one_kernel(task, heavy), f"no kernel computes the ops of work item {item.id} together")
    return task


def _is_one_kernel(task: Task, heavy: set[Kind]) -> bool:
    """`heavy` has the kinds of its ops that decide the kernel."""
    results, products = task.of_kind("result"), task.of_kind("dot")
    if results or "call" in heavy:
        return task.ops[1:] == results == task.writes and all(x.inputs[0] is task.ops[0] for x in results)
    if "scan" in heavy:
        return len(task.ops) == 1
    if len(products) > 1:  # whether it is exactly attention depends on scalars, which a plan does not hold
        ops = [node.op for node in task.of_kind("dot", "reduce", "update")]
        stores_result = len(task.writes) == 1 and place_in(task.writes[0], products[-1]) is not None
        return ops == ["matmul", "max", "sum", "matmul"] and stores_result
    loops = {(x.inputs[0].size, x.inputs[0].shape[-1]) for x in task.of_kind("reduce")}
    if products:
        folds = {(products[0].size, width) for width in FOLDS if products[0].shape[-1] % width == 0}
        if not (operands_of(task) and loops <= folds):
            return False
        heavy = heavy - {"reduce"}
    return len(heavy) <= 1 and len(task.of_kind("update")) <= 1 and len(loops) <= 1 and _meets_in_order(task)


def _meets_in_order(task: Task) -> bool:
    """Whether each sum is used only by its own row or element, though it may be stored elsewhere."""
    derived: set[Node] = set()
    for node in task.computed:
        kind, follows = OPS[node.op].kind, not derived.isdisjoint(node.inputs)
        is_store = kind == "partial" or (reorders(node) and node in task.writes)
        if follows and not (keeps_order(node) or array_length(node) > 1 or kind == "reduce" or is_store):
            return False
        if follows or kind in ("reduce", "dot"):
            derived.add(node)
    return True


def _check_memory(graph: Graph, schedule: Schedule, tasks: list[Task]) -> None:
    """Follows what each buffer holds as the items run."""
    buffers, ids = schedule.buffers, graph.ids
    inputs = {ids[node]: node for node in graph.nodes if node.op == "input"}
    given = [buffer.input for buffer in buffers if buffer.input is not None]
    _require(sorted(given) == list(inputs), "each input must have one buffer")
    holds = {number: inputs[b.input] for number, b in enumerate(buffers) if b.input is not None}
    homes = {node: number for number, node in holds.items()}

    def check_held(node: Node, reader: str) -> None:
        if node not in homes:
            raise InvalidPlan(f"{reader} needs value {ids[node]} before it is written")
        if (holder := holds[homes[node]]) is not node:
            raise InvalidPlan(f"value {ids[holder]} overwrites value {ids[node]}, which {reader} still needs")

    for item, task in zip(schedule.work_items, tasks, strict=True):
        name = f"work item {item.id}"
        for node in task.reads:
            check_held(node, name)
        in_use = {homes[node] for node in task.reads}
        for write in item.writes:
            node = graph.nodes[write.value]
            _require(0 <= write.buffer < len(buffers), f"{name} writes a buffer that does not exist")
            if OPS[node.op].kind == "update":
                _require(write.buffer == homes.get(node.inputs[0]), f"{name} must update its value in place")
                _require(_reads_only_its_own(task, node), f"{name} overwrites elements that it still needs")
            else:
                _require(write.buffer not in in_use, f"{name} overwrites a buffer that it is using")
                _require(buffers[write.buffer].input is None, f"{name} overwrites an input")
            in_use.add(write.buffer)
            holds[write.buffer], homes[node] = node, write.buffer
    for node, number in homes.items():
        fits = buffers[number] == Buffer(node.dtype, node.size, buffers[number].input)
        _require(fits, f"buffer {number} does not fit value {ids[node]}")
    for node in graph.outputs:
        check_held(node, "the result")


def _reads_only_its_own(task: Task, update: Node) -> bool:
    """Whether each element of an update's value depends on no other element of the memory that it writes."""
    base = update.inputs[0]
    in_order = {base: True}  # for each value that depends on it
    for node in task.computed:
        if node is not update and (sources := [x for x in node.inputs if x in in_order]):
            moves = OPS[node.op].kind != "elementwise" and not (node.op == "view" and node.attrs.is_dense)
            in_order[node] = not moves and node.size == base.size and all(in_order[x] for x in sources)
    is_whole = update.op == "set" and update.attrs.is_dense and update.attrs.size == base.size
    return all(is_whole and in_order[x] for x in update.inputs[1:] if x in in_order)
