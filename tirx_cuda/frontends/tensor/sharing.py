"""Memory that the user can write too. A pending tensor must not read what was written after it was made."""

from __future__ import annotations

import ctypes
import zlib
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(eq=False)
class Origin:
    """What is known of an input's memory, besides its values."""

    tracked: tuple[torch.Tensor, ...] = ()  # the torch tensors that it comes of, if autograd follows them
    stamp: Any = None  # of its values when an op first used them. None while only we can write them.


def stamp_of(memory: torch.Tensor) -> Any:
    """Changes when the flat tensor's values do.

    torch counts no write through NumPy or `.data`, so the CPU's memory is read. A GPU is not made to wait.
    """
    if not memory.is_cuda:
        return zlib.crc32(_bytes_of(memory)) if memory.numel() else 0
    return _Copy(memory.view(torch.uint8).clone()) if memory.is_inference() else memory._version


def _bytes_of(memory: torch.Tensor) -> Any:
    """`numpy()` would forbid the user to resize the storage."""
    return (ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())


@dataclass(eq=False)
class _Copy:
    """For a tensor whose writes torch does not count at all."""

    data: torch.Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Copy) and self.data.equal(other.data)
