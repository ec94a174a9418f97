"""A plan as a table or a picture."""

import io
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tirx_cuda.errors import FileError
from tirx_cuda.files import replacing
from tirx_cuda.graph.elements import itemsize
from tirx_cuda.graph.graph import Graph
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import Opaque
from tirx_cuda.graph.rules import NUMBERS
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.records import Schedule, WorkItem

_MOST_NAMES = 14  # of one item's ops in the table
_MOST_INLINE = 400  # nodes; past that a notebook shows the table


def _name(node: Node) -> str:
    attrs = node.attrs if isinstance(node.attrs, tuple) else ()
    return next((part.name.removeprefix("tirx.") for part in attrs if isinstance(part, Opaque)), node.op)


def table(graph: Graph, schedule: Schedule) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    numbers = (Column(name, justify="right") for name in ("read", "written", "ops/KiB"))
    rows = Table("#", "kind", "ops", "result", *numbers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for item in schedule.work_items:
        runs = [
            (name, len(list(same)))
            for name, same in itertools.groupby(_name(graph.nodes[i]) for i in item.ops)
        ]
        names = [name if count == 1 else f"{name}*{count}" for name, count in runs]
        used, about = item.resources, "" if item.resources.static_bytes_complete else "~"
        cells = (
            str(item.id),
            item.kind,
            " ".join(names[:_MOST_NAMES]) + f" ... ({len(item.ops)} ops)" * (len(names) > _MOST_NAMES),
            "\n".join(graph.nodes[write.value].type for write in item.writes),
            f"{about}{used.static_read_bytes:,}",
            f"{about}{used.static_write_bytes:,}",
            f"{used.element_ops_per_kib:,.0f}",
        )
        rows.add_row(*map(Text, cells))
    text = io.StringIO()
    Console(file=text, width=120, color_system=None, force_jupyter=False).print(rows)
    own = [
        buffer.element_count * itemsize(buffer.dtype) for buffer in schedule.buffers if buffer.input is None
    ]
    summary = (
        f"work items: {len(schedule.work_items)}, ops: {schedule.scheduled_op_count}, "
        f"buffers: {len(own)} ({sum(own):,} bytes)"
    )
    return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), summary])


def dot(graph: Graph, items: Sequence[WorkItem], tasks: Sequence[Task]) -> str:
    """Inputs are ovals, elided ops are dashed, and stored values are bold. Numbers are left out."""
    import graphviz

    style = {"fontname": "Helvetica", "fontsize": "11"}
    picture = graphviz.Digraph(
        graph_attr={**style, "ranksep": "0.2"}, node_attr={**style, "shape": "box", "height": "0.3"}
    )
    unplaced = {number for number, node in enumerate(graph.nodes) if node.op not in NUMBERS}

    def add(to: "graphviz.Digraph", number: int, **look: str) -> None:
        node = graph.nodes[number]
        to.node(str(number), graphviz.nohtml(f"{graphviz.escape(_name(node))}\\n{node.type}"), **look)
        unplaced.remove(number)

    uses = Counter(node for task in tasks for node in task.computed)
    for item, task in zip(items, tasks, strict=True):
        stored = {write.value for write in item.writes}
        with picture.subgraph(name=f"cluster_{item.id}") as cluster:
            cluster.attr(
                label=f"{item.id}: {item.kind}", labeljust="l", style="filled,rounded", color="#dcebf7"
            )
            for number in item.ops:
                add(cluster, number, style="filled" + ",bold" * (number in stored), fillcolor="white")
            for node in task.computed:
                if uses[node] == 1 and graph.ids[node] in unplaced:
                    add(cluster, graph.ids[node], style="dashed")
    for number in sorted(unplaced):
        add(
            picture,
            number,
            **({"shape": "oval"} if graph.nodes[number].op == "input" else {"style": "dashed"}),
        )
    for node, number in graph.ids.items():
        picture.edges((str(graph.ids[x]), str(number)) for x in node.inputs if x.op not in NUMBERS)
    return str(picture.source)


def _render(source: str, suffix: str) -> bytes:
    import graphviz

    if suffix in ("dot", "gv"):
        return source.encode()
    if suffix not in graphviz.FORMATS:
        raise FileError(f"cannot draw a file of type {suffix!r}; use .svg, .png, .pdf or .dot")
    try:
        return bytes(graphviz.Source(source).pipe(format=suffix, quiet=True))
    except (graphviz.ExecutableNotFound, graphviz.CalledProcessError) as error:
        raise FileError(
            f"a .{suffix} picture needs Graphviz's `dot` program; a .dot file does not: {error}"
        ) from None


def draw(source: str, path: str | os.PathLike[str]) -> None:
    target = Path(path)
    picture = _render(source, target.suffix.removeprefix(".").lower())
    try:
        with replacing(target) as file:
            file.write(picture)
    except OSError as error:
        raise FileError(f"cannot write {target}: {error.strerror}") from None


def inline(source: str, nodes: int) -> str | None:
    """None makes a notebook show the table instead."""
    try:
        return _render(source, "svg").decode() if nodes <= _MOST_INLINE else None
    except FileError:
        return None
