"""Global memory: the caller's arrays, used in place.

A device pointer is the host address with its buffer's number in the top 16 bits. So it keeps its
alignment, and an overrun is caught even if it lands in another argument. Number 0 is a plain host
address (from a struct or a table of pointers), which may point into any buffer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.coverage import Coverage
from tirx_cuda.emulator.machine.ledger import Ledger
from tirx_cuda.emulator.numerics.arrays import CELLS, Array

TAG_SHIFT = 48
SECTOR_SHIFT = 5
# Where each state space lies among generic addresses. Buffers take the numbers after these.
WINDOWS = {space: tag << TAG_SHIFT for tag, space in enumerate(("shared", "local", "param", "const"), 1)}

# (cells, index into them, positions among the accessing threads) -> the values that were there
Update: TypeAlias = Callable[[Array, Array, Array | slice], Array]


def in_window(address: Any, space: str) -> Any:
    """Whether a generic address, or each of an array of them, lies in the window of `space`."""
    return address >> TAG_SHIFT == WINDOWS[space] >> TAG_SHIFT


@dataclass(eq=False)
class Buffer:
    name: str
    data: Array  # bytes
    base: int  # the device address of data[0]
    counted: bool = True  # parameters and constants are not global traffic
    ledger: Ledger | None = None
    read: Coverage = field(default_factory=Coverage)
    written: Coverage = field(default_factory=Coverage)
    _cells: dict[int, Array] = field(default_factory=dict)

    @property
    def host(self) -> int:
        return int(self.data.__array_interface__["data"][0])

    def cells(self, size: int) -> Array:
        """The aligned `size`-byte cells; the one at byte `offset` has index `offset // size`."""
        if size not in self._cells:
            aligned = self.data[-self.base % size :]
            self._cells[size] = aligned[: len(aligned) // size * size].view(CELLS[size])
        return self._cells[size]


@dataclass(frozen=True)
class _Part:
    """The share of an access that falls in one buffer."""

    buffer: Buffer
    offsets: Array
    positions: Array | slice


class GlobalMemory:
    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}
        self.symbols: dict[object, int] = {}  # device addresses of the module's `.global` variables
        self._by_extent: dict[tuple[int, int, bool], Buffer] = {}

    def add(self, name: str, data: Array, low_bits: int | None = None) -> Buffer:
        """Map `data`. `low_bits` stands in for its host address."""
        buffer = Buffer(name, data, 0)
        known = self._by_extent.setdefault((buffer.host, len(data), data.flags.writeable), buffer)
        if known is buffer:
            tag = len(WINDOWS) + len(self._by_extent)
            buffer.base = tag << TAG_SHIFT | (buffer.host if low_bits is None else low_bits)
            self.buffers[tag] = buffer
        return known

    def add_window(self, space: str, name: str, data: Array) -> None:
        data.flags.writeable = False
        self.buffers[WINDOWS[space] >> TAG_SHIFT] = Buffer(name, data, WINDOWS[space], counted=False)

    # In the methods below `addresses` and `threads` are 1-D; a thread is `row * lanes + lane`.

    def read(self, batch: Batch, addresses: Array, threads: Array, size: int, repeats: int = 1) -> Array:
        """`repeats` is the number of rows that make this very access; 0 leaves it out of the profile."""
        parts = self._locate(batch, addresses, threads, size, "reads")
        values = np.empty(len(addresses), CELLS[size])
        for part in parts:
            found = part.buffer.cells(size).take(part.offsets >> size.bit_length() - 1)
            if repeats and part.buffer.counted:
                batch.launch.counters.bytes_read[batch.pc] += len(found) * size * repeats
                batch.launch.counters.sectors[batch.pc] += _sectors(part, threads) * repeats
                part.buffer.read.mark(part.offsets, size)
            if len(parts) == 1:
                return found
            values[part.positions] = found
        return values

    def write(
        self, batch: Batch, addresses: Array, threads: Array, values: Array, racy: bool = False
    ) -> None:
        """`racy` stores are those that the memory model lets conflict: volatile, relaxed, release."""
        size = values.itemsize
        for part in self._locate_writable(batch, addresses, threads, size):
            buffer, index = part.buffer, part.offsets >> size.bit_length() - 1
            mine = values[part.positions]
            if batch.checks and not racy:
                self._ledger(batch, buffer).write(batch, buffer, part.offsets, threads[part.positions], mine)
            else:
                buffer.cells(size)[index] = mine
        batch.launch.changes += 1

    def update(self, batch: Batch, addresses: Array, threads: Array, size: int, apply: Update) -> Array:
        old = np.empty(len(addresses), CELLS[size])
        for part in self._locate_writable(batch, addresses, threads, size):
            batch.launch.counters.bytes_read[batch.pc] += len(part.offsets) * size
            part.buffer.read.mark(part.offsets, size)
            old[part.positions] = apply(part.buffer.cells(size), part.offsets // size, part.positions)
        return old

    def check_alignment(self, batch: Batch, addresses: Array, threads: Array, size: int, verb: str) -> None:
        if int(np.bitwise_or.reduce(addresses)) % size:
            first = int((addresses % size != 0).argmax())
            problem = (
                f"{batch.who(threads[first])} {verb} {size} bytes at {self.describe(int(addresses[first]))}"
            )
            raise batch.fault("misaligned", f"{problem}, whose address is not a multiple of {size}")

    def describe(self, address: int) -> str:
        if (buffer := self.buffers.get(address >> TAG_SHIFT)) is not None:
            return f"offset {address - buffer.base} of {buffer.name} ({len(buffer.data)} bytes)"
        if (buffer := self._holding(address)) is not None:
            return f"offset {address - buffer.host} of {buffer.name} ({len(buffer.data)} bytes)"
        return f"address {address:#x}, " + (
            "through a null pointer" if address < 1 << 24 else "which is in no buffer"
        )

    def _locate_writable(self, batch: Batch, addresses: Array, threads: Array, size: int) -> list[_Part]:
        parts = self._locate(batch, addresses, threads, size, "writes")
        for part in parts:
            if not part.buffer.data.flags.writeable:
                place = self.describe(int(addresses[part.positions][0]))
                problem = f"{batch.who(threads[part.positions][0])} writes {place}, which is read-only"
                raise batch.fault("out-of-bounds", problem)
            batch.launch.counters.bytes_written[batch.pc] += len(part.offsets) * size
            part.buffer.written.mark(part.offsets, size)
            batch.launch.counters.sectors[batch.pc] += _sectors(part, threads)
        return parts

    def _holding(self, host_address: int) -> Buffer | None:
        holders = [b for b in self.buffers.values() if 0 <= host_address - b.host < len(b.data) and b.counted]
        return max(holders, key=lambda buffer: buffer.host + len(buffer.data), default=None)

    def _locate(self, batch: Batch, addresses: Array, threads: Array, size: int, verb: str) -> list[_Part]:
        self.check_alignment(batch, addresses, threads, size, verb)
        parts = []
        remaining: Array | slice = slice(None)
        while len(pending := addresses[remaining]):
            first = int(pending[0])
            buffer = self.buffers.get(first >> TAG_SHIFT) if first >> TAG_SHIFT else self._holding(first)
            base = 0 if buffer is None else buffer.base if first >> TAG_SHIFT else buffer.host
            if buffer is None or not 0 <= first - base <= len(buffer.data) - size:
                problem = f"{batch.who(threads[remaining][0])} {verb} {size} bytes at {self.describe(first)}"
                raise batch.fault("out-of-bounds", problem)
            offsets = pending - base  # an address below the base wraps to a huge offset
            if (buffer.base - base) % size:
                self.check_alignment(batch, offsets + buffer.base, threads[remaining], size, verb)
            if offsets.max() <= len(buffer.data) - size:
                parts.append(_Part(buffer, offsets.view(np.int64), remaining))
                break
            inside = offsets <= len(buffer.data) - size
            positions = np.arange(len(addresses))[remaining]
            parts.append(_Part(buffer, offsets[inside].view(np.int64), positions[inside]))
            remaining = positions[~inside]
        return parts

    def _ledger(self, batch: Batch, buffer: Buffer) -> Ledger:
        """Buffers that overlap share a ledger, so that writes through either are compared."""
        if buffer.ledger is None:
            group: list[Buffer] = []
            end = 0
            for other in sorted(self.buffers.values(), key=lambda other: other.host):
                if other.host >= end:
                    if buffer in group:
                        break
                    group = []
                group.append(other)
                end = max(end, other.host + len(other.data))
            buffer.ledger = Ledger(group[0].host, end, batch.geometry.clusters * batch.geometry.lanes)
            for member in group:
                member.ledger = buffer.ledger
        return buffer.ledger


def _sectors(part: _Part, threads: Array) -> int:
    """Distinct sectors, summed over warps."""
    keys = part.offsets + part.buffer.base % (1 << SECTOR_SHIFT)
    keys >>= SECTOR_SHIFT
    keys += threads[part.positions] >> 5 << TAG_SHIFT - SECTOR_SHIFT
    if (keys[1:] < keys[:-1]).any():
        keys.sort()
    return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))
