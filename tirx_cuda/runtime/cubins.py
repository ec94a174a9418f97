"""Loading a cubin and launching a function of it through CUDA's driver, with no host function."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

from tirx_cuda.errors import DeviceError
from tirx_cuda.loader import driver

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14
_CLUSTER_DIMENSION = 4
_PORTABLE_CLUSTER = 8


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


class Function:
    """A kernel on one GPU, which must be the current one. Its cubin stays loaded for good."""

    def __init__(self, cubin: bytes, symbol: str, device: int) -> None:
        self._handle, self._shared_bytes = ctypes.c_void_p(), 0
        driver.load_runtime().cudaSetDevice(device)  # a new thread has no context yet
        _call("cuModuleGetFunction", ctypes.byref(self._handle), _module(cubin, device), symbol.encode())

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[bytes],
        shared_bytes: int,
        cluster: Sequence[int] | None,
        stream: int,
    ) -> None:
        config = self._config(grid, block, shared_bytes, cluster, stream)
        places = (ctypes.c_char_p * len(arguments))(*arguments)
        _call("cuLaunchKernelEx", ctypes.byref(config), self._handle, places, None)

    def clusters_at_once(self, size: int, shared_bytes: int) -> int:
        config, count = self._config((size, 1, 1), (32, 1, 1), shared_bytes, (size, 1, 1), 0), ctypes.c_int()
        _call("cuOccupancyMaxActiveClusters", ctypes.byref(count), self._handle, ctypes.byref(config))
        return count.value

    def _config(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        cluster: Sequence[int] | None,
        stream: int,
    ) -> _Config:
        """The driver's configuration of a launch. It also opts in to the shared memory and cluster needed."""
        if shared_bytes > self._shared_bytes:
            _call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
            self._shared_bytes = shared_bytes
        config = _Config(tuple(grid), tuple(block), shared_bytes, stream)
        if cluster:
            if math.prod(cluster) > _PORTABLE_CLUSTER:
                _call("cuFuncSetAttribute", self._handle, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            config.attributes = ctypes.pointer(_Attribute(_CLUSTER_DIMENSION, tuple(cluster)))
            config.attribute_count = 1
        return config


@functools.cache
def _module(cubin: bytes, _device: int) -> ctypes.c_void_p:
    module = ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), cubin)
    return module


def _call(name: str, *args: Any) -> None:
    if status := getattr(driver.libcuda(), name)(*args):
        text = ctypes.c_char_p()
        driver.libcuda().cuGetErrorName(status, ctypes.byref(text))
        raise DeviceError(f"{name} failed with {(text.value or b'').decode() or status}")
