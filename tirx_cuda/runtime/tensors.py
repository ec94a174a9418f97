"""CPU memory as TVM's host function expects to see it: a DLPack tensor that claims to be on a GPU."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tvm_ffi
from torch.utils.dlpack import from_dlpack

from tirx_cuda.errors import LaunchError

DL_CUDA = 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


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
    descriptor: _DLTensor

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
            address, dtype, strides = (
                value.data_ptr(),
                str(value.dtype).removeprefix("torch."),
                [*value.stride()],
            )
        try:
            element = tvm_ffi.dtype(dtype)
        except ValueError:
            raise LaunchError(f"{name} has dtype {dtype}, which TVM does not have") from None
        shape, longs = list(value.shape), ctypes.c_int64 * len(strides)
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        descriptor = _DLTensor(
            address,
            DL_CUDA,
            0,
            len(shape),
            element.type_code,
            element.bits,
            1,
            longs(*shape),
            longs(*strides),
            0,
        )
        return HostTensor(name, value, address, 0 if 0 in shape else (last + 1) * value.itemsize, descriptor)

    @property
    def handle(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(ctypes.addressof(self.descriptor))

    def starting_at(self, address: int) -> Any:
        """The tensor itself, or the rest of its bytes if the host code has offset its pointer."""
        if address == self.address:
            return self.value
        size = self.address + self.size - address
        rest = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        rest.flags.writeable = not isinstance(self.value, np.ndarray) or self.value.flags.writeable
        return rest
