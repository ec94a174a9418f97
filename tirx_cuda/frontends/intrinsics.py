"""Calling an intrinsic on tensors. On torch's it is a custom op, so that tracers see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import OperandError
from tirx_cuda.frontends.tensor import intrinsics as lazily
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph import build
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.table import restore
from tirx_cuda.runtime.custom_op import in_order
from tirx_cuda.runtime.gradients import define, refuse_tangents

_KINDS: dict[str, Any] = {"t": torch.Tensor, "s": str, "n": (int, float)}


def apply(intrinsic: Intrinsic, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What calling an intrinsic does if it is given a tensor."""
    values = (*args, *kwargs.values())
    if any(isinstance(value, Tensor) for value in values):
        return lazily.apply(intrinsic, args, kwargs)
    if not torch.compiler.is_compiling():
        refuse_tangents(values)
    kinds = "".join([_kind_of(intrinsic, value) for value in values])
    groups = [[x for x, its in zip(values, kinds, strict=True) if its == kind] for kind in _KINDS]
    return torch.ops.tirx_cuda.intrinsic(intrinsic.name, list(kwargs), kinds, *groups)


def _kind_of(intrinsic: Intrinsic, value: Any) -> str:
    for kind, types in _KINDS.items():
        if isinstance(value, types):
            return kind
    raise OperandError(
        f"{intrinsic.name}: takes torch tensors or lazy ones, with Python's numbers and strings, "
        f"not a {type(value).__name__}"
    )


def lowering(name: str, keywords: Sequence[str], kinds: str, *groups: Sequence[Any]) -> Tensor:
    """Takes the op's arguments, with lazy tensors."""
    values, count = in_order(kinds, dict(zip(_KINDS, groups, strict=True))), len(kinds) - len(keywords)
    named = dict(zip(keywords, values[count:], strict=True))
    return lazily.apply(restore(name, "cuda", __name__), values[:count], named)


def _real(
    name: str, keywords: list[str], kinds: str, tensors: list[torch.Tensor], *rest: Any
) -> torch.Tensor:
    device = next((str(x.device) for x in tensors if x.is_cuda), "emulator")
    return lowering(name, keywords, kinds, [Tensor(x.detach(), device) for x in tensors], *rest).torch()


def _fake(
    name: str, keywords: list[str], kinds: str, tensors: list[torch.Tensor], words: Any, numbers: Any
) -> torch.Tensor:
    """Sizes and floats may be symbolic, and the result's dtype depends on neither."""
    sources = [build.source((1,) * x.ndim, dtype_name(x.dtype)) for x in tensors]
    operands = [Tensor._of(Storage(source, device_for("interpreter"))) for source in sources]
    known = [
        1.0 if isinstance(x, torch.SymFloat) else int(x) if isinstance(x, torch.SymInt) else x
        for x in numbers
    ]
    like = next((x for x in tensors if x.is_cuda), tensors[0])
    shape = torch.broadcast_tensors(*tensors)[0].shape  # type: ignore[no-untyped-call]
    return like.new_empty(shape, dtype=lowering(name, keywords, kinds, operands, words, known).dtype)


define(
    "intrinsic(str name, str[] keywords, str kinds, Tensor[] tensors, str[] words, Scalar[] numbers) "
    "-> Tensor",
    _real,
    _fake,
)
