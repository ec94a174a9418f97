"""Memory that the user can write too. A pending tensor must not read what was written after it was made."""

from __future__ import annotations

import ctypes
import zlib
from dataclasses import dataclass
from typing import Any

import torch

_ROW = 4093  # bytes: a prime, so that a tensor's own rows do not line up with these


@dataclass(eq=False)
class Origin:
    """What is known of an input's memory, besides its values."""

    tracked: tuple[torch.Tensor, ...] = ()  # the torch tensors that it comes of, if autograd follows them
    stamp: Any = None  # of its values when an op first used them. None while only we can write them.


def stamp_of(memory: torch.Tensor) -> Any:
    """Changes when the flat tensor's values do.

    torch counts no write through NumPy, `.data` or another library, so the memory itself is read.
    """
    if not memory.is_cuda:
        return zlib.crc32(_bytes_of(memory)) if memory.numel() else 0
    if torch.cuda.is_current_stream_capturing():  # nothing runs yet, and nothing may wait
        return 0 if memory.is_inference() else memory._version
    return Sums.of(memory)


def _bytes_of(memory: torch.Tensor) -> Any:
    """`numpy()` would forbid the user to resize the storage."""
    return (ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())


@dataclass(eq=False)
class Sums:
    """A checksum that stays on a tensor's device: its bytes in rows, summed along both axes."""

    data: torch.Tensor

    @staticmethod
    def of(memory: torch.Tensor) -> Sums:
        data = memory.detach().view(torch.uint8)
        whole = len(data) // _ROW * _ROW
        rows = data[:whole].view(-1, _ROW)
        return Sums(torch.cat([*(rows.sum(axis, dtype=torch.uint8) for axis in (0, 1)), data[whole:]]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sums) and self.data.equal(other.data)
