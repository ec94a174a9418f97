"""A run of the nodes of one of Dynamo's graphs, traced as one function."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

from tirx_cuda.devices.device import Device
from tirx_cuda.frontends import origin
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.cache import Traces
from tirx_cuda.frontends.tracing.compat import pytree
from tirx_cuda.frontends.tracing.varying import SYMBOLIC
from tirx_cuda.loader import history

_MODES = re.compile("_(enter|exit)_(autocast|inference_mode)|_set_grad_enabled|_?set_autocast_.*|autocast_.*")

_reason = ContextVar(
    "tirx_cuda_reason", default="it calls a kernel of your own"
)  # why a run has no gradients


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
        examples = [compat.example_of(node) for node in inputs]
        self.traces = Traces(self._evaluate, examples, device, arch)
        # Dynamo's examples say which values have gradients in eager, but lose them in a user's kernel.
        self._has_kernel = bool(nodes) and has_kernel(nodes[0].graph)
        self._results_derived = [self._has_kernel or is_derived(node) for node in outputs]
        self._inputs_derived = [self._has_kernel or is_derived(node) for node in inputs]
        self._are_inputs = [any(compat.example_of(node) is x for x in examples) for node in outputs]
        self._enables_gradients = any(
            node.target is compat.set_grad_enabled and node.args[0] for node in nodes
        )

    def __call__(self, given: Sequence[Any]) -> list[Any]:
        """The outputs' values, from the inputs'. If it raises `Failure` or `TraceError`, nothing has run."""
        trace, tensors, values = self.traces.find(given)
        history.refuse_tangents(tensors)
        results: list[Any] = trace.run(tensors, values)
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
        name = f"a compiled function ({_reason.get()})"
        for value, derives in zip(given, self._inputs_derived, strict=True) if written else ():
            for x in pytree.tree_leaves(value) if derives else ():
                if id(x) in written:
                    history.overwritten(name, x, sources)

        def marked(x: Any, derives: bool) -> Any:
            if not isinstance(x, torch.Tensor):
                return pytree.tree_map_only(torch.Tensor, lambda part: marked(part, derives), x)
            if not x.requires_grad:
                return history.computed(name, x, sources) if derives else x
            if not derives:
                return x.detach()
            view = x.view_as(x)  # of an input, which must still see any write through it
            if view.grad_fn is not None:
                history.block(name, view)
            return view

        kinds = zip(results, self._results_derived, self._are_inputs, strict=True)
        return [x if is_input else marked(x, derives) for x, derives, is_input in kinds]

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


class Whole:
    """All of a graph as one run, which compiles or is refused."""

    def __init__(self, graph: fx.Graph, device: Device | None, arch: str | None) -> None:
        self._placeholders, self._numbers, nodes = parts_of(graph)
        returned: Any = graph.output_node().args[0]
        self._returned = returned
        outputs = graph.output_node().all_input_nodes
        self.run = Run(nodes, [*self._placeholders, *self._numbers], outputs, device, arch)
        self._modes, self._is_plain = lasting_modes(nodes), list(returned) == outputs

    def __call__(self, *args: Any) -> Any:
        results = self.run(self.inputs(args))
        for node in self._modes:
            evaluate(node, {})
        return self.returned(results)

    def inputs(self, args: Sequence[Any]) -> Sequence[Any]:
        """The run's, from the graph's."""
        if not self._numbers:
            return args
        values = dict(zip(self._placeholders, args, strict=True))
        for node in self._numbers:
            values[node] = evaluate(node, values)
        return list(values.values())

    def returned(self, results: list[Any]) -> Any:
        """The graph's outputs, from the run's."""
        if self._is_plain:
            return results
        return fx.node.map_arg(self._returned, dict(zip(self.run.outputs, results, strict=True)).__getitem__)


@contextlib.contextmanager
def without_gradients(reason: str) -> Iterator[None]:
    """A backward pass that reaches what is run inside it gives this reason."""
    token = _reason.set(reason)
    try:
        yield
    finally:
        _reason.reset(token)


def has_kernel(graph: fx.Graph) -> bool:
    return any(str(node.target).startswith("tirx_cuda.launch") for node in graph.nodes)


def evaluate(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_function":
        return node.target(*args, **kwargs)  # type: ignore[operator]
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    found = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return found if node.op == "get_attr" else found(*args, **kwargs)


def parts_of(graph: fx.Graph) -> tuple[list[fx.Node], list[fx.Node], list[fx.Node]]:
    """Its inputs; the nodes that only compute numbers from those, as Python will; and its other work."""
    nodes = list(graph.nodes)[:-1]
    numbers: dict[fx.Node, None] = {}
    for node in nodes:
        is_number = node.op != "placeholder" and isinstance(compat.example_of(node), SYMBOLIC)
        if _is_given_number(node) or (
            is_number
            and all(x in numbers or x.op == "placeholder" for x in node.all_input_nodes)
            and not _reads_values(node)
        ):
            numbers[node] = None
    others = [node for node in nodes if node.op != "placeholder" and node not in numbers]
    return [node for node in nodes if node.op == "placeholder"], list(numbers), others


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
    """Dynamo passes a float that changes as a tensor. Only of such a tensor does it know the value."""
    is_item = (
        node.op == "call_method" and node.target == "item" and node.all_input_nodes[0].op == "placeholder"
    )
    example = compat.example_of(node)
    return is_item and isinstance(example, torch.SymFloat) and compat.hint_of(example) is not None


def _reads_values(node: fx.Node) -> bool:
    """Or the sizes of a tensor, which an op before it may have changed."""
    return any(isinstance(compat.example_of(x), torch.Tensor) for x in node.all_input_nodes)


def is_derived(node: fx.Node) -> bool:
    """Whether, by the graph's end, autograd holds the history of its value."""
    return any(getattr(x, "grad_fn", None) is not None for x in pytree.tree_leaves(compat.example_of(node)))
