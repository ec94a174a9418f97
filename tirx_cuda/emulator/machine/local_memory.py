"""Each thread's own memory: its bounds, and which of its bits are undefined.

`offsets`, `threads` and values are 1-D.
"""

import numpy as np

from tirx_cuda.emulator.machine.batch import UNWRITTEN, Batch, PerRow, Unit
from tirx_cuda.emulator.machine.undefined import Doubt, Origin
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, split


class _Shadow(Unit):
    def __init__(self, batch: Batch) -> None:
        self.undefined = PerRow(np.full(batch.local.shape, 0xFF, np.uint8))
        self.spoiled_by: Origin | None = None  # the last undefined value that was stored


def _cells(memory: Array, size: int) -> Array:
    return memory.reshape(-1).view(CELLS[size])


def _index(batch: Batch, offsets: Array, threads: Array, size: int) -> Array:
    offsets, available = offsets.astype(np.int64), batch.launch.kernel.linked.local_bytes
    outside = (offsets < 0) | (offsets > available - size)
    if (bad := outside | (offsets & size - 1 != 0)).any():
        first = bad.argmax()
        problem = f"{batch.who(threads[first])} accesses {size} bytes at {_describe(batch, offsets[first])}"
        raise batch.fault("out-of-bounds" if outside[first] else "misaligned", problem)
    return np.asarray(threads * batch.local.shape[2] + offsets >> size.bit_length() - 1)


def _describe(batch: Batch, offset: int) -> str:
    return f"offset {offset} of its local memory ({batch.launch.kernel.linked.local_bytes} bytes)"


def load(batch: Batch, offsets: Array, threads: Array, size: int) -> tuple[Array, Doubt | None]:
    index = _index(batch, offsets, threads, size)
    values = _cells(batch.local, size).take(index)
    if not batch.checks:
        return values, None
    shadow = batch.unit(_Shadow)
    flags = _cells(shadow.undefined.data, size).take(index)
    if not flags.view(np.uint8).any():
        return values, None
    fresh = (split(flags, np.uint8) != 0) & (split(values, np.uint8) == UNWRITTEN)
    if shadow.spoiled_by and not fresh.any():
        return values, (flags, shadow.spoiled_by)
    first, byte = np.argwhere(fresh)[0].tolist()
    place = _describe(batch, int(offsets[first]) + byte)
    problem = f"{batch.who(threads[first])} reads {place}, which it has not written"
    return values, (flags, Origin("uninitialized", problem, batch.pc))


def store(batch: Batch, offsets: Array, threads: Array, values: Array, doubt: Doubt | None) -> None:
    size = values.itemsize
    index = _index(batch, offsets, threads, size)
    _cells(batch.local, size)[index] = values
    batch.launch.changes += 1
    if batch.checks:
        shadow = batch.unit(_Shadow)
        flags, shadow.spoiled_by = doubt or (np.zeros((), CELLS[size]), shadow.spoiled_by)
        _cells(shadow.undefined.data, size)[index] = flags
