"""A tensor that is "on the GPU" is a CPU tensor whose storage is marked."""

import contextlib
import weakref
from typing import Any

import torch

from tirx_cuda.emulation.gpus import check_index
from tirx_cuda.runtime import allocations

CUDA = torch.device("cuda", 0)

marked: weakref.WeakSet[Any] = weakref.WeakSet()


def storage_of(tensor: torch.Tensor) -> Any:
    """None for a sparse, a meta or a fake tensor, or one that a transform has wrapped."""
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        if tensor.is_cpu and (storage := tensor.untyped_storage()).device.type == "cpu":
            return storage
    return None


def is_marked(tensor: torch.Tensor) -> bool:
    return (storage := storage_of(tensor)) is not None and storage in marked


def mark(tensor: torch.Tensor) -> torch.Tensor:
    if (storage := storage_of(tensor)) is not None:
        marked.add(storage)
    return tensor


def expose(tensor: torch.Tensor) -> None:
    if (storage := storage_of(tensor)) is not None:
        allocations.expose(storage)


def is_cuda(device: Any) -> bool:
    """Whether something that torch takes for a device names the GPU."""
    if device is allocations.DEVICE:
        return True
    if isinstance(device, bool) or not isinstance(device, int | str | torch.device):
        return False
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        check_index(device.index)
    return bool(device.type == "cuda")
