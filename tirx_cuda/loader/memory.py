"""Who allocates a routine's buffers: torch if it was given torch tensors, and otherwise TVM's runtime."""

import contextlib
import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import tvm_ffi

from .routine import View


class TvmMemory:
    """Each buffer is a `cudaMalloc`. Freeing one waits for the GPU, so no kernel outlives its workspace."""

    def __init__(self, device: int) -> None:
        self.device = device

    def stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # tvm-ffi's own, which `tvm_ffi.use_raw_stream` sets

    def allocate(self, size: int) -> Any:
        where = tvm_ffi.dtype("uint8"), tvm_ffi.device("cuda", self.device)
        return tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")(tvm_ffi.Shape([size]), *where, None)

    def upload(self, data: bytes) -> Any:
        buffer = self.allocate(len(data))
        source = ctypes.cast(data, ctypes.c_void_p)  # type: ignore[arg-type]
        tvm_ffi.get_global_func("runtime.TVMTensorCopyFromBytes")(buffer, source, len(data))
        return buffer

    def zeros(self, size: int) -> Any:
        return self.upload(bytes(size))

    def is_captured(self) -> bool:
        return False  # no graph can capture a `cudaMalloc`

    def download(self, buffer: Any) -> bytes:
        """Waits for the stream. TVM copies on the default one, which need not follow ours."""
        tvm_ffi.get_global_func("runtime.Device_StreamSync")(
            buffer.device, tvm_ffi.get_raw_stream(buffer.device)
        )
        data = ctypes.create_string_buffer(buffer.shape[0])
        address = ctypes.cast(data, ctypes.c_void_p)
        tvm_ffi.get_global_func("runtime.TVMTensorCopyToBytes")(buffer, address, len(data))
        return data.raw

    def tensor(self, buffer: Any, view: View) -> Any:
        owner = tvm_ffi.from_dlpack(buffer)
        return view.at(owner.data_ptr(), self.device).owned_by(owner)


class TorchMemory:
    """torch's allocator is ordered by its current stream, so it neither waits nor spoils a capture."""

    def __init__(self, device: int) -> None:
        self.torch = sys.modules["torch"]
        self.device = self.torch.device("cuda", device)

    def stream(self) -> Any:
        stream = self.torch.cuda.current_stream(self.device).cuda_stream
        return tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", self.device.index), stream)

    def allocate(self, size: int) -> Any:
        return self.torch.empty(size, dtype=self.torch.uint8, device=self.device)

    def upload(self, data: bytes) -> Any:
        buffer = self.allocate(len(data))
        return buffer.copy_(self.torch.frombuffer(bytearray(data), dtype=buffer.dtype)) if data else buffer

    def zeros(self, size: int) -> Any:
        return self.allocate(size).zero_()

    def is_captured(self) -> bool:
        """Whether a CUDA graph is capturing, when nothing runs and no call may wait."""
        with self.torch.cuda.device(self.device):
            return bool(self.torch.cuda.is_current_stream_capturing())

    def download(self, buffer: Any) -> bytes:
        """Waits for the stream."""
        return bytes(buffer.tolist())

    def tensor(self, buffer: Any, view: View) -> Any:
        start = (buffer.storage_offset() * buffer.itemsize + view.offset) // view.itemsize
        result = self.torch.empty(0, dtype=getattr(self.torch, view.dtype), device=self.device)
        return result.set_(buffer.untyped_storage(), start, view.shape, view.strides)


Memory = TvmMemory | TorchMemory


def memory_for(args: Sequence[Any], device: int) -> Memory:
    torch = sys.modules.get("torch")
    is_torch = torch is not None and any(isinstance(arg, torch.Tensor) for arg in args)
    return TorchMemory(device) if is_torch else TvmMemory(device)
