"""A view of memory as TVM's host function expects to see it: a `DLTensor` (dlpack.h) on a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import tvm_ffi

DL_CPU, DL_CUDA = 1, 2

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def device_of(args: Sequence[Any]) -> int | None:
    """The GPU of the first argument that is on one."""
    for arg in args:
        if getattr(arg, "is_cuda", False):  # torch's `__dlpack_device__` takes longer than a launch
            return int(arg.get_device())
        if hasattr(arg, "__dlpack_device__") and (place := arg.__dlpack_device__())[0] == DL_CUDA:
            return int(place[1])
    return None


class DLTensor(ctypes.Structure):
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
        ("byte_offset", ctypes.c_uint64),  # the host function accepts only 0
    )

    @staticmethod
    def of(address: int, device: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> DLTensor:
        element, longs = tvm_ffi.dtype(dtype), ctypes.c_int64 * len(shape)
        kind = element.type_code, element.bits, element.lanes
        return DLTensor(address, DL_CUDA, device, len(shape), *kind, longs(*shape), longs(*strides), 0)

    @property
    def handle(self) -> ctypes.c_void_p:
        """An argument for a host function, valid while this object lives."""
        return ctypes.c_void_p(ctypes.addressof(self))

    def owned_by(self, owner: Any) -> Any:
        """As a `tvm_ffi.Tensor` that keeps another one, whose memory this is, alive."""
        view, managed, api = ctypes.c_void_p(), ctypes.c_void_p(), tvm_ffi.LIB
        api.TVMFFITensorCreateUnsafeView(
            ctypes.c_void_p(owner.__chandle__()), self.handle, ctypes.byref(view)
        )
        api.TVMFFITensorToDLPack(view, ctypes.byref(managed))
        api.TVMFFIObjectDecRef(view)
        return tvm_ffi.from_dlpack(_new_capsule(managed, b"dltensor", None))
