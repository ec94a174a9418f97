"""A call of a `Kernel` as a torch custom op, so that torch's tracers and ours can see it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.compiler.lower import as_module, entry_of
from tirx_cuda.registry import compat

library = torch.library.Library("tirx_cuda", "DEF")  # type: ignore[no-untyped-call]

_count_modes = torch._C._len_torch_dispatch_stack  # several times cheaper than looking one up

kernels: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id, which an op can take


def is_tracing() -> bool:
    """Whether tensors are stand-ins with no memory. Dynamo does not run a function, so it is not meant."""
    return _count_modes() > 0 and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = library.define(schema)  # type: ignore[no-untyped-call]
    library.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"tirx_cuda::{name}", fake, lib=library)


def call(kernel: Any, args: Sequence[Any]) -> None:
    written = _written(id(kernel))
    kinds = ["n" if not isinstance(x, torch.Tensor) else "rw"[n in written] for n, x in enumerate(args)]
    groups = [[x for x, its in zip(args, kinds, strict=True) if its == kind] for kind in "rwn"]
    torch.ops.tirx_cuda.launch(id(kernel), "".join(kinds), *groups)


def in_order(kinds: str, groups: Mapping[str, Sequence[Any]]) -> list[Any]:
    """An op takes a list for each kind of argument, and a letter for each argument that says which."""
    left = {kind: iter(group) for kind, group in groups.items()}
    return [next(left[kind]) for kind in kinds]


def arguments(kinds: str, read: Sequence[Any], written: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    return in_order(kinds, {"r": read, "w": written, "n": numbers})


def _written(number: int) -> tuple[int, ...]:
    return kernels[number]._written  # type: ignore[no-any-return]


_written._dynamo_marked_constant = True  # type: ignore[attr-defined]  # as `assume_constant_result` marks it


def written_by(function: Any) -> tuple[int, ...]:
    """The parameters that it may write: all but the buffers of which it only takes elements' values."""
    entry, uses = entry_of(as_module(function)), Counter[int]()

    def count(node: Any) -> None:
        is_load = isinstance(node, ir.TensorLoad)
        uses[compat.identity(node.source if is_load else node)] += -1 if is_load else 1

    tvm_ffi.structural_walk(entry.body, ((ir.Var, ir.TensorLoad), count))
    addresses = [call for call in compat.calls_in(entry.body) if compat.op_name(call) == "tirx.address_of"]
    for escape in (*addresses, *compat.effects_in(entry.body)):
        uses.update(compat.identity(x.source) for x in escape.args if isinstance(x, ir.TensorLoad))
    return tuple(
        number
        for number, parameter in enumerate(entry.params)
        if uses[compat.identity(parameter)] or not tirx.is_buffer_var(parameter)
    )


define(
    "launch(int kernel, str kinds, Tensor[] read, Tensor(a!)[] written, Scalar[] numbers) -> ()",
    lambda kernel, *args: kernels[kernel](
        *(x.detach() if torch.is_tensor(x) else x for x in arguments(*args))
    ),
    lambda *_: None,
)
