"""A stand-in driver that refuses what a real one would, and runs each launch in the emulator.

It is told nothing: a cubin with line information holds its own PTX. It needs neither TVM nor torch.
"""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from scripts import standin
from tirx_cuda import emulator
from tirx_cuda.emulator.decode import decode
from tirx_cuda.emulator.ptx.parser import parse
from tirx_cuda.errors import Error, LaunchError

# From cuda.h.
_INVALID_VALUE, _NO_BINARY_FOR_GPU, _LAUNCH_FAILED = 1, 209, 719
_MAX_DYNAMIC_SHARED_SIZE, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14
_SHARED_WITHOUT_OPT_IN, _PORTABLE_CLUSTER = 48 * 1024, 8


@dataclass
class EmulatingDriver(standin.Driver):
    emulates: bool = True
    ptx: dict[int, str] = field(default_factory=dict)  # by module, and by function
    _allowed: dict[tuple[int, int], int] = field(default_factory=dict)  # by function and attribute

    def answer(self, name: bytes, args: Any) -> int:
        try:
            return super().answer(name, args) or getattr(self, name.decode(), lambda _: 0)(args) or 0
        except Exception as error:  # ctypes would print it and report success
            print(f"stand-in driver: {error if isinstance(error, Error) else repr(error)}", file=sys.stderr)
            return _INVALID_VALUE if isinstance(error, LaunchError) else _LAUNCH_FAILED

    def cuModuleLoadData(self, args: Any) -> int:
        ptx = self.ptx[args[0]] = _section(args[0], b".nv_debug_ptx_txt").replace(b"\0", b"\n").decode()
        target, gpu = parse(ptx).target, self.capabilities[standin.current_device()]
        built = int(target.strip("sm_af"))
        fits = built == gpu if target.endswith("a") else built // 10 == gpu // 10 and built <= gpu
        return 0 if fits else _NO_BINARY_FOR_GPU

    def cuModuleGetFunction(self, args: Any) -> None:
        self.ptx[args[0]] = self.ptx[args[1]]

    def cuFuncSetAttribute(self, args: Any) -> None:
        kernel = self._kernel(args[0])
        most = kernel.arch.shared_per_block - kernel.shared.static_bytes
        if args[1] == _MAX_DYNAMIC_SHARED_SIZE and args[2] > most:
            raise LaunchError(f"it can have {most} bytes of dynamic shared memory, not {args[2]}")
        self._allowed[args[0], args[1]] = args[2]

    def cuTensorMapEncodeTiled(self, args: Any) -> None:
        asked, steps = self.tensor_maps[-1], (ctypes.c_uint32 * args[2]).from_address(args[8])
        sizes = asked["dims"], asked["strides"], asked["box"], list(steps)
        modes = args[9], asked["swizzle"], args[10], args[11]
        encoded = emulator.TensorMap.encode_tiled(_bytes_at(asked["address"], 1), args[1], *sizes, *modes)
        ctypes.memmove(args[0], bytes(encoded), 128)

    def cuLaunchKernelEx(self, args: Any) -> None:
        launch, function, kernel = self.launches[-1], args[1], self._kernel(args[1])
        by_default = max(0, _SHARED_WITHOUT_OPT_IN - kernel.shared.static_bytes)
        if launch.shared_bytes > self._allowed.get((function, _MAX_DYNAMIC_SHARED_SIZE), by_default):
            raise LaunchError(f"it has not opted in to {launch.shared_bytes} bytes of dynamic shared memory")
        is_portable = np.prod(launch.cluster or 1) <= _PORTABLE_CLUSTER
        if not (is_portable or self._allowed.get((function, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED))):
            raise LaunchError(f"it has not opted in to a cluster of {launch.cluster}")
        if not self.emulates:
            return
        sizes = [symbol.size for _, symbol in kernel.linked.parameters]
        places = (ctypes.c_void_p * len(sizes)).from_address(args[2])
        values = [ctypes.string_at(place, size) for place, size in zip(places, sizes, strict=True)]
        shape = launch.grid, launch.block
        emulator.launch(
            *(self.ptx[function], launch.name, *shape, values, launch.shared_bytes, launch.cluster),
            reachable=_writable_memory(),
            checks=False,  # it cannot tell where a tensor ends
        )

    def _kernel(self, function: int) -> Any:
        return decode(self.ptx[function], ctypes.string_at(function).decode())


@contextlib.contextmanager
def torch_on_the_cpu() -> Iterator[None]:
    """A CPU build of torch has no CUDA allocator or streams, so the loader gets the CPU's, and stream 0."""
    import torch

    real = torch.empty

    def empty(*sizes: Any, device: Any = None, **options: Any) -> Any:
        return real(*sizes, device=None if str(device).startswith("cuda") else device, **options)

    with (
        mock.patch.object(torch, "empty", empty),
        mock.patch.object(torch.cuda, "current_stream", return_value=mock.Mock(cuda_stream=0)),
        mock.patch.object(torch.cuda, "device", return_value=contextlib.nullcontext()),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=False),
    ):
        yield


def _bytes_at(address: int, size: int) -> Any:
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
    return np.asarray(type("Memory", (), {"__array_interface__": interface})())


def _writable_memory() -> list[Any]:
    spans: list[list[int]] = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions = line.split()[:2]
        start, end = (int(address, 16) for address in addresses.split("-"))
        if permissions.startswith("rw"):
            if spans and spans[-1][1] == start:
                spans[-1][1] = end
            else:
                spans.append([start, end])
    return [_bytes_at(start, end - start) for start, end in spans]


def _section(image: int, name: bytes) -> bytes:
    """Of a 64-bit ELF file in memory."""
    table, entry_size, count, names = struct.unpack("<40xQ10xHHH", ctypes.string_at(image, 64))
    entries = [ctypes.string_at(image + table + index * entry_size, 40) for index in range(count)]
    sections = [struct.unpack("<I20xQQ", entry) for entry in entries]
    for name_offset, offset, size in sections:
        if ctypes.string_at(image + sections[names][1] + name_offset) == name:
            return ctypes.string_at(image + offset, size)
    raise LaunchError(f"the cubin has no section {name.decode()}")
