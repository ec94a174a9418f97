"""A call of a `Kernel` as a torch custom op, so that torch's tracers and ours can see it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tirx_cuda.loader import history

library = torch.library.Library("tirx_cuda", "DEF")  # type: ignore[no-untyped-call]

count_modes = torch._C._len_torch_dispatch_stack  # several times cheaper than looking one up

kernels: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id, which an op can take


class LaunchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A dispatch mode that sees each `Kernel` that is called, as it sees torch's ops. None is launched."""

    def launch(self, kernel: Any, args: Sequence[Any]) -> None:
        call(kernel, args)


def launch_mode() -> LaunchMode | None:
    modes = reversed(_get_current_dispatch_mode_stack()) if count_modes() else ()
    return next((mode for mode in modes if isinstance(mode, LaunchMode)), None)


def is_tracing() -> bool:
    """Whether ops are recorded, or tensors are stand-ins. Dynamo runs no function, so it is not meant."""
    is_fake = count_modes() > 0 and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return bool(is_fake) or history.is_recorded()


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = library.define(schema)  # type: ignore[no-untyped-call]
    library.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"tirx_cuda::{name}", fake, lib=library)


def call(kernel: Any, args: Sequence[Any]) -> list[torch.Tensor]:
    """Returns the tensors that it writes."""
    written = _written(id(kernel))
    kinds = ["n" if not isinstance(x, torch.Tensor) else "rw"[n in written] for n, x in enumerate(args)]
    groups = [[x for x, its in zip(args, kinds, strict=True) if its == kind] for kind in "rwn"]
    torch.ops.tirx_cuda.launch(id(kernel), "".join(kinds), *groups)
    return groups[1]


def in_order(kinds: str, groups: Mapping[str, Sequence[Any]]) -> list[Any]:
    """An op takes a list for each kind of argument, and a letter for each argument that says which."""
    left = {kind: iter(group) for kind, group in groups.items()}
    return [next(left[kind]) for kind in kinds]


def arguments(kinds: str, read: Sequence[Any], written: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    return in_order(kinds, {"r": read, "w": written, "n": numbers})


def _written(number: int) -> tuple[int, ...]:
    return tuple(kernels[number]._program.written)


_written._dynamo_marked_constant = True  # type: ignore[attr-defined]  # as `assume_constant_result` marks it


define(
    "launch(int kernel, str kinds, Tensor[] read, Tensor(a!)[] written, Scalar[] numbers) -> ()",
    lambda kernel, *args: kernels[kernel](
        *(x.detach() if torch.is_tensor(x) else x for x in arguments(*args))
    ),
    lambda *_: None,
)
