"""The gradients of the library's functions and of our torch ops. `loader/history.py` is for what has none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tirx_cuda.loader import history
from tirx_cuda.runtime.custom_op import library


class Derivative(NamedTuple):
    """As `torch.library.register_autograd` takes them."""

    setup: Callable[..., None]
    backward: Callable[..., tuple[Any, ...]]


derivatives: dict[str, Derivative | None] = {}  # of the library's functions, for a direct call


def finished(name: str, result: Tensor, out: Tensor | None, inputs: Sequence[Any]) -> Tensor:
    """What a function of the library returns, once it has filled `result`: new memory, or else `out`."""
    if out is None:
        if (
            (sources := history.tracked(inputs))
            and (derivative := derivatives.get(name))
            and history.can_have_history(result)
        ):
            return _Derived.apply((derivative, result), *inputs)  # type: ignore[no-any-return,no-untyped-call]
        return history.computed(name, result, sources)
    history.increment_versions((out,))
    history.overwritten(name, out, history.tracked(inputs))
    return out


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    derivative: Derivative | None = None,
) -> None:
    """A custom op. Without a `derivative` it has no gradient."""
    name = library.define(schema)  # type: ignore[no-untyped-call]
    library.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"tirx_cuda::{name}", fake, lib=library)
    setup, backward = derivative or (describe, functools.partial(missing, name))
    torch.library.register_autograd(f"tirx_cuda::{name}", backward, setup_context=setup, lib=library)


def describe(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    """Notes what `missing` needs of an op's inputs, and keeps none of them."""

    def described(x: Any) -> Any:
        if isinstance(x, list) and all(isinstance(part, Tensor) for part in x):
            return list(map(described, x))
        return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) and x.requires_grad else None

    ctx.inputs = list(map(described, inputs))


def missing(name: str, ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """A backward pass that can be traced, and raises only when it is run."""
    gradient = gradient[0] if isinstance(gradient, list) else gradient

    def of(x: Any) -> Any:
        return (
            list(map(of, x))
            if isinstance(x, list)
            else x and torch.ops.tirx_cuda.no_gradient(name, gradient, *x)
        )

    return tuple(map(of, ctx.inputs))


def traced_writes(targets: Sequence[Tensor], args: Sequence[Any]) -> None:
    """`history.written`, in a form that Dynamo can trace."""
    sources = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
    for target in targets if sources and torch.is_grad_enabled() else ():
        if target.is_floating_point() and not (target.requires_grad and target.is_leaf):
            target.copy_(torch.ops.tirx_cuda.launch_result(target, sources))


def fitted(gradient: Tensor, operand: Tensor) -> Tensor:
    """An operand may have been broadcast and widened."""
    return gradient.sum_to_size(operand.shape).to(operand)


class _Derived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, held: tuple[Derivative, Tensor], *inputs: Any) -> Tensor:
        ctx.derivative, result = held
        ctx.derivative.setup(ctx, inputs, result)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *ctx.derivative.backward(ctx, *gradients)


define(
    "no_gradient(str name, Tensor gradient, SymInt[] shape, ScalarType dtype, Device device) -> Tensor",
    history.refuse,
    lambda name, gradient, shape, dtype, device: gradient.new_empty(shape, dtype=dtype, device=device),
)
define(
    "launch_result(Tensor target, Tensor[] sources) -> Tensor",
    lambda target, _: target.clone(),
    lambda target, _: torch.empty_like(target),
    Derivative(describe, functools.partial(missing, "a kernel of your own")),
)
