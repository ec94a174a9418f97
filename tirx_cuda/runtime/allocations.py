"""The memory of the GPU that `emulate` provides: host memory, which kernels reach by its plain address."""

import ctypes
import weakref
from typing import Any

import numpy as np
import torch

ALIGNMENT = 256  # as from cudaMalloc
# The device of such memory, as torch's own code and ours see it. Only its identity tells it from the CPU.
DEVICE = torch.device("cpu")

_allocated: dict[int, Any] = {}  # TVM's, by address
_exposed: weakref.WeakSet[Any] = weakref.WeakSet()  # torch's storages


def fresh(size: int) -> Any:
    """Aligned bytes that are NaN in every float type."""
    memory = np.full(size + ALIGNMENT, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def bytes_at(address: int, size: int) -> Any:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def allocate(size: int) -> int:
    memory = fresh(max(size, 1))
    _allocated[memory.ctypes.data] = memory[:size]
    return int(memory.ctypes.data)


def free(address: int) -> bool:
    """Whether `allocate` gave this address."""
    return _allocated.pop(address, None) is not None


def expose(storage: Any) -> None:
    """The program has taken the address of a torch storage, so a kernel may be led to it."""
    _exposed.add(storage)


def everything() -> list[Any]:
    """Each allocation, as bytes that keep it alive."""
    arrays = list(_allocated.copy().values())
    for storage in list(_exposed):
        if storage.nbytes():
            memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
            memory.owner = storage
            arrays.append(np.frombuffer(memory, np.uint8))
    return arrays


def starting_at(address: int) -> Any:
    """The bytes from an address to the end of its allocation, or None if it is in none."""
    if (whole := _allocated.get(address)) is not None:
        return whole
    offsets = ((memory, address - memory.ctypes.data) for memory in everything())
    return max((memory[at:] for memory, at in offsets if 0 <= at < len(memory)), key=len, default=None)
