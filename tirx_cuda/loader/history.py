"""What autograd and torch's tracers are told of work that they cannot see.

A result with no gradients still depends on its sources in autograd's graph, and a backward pass through it
raises. Otherwise `w + f(w)` would lose a term in silence.
The rest of the loader imports this module only if the program has imported torch.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..errors import Error, TraceError

increment_versions = torch._C._increment_version  # of a sequence; its public wrapper costs twice as much


class GradientError(Error, RuntimeError):
    """A gradient was asked of a result that has none."""


def is_recorded() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording torch's ops."""
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        proxy = torch._C._TorchDispatchModeKey.PROXY
        if torch._C._get_dispatch_mode(proxy) or torch._ops._get_dispatch_mode_pre_dispatch(proxy):  # type: ignore[no-untyped-call]
            return True
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def refuse_recording(name: str) -> None:
    if is_recorded():
        raise TraceError(
            f"{name} is not one of torch's ops, so torch.jit.trace, make_fx and torch.export would leave it "
            "out; wrap it in a torch.library.custom_op, or use torch.compile"
        )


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
    if not sources or not can_have_history(result):
        return result
    return _Computed.apply((name, result), *sources)  # type: ignore[no-any-return,no-untyped-call]


def overwritten(name: str, target: Tensor, sources: Sequence[Tensor]) -> None:
    """Replaces the history of a tensor that has been written. Its version is the writer's to increment."""
    root = target if target._base is None else target._base
    if not (torch.is_grad_enabled() and can_have_history(root)) or root.is_inference():
        return
    if root.requires_grad and root.is_leaf:  # it has no history, and can be given none
        if any(source is not root and source is not target for source in sources):
            block(name, root)
    elif sources or root.requires_grad:
        _Overwritten.apply(root, name, *sources)  # type: ignore[no-untyped-call]


def written(name: str, targets: Sequence[Any], args: Sequence[Any]) -> None:
    """For a kernel that has taken `args`. A leaf stays one, so that a kernel can update a parameter."""
    sources = tracked(args)
    increment_versions(tensors := [x for x in targets if isinstance(x, Tensor)])
    for target in tensors if sources else ():
        if not (target.requires_grad and (target if target._base is None else target._base).is_leaf):
            overwritten(name, target, sources)


def block(name: str, tensor: Tensor) -> None:
    """Lets no gradient reach a tensor that keeps its place in autograd's graph."""
    tensor.register_hook(functools.partial(refuse, name))  # type: ignore[no-untyped-call]


def can_have_history(tensor: Tensor) -> bool:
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


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.function = name
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse(ctx.function)
