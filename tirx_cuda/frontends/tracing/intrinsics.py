"""A pure intrinsic applied to torch tensors. It is a custom op, so that tracers see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import OperandError
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph import build
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.table import restore
from tirx_cuda.runtime.custom_op import define, in_order

_KINDS: dict[str, Any] = {"t": torch.Tensor, "s": str, "n": (int, float)}


def apply(intrinsic: Intrinsic, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    groups: list[list[Any]] = [[] for _ in _KINDS]
    kinds = ""
    for value in (*args, *kwargs.values()):
        found = [number for number, kind in enumerate(_KINDS.values()) if isinstance(value, kind)]
        if not found:
            raise OperandError(
                f"{intrinsic.name}: with torch tensors it cannot take a {type(value).__name__}"
            )
        groups[found[0]].append(value)
        kinds += "tsn"[found[0]]
    return torch.ops.tirx_cuda.intrinsic(intrinsic.name, list(kwargs), kinds, *groups)


def lowering(name: str, keywords: Sequence[str], kinds: str, *groups: Sequence[Any]) -> Tensor:
    """Takes the op's arguments, with lazy tensors."""
    values, count = in_order(kinds, dict(zip(_KINDS, groups, strict=True))), len(kinds) - len(keywords)
    named = dict(zip(keywords, values[count:], strict=True))
    return groups[0][0]._call_intrinsic(restore(name, "cuda", __name__), tuple(values[:count]), named)  # type: ignore[no-any-return]


def _real(
    name: str, keywords: list[str], kinds: str, tensors: list[torch.Tensor], *rest: Any
) -> torch.Tensor:
    device = next((str(x.device) for x in tensors if x.is_cuda), "emulator")
    return lowering(name, keywords, kinds, [Tensor(x, device) for x in tensors], *rest).torch()


def _fake(
    name: str, keywords: list[str], kinds: str, tensors: list[torch.Tensor], words: Any, numbers: Any
) -> torch.Tensor:
    """Sizes and floats may be symbolic, and the result's dtype depends on neither."""
    sources = [build.source((1,) * x.ndim, dtype_name(x.dtype)) for x in tensors]
    lazy = [Tensor._of(Storage(source, device_for("interpreter"))) for source in sources]
    known = [
        1.0 if isinstance(x, torch.SymFloat) else int(x) if isinstance(x, torch.SymInt) else x
        for x in numbers
    ]
    like = next((x for x in tensors if x.is_cuda), tensors[0])
    shape = torch.broadcast_tensors(*tensors)[0].shape  # type: ignore[no-untyped-call]
    return like.new_empty(shape, dtype=lowering(name, keywords, kinds, lazy, words, known).dtype)


define(
    "intrinsic(str name, str[] keywords, str kinds, Tensor[] tensors, str[] words, Scalar[] numbers) "
    "-> Tensor",
    _real,
    _fake,
)
