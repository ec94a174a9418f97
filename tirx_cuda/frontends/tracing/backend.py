"""The backend of `torch.compile`. Each run of nodes that we can lower is traced as one function.

A graph starts as one run. Where tracing one fails it is split, and torch runs the node that failed.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tirx_cuda.devices.arrays import NAMES
from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import GraphError, TraceError
from tirx_cuda.frontends.tracing import runs, training
from tirx_cuda.frontends.tracing.compat import pytree
from tirx_cuda.frontends.tracing.runs import Failure, Run
from tirx_cuda.loader.history import GradientError

_OPTIONS = ("device", "arch")


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` are the `device` and `arch` of `tirx_cuda.compile`."""
    options = options or {}
    if mode is not None or not set(options) <= set(_OPTIONS):
        given = "a mode" if mode is not None else ", ".join(sorted(set(options) - set(_OPTIONS)))
        raise GraphError(f"the backend tirx_cuda takes the options {' and '.join(_OPTIONS)}, not {given}")
    device_for(options.get("device") or "cpu", options.get("arch"))
    inference = _Graph(module.graph, options)
    if not training.is_needed(module.graph):
        return inference
    return training.trained(module, examples, functools.partial(_Graph, options=options), inference)


class _Graph:
    def __init__(self, graph: fx.Graph, options: dict[str, Any]) -> None:
        self._module, self._options = graph.owning_module, options
        self._inputs, numbers, others = runs.parts_of(graph)
        self._steps: list[Run | fx.Node] = [*numbers, *self._runs(others)]
        self._modes, self._outputs = runs.lasting_modes(others), graph.output_node().args[0]

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._inputs, args, strict=True))
        steps, number = self._steps, 0
        while number < len(steps):
            step = steps[number]
            if isinstance(step, fx.Node):
                values[step] = runs.evaluate(step, values)
            elif failure := _attempt(step, values):
                steps = self._steps = [*steps[:number], *self._split(step, *failure), *steps[number + 1 :]]
                continue
            number += 1
        for node in self._modes:
            runs.evaluate(node, values)
        return fx.node.map_arg(self._outputs, values.__getitem__)

    def _runs(self, nodes: list[fx.Node]) -> list[Run]:
        inside, name, arch = set(nodes), self._options.get("device"), self._options.get("arch")
        inputs = list({x: None for node in nodes for x in node.all_input_nodes if x not in inside})
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        device = None if name is None else device_for(name, arch)
        return [Run(nodes, inputs, outputs, device, arch)] if nodes else []

    def _split(self, run: Run, failed: fx.Node, error: Exception) -> list[Run | fx.Node]:
        """A mode that one part enters must hold for the next, so torch sets those too."""
        if not runs.sets_mode(failed):
            why = re.sub(r"^.*?:\d+: (cannot compile this call: )?", "", str(error).partition("\n")[0])
            place = runs.line_of(failed)
            warnings.warn(f"tirx_cuda leaves {runs.name_of(failed)} at {place} to torch: {why}", stacklevel=1)
        steps: list[Run | fx.Node] = []
        start = 0
        for number, node in enumerate(run.nodes):
            if node is failed or node.op == "get_attr" or runs.sets_mode(node):
                steps += [*self._runs(run.nodes[start:number]), node]
                start = number + 1
        return [*steps, *self._runs(run.nodes[start:])]


def _attempt(run: Run, values: dict[fx.Node, Any]) -> tuple[fx.Node, Exception] | None:
    """Adds a run's outputs to the values; or runs nothing, and says which node is in the way."""
    try:
        values.update(zip(run.outputs, run([values[node] for node in run.inputs]), strict=True))
    except Failure as failure:  # if the error is the user's, torch will raise it again
        if isinstance(failure.args[1], GradientError):  # which is certain to be raised, and no op's failing
            raise
        return failure.args
    except TraceError as error:
        odd = {node for node in run.inputs if not all(map(_is_usable, pytree.tree_leaves(values[node])))}
        return next((x for x in run.nodes if odd & set(x.all_input_nodes)), run.nodes[0]), error
    return None


def _is_usable(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype in NAMES and value.layout == torch.strided and not value.is_neg()
    return isinstance(value, int | float)
