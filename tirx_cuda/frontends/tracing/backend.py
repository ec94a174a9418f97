"""The backend of `torch.compile`. Each run of nodes that we can lower is traced as one function.

A graph starts as one run. Where tracing one fails it is split, and torch runs the node that failed.
"""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tirx_cuda.devices.arrays import NAMES
from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import GraphError, TraceError
from tirx_cuda.frontends import origin
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.cache import Traces
from tirx_cuda.frontends.tracing.compat import pytree

_OPTIONS = ("device", "arch")
_MODES = re.compile("_(enter|exit)_(autocast|inference_mode)|_set_grad_enabled|_?set_autocast_.*|autocast_.*")
_NO_GRADIENTS = "the backend tirx_cuda is for inference, and has no gradients"


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` are the `device` and `arch` of `tirx_cuda.compile`."""
    options = options or {}
    if mode is not None or not set(options) <= set(_OPTIONS):
        given = "a mode" if mode is not None else ", ".join(sorted(set(options) - set(_OPTIONS)))
        raise GraphError(f"the backend tirx_cuda takes the options {' and '.join(_OPTIONS)}, not {given}")
    device_for(options.get("device") or "cpu", options.get("arch"))
    return _Graph(module, options)


class _Graph:
    def __init__(self, module: fx.GraphModule, options: dict[str, Any]) -> None:
        self._module, self._options = module, options
        nodes = list(module.graph.nodes)
        self._inputs, self._output = [node for node in nodes if node.op == "placeholder"], nodes[-1]
        # Dynamo passes a float that changes as a tensor, and starts by reading it.
        numbers = [node for node in nodes if _is_given_number(node)]
        others = [node for node in nodes[:-1] if node.op != "placeholder" and node not in numbers]
        self._steps: list[_Run | fx.Node] = [*numbers, *self._runs(others)]
        self._last_mode = [node for node in others if node.target is compat.set_grad_enabled][-1:]

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._inputs, args, strict=True))
        steps, number = self._steps, 0
        while number < len(steps):
            step = steps[number]
            if isinstance(step, fx.Node):
                values[step] = _evaluate(self._module, step, values)
            elif failure := step.run(values):
                steps = self._steps = [*steps[:number], *self._split(step, *failure), *steps[number + 1 :]]
                continue
            number += 1
        for node in self._last_mode:  # the one effect that may outlast a graph
            _evaluate(self._module, node, values)
        return fx.node.map_arg(self._output.args[0], values.__getitem__)

    def _runs(self, nodes: list[fx.Node]) -> list[_Run]:
        return [_Run(self._module, nodes, self._options)] if nodes else []

    def _split(self, run: _Run, failed: fx.Node, error: Exception) -> list[_Run | fx.Node]:
        """A mode that one part enters must hold for the next, so torch sets those too."""
        if not _sets_mode(failed):
            why = re.sub(r"^.*?:\d+: (cannot compile this call: )?", "", str(error).partition("\n")[0])
            warnings.warn(
                f"tirx_cuda leaves {_name(failed)} at {_line(failed)} to torch: {why}", stacklevel=1
            )
        steps: list[_Run | fx.Node] = []
        start = 0
        for place, node in enumerate(run.nodes):
            if node is failed or node.op == "get_attr" or _sets_mode(node):
                steps += [*self._runs(run.nodes[start:place]), node]
                start = place + 1
        return [*steps, *self._runs(run.nodes[start:])]


class _Run:
    def __init__(self, module: fx.GraphModule, nodes: list[fx.Node], options: dict[str, Any]) -> None:
        self._module, self.nodes, inside = module, nodes, set(nodes)
        self._inputs = list({x: None for node in nodes for x in node.all_input_nodes if x not in inside})
        self._outputs = [node for node in nodes if not inside.issuperset(node.users)]
        device, arch = options.get("device"), options.get("arch")
        self._traces = Traces(self, None if device is None else device_for(device, arch), arch)

    def run(self, values: dict[fx.Node, Any]) -> tuple[fx.Node, Exception] | None:
        """Adds its outputs to the values; or runs nothing, and says which node is in the way."""
        given = [values[node] for node in self._inputs]
        try:
            trace, tensors = self._traces.find(given, {})
        except _Failure as failure:
            return failure.args
        except TraceError as error:
            odd = {
                node for node in self._inputs if not all(map(_is_usable, pytree.tree_leaves(values[node])))
            }
            return next((x for x in self.nodes if odd & set(x.all_input_nodes)), self.nodes[0]), error
        for node, value in zip(self._outputs, trace.run(tensors), strict=True):
            values[node] = _without_gradient(value, node)
        return None

    def __call__(self, *given: Any) -> list[Any]:
        """What is traced."""
        values = dict(zip(self._inputs, given, strict=True))
        entered: list[fx.Node] = []
        is_grad_enabled = torch.is_grad_enabled()
        for node in self.nodes:
            try:
                with origin.replaying(_line(node)):
                    values[node] = _evaluate(self._module, node, values)
            except Exception as error:  # if the error is the user's, torch will raise it again
                for mode in reversed(entered):
                    values[mode].__exit__(None, None, None)
                compat.set_grad_enabled(is_grad_enabled)
                raise _Failure(node, error) from None
            if _sets_mode(node):
                entered = [x for x in (*entered, node) if x not in node.args and "_enter_" in _name(x)]
        return [values[node] for node in self._outputs]


class _Failure(Exception):
    """Holds a node, and its error."""


def _evaluate(module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_function":
        return node.target(*args, **kwargs)  # type: ignore[operator]
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    found = operator.attrgetter(str(node.target))(module)
    return found if node.op == "get_attr" else found(*args, **kwargs)


def _without_gradient(value: Any, node: fx.Node) -> Any:
    """Where eager's result would have a gradient, asking for ours is an error, and not a silent zero."""
    if not any(getattr(x, "requires_grad", False) for x in pytree.tree_leaves(compat.example_of(node))):
        return value

    def marked(x: torch.Tensor) -> Any:
        if x.requires_grad or not x.is_floating_point() or not torch.is_grad_enabled():
            return x
        return compat.failing_backward(x, _NO_GRADIENTS)

    return pytree.tree_map_only(torch.Tensor, marked, value)


def _is_given_number(node: fx.Node) -> bool:
    source = node.args[0] if node.op == "call_method" and node.target == "item" else None
    return isinstance(source, fx.Node) and compat.is_number_as_tensor(source)


def _is_usable(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype in NAMES and value.layout == torch.strided and not value.is_neg()
    return isinstance(value, int | float)


def _sets_mode(node: fx.Node) -> bool:
    return node.op == "call_function" and bool(_MODES.fullmatch(_name(node)))


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _line(node: fx.Node) -> str:
    places = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    users = [place for place in places if not place[0].startswith(origin.LIBRARIES)] or places
    return ":".join(users[-1]) if users else node.name
