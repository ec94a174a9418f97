"""torch's and NumPy's memory as a graph's inputs. An input is all the memory that a tensor spans."""

import math
from typing import Any

import numpy as np
import torch

from tirx_cuda.devices.arrays import from_numpy
from tirx_cuda.errors import Error, GraphError
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.graph import build
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node

ALIGNMENT = 16  # bytes, of a kernel's widest load


def as_torch(data: Any) -> torch.Tensor:
    try:
        if isinstance(data, np.ndarray | np.generic):
            array = np.asarray(data)
            dtype_name(array.dtype.name)
            is_plain = array.dtype.isnative and array.flags.aligned and min(array.strides, default=0) >= 0
            return from_numpy(array if is_plain else array.astype(array.dtype.name, order="C"))
        tensor = data.detach().resolve_neg() if isinstance(data, torch.Tensor) else torch.tensor(data)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise GraphError(f"cannot make a tensor of {type(data).__name__}: {error}") from None
    dtype_name(tensor.dtype)
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise GraphError("the data must be a dense tensor on the CPU or a CUDA GPU")
    if tensor.numel() and not tensor.data_ptr():
        raise GraphError("the data has no memory of its own, as inside torch.func.functionalize")
    return tensor if tensor.data_ptr() % tensor.itemsize == 0 else tensor.clone()


def span_of(tensor: torch.Tensor) -> int:
    """Elements from its first to its last."""
    return Layout(tuple(tensor.shape), tensor.stride()).reach[1] + 1 if tensor.numel() else 0


def flat(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Its memory, from its first element on."""
    return (tensor.detach() if tensor.requires_grad else tensor).as_strided((count,), (1,))


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


def signature(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a plan assumes of a tensor. One with no memory of its own raises a `RuntimeError`."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, is_aligned(tensor), tensor.is_neg()


def input_of(tensor: torch.Tensor, holds_data: bool = True) -> Node:
    shape = tuple(tensor.shape) if tensor.is_contiguous() else (span_of(tensor),)
    data = flat(tensor, math.prod(shape)) if holds_data else None
    return build.source(shape, dtype_name(tensor.dtype), data, is_aligned(tensor))


def layout_over_input(tensor: torch.Tensor) -> Layout:
    shape = tuple(tensor.shape)
    return Layout.dense(shape) if tensor.is_contiguous() else Layout(shape, tensor.stride())
