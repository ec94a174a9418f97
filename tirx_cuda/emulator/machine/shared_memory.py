"""Reads and writes shared memory."""

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.machine.undefined import Origin
from tirx_cuda.emulator.numerics.arrays import CELLS, Array


def scatter(batch: Batch, footprint: Footprint, values: Array) -> None:
    batch.shared.view(CELLS[footprint.size])[:, footprint.index] = values
    batch.launch.changes += 1


def flat_cells(batch: Batch, footprint: Footprint) -> tuple[Array, Array]:
    """All rows' cells as one array, and the indices into it of the accesses of each row in turn."""
    cells = batch.shared.view(CELLS[footprint.size])
    index = np.arange(batch.rows)[:, None] * cells.shape[1] + footprint.index
    return cells.reshape(-1), index.reshape(-1)


def load(
    batch: Batch, footprint: Footprint, strength: Strength = Strength.PLAIN, strict: bool = True
) -> Array:
    """Unless `strict`, it is the caller who must follow up `unwritten`."""
    batch.launch.counters.conflicts[batch.pc] += footprint.bank_conflicts * batch.rows
    if batch.checks:
        batch.unit(Sanitizer).read(batch, footprint, strength, needed=strict)
    return footprint.gather(batch.shared)


def unwritten(batch: Batch, footprint: Footprint) -> tuple[Array, Origin] | None:
    """If any are, which bytes of each access are undefined, and why."""
    return batch.unit(Sanitizer).unwritten(batch, footprint) if batch.checks else None


def store(batch: Batch, footprint: Footprint, values: Array, strength: Strength = Strength.PLAIN) -> None:
    batch.launch.counters.conflicts[batch.pc] += footprint.bank_conflicts * batch.rows
    if batch.checks:
        batch.unit(Sanitizer).write(batch, footprint, values, strength)
    scatter(batch, footprint, values)
