"""The memory under a NumPy array or a torch tensor, with no copy and without importing torch."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tirx_cuda.dtypes import name_of
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.errors import LaunchError


@dataclass(frozen=True)
class View:
    extent: Array  # the bytes from the view's lowest address to its highest
    address: int  # of extent[0]
    origin: int  # where element 0 is within `extent`; not 0 only with negative strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    dtype: str
    is_allocation: bool  # it starts where one of NumPy's own allocations does

    @property
    def rows(self) -> tuple[tuple[int, int], ...]:
        """(stride, bytes in use) for each level of a view with gaps, outermost first."""
        levels, span = [], self.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride > span:
                levels.append((stride, span))
            elif length > 1 and levels and stride % levels[-1][0]:
                levels = []  # interleaved dimensions: nothing simple describes their gaps
            span += (length - 1) * stride
        return tuple(reversed(levels))


class _Memory:
    """Raw bytes for NumPy to wrap, which keep their owner alive."""

    def __init__(self, owner: Any, address: int, size: int, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def view_of(tensor: Any, name: str) -> View:
    if not is_tensor(tensor):
        raise LaunchError(f"{name} must be a CPU tensor or a NumPy array, not {type(tensor).__name__}")
    shape = tuple(tensor.shape)
    if isinstance(tensor, np.ndarray):
        if tensor.dtype.hasobject or not tensor.dtype.isnative:
            raise LaunchError(f"{name} has dtype {tensor.dtype}, which a GPU cannot read")
        address = _address(tensor)
        writable = tensor.flags.writeable
        itemsize = tensor.itemsize
        strides = tensor.strides
        owner = tensor.base if isinstance(tensor.base, np.ndarray) else tensor
        is_allocation = owner.flags.owndata and _address(owner) == address
    else:
        if tensor.device.type != "cpu" or str(tensor.layout) != "torch.strided":
            raise LaunchError(
                f"{name} is a {tensor.layout} tensor on {tensor.device}; the emulator needs dense CPU ones"
            )
        if tensor.is_conj() or tensor.is_neg():
            raise LaunchError(
                f"{name} is a lazy view whose memory holds other values: call resolve_conj/resolve_neg"
            )
        address = tensor.data_ptr()
        writable = True
        itemsize = tensor.element_size()
        is_allocation = False
        strides = tuple(stride * itemsize for stride in tensor.stride())

    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low = sum(reach for reach in reaches if reach < 0)
    if 0 in shape:
        extent, low = np.zeros(0, np.uint8), 0
    elif address == 0:
        raise LaunchError(f"{name} has no memory behind it (is it a fake or a meta tensor?)")
    else:
        extent = np.asarray(_Memory(tensor, address + low, sum(map(abs, reaches)) + itemsize, writable))
    is_allocation = is_allocation and address % 16 == 0 and low == 0
    return View(
        extent, address + low, -low, shape, tuple(strides), itemsize, name_of(tensor.dtype), is_allocation
    )


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
