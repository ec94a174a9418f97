"""Fills new tensors with values that no right answer has, so that an element never written shows."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ALLOCATORS = (
    torch.empty,
    torch.empty_like,
    torch.empty_permuted,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)


class Poison(TorchFunctionMode):
    """Without it, `torch.empty` may hand a solution the very memory that held the reference's answer."""

    def __init__(self, draw: int) -> None:
        super().__init__()
        self._is_odd = draw % 2

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _ALLOCATORS and type(result) is torch.Tensor and not torch.compiler.is_compiling():
            storage: Any = result.untyped_storage()
            storage.fill_(self._byte(result.dtype))
        return result

    def _byte(self, dtype: torch.dtype) -> int:
        """All ones is NaN in every float type. Other types have no such value, so draws take turns."""
        if dtype == torch.bool:
            return self._is_odd
        return 0xFF if dtype.is_floating_point else (0x80, 0x7F)[self._is_odd]
