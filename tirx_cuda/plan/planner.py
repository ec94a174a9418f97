"""Puts a plan together, and shares out buffers."""

from collections import defaultdict
from collections.abc import Sequence

from tirx_cuda.graph import rewrites
from tirx_cuda.graph.graph import Graph
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS
from tirx_cuda.graph.sizes import unguarded
from tirx_cuda.plan import attention, describe
from tirx_cuda.plan.abilities import Abilities
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.fusion import groups_of
from tirx_cuda.plan.plan import Plan
from tirx_cuda.plan.prologues import with_prologues
from tirx_cuda.plan.records import Buffer


def make_plan(graph: Graph, abilities: Abilities, fuse: bool = True) -> Plan:
    graph = rewrites.prepared(graph, abilities.matmul_dtypes)
    plain: set[Node] = set()
    while True:
        groups = groups_of(graph, abilities, fuse, plain)
        scheduled = {node for group in groups for node in group.ops}
        elided = {x: i for i, x in enumerate(graph.nodes) if x not in scheduled and OPS[x.op].kind != "leaf"}
        tasks = [Task.of(group.ops, group.stored, elided) for group in groups]
        if not (unreadable := [task.root for task in tasks if _is_unreadable_attention(graph, task)]):
            break
        plain.update(unreadable)
    tasks = with_prologues(graph, tasks, elided) if fuse and abilities.fuses_around_products else tasks
    buffers, homes = _allocate(graph, tasks)
    with unguarded():  # the rest only counts, and checks
        items = [describe.work_item(graph, i, t, [homes[x] for x in t.writes]) for i, t in enumerate(tasks)]
        return Plan(graph, describe.fusion(items, list(elided.values())), describe.schedule(items, buffers))


def _is_unreadable_attention(graph: Graph, task: Task) -> bool:
    """A view of Q, K or V may have been stored for another's sake, in an order that the kernel cannot use."""
    found = attention.match(graph, task.root, task.writes[0]) if task.kind == "flash_attention" else None
    return found is not None and not found.tensors(task.reads)


def _allocate(graph: Graph, tasks: Sequence[Task]) -> tuple[list[Buffer], dict[Node, int]]:
    """A value takes over the buffer of a dead one of its type and size."""
    inputs = [node for node in graph.nodes if node.op == "input"]
    buffers = [Buffer(node.dtype, node.size, graph.ids[node]) for node in inputs]
    homes = {node: number for number, node in enumerate(inputs)}
    last_use = {node: number for number, task in enumerate(tasks) for node in (*task.writes, *task.reads)}
    kept = {*graph.outputs, *(node.inputs[0] for node in graph.nodes if OPS[node.op].kind == "update")}
    free: defaultdict[str, list[int]] = defaultdict(list)  # by text, so that a size equals only itself
    for number, task in enumerate(tasks):
        for node in task.writes:
            wanted = Buffer(node.dtype, node.size, None)
            if OPS[node.op].kind == "update":
                homes[node] = homes[node.inputs[0]]
            elif free[repr(wanted)]:
                homes[node] = free[repr(wanted)].pop()
            else:
                homes[node] = len(buffers)
                buffers.append(wanted)
        for node in (*task.reads, *task.writes):
            if last_use[node] == number and node not in kept:
                free[repr(buffers[homes[node]])].append(homes[node])
    return buffers, homes
