"""Calling an intrinsic on tensors. On torch's it is a custom op, so that tracers and autograd see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tirx_cuda.devices.device import TORCH_TYPES
from tirx_cuda.errors import OperandError
from tirx_cuda.frontends.tensor import intrinsics as lazily
from tirx_cuda.frontends.tensor.application import Application
from tirx_cuda.frontends.tensor.tensor import Tensor, realize
from tirx_cuda.loader import history
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.table import restore
from tirx_cuda.runtime import gradients
from tirx_cuda.runtime.custom_op import in_order

_KINDS: dict[str, Any] = {"t": torch.Tensor, "s": str, "n": (int, float)}


def apply(intrinsic: Intrinsic, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What calling an intrinsic does if it is given a tensor."""
    values = (*args, *kwargs.values())
    if any(isinstance(value, Tensor) for value in values):
        results = lazily.apply(intrinsic, args, kwargs)
    else:
        if not torch.compiler.is_compiling():
            history.refuse_tangents(values)
        kinds = "".join([_kind_of(intrinsic, value) for value in values])
        groups = [[x for x, its in zip(values, kinds, strict=True) if its == kind] for kind in _KINDS]
        results = torch.ops.tirx_cuda.intrinsic(intrinsic._codegen.op, list(kwargs), kinds, *groups)
    count = len(results) - len(intrinsic._written)
    for (place, name), value in zip(intrinsic._written, results[count:], strict=True):
        (args[place] if place < len(args) else kwargs[name]).copy_(value)
    return tuple(results[:count]) if count > 1 else results[0] if count else None


def _kind_of(intrinsic: Intrinsic, value: Any) -> str:
    for kind, types in _KINDS.items():
        if isinstance(value, types):
            return kind
    raise OperandError(
        f"{intrinsic.name}: takes torch tensors or lazy ones, with Python's numbers and strings, "
        f"not a {type(value).__name__}"
    )


def _call(
    name: str, keywords: Sequence[str], kinds: str, *groups: Sequence[Any]
) -> tuple[Intrinsic, Any, Any]:
    """The intrinsic, its arguments and its keywords, from those of the custom op."""
    values, count = in_order(kinds, dict(zip(_KINDS, groups, strict=True))), len(kinds) - len(keywords)
    return restore(name, "cuda", __name__), values[:count], dict(zip(keywords, values[count:], strict=True))


def lowering(*arguments: Any) -> list[Tensor]:
    """Takes the op's arguments, with lazy tensors."""
    return lazily.apply(*_call(*arguments))


def _real(
    name: str, keywords: list[str], kinds: str, tensors: list[torch.Tensor], *rest: Any
) -> list[torch.Tensor]:
    device = next((str(x.device) for x in tensors if x.is_cuda), "emulator")
    results = lowering(name, keywords, kinds, [Tensor(x.detach(), device) for x in tensors], *rest)
    realize(*results)
    return [result.torch() for result in results]


def _fake(
    name: str, keywords: list[str], kinds: str, tensors: list[torch.Tensor], words: Any, numbers: Any
) -> list[torch.Tensor]:
    """Sizes and floats may be symbolic, and the results' dtypes depend on neither."""
    known = [
        1.0 if isinstance(x, torch.SymFloat) else int(x) if isinstance(x, torch.SymInt) else x
        for x in numbers
    ]
    call, operands = Application.of(*_call(name, keywords, kinds, tensors, words, known))
    pairs = zip(operands, call.slots, strict=True)
    shape = torch.broadcast_shapes(*(slot.leading(x.shape) for x, slot in pairs if torch.is_tensor(x)))  # type: ignore[no-untyped-call]
    like = next((x for x in tensors if x.is_cuda), tensors[0])
    return [like.new_empty((*shape, *r.axes), dtype=TORCH_TYPES[r.tensor_dtype]) for r in call.results]


def _setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    name, keywords, kinds, tensors, *rest = inputs
    gradients.describe(ctx, inputs, output)
    ctx.codegen, ctx.call = restore(name, "cuda", __name__)._codegen, (name, keywords, kinds, rest)
    if ctx.codegen.backward:
        ctx.save_for_backward(*tensors)
        ctx.function = ctx.codegen.backward


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    codegen, (name, keywords, kinds, rest) = ctx.codegen, ctx.call
    if not hasattr(ctx, "function"):
        return gradients.missing(codegen.name, ctx, next(x for x in grads if x is not None))
    tensors = [x.view_as(x) for x in ctx.saved_tensors]  # one tensor may be several operands
    intrinsic, args, kwargs = _call(name, keywords, kinds, tensors, *rest)
    signature, operands = codegen.signature, Application.of(intrinsic, args, kwargs)[1]
    values = signature.order(tuple(args), kwargs)
    takes_all = not signature.is_typed or len(signature.backward_parameters(ctx.function)) == len(values)
    returned = ctx.function(*grads, *(values if takes_all else operands))
    found = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(found) not in (len(operands), len(values)):
        raise history.GradientError(
            f"{codegen.name}: its backward must return a gradient or None for each of its {len(operands)} "
            f"operands, but returned {len(found)}"
        )
    given = dict(zip(map(id, operands if len(found) == len(operands) else values), found, strict=True))
    pairs = zip(tensors, ctx.inputs[3], strict=True)
    own = [
        gradients.fitted(given[id(x)], x) if wanted and given[id(x)] is not None else None
        for x, wanted in pairs
    ]
    return *ctx.inputs[:3], own, *ctx.inputs[4:]


gradients.define(
    "intrinsic(str name, str[] keywords, str kinds, Tensor[] tensors, str[] words, Scalar[] numbers) "
    "-> Tensor[]",
    _real,
    _fake,
    gradients.Derivative(_setup, _backward),
)
