"""How many clusters a GPU runs at once. Each must lie in one GPC, and chips of one model differ in those."""

import contextlib
import functools

import torch

from tirx_cuda.arch import MOST_IN_CLUSTER, Arch
from tirx_cuda.compiler.program import compile_cached
from tirx_cuda.errors import DeviceError
from tirx_cuda.loader import driver
from tirx_cuda.runtime import cubins
from tirx_cuda.timing.demand import places
from tirx_cuda.timing.gpus import like

_SIZES = range(1, MOST_IN_CLUSTER + 1)
_LEAST_GPC = 16  # SMs, in nearly all


@functools.cache
def clusters_at_once(
    device: torch.device | None, arch: Arch, processors: int, is_portable: bool
) -> tuple[int, ...]:
    """For each size from 1, with one block on an SM. With no `device`, it is as estimates assume.

    is_portable: few enough for any chip of its model. One too many would double a persistent kernel's time.
    """
    if device is not None and arch.has("sm_90"):
        with contextlib.suppress(DeviceError, AttributeError):  # the driver cannot say, or lacks the function
            return processors, *driver.keeping_device(_asked)(device.index or 0, arch)
    if (model := like(arch)) and model.processors == processors and not is_portable:
        return tuple(places(model, size, 1) for size in _SIZES)
    in_gpcs = (max(processors // _LEAST_GPC, 1) * (_LEAST_GPC // size) for size in _SIZES)
    return tuple(
        max(processors // size if size <= 2 else min(processors * 10 // 11 // size, most), 1)
        for size, most in zip(_SIZES, in_gpcs, strict=True)
    )


def _asked(device: int, arch: Arch) -> list[int]:
    cubin = compile_cached(['extern "C" __global__ void idle() {}'], arch, False).cubin
    function = cubins.Function(cubin, "idle", device)
    return [max(function.clusters_at_once(size, arch.shared_per_block), 1) for size in _SIZES[1:]]
