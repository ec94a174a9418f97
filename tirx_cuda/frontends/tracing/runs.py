"""A run of the nodes of one of Dynamo's graphs, traced as one function."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tirx_cuda.devices.device import Device
from tirx_cuda.frontends import origin
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.cache import Traces
from tirx_cuda.frontends.tracing.compat import pytree
from tirx_cuda.runtime import gradients

_MODES = re.compile("_(enter|exit)_(autocast|inference_mode)|_set_grad_enabled|_?set_autocast_.*|autocast_.*")
_NAME = "a compiled function"


class Failure(Exception):
    """Holds a node that could not be traced, and its error."""


class Run:
    def __init__(
        self,
        nodes: list[fx.Node],
        inputs: list[fx.Node],
        outputs: list[fx.Node],
        device: Device | None,
        arch: str | None,
    ) -> None:
        self.nodes, self.inputs, self.outputs = nodes, inputs, outputs
        self.traces = Traces(self._evaluate, device, arch)
        # Dynamo's examples say which values have gradients in eager, but lose them in a user's kernel.
        everything = nodes[0].graph.nodes if nodes else ()
        self._has_kernel = any(str(node.target).startswith("tirx_cuda.launch") for node in everything)
        self._results_derived = [self._has_kernel or _is_derived(node) for node in outputs]
        self._inputs_derived = [self._has_kernel or _is_derived(node) for node in inputs]
        examples = [compat.example_of(node) for node in inputs]
        self._are_inputs = [any(compat.example_of(node) is x for x in examples) for node in outputs]
        self._enables_gradients = any(
            node.target is compat.set_grad_enabled and node.args[0] for node in nodes
        )

    def __call__(self, given: Sequence[Any]) -> list[Any]:
        """The outputs' values, from the inputs'. If it raises `Failure` or `TraceError`, nothing has run."""
        trace, tensors = self.traces.find(given)
        gradients.refuse_tangents(tensors)
        results: list[Any] = trace.run(tensors)
        if not (torch.is_grad_enabled() or self._enables_gradients):
            return results
        if not (sources := [x for x in tensors if x.requires_grad]):
            return results
        written = {id(tensors[number]) for number in trace.written}
        if torch.is_grad_enabled():
            return self._without_gradients(given, written, results, sources)
        with torch.set_grad_enabled(not self._has_kernel):
            return self._without_gradients(given, written, results, sources)

    def _without_gradients(
        self, given: Sequence[Any], written: set[int], results: list[Any], sources: list[torch.Tensor]
    ) -> list[Any]:
        """Where eager would give a gradient, asking for ours is an error, and not a silent zero."""
        for value, is_derived in zip(given, self._inputs_derived, strict=True) if written else ():
            for x in pytree.tree_leaves(value) if is_derived else ():
                if id(x) in written:
                    gradients.overwritten(_NAME, x, sources)

        def marked(x: Any, is_derived: bool) -> Any:
            if not isinstance(x, torch.Tensor):
                return pytree.tree_map_only(torch.Tensor, lambda part: marked(part, is_derived), x)
            if not x.requires_grad:
                return gradients.computed(_NAME, x, sources) if is_derived else x
            if not is_derived:
                return x.detach()
            view = x.view_as(x)  # of an input, which must still see any write through it
            if view.grad_fn is not None:
                gradients.block(_NAME, view)
            return view

        kinds = zip(results, self._results_derived, self._are_inputs, strict=True)
        return [x if is_input else marked(x, is_derived) for x, is_derived, is_input in kinds]

    def _evaluate(self, *given: Any) -> list[Any]:
        """What is traced."""
        values = dict(zip(self.inputs, given, strict=True))
        entered: list[fx.Node] = []
        is_grad_enabled = torch.is_grad_enabled()
        for node in self.nodes:
            try:
                with origin.replaying(line_of(node)):
                    values[node] = evaluate(node, values)
            except Exception as error:
                for mode in reversed(entered):
                    values[mode].__exit__(None, None, None)
                compat.set_grad_enabled(is_grad_enabled)
                raise Failure(node, error) from None
            if sets_mode(node):
                entered = [x for x in (*entered, node) if x not in node.args and "_enter_" in name_of(x)]
        return [values[node] for node in self.outputs]


def evaluate(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_function":
        return node.target(*args, **kwargs)  # type: ignore[operator]
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    found = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return found if node.op == "get_attr" else found(*args, **kwargs)


def parts_of(graph: fx.Graph) -> tuple[list[fx.Node], list[fx.Node], list[fx.Node]]:
    """Its inputs; the nodes that read a number which Dynamo passes as a tensor; and its other work."""
    nodes = list(graph.nodes)[:-1]
    numbers = [node for node in nodes if _is_given_number(node)]
    others = [node for node in nodes if node.op != "placeholder" and node not in numbers]
    return [node for node in nodes if node.op == "placeholder"], numbers, others


def lasting_modes(nodes: list[fx.Node]) -> list[fx.Node]:
    """The one effect that may outlast a graph, and that tracing undoes."""
    return [node for node in nodes if node.target is compat.set_grad_enabled][-1:]


def sets_mode(node: fx.Node) -> bool:
    return node.op == "call_function" and bool(_MODES.fullmatch(name_of(node)))


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def line_of(node: fx.Node) -> str:
    return origin.innermost(re.findall(r'File "(.*)", line (\d+)', node.stack_trace or ""))


def _is_given_number(node: fx.Node) -> bool:
    source = node.args[0] if node.op == "call_method" and node.target == "item" else None
    return isinstance(source, fx.Node) and compat.is_number_as_tensor(source)


def _is_derived(node: fx.Node) -> bool:
    """Whether, by the graph's end, autograd holds the history of its value."""
    return any(getattr(x, "grad_fn", None) is not None for x in pytree.tree_leaves(compat.example_of(node)))
