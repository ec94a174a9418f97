"""Reads, writes and updates global memory, with bounds and sector counts.

`addresses` and `threads` are 1-D; a thread is `row * lanes + lane`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.buffers import TAG_SHIFT, Buffer
from tirx_cuda.emulator.machine.global_races import Access
from tirx_cuda.emulator.machine.semantics import Semantics
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, differs

SECTOR_SHIFT = 5

# (cells, index into them, positions among the accessing threads) -> the values that were there
Update: TypeAlias = Callable[[Array, Array, Array | slice], Array]


@dataclass(frozen=True)
class _Part:
    """The share of an access that falls in one buffer."""

    buffer: Buffer
    offsets: Array
    positions: Array | slice


def read(batch: Batch, addresses: Array, threads: Array, size: int, repeats: int = 1) -> Array:
    """`repeats` is the number of rows that make this very access; 0 leaves it out of the profile."""
    parts = _locate(batch, addresses, threads, size, "reads")
    values = np.empty(len(addresses), CELLS[size])
    for part in parts:
        found = part.buffer.cells(size).take(part.offsets >> size.bit_length() - 1)
        if repeats and part.buffer.counted:
            batch.launch.counters.bytes_read[batch.pc] += len(found) * size * repeats
            batch.launch.counters.sectors[batch.pc] += _sectors(part, threads) * repeats
            part.buffer.read.mark(part.offsets, size)
            if part.buffer.ledger is not None:
                _access(batch, part, threads, size, repeats).read()
        if len(parts) == 1:
            return found
        values[part.positions] = found
    return values


def read_tensor_map(batch: Batch, addresses: Array, threads: Array) -> Array:
    """Words of 8 bytes, through the tensor-map proxy."""
    semantics, repeats = (
        Semantics(proxy="tensormap"),
        batch.rows // (int(threads[-1]) // batch.geometry.lanes + 1),
    )
    for part in _locate(batch, addresses, threads, 8, "reads"):
        if part.buffer.ledger is not None and part.buffer.ledger.planes:
            _access(batch, part, threads, 8, repeats, semantics).read()
    return read(batch, addresses, threads, 8, repeats=0)


def write(batch: Batch, addresses: Array, threads: Array, values: Array, in_flight: bool = False) -> None:
    """A write that is left `in_flight` is ordered before nothing until `complete`."""
    size = values.itemsize
    for part in _locate_writable(batch, addresses, threads, size):
        if batch.checks:
            _access(batch, part, threads, size, in_flight=in_flight).write(values[part.positions])
        else:
            part.buffer.cells(size)[part.offsets >> size.bit_length() - 1] = values[part.positions]
    batch.launch.changes += 1


def update(
    batch: Batch,
    addresses: Array,
    threads: Array,
    size: int,
    apply: Update,
    expected: Array | None = None,
    in_flight: bool = False,
) -> Array:
    """Atomics. With `expected`, only the threads that find that value write."""
    old = np.empty(len(addresses), CELLS[size])
    for part in _locate_writable(batch, addresses, threads, size):
        batch.launch.counters.bytes_read[batch.pc] += len(part.offsets) * size
        part.buffer.read.mark(part.offsets, size)
        index = part.offsets // size
        found = old[part.positions] = apply(part.buffer.cells(size), index, part.positions)
        if batch.checks:
            wrote = None if expected is None else ~differs(found, expected[part.positions])
            turns = partial(batch.turns, index, threads[part.positions])
            _access(batch, part, threads, size, in_flight=in_flight).update(found, turns, wrote)
    return old


def complete(batch: Batch, addresses: Array, threads: Array, size: int) -> None:
    """The end of the running step's earlier write or update."""
    for part in _locate(batch, addresses, threads, size, "writes"):
        _access(batch, part, threads, size).complete()


def _access(
    batch: Batch,
    part: _Part,
    threads: Array,
    size: int,
    repeats: int = 1,
    semantics: Semantics | None = None,
    in_flight: bool = False,
) -> Access:
    offsets, threads = part.offsets, threads[part.positions]
    if repeats > 1:
        offsets = np.tile(offsets, repeats)
        threads = (np.arange(repeats)[:, None] * batch.geometry.lanes + threads).reshape(-1)
    return Access(batch, part.buffer, offsets, threads, size, semantics or batch.step.semantics, in_flight)


def check_alignment(batch: Batch, addresses: Array, threads: Array, size: int, verb: str) -> None:
    memory = batch.launch.memory
    if int(np.bitwise_or.reduce(addresses)) % size:
        first = int((addresses % size != 0).argmax())
        problem = (
            f"{batch.who(threads[first])} {verb} {size} bytes at {memory.describe(int(addresses[first]))}"
        )
        raise batch.fault("misaligned", f"{problem}, whose address is not a multiple of {size}")


def _locate_writable(batch: Batch, addresses: Array, threads: Array, size: int) -> list[_Part]:
    memory, parts = batch.launch.memory, _locate(batch, addresses, threads, size, "writes")
    for part in parts:
        if not part.buffer.data.flags.writeable:
            place = memory.describe(int(addresses[part.positions][0]))
            problem = f"{batch.who(threads[part.positions][0])} writes {place}, which is read-only"
            raise batch.fault("out-of-bounds", problem)
        if batch.checks and (strays := part.buffer.in_gaps(part.offsets, size)) is not None and strays.any():
            thread, address = (each[part.positions][strays.argmax()] for each in (threads, addresses))
            problem = f"{batch.who(thread)} writes {size} bytes at {memory.describe(int(address))}"
            raise batch.fault("out-of-bounds", f"{problem}, between the elements of that strided view")
        batch.launch.counters.bytes_written[batch.pc] += len(part.offsets) * size
        part.buffer.written.mark(part.offsets, size)
        batch.launch.counters.sectors[batch.pc] += _sectors(part, threads)
    return parts


def _locate(batch: Batch, addresses: Array, threads: Array, size: int, verb: str) -> list[_Part]:
    check_alignment(batch, addresses, threads, size, verb)
    memory, parts = batch.launch.memory, []
    remaining: Array | slice = slice(None)
    while len(pending := addresses[remaining]):
        first = int(pending[0])
        buffer, base = memory.find(first) or (None, 0)
        if buffer is None or not 0 <= first - base <= len(buffer.data) - size:
            problem = f"{batch.who(threads[remaining][0])} {verb} {size} bytes at {memory.describe(first)}"
            raise batch.fault("out-of-bounds", problem)
        offsets = pending - base  # an address below the base wraps to a huge offset
        if (buffer.base - base) % size:
            check_alignment(batch, offsets + buffer.base, threads[remaining], size, verb)
        if offsets.max() <= len(buffer.data) - size:
            parts.append(_Part(buffer, offsets.view(np.int64), remaining))
            break
        inside = offsets <= len(buffer.data) - size
        positions = np.arange(len(addresses))[remaining]
        parts.append(_Part(buffer, offsets[inside].view(np.int64), positions[inside]))
        remaining = positions[~inside]
    return parts


def _sectors(part: _Part, threads: Array) -> int:
    """Distinct sectors, summed over warps."""
    keys = part.offsets + part.buffer.base % (1 << SECTOR_SHIFT)
    keys >>= SECTOR_SHIFT
    keys += threads[part.positions] >> 5 << TAG_SHIFT - SECTOR_SHIFT
    if (keys[1:] < keys[:-1]).any():
        keys.sort()
    return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))
