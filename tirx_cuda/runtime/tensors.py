"""CPU memory as TVM's host function expects to see it: a DLPack tensor that claims to be on a GPU."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.loader.dlpack import DL_CUDA, DLTensor


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "__dlpack_device__")


def is_on_gpu(tensor: Any) -> bool:
    return tensor.is_cuda if isinstance(tensor, torch.Tensor) else tensor.__dlpack_device__()[0] == DL_CUDA


@dataclass(frozen=True)
class HostTensor:
    name: str
    value: Any  # a torch tensor or a NumPy array
    address: int
    size: int  # bytes from its first element to the end of its last
    descriptor: DLTensor

    @staticmethod
    def of(name: str, value: Any) -> HostTensor:
        if isinstance(value, np.ndarray):
            address, dtype = value.ctypes.data, value.dtype.name
            if not value.dtype.isnative or any(s < 0 or s % value.itemsize for s in value.strides):
                raise LaunchError(f"{name} is reversed or byte-swapped; pass a plain copy of it")
            strides = [stride // value.itemsize for stride in value.strides]
        else:
            value = value if isinstance(value, torch.Tensor) else from_dlpack(value)
            if value.device.type != "cpu" or value.layout != torch.strided:
                raise LaunchError(f"{name} must be a dense tensor on the CPU or a CUDA GPU")
            address, dtype, strides = value.data_ptr(), name_of(value.dtype), [*value.stride()]
        shape = list(value.shape)
        try:
            descriptor = DLTensor.of(address, 0, dtype, shape, strides)
        except ValueError:
            raise LaunchError(f"{name} has dtype {dtype}, which TVM does not have") from None
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        return HostTensor(name, value, address, 0 if 0 in shape else (last + 1) * value.itemsize, descriptor)

    @property
    def handle(self) -> ctypes.c_void_p:
        return self.descriptor.handle

    def starting_at(self, address: int) -> Any:
        """The tensor itself, or the rest of its bytes if the host code has offset its pointer."""
        if address == self.address:
            return self.value
        size = self.address + self.size - address
        rest = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        rest.flags.writeable = not isinstance(self.value, np.ndarray) or self.value.flags.writeable
        return rest
