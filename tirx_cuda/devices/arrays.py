"""Between torch and NumPy with no copy, for the narrow floats too."""

import warnings
from typing import Any

import numpy as np
import torch

from tirx_cuda.devices.device import TORCH_TYPES
from tirx_cuda.graph.elements import numpy_type

NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}

_BITS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


def to_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    return tensor.view(TORCH_TYPES[_BITS[tensor.itemsize]]).numpy().view(numpy_type(NAMES[tensor.dtype]))


def from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """torch has no read-only tensors, so the caller must remember that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array.view(_BITS[array.itemsize])).view(TORCH_TYPES[array.dtype.name])
