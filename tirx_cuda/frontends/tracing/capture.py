"""A function as Dynamo follows it: a graph, guards on all that it read, and bytecode for its side effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, TypedDict

import torch
from torch import fx

from tirx_cuda.devices.device import Device
from tirx_cuda.frontends.tracing import dynamo, runs
from tirx_cuda.frontends.tracing.compat import pytree

_capturing = ContextVar("tirx_cuda_capturing", default=False)


class Call(TypedDict):
    """The locals of the frame that Dynamo follows, which are what its guards look at."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_capturing() -> bool:
    return _capturing.get()


class Capture:
    """It serves any call for which it `holds`. All of its graph is one run, which compiles or is refused."""

    def __init__(
        self, call: Call, device: Device | None, arch: str | None, is_for_export: bool = False
    ) -> None:
        given = pytree.tree_leaves((call["args"], call["kwargs"]))
        is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in given)
        memory = device.memory.type if device else "cuda" if is_on_gpu else "cpu"
        token = _capturing.set(True)
        try:
            followed = dynamo.follow(call, memory, is_for_export)
        finally:
            _capturing.reset(token)
        self.holds, self._with_graph = followed.holds, followed.with_graph
        self._has_graph = followed.module is not None
        graph = followed.module.graph if followed.module else _empty_graph()
        self._placeholders, self._numbers, nodes = runs.parts_of(graph)
        outputs: Any = graph.output_node().args[0]
        self.run = runs.Run(nodes, [*self._placeholders, *self._numbers], outputs, device, arch)
        self._modes = runs.lasting_modes(nodes)
        self.function = followed.with_graph(self._compiled)

    def inputs(self, call: Call) -> Sequence[Any]:
        """What a call would give the run. The bytecode is stopped there, before its side effects."""
        if not self._has_graph:
            return []

        def stop(*args: Any) -> NoReturn:
            raise _Reached(*args)

        try:
            self._with_graph(stop)(**call)
        except _Reached as reached:
            return self._with_numbers(reached.args)
        raise AssertionError("Dynamo's bytecode did not call its graph")

    def returning(self, call: Call, outputs: Sequence[Any]) -> Any:
        """What a call would return, if these were the run's outputs."""
        return self._with_graph(lambda *_: outputs)(**call)

    def _compiled(self, *args: Any) -> list[Any]:
        results = self.run(self._with_numbers(args) if self._numbers else args)
        for node in self._modes:
            runs.evaluate(node, {})
        return results

    def _with_numbers(self, args: Sequence[Any]) -> Sequence[Any]:
        values = dict(zip(self._placeholders, args, strict=True))
        return [*args, *(runs.evaluate(node, values) for node in self._numbers)]


class _Reached(Exception):
    """Holds the arguments of a graph."""


def _empty_graph() -> fx.Graph:
    graph = fx.Graph()
    graph.output(())
    return graph
