"""The arguments of a `gemm` call with an epilogue: their checks, and what stands for them in a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.devices.device import Device
from tirx_cuda.errors import GraphError, LaunchError
from tirx_cuda.frontends.epilogues.precision import Precision
from tirx_cuda.frontends.epilogues.recipe import Recipe
from tirx_cuda.frontends.tensor import data
from tirx_cuda.frontends.tensor.arguments import as_number
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph import build, elements
from tirx_cuda.graph.node import Node
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.matmul import api
from tirx_cuda.kernels.matmul.api import Options
from tirx_cuda.kernels.matmul.config import Problem
from tirx_cuda.kernels.matmul.product import check_config, kind_of

SCALES = ("scale_a", "scale_b")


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


def checked(
    recipe: Recipe, call: Call, options: Options, is_dry: bool
) -> tuple[Arch, int | None, torch.dtype]:
    """The target, the GPU's number, and the dtype of an output that has no other."""
    a, b, tensors = call.factors["a"], call.factors["b"], _tensors(call, options.out)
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
    check_config(options.config, Problem(1, 1, 1, 1, kind_of(a.dtype, options.tf32, arch), arch, ()))
    place = next(iter(real.values())).device
    return arch, place.index if place.type == "cuda" else None, default


def _tensors(call: Call, out: Any) -> dict[str, Any]:
    """The arguments that must be tensors, by the names that an error gives them."""
    found = {name: x for name, x in call.factors.items() if name not in SCALES or as_number(x) is None}
    found |= {f"{name}=": x for name, x in call.operands.items() if x is not None and as_number(x) is None}
    if isinstance(out, Mapping):
        return found | {f"out[{name!r}]": x for name, x in out.items()}
    return found if out is None else found | {"out": out}


def leaf_of(value: Any, precision: Precision) -> Node | None:
    """Stands for a number, or for all the memory that a tensor spans."""
    if not isinstance(value, torch.Tensor):
        return None if value is None else build.scalar(None, precision.number_dtype(as_number(value)))
    element_type(value.dtype)  # refuses what a graph cannot hold
    return data.input_of(value, holds_data=False)


def lazy(value: Any, leaf: Node | None, device: Device) -> Any:
    if leaf is None:
        return None
    if leaf.op == "scalar":
        return Tensor._of(Storage(leaf, device))
    return Tensor._of(Storage(leaf, device, is_bound=True), data.layout_over_input(value))


def argument_for(value: Any, leaf: Node) -> Any:
    if leaf.op == "scalar":
        number = as_number(value)
        low, high = elements.limits("int64")
        if isinstance(number, int) and not low <= number <= high:
            raise LaunchError(f"gemm: an integer operand is too large; it must be from {low} to {high}")
        return elements.number(number, leaf.dtype)
    return data.flat(value, leaf.size)


def key_of(recipe: Recipe, call: Call, options: Options) -> Any:
    return recipe, *call.factors, *map(_kind, call.values), *map(_described, options[len(SCALES) :])


def element_type(dtype: Any) -> str:
    try:
        return dtype_name(dtype)
    except GraphError as error:
        raise LaunchError(str(error)) from None


def _kind(value: Any) -> Any:
    """What a plan depends on. A number's value is no part of that."""
    return data.signature(value) if isinstance(value, torch.Tensor) else type(value)


def _described(option: Any) -> Any:
    if isinstance(option, dict):
        return tuple((name, _described(part)) for name, part in option.items())
    return _kind(option) if isinstance(option, torch.Tensor) else option
