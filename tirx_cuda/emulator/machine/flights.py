"""Global memory that asynchronous copies are still reading or writing, and which threads must not touch."""

from dataclasses import dataclass

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch, PerRow, Unit
from tirx_cuda.emulator.machine.buffers import TAG_SHIFT
from tirx_cuda.emulator.numerics.arrays import Array


@dataclass(eq=False)
class Flight:
    addresses: PerRow  # of cells of `size` bytes; 0 for those that the copy skips
    size: int
    writes: bool
    pc: int
    buffer: int  # its number, so that accesses to other buffers cost nothing


class Flights(Unit):
    def __init__(self, batch: Batch) -> None:
        self.open: list[Flight] = []


def start(batch: Batch, addresses: Array, used: Array | bool, size: int, writes: bool) -> Flight | None:
    if not batch.checks:
        return None
    addresses = addresses.astype(np.uint64, copy=False) * used
    flight = Flight(PerRow(addresses), size, writes, batch.pc, int(addresses.max()) >> TAG_SHIFT)
    batch.unit(Flights).open.append(flight)
    return flight


def end(batch: Batch, flight: Flight | None) -> None:
    if flight is not None and flight in batch.unit(Flights).open:
        batch.unit(Flights).open.remove(flight)


def check(
    batch: Batch, addresses: Array, threads: Array, size: int, writes: bool, is_atomic: bool = False
) -> None:
    """Reports an ordinary access that races with a copy in flight. `addresses` and `threads` are 1-D."""
    buffer = int(addresses[0]) >> TAG_SHIFT
    for flight in batch.unit(Flights).open:
        is_reduction = batch.launch.kernel.steps[flight.pc].semantics.scope
        if flight.buffer == buffer and (writes or flight.writes) and not (is_atomic and is_reduction):
            grain = max(size, flight.size)
            hit = np.isin(addresses // grain, flight.addresses.data // grain) & (addresses != 0)
            if hit.any():
                place = batch.launch.memory.describe(int(addresses[hit.argmax()]))
                problem = (
                    f"{batch.who(threads[hit.argmax()])} {'writes' if writes else 'reads'} {place}, while a "
                    f"copy may still be {'writing' if flight.writes else 'reading'} it: wait for that first"
                )
                raise batch.fault("race", problem, also=[("The copy is", flight.pc)])
