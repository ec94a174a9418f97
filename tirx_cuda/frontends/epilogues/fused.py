"""One kind of `gemm` call with an epilogue: planned, and ready to run."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.compiler import includes
from tirx_cuda.devices.device import TORCH_TYPES
from tirx_cuda.devices.executable import Executable
from tirx_cuda.devices.gpu import Gpu
from tirx_cuda.errors import InvalidPlan, LaunchError
from tirx_cuda.frontends.epilogues import order
from tirx_cuda.frontends.epilogues.call import (
    Call,
    argument_for,
    checked,
    element_type,
    key_of,
    lazy,
    leaf_of,
)
from tirx_cuda.frontends.epilogues.evaluation import Evaluation
from tirx_cuda.frontends.epilogues.precision import Precision
from tirx_cuda.frontends.epilogues.recipe import Outputs, Recipe
from tirx_cuda.frontends.tensor.data import is_aligned
from tirx_cuda.graph import build
from tirx_cuda.graph.graph import Graph, reachable, structure_of
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS
from tirx_cuda.kernels import checks, launches
from tirx_cuda.kernels.matmul.api import Options
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.plan.prologues import FOLDS
from tirx_cuda.runtime import gradients

_FEW_ROWS = 64
_NAME = "gemm with an epilogue"  # which has no gradient, as `gemm` alone has


def multiply(recipe: Recipe, a: Any, b: Any, options: Options, operands: dict[str, Any]) -> Any:
    includes.notice_changes()
    call = Call.of(recipe, a, b, options, operands)
    try:
        key = key_of(recipe, call, options)
        fused = launches.remembered.get(key)
    except (RuntimeError, TypeError):  # a sparse tensor or an unhashable value, which it will refuse
        key = fused = None
    if fused is None or not fused.outside.is_unchanged():
        fused = Fused(recipe, call, options)
        if key is not None:
            launches.remember(key, fused)
    return fused.run(call.values, options.out)


class Fused:
    """It keeps no tensor of the call that it was made for. With `is_dry`, those may be meta tensors."""

    def __init__(self, recipe: Recipe, call: Call, options: Options, is_dry: bool = False) -> None:
        with checks.naming("gemm"):
            arch, number, default = checked(recipe, call, options, is_dry)
            device, precision = _Device(arch, number, options), Precision(recipe.compute)
            leaves = [leaf_of(value, precision) for value in call.values]
            evaluation = Evaluation(precision)
            outputs = _evaluated(recipe, evaluation, call, leaves, device)
            if (alike := _integers_as_floats(leaves, outputs)) != leaves:
                leaves, outputs = alike, _evaluated(recipe, evaluation, call, alike, device)
            self.outside, self.names, self._pack = evaluation.outside, outputs.names, outputs.pack
            self.shapes = [tuple(x.shape) for x in outputs.values]
            if unknown := recipe.dtypes.keys() - self.names:
                raise LaunchError(f"the example {min(unknown)} is neither a parameter nor an output")

            nodes = []
            dtypes, outs = self._each("out_dtype", options.out_dtype), self._each("out", options.out)
            for name, x, wanted, out in zip(self.names, outputs.values, dtypes, outs, strict=True):
                is_usual = x._dtype == recipe.compute and not _is_reduced(x._node)
                own = recipe.dtypes.get(name) or precision.stated(x) or (default if is_usual else x.dtype)
                dtype = element_type(getattr(out, "dtype", own) if wanted is None else wanted)
                if out is not None:
                    checks.output(out, tuple(x.shape), TORCH_TYPES[dtype])
                nodes.append(build.cast(x._node, dtype))
        self.executable, arguments = _planned(nodes, device, options.config)
        self._arguments = [(leaves.index(x) if x in leaves else None, x) for x in arguments]

    def run(self, values: list[Any], out: Any) -> Any:
        arguments = [x.data if at is None else argument_for(values[at], x) for at, x in self._arguments]
        if out is None:
            results = self._shaped(self.executable.run(arguments))
            return self._pack([gradients.finished(_NAME, x, None, values) for x in results])
        outs, tensors = self._each("out", out), [x for x in values if isinstance(x, torch.Tensor)]
        given_outs = [x for x in outs if x is not None]
        if len(set(map(id, given_outs))) < len(given_outs):
            raise LaunchError("gemm: out gives one tensor for two outputs")
        into = [_direct(x, [*tensors, *(other for other in given_outs if other is not x)]) for x in outs]
        results = self._shaped(self.executable.run(arguments, () if self.executable.can_fail else into))
        for given, result, memory in zip(outs, results, into, strict=True):
            if given is not None and (memory is None or self.executable.can_fail):
                given.detach().copy_(result)
        return self._pack(
            [gradients.finished(_NAME, *pair, values) for pair in zip(results, outs, strict=True)]
        )

    def _shaped(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [memory.view(shape) for memory, shape in zip(outputs, self.executable.shapes, strict=True)]

    def _each(self, keyword: str, given: Any) -> list[Any]:
        """An option's value for each output."""
        if not isinstance(given, Mapping):
            if keyword == "out" and given is not None and len(self.names) > 1:
                raise LaunchError(f"out must be a dict, since the outputs are {', '.join(self.names)}")
            return [given] * len(self.names)
        if unknown := [name for name in given if name not in self.names]:
            raise LaunchError(f"{keyword} names {unknown[0]!r}, but the outputs are {', '.join(self.names)}")
        return [given.get(name) for name in self.names]


class _Device(Gpu):
    """Multiplies as `gemm` was asked to."""

    def __init__(self, arch: Arch, number: int | None, options: Options) -> None:
        super().__init__(arch, number)
        self.has_any_arch = options.arch is None and number is None
        self.tf32, self.gemm_config = options.tf32, options.config


def _evaluated(
    recipe: Recipe, evaluation: Evaluation, call: Call, leaves: list[Node | None], device: _Device
) -> Outputs:
    """The epilogue on the product, with a leaf in the place of each of the call's values."""
    values = [lazy(x, leaf, device) for x, leaf in zip(call.values, leaves, strict=True)]
    (a, b, *scales), rest = values[: len(call.factors)], values[len(call.factors) :]
    accum = a._scaled_product(b, *scales)
    operands = {
        name: evaluation.precision.entering(x) if isinstance(given, torch.Tensor) else x
        for (name, given), x in zip(call.operands.items(), rest, strict=True)
    }
    return recipe.outputs(evaluation, accum, operands)


def _integers_as_floats(leaves: list[Node | None], outputs: Outputs) -> list[Node | None]:
    """A number that is only ever converted to float32 comes as one, so that 1 and 0.5 have one kernel."""
    roots = [x._node for x in outputs.values]
    exact = {
        x for node in reachable(roots) if (node.op, node.dtype) != ("cast", "float32") for x in node.inputs
    }
    exact.update(roots)
    return [
        build.scalar(None, "float32")
        if x and (x.op, x.dtype) == ("scalar", "int64") and x not in exact
        else x
        for x in leaves
    ]


def _direct(out: torch.Tensor | None, others: list[torch.Tensor]) -> torch.Tensor | None:
    """Its memory, if a kernel can store to that with no copy."""
    if out is None or not out.is_contiguous() or not is_aligned(out) or checks.overlaps(out, *others):
        return None
    return out.detach().view(-1)


def _planned(
    outputs: list[Node], device: _Device, config: GemmConfig | None
) -> tuple[Executable, list[Node]]:
    """With partial reductions, unless K is best split, or the planner cannot keep them in the GEMM."""

    def attempt(nodes: list[Node]) -> tuple[Executable, list[Node]]:
        structure, arguments = structure_of(nodes)
        return Executable(Graph.of(structure, arguments), device, fuse=True), arguments

    outputs = order.with_permutations_last(outputs)
    nodes = reachable(outputs)
    rows = next((node.shape[1] for node in nodes if node.op == "matmul"), 0)
    may_fold = any(OPS[node.op].kind == "reduce" and node.inputs[0].shape[-1] in FOLDS for node in nodes)
    if may_fold and len((folded := attempt(outputs))[0].plan.schedule.work_items) == 1:
        return folded
    if (config.splits == 1 or config.template != "mma") if config else rows > _FEW_ROWS:
        with contextlib.suppress(InvalidPlan):
            return attempt(order.with_partials(outputs))
    return attempt(outputs)


def _is_reduced(node: Node) -> bool:
    """Whether it comes of a reduction, and has not been broadcast since."""
    nodes = reachable([node], lambda x: x.size != node.size)
    return any(OPS[x.op].kind == "reduce" and x.size == node.size for x in nodes)
