"""One kind of `gemm` call with an epilogue: checked, planned, and ready to run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.devices.device import TORCH_TYPES
from tirx_cuda.devices.executable import Executable
from tirx_cuda.devices.gpu import Gpu
from tirx_cuda.errors import GraphError, InvalidPlan, LaunchError
from tirx_cuda.frontends.epilogues import order
from tirx_cuda.frontends.epilogues.evaluation import Evaluation
from tirx_cuda.frontends.epilogues.precision import Precision
from tirx_cuda.frontends.epilogues.recipe import Recipe, as_number
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph import build, elements
from tirx_cuda.graph.graph import Graph, reachable, structure_of
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS
from tirx_cuda.kernels import checks, launching
from tirx_cuda.kernels.fused import epilogue as kernel
from tirx_cuda.kernels.matmul import api
from tirx_cuda.kernels.matmul.api import Options
from tirx_cuda.kernels.matmul.config import SKINNY_ROWS, GemmConfig
from tirx_cuda.kernels.matmul.product import Product
from tirx_cuda.kernels.parts.matrices import CHUNK
from tirx_cuda.plan.loop import Loop

SCALES = ("scale_a", "scale_b")

_prepared = launching.Shortcuts()


class Call(NamedTuple):
    """The values that change from call to call. An epilogue with a scale's name as a parameter takes it."""

    factors: dict[str, Any]  # a, b and the scales
    operands: dict[str, Any]

    @staticmethod
    def of(recipe: Recipe, a: Any, b: Any, options: Options, operands: dict[str, Any]) -> Call:
        factors = {"a": a, "b": b}
        for name, scale in zip(SCALES, (options.scale_a, options.scale_b), strict=True):
            if scale is not None:
                (operands if name in recipe.defaults else factors)[name] = scale
        return Call(factors, recipe.operands(operands))

    @property
    def values(self) -> list[Any]:
        return [*self.factors.values(), *self.operands.values()]


def multiply(recipe: Recipe, a: Any, b: Any, options: Options, operands: dict[str, Any]) -> Any:
    call = Call.of(recipe, a, b, options, operands)
    values = call.values
    try:
        key: Any = (recipe, *call.factors, *map(_kind, values), *map(_described, options[len(SCALES) :]))
        fused = _prepared.get(key)
    except (RuntimeError, TypeError):  # a sparse tensor or an unhashable value, which it will refuse
        key = fused = None
    if fused is None or not fused.outside.is_unchanged():
        fused = Fused(recipe, call, options)
        if key is not None:
            _prepared[key] = fused
    return fused.run(values, options.out)


class Fused:
    """It keeps no tensor of the call that it was made for. With `is_dry`, those may be meta tensors."""

    def __init__(self, recipe: Recipe, call: Call, options: Options, is_dry: bool = False) -> None:
        with checks.naming("gemm"):
            device, default = _checked(recipe, call, options, is_dry)
            precision = Precision(recipe.compute)
            leaves = [_leaf(value, precision) for value in call.values]
            a, b, *others = (_lazy(x, leaf, device) for x, leaf in zip(call.values, leaves, strict=True))
            accum = a.matmul(b, out_dtype="float32" if a.is_floating_point() else "int32")
            for scale in others[: len(call.factors) - 2]:
                accum = accum.float() * scale.float()
            entered = [
                precision.entering(x) if isinstance(given, torch.Tensor) else x
                for x, given in zip(others[len(call.factors) - 2 :], call.operands.values(), strict=True)
            ]
            evaluation = Evaluation(precision)
            outputs = recipe.outputs(evaluation, accum, dict(zip(call.operands, entered, strict=True)))
            self.outside, self.names, self._pack = evaluation.outside, outputs.names, outputs.pack
            self.shapes = [tuple(x.shape) for x in outputs.values]
            for name in recipe.dtypes.keys() - self.names:
                raise LaunchError(f"the example {name} is neither a parameter nor an output")

            nodes = []
            dtypes, outs = self._each("out_dtype", options.out_dtype), self._each("out", options.out)
            for name, x, wanted, out in zip(self.names, outputs.values, dtypes, outs, strict=True):
                is_usual = x._dtype == recipe.compute and not _is_reduced(x._node)
                own = recipe.dtypes.get(name) or precision.stated(x) or (default if is_usual else x.dtype)
                dtype = _dtype(wanted or getattr(out, "dtype", own))
                if out is not None:
                    checks.output(out, tuple(x.shape), TORCH_TYPES[dtype])
                nodes.append(build.cast(x._node, dtype))
        self.executable, arguments = _planned(nodes, device, options.config)
        self._arguments = [(leaves.index(x) if x in leaves else None, x) for x in arguments]

    def run(self, values: list[Any], out: Any) -> Any:
        arguments = [x.data if at is None else _argument(values[at], x) for at, x in self._arguments]
        if out is None:
            return self._pack(self.executable.run(arguments))
        outs, tensors = self._each("out", out), [x for x in values if isinstance(x, torch.Tensor)]
        into = []
        for given in outs:
            others = [*tensors, *(x for x in outs if x is not None and x is not given)]
            is_plain = given is not None and given.is_contiguous() and given.data_ptr() % CHUNK == 0
            into.append(given.detach().view(-1) if is_plain and not checks.overlaps(given, *others) else None)
        if len({id(x) for x in outs if x is not None}) < sum(x is not None for x in outs):
            raise LaunchError("gemm: out gives one tensor for two outputs")
        results = self.executable.run(arguments, into)
        for given, result, memory in zip(outs, results, into, strict=True):
            if given is not None and memory is None:
                given.detach().copy_(result)
        return self._pack([result if x is None else x for x, result in zip(outs, results, strict=True)])

    def _each(self, keyword: str, given: Any) -> list[Any]:
        """An option's value for each output."""
        if not isinstance(given, Mapping):
            if keyword == "out" and given is not None and len(self.names) > 1:
                raise LaunchError(f"out must be a dict, since the outputs are {', '.join(self.names)}")
            return [given] * len(self.names)
        for name in given.keys() - self.names:
            raise LaunchError(f"{keyword} names {name!r}, but the outputs are {', '.join(self.names)}")
        return [given.get(name) for name in self.names]


class _Device(Gpu):
    """Multiplies as `gemm` was asked to."""

    def __init__(self, arch: Arch, number: int | None, options: Options) -> None:
        super().__init__(arch, number)
        self._multiply = functools.partial(kernel.multiply, tf32=options.tf32, config=options.config)

    def matmul(self, a: torch.Tensor, b: torch.Tensor, loop: Loop, args: Sequence[Any]) -> None:
        self._multiply(a, b, loop, self.arch, *args)


def _checked(recipe: Recipe, call: Call, options: Options, is_dry: bool) -> tuple[_Device, torch.dtype]:
    """The device, and the dtype of an output that has no other."""
    (a, b, *_), out = call.factors.values(), options.out
    tensors = {
        **{name: x for name, x in call.factors.items() if name not in SCALES or as_number(x) is None},
        **{f"{name}=": x for name, x in call.operands.items() if x is not None and as_number(x) is None},
        **({f"out[{name!r}]": x for name, x in out.items()} if isinstance(out, Mapping) else {}),
        **({} if isinstance(out, Mapping | None) else {"out": out}),
    }
    real = {name: x for name, x in tensors.items() if not (is_dry and getattr(x, "is_meta", False))}
    real = real or {"a": torch.empty(0)}
    arch = checks.target(real, None, options.arch, oldest="sm_80")
    shape, default = api.as_matrices(a, b)[0], api.result_dtype(a, b, recipe.compute != "int32", None)
    if recipe.compute == "int32" and (a.dtype != torch.int8 or len(call.factors) > 2):
        raise LaunchError("an epilogue that computes in int32 needs int8 inputs, and no scales")
    for name in call.factors.keys() & SCALES:
        api.broadcast_scale(name, call.factors[name], shape, shape)
    if max(*a.shape, *b.shape) > checks.MAX_EXTENT:
        raise LaunchError(f"each of M, N, K and the batch must be at most {checks.MAX_EXTENT}")
    corner = torch.empty((1, 1), dtype=a.dtype)
    api.check_config(options.config, Product.of(corner, corner, (1, 1), [], options.tf32, arch).problem())
    place = next(iter(real.values())).device
    return _Device(arch, place.index if place.type == "cuda" else None, options), default


def _planned(
    outputs: list[Node], device: _Device, config: GemmConfig | None
) -> tuple[Executable, list[Node]]:
    """With partial reductions, unless K is best split, or the planner cannot keep them in the GEMM."""

    def attempt(nodes: list[Node]) -> tuple[Executable, list[Node]]:
        structure, arguments = structure_of(nodes)
        return Executable(Graph.of(structure, arguments), device, fuse=True), arguments

    outputs = order.with_permutations_last(outputs)
    rows = next((node.shape[1] for node in reachable(outputs) if node.op == "matmul"), 0)
    if config.splits == 1 if config else rows > SKINNY_ROWS:
        with contextlib.suppress(InvalidPlan):
            return attempt(order.with_partials(outputs))
    return attempt(outputs)


def _leaf(value: Any, precision: Precision) -> Node | None:
    """Stands for a number, or for all the memory that a tensor spans."""
    if not isinstance(value, torch.Tensor):
        return None if value is None else build.scalar(None, precision.number_dtype(as_number(value)))
    layout = Layout(tuple(value.shape), value.stride())
    shape = layout.shape if layout.is_dense else (layout.reach[1] + 1,)
    return build.source(shape, _dtype(value.dtype), None, value.data_ptr() % CHUNK == 0)


def _lazy(value: Any, leaf: Node | None, device: _Device) -> Any:
    if leaf is None:
        return None
    layout = Layout(tuple(value.shape), value.stride()) if leaf.op == "input" else Layout((), ())
    return Tensor._of(Storage(leaf, device, leaf.op == "input"), None if layout.is_dense else layout)


def _argument(value: Any, leaf: Node) -> Any:
    if leaf.op == "scalar":
        return elements.number(as_number(value), leaf.dtype)
    return value.detach().as_strided((leaf.size,), (1,))


def _is_reduced(node: Node) -> bool:
    """Whether it comes of a reduction, and has not been broadcast since."""
    nodes = reachable([node], lambda x: x.size != node.size)
    return any(OPS[x.op].kind == "reduce" and x.size == node.size for x in nodes)


def _dtype(dtype: Any) -> str:
    try:
        return dtype_name(dtype)
    except GraphError as error:
        raise LaunchError(str(error)) from None


def _kind(value: Any) -> Any:
    """What a plan depends on. A number's value is no part of that."""
    if isinstance(value, torch.Tensor):
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.data_ptr() % CHUNK,
            value.is_neg(),
        )
    return type(value)


def _described(option: Any) -> Any:
    if isinstance(option, dict):
        return tuple((name, _described(part)) for name, part in option.items())
    return _kind(option) if isinstance(option, torch.Tensor) else option
