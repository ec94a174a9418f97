"""CPU memory as TVM's host function expects to see it: a DLPack tensor that claims to be on a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tvm_ffi
from torch.utils.dlpack import from_dlpack

from tirx_cuda.dtypes import name_of
from tirx_cuda.emulator.views import view_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.loader.dlpack import DL_CPU, DL_CUDA, DLTensor
from tirx_cuda.runtime import allocations


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "__dlpack_device__")


def is_on_gpu(tensor: Any) -> bool:
    if isinstance(tensor, torch.Tensor):
        return tensor.is_cuda
    return tensor.__dlpack_device__()[0] == DL_CUDA and not _is_emulated(tensor)


def _is_emulated(tensor: Any) -> bool:
    """Whether it is a tensor of TVM's on the GPU that `emulate` provides."""
    return isinstance(tensor, tvm_ffi.Tensor) and allocations.starting_at(tensor.data_ptr()) is not None


@dataclass(frozen=True)
class HostTensor:
    name: str
    value: Any  # a torch tensor or a NumPy array
    address: int  # as the host function sees it
    size: int  # bytes from its first element to the end of its last
    descriptor: DLTensor

    @staticmethod
    def of(name: str, value: Any) -> HostTensor:
        if isinstance(value, np.ndarray):
            address, dtype, shape = value.ctypes.data, value.dtype.name, value.shape
            if not value.dtype.isnative or any(s < 0 or s % value.itemsize for s in value.strides):
                raise LaunchError(f"{name} is reversed or byte-swapped; pass a plain copy of it")
            strides = [stride // value.itemsize for stride in value.strides]
            if view_of(value, name).is_allocation:  # which NumPy aligns to 16 bytes, and a GPU to 256
                address <<= 8
        elif isinstance(value, torch.Tensor):
            if value.device.type != "cpu" or value.layout != torch.strided:
                raise LaunchError(f"{name} must be a dense tensor on the CPU or a CUDA GPU")
            address, dtype, shape, strides = (
                value.data_ptr(),
                name_of(value.dtype),
                value.shape,
                [*value.stride()],
            )
        elif value.__dlpack_device__()[0] != DL_CPU and not _is_emulated(value):
            raise LaunchError(f"{name} must be a dense tensor on the CPU or a CUDA GPU")
        elif (tensor := tvm_ffi.from_dlpack(value)).dtype.lanes == 1 and not _is_emulated(value):
            return HostTensor.of(name, from_dlpack(tensor))
        else:  # torch would take neither vectors nor the device, so the emulator is given the bytes
            address, dtype, shape, strides = (
                tensor.data_ptr(),
                str(tensor.dtype),
                tensor.shape,
                [*tensor.strides],
            )
            value = allocations.bytes_at(address, _size(shape, strides, tensor.dtype.itemsize))
        try:
            descriptor = DLTensor.of(address, 0, dtype, shape, strides)
        except ValueError:
            raise LaunchError(f"{name} has dtype {dtype}, which TVM does not have") from None
        itemsize = value.itemsize if name_of(value.dtype) == dtype else tvm_ffi.dtype(dtype).itemsize
        return HostTensor(name, value, address, _size(shape, strides, itemsize), descriptor)

    @property
    def handle(self) -> ctypes.c_void_p:
        return self.descriptor.handle

    def starting_at(self, address: int) -> Any:
        """The tensor itself, or the rest of its bytes if the host code has offset its pointer."""
        if address == self.address:
            return self.value
        is_array, skipped = isinstance(self.value, np.ndarray), address - self.address
        start = self.value.ctypes.data if is_array else self.address
        rest = allocations.bytes_at(start + skipped, self.size - skipped)
        rest.flags.writeable = not is_array or self.value.flags.writeable
        return rest


def _size(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * itemsize
