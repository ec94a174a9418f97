"""`Plan`, and its stored form."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

from tirx_cuda.errors import GraphError, InvalidPlan
from tirx_cuda.graph import stored
from tirx_cuda.graph.graph import Graph
from tirx_cuda.plan import display
from tirx_cuda.plan.records import Fusion, Schedule
from tirx_cuda.plan.validate import validated_tasks

VERSION = 1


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
        return json.dumps({"version": VERSION, **parts, "graph": stored.encode(self._graph)})

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Read and validate a plan. Raises `InvalidPlan`."""
        import pydantic

        try:
            data = json.loads(text.encode() if isinstance(text, str) else text)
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
            graph = stored.decode(data.get("graph"))
        except GraphError as error:
            raise InvalidPlan(f"the plan's graph is malformed: {error}") from None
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
