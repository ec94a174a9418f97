"""`cuda.bindings.driver`: the one call that needs no GPU, with which programs make their own tensor maps."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from tirx_cuda import emulator
from tirx_cuda.emulation import patches
from tirx_cuda.errors import LaunchError
from tirx_cuda.runtime import allocations


def _encode_tiled(
    dtype: Any,
    rank: Any,
    address: Any,
    dims: Sequence[Any],
    strides: Sequence[Any] | None,
    box: Sequence[Any],
    steps: Sequence[Any],
    *modes: Any,
) -> tuple[Any, Any]:
    """Where the driver would return a bare error code, this raises with the reason."""
    rank, address = int(rank), int((address.value or 0) if isinstance(address, ctypes.c_void_p) else address)
    if (memory := allocations.starting_at(address)) is None:
        raise LaunchError(
            f"a tensor map describes the address {address:#x}, which is in no tensor on the GPU"
        )
    lists = dims[:rank], (strides or ())[: rank - 1], box[:rank], steps[:rank]
    arguments: list[Any] = [*([int(size) for size in sizes] for sizes in lists), *map(int, modes)]
    descriptor = bytes(emulator.TensorMap.encode_tiled(memory, int(dtype), *arguments))
    made = driver.CUtensorMap()
    ctypes.memmove(made.getPtr(), descriptor, len(descriptor))
    return driver.CUresult.CUDA_SUCCESS, made


def installed() -> contextlib.AbstractContextManager[None]:
    return patches.replaced(driver, cuTensorMapEncodeTiled=_encode_tiled)
