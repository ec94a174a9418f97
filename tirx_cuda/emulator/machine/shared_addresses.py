"""Where a shared address lies: its block, its variable, its bounds and its swizzle.

As on hardware, a shared address holds its block's rank in the cluster above bit 24, so the address
of a block's own variable is also valid in the cluster's window. An offset is a place in a row of
`Batch.shared`, which holds the windows of all the cluster's blocks.
"""

from collections.abc import Collection
from typing import TypeAlias

import numpy as np

from tirx_cuda.emulator.faults import FaultKind
from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.layout import readable
from tirx_cuda.emulator.ptx.syntax import Symbol

RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
NOT_SHARED = 1 << 31  # stands for a generic address outside the shared window
_MAX_CACHED_FOOTPRINTS = 2048

_Variables: TypeAlias = tuple[Array, Array, list[str]]  # starts, ends and names


def locate(batch: Batch, address: Array, lanes: Mask, size: int) -> Footprint:
    """The footprint of one access by each of `lanes`. Forks the batch if its rows disagree."""
    index = batch.common_lanes(lanes)
    return footprint_of(batch, index, batch.common(address, index), size)


def footprint_of(batch: Batch, lanes: Array, addresses: Array, size: int) -> Footprint:
    cache = batch.launch.cache
    key = (size, batch.step.variables, lanes.tobytes(), addresses.tobytes())
    found: Footprint | None = cache.get(key)
    if found is None:
        if len(cache) > _MAX_CACHED_FOOTPRINTS:
            cache.clear()
        found = cache[key] = Footprint(lanes, offsets_of(batch, lanes, addresses, size), size)
    return found


def offsets_of(batch: Batch, lanes: Array, addresses: Array, size: int, align: int = 0) -> Array:
    """Checks that each access is aligned and lies within one variable."""
    # Compilers do shared address arithmetic in 32 bits, even in 64-bit registers.
    addresses = addresses.astype(np.uint32).astype(np.int64)
    ranks, within = addresses >> RANK_SHIFT, addresses & OFFSET_MASK
    variables = _variables(batch, batch.step.variables)
    starts, ends, _ = variables
    variable = np.searchsorted(starts, within, "right") - 1
    outside = (variable < 0) | (within + size > ends[variable]) | (ranks >= batch.geometry.ranks)
    align = align or size
    checks: list[tuple[FaultKind, Array, str]] = [
        ("out-of-bounds", outside, ""),
        ("misaligned", within % align != 0, f", whose address is not a multiple of {align}"),
    ]
    for kind, bad, remark in checks:
        if bad.any():
            first = int(bad.argmax())
            place = _describe_address(batch, int(addresses[first]), int(lanes[first]), variables)
            raise batch.fault(kind, f"{batch.who(lanes[first])} accesses {size} bytes at {place}{remark}")
    return np.asarray(ranks * batch.launch.shared_stride + within)


def _variables(batch: Batch, only: Collection[Symbol] = ()) -> _Variables:
    """Variables lie side by side, so an overrun shows only against those that the address came from."""
    layout = batch.launch.kernel.shared
    spans = [
        (symbol.address, symbol.size, symbol.name)
        for symbol in layout.variables
        if symbol in only or not only
    ]
    if not only or any(symbol.dynamic for symbol in only):
        spans.append((layout.dynamic_start, batch.launch.dynamic_shared, layout.dynamic_name))
    starts, sizes, names = zip(*spans, strict=True)
    return np.array(starts), np.add(starts, sizes), list(names)


def _describe_address(batch: Batch, address: int, lane: int, variables: _Variables) -> str:
    if address == NOT_SHARED:
        return "a generic address outside shared memory; for a shared address, add .shared to the instruction"
    rank, within = divmod(address, 1 << RANK_SHIFT)
    if rank >= batch.geometry.ranks:
        rank = int(batch.geometry.rank[lane])
        within = int(np.uint32(address).view(np.int32))
    starts, ends, names = variables
    distance = np.maximum(starts - within, within - ends + 1) + (starts == ends) * (1 << 40)
    nearest = int(distance.argmin())
    size = ends[nearest] - starts[nearest]
    hint = "; is shared_bytes missing?" if size == 0 else ""
    place = f"offset {within - starts[nearest]} of shared {readable(names[nearest])} ({size} bytes{hint})"
    if rank != batch.geometry.rank[lane]:
        place += f" in {batch.geometry.block_name(int(batch.clusters[0]), rank)}"
    return place


def describe(batch: Batch, offset: int, lane: int) -> str:
    rank, within = divmod(int(offset), batch.launch.shared_stride)
    return _describe_address(batch, rank << RANK_SHIFT | within, int(lane), _variables(batch))


def swizzled(addresses: Array, span: int, phase: int = 0) -> Array:
    """The swizzle of TMA and wgmma: address bits 7 and up permute the 16-byte chunks of each span."""
    return np.asarray(addresses ^ ((addresses >> 7) - phase & span // 16 - 1) << 4)
