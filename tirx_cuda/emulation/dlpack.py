"""Tensors that pass between torch and TVM. To TVM they are on the GPU, and to torch on the CPU."""

import contextlib
import ctypes
import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import dlpack

from tirx_cuda.emulation import marks, patches
from tirx_cuda.loader.dlpack import DL_CPU, DL_CUDA, DLTensor
from tirx_cuda.runtime import allocations

_VERSIONED_HEADER = 32  # bytes of a DLManagedTensorVersioned before its DLTensor
_EXPORT, _IMPORT, _STREAM = 24, 32, 48  # offsets in a DLPackExchangeAPI, which tvm-ffi calls

_Word = ctypes.c_uint64
_Export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _Word)
_Import = ctypes.PYFUNCTYPE(ctypes.c_int, _Word, _Word)
_Stream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, _Word)
_Objects: Any = ctypes.POINTER(ctypes.py_object)
_contents = ctypes.PYFUNCTYPE(_Word, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_stock_from_dlpack, _stock_to_dlpack = dlpack.from_dlpack, torch._C._to_dlpack


def _to_gpu(tensor: torch.Tensor, described: DLTensor) -> None:
    if marks.is_marked(tensor):
        marks.expose(tensor)
        described.device_type = DL_CUDA


def _to_host(described: DLTensor) -> bool:
    """Whether it was on the emulated GPU."""
    is_emulated = not described.data or allocations.starting_at(described.data) is not None
    if is_moved := described.device_type == DL_CUDA and is_emulated:
        described.device_type = DL_CPU
    return bool(is_moved)


def to_dlpack(tensor: torch.Tensor) -> Any:
    capsule = _stock_to_dlpack(tensor)
    _to_gpu(tensor, DLTensor.from_address(_contents(capsule, b"dltensor")))
    return capsule


def from_dlpack(value: Any, *, device: Any = None, copy: bool | None = None) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        capsule = to_dlpack(value)
    else:
        capsule = value.__dlpack__() if hasattr(value, "__dlpack__") else value
    is_versioned = "dltensor_versioned" in repr(capsule)
    managed = _contents(capsule, b"dltensor_versioned" if is_versioned else b"dltensor")
    is_moved = _to_host(DLTensor.from_address(managed + _VERSIONED_HEADER * is_versioned))
    tensor = _stock_from_dlpack(capsule)
    if is_moved:
        marks.mark(tensor)
    if device is not None and marks.is_cuda(device) != is_moved:
        with torch._C.DisableTorchFunction():
            return tensor.clone() if is_moved else marks.mark(tensor.clone())
    return tensor.clone() if copy else tensor


@functools.cache
def _exchange() -> dict[int, Any]:
    """Callbacks for the table through which tvm-ffi reads and makes torch's tensors, by their slots."""
    api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if api is None:  # then tvm-ffi calls `to_dlpack`
        return {}
    table = api if isinstance(api, int) else _contents(api, b"dlpack_exchange_api")
    stock_export = _Export(patches.pointer_at(table + _EXPORT))
    stock_import = _Import(patches.pointer_at(table + _IMPORT))

    def export(tensor: torch.Tensor, result: int) -> int:
        try:
            stock_export(tensor, result)
        except Exception:  # which cannot leave a callback
            traceback.print_exc(limit=0)
            return -1
        if patches.is_program(sys._getframe(1)):
            _to_gpu(tensor, DLTensor.from_address(patches.pointer_at(result) + _VERSIONED_HEADER))
        return 0

    def import_(managed: int, result: int) -> int:
        is_moved = _to_host(DLTensor.from_address(managed + _VERSIONED_HEADER))
        try:
            stock_import(managed, result)
        except Exception:
            traceback.print_exc(limit=0)
            return -1
        if is_moved:
            marks.mark(ctypes.cast(result, _Objects)[0])
        return 0

    def stream(_type: int, _index: int, result: int) -> int:
        _Word.from_address(result).value = 0
        return 0

    return {
        table + _EXPORT: _Export(export),
        table + _IMPORT: _Import(import_),
        table + _STREAM: _Stream(stream),
    }


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for slot, callback in _exchange().items():
            stack.enter_context(patches.redirected(slot, patches.address_of(callback)))
        for module in (torch, dlpack):
            stack.enter_context(
                patches.shown_to_program(module, from_dlpack=from_dlpack, to_dlpack=to_dlpack)
            )
        yield
