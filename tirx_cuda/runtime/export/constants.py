"""The bytes of a constant that an artifact uses. The rest of a tensor's storage may be private."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tirx_cuda.loader.manifest import Sparse
from tirx_cuda.loader.routine import View

_ALLOCATION_ALIGNMENT = 256  # bytes, of any GPU buffer


class Read(NamedTuple):
    """A view that a launch or the caller is given."""

    view: View
    elements: NDArray[np.bool_] | bool = True  # those of them that it may read, in the view's shape


def used_part(storage: torch.UntypedStorage, reads: Sequence[Read]) -> tuple[int, bytes]:
    """Where in `storage` the constant starts, and its contents. Each view stays at least as aligned."""
    reads = [read for read in reads if read.view.end]
    if not reads:
        return 0, b""
    alignment = max(math.gcd(view.offset, _ALLOCATION_ALIGNMENT) for view, _ in reads)
    start = min(view.offset for view, _ in reads) // alignment * alignment
    end = max(view.end for view, _ in reads)
    is_used = np.zeros(end - start, bool)
    for view, elements in reads:
        strides = (*(stride * view.itemsize for stride in view.strides), 1)
        as_strided(is_used[view.offset - start :], (*view.shape, view.itemsize), strides)[elements] = True
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    data = whole[start:end].cpu().numpy()
    if is_used.all():
        return start, data.tobytes()
    edges = np.flatnonzero(np.diff(is_used, prepend=False, append=False))
    return start, Sparse.of(len(data), edges.tolist(), data[is_used].tobytes())
