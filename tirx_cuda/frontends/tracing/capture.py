"""A function as Dynamo follows it: a graph, guards on all that it read, and bytecode for its side effects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NoReturn, TypedDict

import torch
from torch import fx

from tirx_cuda.devices.device import Device
from tirx_cuda.frontends import origin
from tirx_cuda.frontends.tracing import compat, runs, training
from tirx_cuda.frontends.tracing.compat import pytree
from tirx_cuda.frontends.tracing.explanations import explaining
from tirx_cuda.frontends.tracing.varying import formulas_of

Purpose = Literal["call", "plan", "export"]  # only a call is ever trained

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
    """It serves any call for which it `holds`."""

    def __init__(
        self,
        call: Call,
        device: Device | None,
        arch: str | None,
        history: Any = None,
        purpose: Purpose = "call",
    ) -> None:
        """With the `history` of earlier captures, what has changed since is symbolic."""
        given = pytree.tree_leaves((call["args"], call["kwargs"]))
        is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in given)
        memory = device.memory.type if device else "cuda" if is_on_gpu else "cpu"
        compiler = functools.partial(runs.Whole, device=device, arch=arch)
        self._whole, self._has_graph, self.serves_calls = compiler(_empty_graph()), False, True
        compiled: Callable[..., Any] = self._whole

        def backend(module: fx.GraphModule, examples: Sequence[Any]) -> None:
            nonlocal compiled
            compiled = self._whole = compiler(module.graph)
            self._has_graph, trains = True, training.is_needed(module.graph)
            if trains and purpose == "call":
                compiled = training.trained(module, examples, compiler, self._whole)
            self.serves_calls = purpose == "call" or not trains

        token = _capturing.set(True)
        try:
            with origin.replaying(origin.user_line()), explaining():
                self.holds, self._with_graph = compat.follow(
                    call, memory, history, backend, purpose == "export"
                )
        finally:
            _capturing.reset(token)
        self.run, self.function = self._whole.run, self._with_graph(compiled)
        self.is_symbolic = any(formulas_of(compat.example_of(node)) for node in self.run.inputs)

    def inputs(self, call: Call) -> Sequence[Any]:
        """What a call would give the run. The bytecode is stopped there, before its side effects."""
        if not self._has_graph:
            return []

        def stop(*args: Any) -> NoReturn:
            raise _Reached(*args)

        try:
            self._with_graph(stop)(**call)
        except _Reached as reached:
            return self._whole.inputs(reached.args)
        raise AssertionError("Dynamo's bytecode did not call its graph")

    def returning(self, call: Call, outputs: list[Any]) -> Any:
        """What a call would return, if these were the run's outputs."""
        return self._with_graph(lambda *_: self._whole.returned(outputs))(**call)


class _Reached(Exception):
    """Holds the arguments of a graph."""


def _empty_graph() -> fx.Graph:
    graph = fx.Graph()
    graph.output(())
    return graph
