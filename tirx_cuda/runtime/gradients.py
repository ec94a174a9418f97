"""What autograd is told of our results and writes. Where they have no gradients, a backward pass raises.

Each result depends on its sources in autograd's graph. Otherwise `w + f(w)` would lose a term in silence.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tirx_cuda.errors import Error
from tirx_cuda.runtime.custom_op import library

increment_versions = torch._C._increment_version  # of a sequence; its public wrapper costs twice as much


class GradientError(Error, RuntimeError):
    """A gradient was asked of a result that has none."""


class Derivative(NamedTuple):
    """As `torch.library.register_autograd` takes them."""

    setup: Callable[..., None]
    backward: Callable[..., tuple[Any, ...]]


derivatives: dict[str, Derivative | None] = {}  # of the library's functions, for a direct call


def refuse_tangents(values: Sequence[Any]) -> None:
    """Forward mode has no later pass in which to raise."""
    for x in values if forward_ad._current_level >= 0 else ():
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:  # type: ignore[no-untyped-call]
            raise GradientError("a tensor has a tangent, but tirx-cuda has no gradients in forward mode")


def tracked(values: Sequence[Any]) -> list[Tensor]:
    """Those of the values that autograd is following."""
    refuse_tangents(values)
    if not torch.is_grad_enabled():
        return []
    return [x for x in values if isinstance(x, Tensor) and x.requires_grad]


def computed(name: str, result: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """`result`, which the function called `name` has made from the `tracked` tensors `sources`."""
    if not sources or not _can_have_history(result):
        return result
    return _Computed.apply((name, result), *sources)  # type: ignore[no-any-return,no-untyped-call]


def overwritten(name: str, target: Tensor, sources: Sequence[Tensor]) -> None:
    """Replaces the history of a tensor that has been written. Its version is the writer's to increment."""
    root = target if target._base is None else target._base
    if not (torch.is_grad_enabled() and _can_have_history(root)) or root.is_inference():
        return
    if root.requires_grad and root.is_leaf:  # it has no history, and can be given none
        if any(source is not root and source is not target for source in sources):
            block(name, root)
    elif sources or root.requires_grad:
        _Overwritten.apply(root, name, *sources)  # type: ignore[no-untyped-call]


def finished(name: str, result: Tensor, out: Tensor | None, inputs: Sequence[Any]) -> Tensor:
    """What a function of the library returns, once it has filled `result`: new memory, or else `out`."""
    if out is None:
        if (
            (sources := tracked(inputs))
            and (derivative := derivatives.get(name))
            and _can_have_history(result)
        ):
            return _Derived.apply((derivative, result), *inputs)  # type: ignore[no-any-return,no-untyped-call]
        return computed(name, result, sources)
    increment_versions((out,))
    overwritten(name, out, tracked(inputs))
    return out


def block(name: str, tensor: Tensor) -> None:
    """Lets no gradient reach a tensor that keeps its place in autograd's graph."""
    tensor.register_hook(functools.partial(refuse, name))  # type: ignore[no-untyped-call]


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


def fitted(gradient: Tensor, operand: Tensor) -> Tensor:
    """An operand may have been broadcast and widened."""
    return gradient.sum_to_size(operand.shape).to(operand)


def _can_have_history(tensor: Tensor) -> bool:
    """A CPU build of torch can hold a GPU's tensor, through DLPack, but its autograd would abort on one."""
    return tensor.is_floating_point() and not (tensor.is_cuda and torch.version.cuda is None)


def refuse(name: str, *_: Any) -> NoReturn:
    raise GradientError(
        f"backward() has reached {name}, which has no gradients; "
        "to treat its result as a constant, call it inside torch.no_grad()"
        + name.startswith("tirx.")
        * ", or else give it a gradient with @intrinsic.backward"
    )


class _Computed(torch.autograd.Function):
    """The result comes inside a tuple, or autograd would take it for a view of an input."""

    @staticmethod
    def forward(ctx: Any, named: tuple[str, Tensor], *sources: Tensor) -> Tensor:
        ctx.function, result = named
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse(ctx.function)


class _Derived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, held: tuple[Derivative, Tensor], *inputs: Any) -> Tensor:
        ctx.derivative, result = held
        ctx.derivative.setup(ctx, inputs, result)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *ctx.derivative.backward(ctx, *gradients)


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.function = name
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse(ctx.function)


define(
    "no_gradient(str name, Tensor gradient, SymInt[] shape, ScalarType dtype, Device device) -> Tensor",
    refuse,
    lambda name, gradient, shape, dtype, device: gradient.new_empty(shape, dtype=dtype, device=device),
)
