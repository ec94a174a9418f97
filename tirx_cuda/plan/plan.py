"""`Plan`, and its stored form."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

from tirx_cuda.errors import GraphError, InvalidPlan
from tirx_cuda.graph.graph import Graph, Structure
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, Opaque, value_of
from tirx_cuda.graph.rules import declared
from tirx_cuda.plan import display
from tirx_cuda.plan.records import Fusion, Schedule
from tirx_cuda.plan.validate import validated_tasks

VERSION = 1

_TYPE = ([int], str)
_FORMS: dict[str, Any] = {  # of the attributes of each op that has any
    "input": (*_TYPE, bool), "scalar": ((), str), "const": ((), str, str), "arange": _TYPE,
    "cast": str, "bitcast": str, "matmul": str, "check": (bool, str), "intrinsic": (Opaque, str),
    "view": Layout, "set": Layout, "cat": int, "partial": (str, int), "scatter": (Layout, bool),
    "iterate": ([_TYPE], Structure, [int], int), "kernel_call": ([_TYPE], Opaque, [int]), "result": int,
}  # fmt: skip


class Plan:
    """The launches that compute a graph, in order, and the buffers between them. It is what a device runs.

    `fusion` and `schedule` have the fields of the JSON as attributes.
    """

    def __init__(self, graph: Graph, fusion: Fusion, schedule: Schedule) -> None:
        self._graph, self.fusion, self.schedule = graph, fusion, schedule
        self._tasks = validated_tasks(graph, fusion, schedule)

    @property
    def static_total_bytes(self) -> int:
        """Over all work items."""
        return sum(item.resources.static_total_bytes for item in self.schedule.work_items)

    @property
    def estimated_element_ops(self) -> int:
        """Over all work items."""
        return sum(item.resources.estimated_element_ops for item in self.schedule.work_items)

    def to_json(self) -> str:
        parts = {"fusion": dataclasses.asdict(self.fusion), "schedule": dataclasses.asdict(self.schedule)}
        return json.dumps({"version": VERSION, **parts, "graph": _encode_graph(self._graph)})

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Read and validate a plan. Raises `InvalidPlan`."""
        import pydantic

        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidPlan(f"the plan is not JSON: {error}") from None
        if not isinstance(data, dict):
            raise InvalidPlan("a plan is a JSON object")
        if type(data.get("version")) is not int or data["version"] != VERSION:
            raise InvalidPlan(
                f"the plan's version is {data.get('version')!r}; this release reads version {VERSION}"
            )
        parts: list[Any] = []
        for name, kind in (("fusion", Fusion), ("schedule", Schedule)):
            try:
                parts.append(
                    pydantic.TypeAdapter(kind).validate_json(json.dumps(data.get(name)), strict=True)
                )
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                raise InvalidPlan(f"{'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}") from None
        try:
            graph = _decode_graph(data["graph"])
        except (GraphError, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise InvalidPlan(f"the plan's graph is malformed: {error!r}") from None
        return Plan(graph, *parts)

    def to_dot(self) -> str:
        """The graph with a box around each work item, in Graphviz's language."""
        return display.dot(self._graph, self.schedule.work_items, self._tasks)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a picture, in the format that the suffix names. All but `.dot` need Graphviz's `dot`."""
        display.draw(self.to_dot(), path)

    def __str__(self) -> str:
        return display.table(self._graph, self.schedule)

    __repr__ = __str__

    def _repr_svg_(self) -> str | None:
        return display.inline(self.to_dot(), len(self._graph.nodes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.schedule)


def _encode_graph(graph: Graph) -> dict[str, Any]:
    records, outputs = graph.structure
    nodes = [
        {"op": op, "inputs": inputs, "attrs": _encode(attrs), "shape": node.shape, "dtype": node.dtype}
        for (op, inputs, attrs), node in zip(records, graph.nodes, strict=True)
    ]
    return {"nodes": nodes, "outputs": outputs}


def _encode(attrs: Any) -> Any:
    if isinstance(attrs, Structure):
        return {"graph": _encode_graph(Graph.of(attrs))}
    if isinstance(attrs, Layout):
        return attrs._asdict()
    if isinstance(attrs, Opaque):
        return {"name": attrs.name}
    return [_encode(part) for part in attrs] if isinstance(attrs, tuple) else attrs


def _decode_graph(data: Any) -> Graph:
    records = [(node["op"], tuple(node["inputs"]), _decode(node["attrs"])) for node in data["nodes"]]
    for number, (op, inputs, attrs) in enumerate([*records, ("copy", data["outputs"], None)]):
        if op not in OPS or not all(type(i) is int and 0 <= i < number for i in inputs):
            raise GraphError(f"node {number} has an unknown op, or inputs that do not come before it")
        if not _has_form(attrs, _FORMS.get(op, type(None))) or (inputs and OPS[op].rule is declared):
            raise GraphError(f"node {number} has attributes or inputs that {op} does not take")
    graph = Graph.of(Structure(tuple(records), tuple(data["outputs"])))
    for number, (node, given) in enumerate(zip(graph.nodes, data["nodes"], strict=True)):
        if [list(node.shape), node.dtype] != [given["shape"], given["dtype"]]:
            raise GraphError(f"node {number} is {node}, whatever the file says")
        if node.op == "const" and not isinstance(value_of(node), int | float):
            raise GraphError(f"node {number} is not a number")
        if node.op == "iterate" and not _body_fits(node):
            raise GraphError(f"node {number} has a body that does not fit its inputs and results")
    return graph


def _has_form(value: Any, form: Any) -> bool:
    """A form is a type, a tuple of forms, or a list of the one form of any number of parts."""
    if form is Layout:
        return isinstance(value, Layout) and _has_form(tuple(value), ([int], [int], int))
    if form is Opaque:
        return isinstance(value, Opaque) and type(value.name) is str
    if isinstance(form, type) or type(value) is not tuple:
        return type(value) is form
    forms = form * len(value) if isinstance(form, list) else form
    return len(value) == len(forms) and all(map(_has_form, value, forms))


def _body_fits(loop: Node) -> bool:
    types, structure, sources, _ = loop.attrs
    body = Graph.of(structure)
    own = [(x.shape, x.dtype) for x in (*body.arguments, *body.outputs[:-1])]
    return own == [*((loop.inputs[i].shape, loop.inputs[i].dtype) for i in sources), *types]


def _decode(attrs: Any) -> Any:
    if isinstance(attrs, list):
        return tuple(map(_decode, attrs))
    if not isinstance(attrs, dict):
        return attrs
    if "graph" in attrs:
        return _decode_graph(attrs["graph"]).structure
    return Opaque(attrs["name"]) if "name" in attrs else Layout(*(_decode(attrs[f]) for f in Layout._fields))
