"""Copies of an estimate's arguments on the emulated GPU. A meta tensor gets zeros, which take no memory."""

import mmap
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tirx_cuda.emulation.marks import mark
from tirx_cuda.emulator.sampling.sample import Extent

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, without which it refuses more than it has


def zeros(size: int) -> torch.UntypedStorage:
    pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


class StandIns:
    """Tensors that shared memory still do."""

    def __init__(self) -> None:
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._integers: list[tuple[torch.UntypedStorage, str]] = []

    def of(self, name: str, argument: Any) -> Any:
        return pytree.tree_map(lambda leaf: self._copy(name, leaf), argument)

    def blank(self, extent: Extent) -> str | None:
        """The argument's name, if it is a meta tensor of integers."""
        return next(
            (name for each, name in self._integers if 0 <= extent[0] - each.data_ptr() < each.nbytes()), None
        )

    def _copy(self, name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy("K") if value.flags.writeable else value
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return value
        value = value.detach().resolve_conj().resolve_neg()
        if (storage := value.untyped_storage()) not in self._storages:
            self._storages[storage] = copy = zeros(storage.nbytes())
            if not value.is_meta and storage.nbytes():
                copy.copy_(storage)
            elif not value.is_floating_point():
                self._integers.append((copy, name))
        tensor = torch.empty(0, dtype=value.dtype, device="cpu")
        return mark(tensor.set_(self._storages[storage], value.storage_offset(), value.shape, value.stride()))
