"""The buffers of global memory: the caller's arrays, used in place.

A device pointer is the host address with its buffer's number in the top 16 bits. So it keeps its
alignment, and an overrun is caught even if it lands in another argument. Number 0 is a plain host
address (from a struct or a table of pointers), which may point into any buffer. A buffer keeps its number
from launch to launch, since a kernel may leave a pointer in memory for the next.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tirx_cuda.emulator.machine.coverage import Coverage
from tirx_cuda.emulator.machine.ledger import Ledger
from tirx_cuda.emulator.numerics.arrays import CELLS, Array
from tirx_cuda.emulator.ptx.dataflow import LOADED
from tirx_cuda.emulator.ptx.syntax import Symbol
from tirx_cuda.errors import LaunchError

TAG_SHIFT = 48
# Where each state space lies among generic addresses. Buffers take the numbers after these.
WINDOWS = {space: tag << TAG_SHIFT for tag, space in enumerate(("shared", "local", "param", "const"), 1)}

# What the driver gives a cooperative launch for its grid barrier. Kernels find it in %envreg1 and %envreg2.
GRID_WORKSPACE = len(WINDOWS) + 1 << TAG_SHIFT
_FIRST_VARIABLE = len(WINDOWS) + 2
_TAGS = range(1 << 14, 1 << 15)  # of arguments


def in_window(address: Any, space: str) -> Any:
    """Whether a generic address, or each of an array of them, lies in the window of `space`."""
    return address >> TAG_SHIFT == WINDOWS[space] >> TAG_SHIFT


@dataclass(eq=False)
class Buffer:
    name: str
    data: Array  # bytes
    base: int  # the device address of data[0]
    counted: bool = True  # parameters and constants are not global traffic
    # The `View.rows` of each argument that has this extent; a variable has none.
    views: list[tuple[tuple[int, int], ...]] = field(default_factory=list)
    ledger: Ledger | None = None  # only if the kernel may write it
    read: Coverage = field(default_factory=Coverage)
    written: Coverage = field(default_factory=Coverage)
    _cells: dict[int, Array] = field(default_factory=dict)

    @cached_property
    def host(self) -> int:
        return int(self.data.__array_interface__["data"][0])

    def in_gaps(self, offsets: Array, size: int) -> Array | None:
        """Which accesses touch a byte between the rows of its views; None if it has no such bytes."""
        if not self.views or not all(self.views):
            return None
        strays = np.ones(len(offsets), bool)
        for rows in self.views:
            within, outside = offsets, np.zeros(len(offsets), bool)
            for stride, used in rows:
                within = within % stride
                outside |= within + size > used
            strays &= outside
        return strays

    def cells(self, size: int) -> Array:
        """The aligned `size`-byte cells; the one at byte `offset` has index `offset // size`."""
        if size not in self._cells:
            aligned = self.data[-self.base % size :]
            self._cells[size] = aligned[: len(aligned) // size * size].view(CELLS[size])
        return self._cells[size]


_Extent: TypeAlias = tuple[int, int, bool]  # a host address, a length, and whether it may be written


class _Tags:
    """The numbers of the buffers that the latest launches had."""

    def __init__(self) -> None:
        self.of_extent: OrderedDict[_Extent, int] = OrderedDict()
        self.to_host: dict[int, int] = {}  # what to add to a device address that has this number
        self.lock = threading.Lock()

    def base(self, extent: _Extent, low_bits: int) -> int:
        with self.lock:
            if (tag := self.of_extent.pop(extent, None)) is None:
                taken = len(self.of_extent)
                tag = _TAGS[taken] if taken < len(_TAGS) else self.of_extent.popitem(last=False)[1]
            base = tag << TAG_SHIFT | low_bits
            self.of_extent[extent], self.to_host[tag] = tag, extent[0] - base
            return base


_tags = _Tags()


class GlobalMemory:
    def __init__(self) -> None:
        workspace = Buffer("the grid barrier", np.zeros(8, np.uint8), GRID_WORKSPACE)
        self.buffers = {GRID_WORKSPACE >> TAG_SHIFT: workspace}
        self.symbols: dict[Symbol, int] = {}  # device addresses of the module's `.global` variables
        self.pointers: dict[Symbol, Buffer | None] = {}  # what each parameter points into; None: anything
        self._by_extent: dict[_Extent, Buffer] = {}

    def add(self, name: str, data: Array, low_bits: int | None = None) -> Buffer:
        """Map `data`. `low_bits` stands in for its host address."""
        buffer = Buffer(name, data, 0)
        extent = buffer.host, len(data), data.flags.writeable
        known = self._by_extent.setdefault(extent, buffer)
        if known is buffer:
            buffer.base = _tags.base(extent, buffer.host if low_bits is None else low_bits)
            if self.buffers.setdefault(buffer.base >> TAG_SHIFT, buffer) is not buffer:
                raise LaunchError(f"a launch can reach at most {len(_TAGS):,} tensors")
        return known

    def add_variable(self, position: int, name: str, data: Array) -> Buffer:
        tag = _FIRST_VARIABLE + position
        buffer = self.buffers[tag] = Buffer(f"variable {name}", data, tag << TAG_SHIFT | 1 << 32)
        return buffer

    def add_window(self, space: str, name: str, data: Array) -> None:
        data.flags.writeable = False
        self.buffers[WINDOWS[space] >> TAG_SHIFT] = Buffer(name, data, WINDOWS[space], counted=False)

    def find(self, address: int) -> tuple[Buffer, int] | None:
        """The buffer that an address points into, and where it starts among such addresses."""
        tag = address >> TAG_SHIFT
        if (buffer := self.buffers.get(tag)) is not None:
            return buffer, buffer.base
        shift = _tags.to_host.get(tag, 0)
        buffer = self.holding(address + shift)
        return None if buffer is None else (buffer, buffer.host - shift)

    def describe(self, address: int) -> str:
        if found := self.find(address):
            buffer, base = found
            return f"offset {address - base} of {buffer.name} ({len(buffer.data)} bytes)"
        return f"address {address:#x}, " + (
            "through a null pointer" if address < 1 << 24 else "which is in no buffer"
        )

    def holding(self, host_address: int) -> Buffer | None:
        holders = [b for b in self.buffers.values() if 0 <= host_address - b.host < len(b.data) and b.counted]
        return max(holders, key=lambda buffer: buffer.host + len(buffer.data), default=None)

    def shadow_targets(self, writes: Iterable[frozenset[Symbol]], flags: Iterable[frozenset[Symbol]]) -> None:
        """Reads are recorded only in the buffers that addresses of these origins may write."""
        for buffer in self.reached(writes):
            self.shadow(buffer)
        for buffer in self.reached(flags):
            if buffer.ledger is not None:
                buffer.ledger.is_observed = True

    def reached(self, addresses: Iterable[frozenset[Symbol]]) -> set[Buffer]:
        reached: set[Buffer | None] = set()
        for origins in addresses:
            found = {self.pointers[origin] for origin in origins if origin in self.pointers}
            found |= {
                self.buffers[self.symbols[each] >> TAG_SHIFT] for each in origins if each in self.symbols
            }
            is_private = any(origin.space in ("shared", "local") for origin in origins)
            reached |= {None} if LOADED in origins or not (found or is_private) else found
        buffers = self.buffers.values()
        return {
            each for each in buffers if (each in reached or None in reached) and each.data.flags.writeable
        }

    def shadow(self, buffer: Buffer) -> Ledger:
        """Buffers that overlap share a ledger, so that accesses through either are compared."""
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
            buffer.ledger = Ledger(group[0].host, end)
            for member in group:
                member.ledger = buffer.ledger
        return buffer.ledger
