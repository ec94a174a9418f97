"""Bulk transfers in flight, for bulk.py and tma.py.

Data bound for shared memory lands when its mbarrier is tested. Data bound for global memory is read
and written when its bulk group is waited for; after a `.read` wait, the sanitizers still hold the write
in flight.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tirx_cuda.emulator.isa.atomic import Reduction
from tirx_cuda.emulator.machine import flights, global_memory, shared_addresses, shared_memory
from tirx_cuda.emulator.machine.batch import Batch, PerRow, Reader, Unit
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.mbarriers import Mbarriers
from tirx_cuda.emulator.machine.races import Access, Races, Strength
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.machine.shared_addresses import OFFSET_MASK, RANK_SHIFT
from tirx_cuda.emulator.numerics.arrays import CELLS, Array

CHUNK = 16  # bytes: the unit of every bulk copy and swizzle
_MAX_WRITING = 64  # beyond this many for a thread, the oldest count as written, which can only hide a race


@dataclass
class _Delivery:
    footprint: Footprint
    values: PerRow
    reduction: Reduction | None
    accesses: list[Access]  # the write; then the read, if the source is in shared memory too
    source: flights.Flight | None  # if it is in global memory
    bytes: int
    arrivals: int = 0

    def land(self, batch: Batch, time: int, agent: int) -> None:
        footprint, values = self.footprint, self.values.data
        if self.reduction is None:
            shared_memory.scatter(batch, footprint, values)
        else:
            cells, index = shared_memory.flat_cells(batch, footprint)
            operands = np.broadcast_to(values, (batch.rows, values.shape[1])).ravel()
            self.reduction.apply(batch, cells, index, np.zeros_like(index), [operands])
        flights.end(batch, self.source)
        for access in self.accesses:
            batch.unit(Races).complete(access, time, agent)
            if access.writes:
                batch.unit(Sanitizer).landed(footprint, access.pc, 0)


def deliver(
    batch: Batch,
    footprint: Footprint,
    values: Array,
    barrier: int,
    what: str,
    reduction: Reduction | None = None,
    source: Access | flights.Flight | None = None,
    paired: bool = False,
    padding: int = 0,
) -> None:
    """Start writing `values` to shared memory, to complete on the mbarrier at address `barrier`.

    If `paired`, that may be in the other block of a pair. It does not count `padding` bytes.
    """
    lane, stride = footprint.lanes[:1], batch.launch.shared_stride
    ((found, _),) = batch.unit(Mbarriers).find(batch, lane, np.array([[barrier]], np.uint64), remote=True)
    first, last = footprint.start // stride, (footprint.end - 1) // stride
    if first != last or found.offset // stride | paired != first | paired:
        raise batch.fault(
            "out-of-bounds", f"the {what} of {batch.who(lane[0])} signals an mbarrier of another block"
        )
    accesses = [source] if isinstance(source, Access) else []
    if batch.checks:
        strength = Strength.ATOMIC if reduction else Strength.PLAIN
        accesses.insert(0, batch.unit(Sanitizer).write(batch, footprint, values, strength, what))
    flight = source if isinstance(source, flights.Flight) else None
    size = footprint.index.size * footprint.size - padding
    found.in_flight.append(_Delivery(footprint, PerRow(values), reduction, accesses, flight, size))
    batch.launch.changes += 1


@dataclass(frozen=True)
class Cells:
    """The global side of one thread's copy: in each row, cells of `size` bytes in shared memory's order."""

    addresses: Array
    inside: Array  # cells outside a tensor are neither read nor written
    size: int
    convert: Callable[[Array], Array] = np.asarray  # from each row's source bytes to its destination's

    def threads(self, batch: Batch, lane: int) -> Array:
        return self.inside.nonzero()[0] * batch.geometry.lanes + lane


def multicast_ranks(batch: Batch, lane: int, mask: int) -> list[int]:
    if not 0 < mask < 1 << batch.geometry.ranks:
        problem = f"{batch.who(lane)} multicasts to {mask:#b} in a cluster of {batch.geometry.ranks}"
        raise batch.fault("out-of-bounds", problem)
    return [rank for rank in range(batch.geometry.ranks) if mask >> rank & 1]


def load(
    batch: Batch,
    lane: int,
    source: Cells,
    places: Array,
    barrier: int,
    ranks: int | None,
    what: str,
    fill: int = 0,
    paired: bool = False,
) -> None:
    """Copy to the chunks at `places`; with a multicast mask `ranks`, to those of each block in it."""
    rows = len(source.addresses)
    addresses = source.addresses[source.inside]
    threads = source.threads(batch, lane)
    filled = np.full((rows, source.inside.shape[1] * source.size // 2), fill, np.uint16)
    read = global_memory.read(batch, addresses, threads, source.size, batch.rows // rows)
    filled.view(read.dtype)[source.inside] = read
    values = source.convert(filled.view(np.uint8)).view(CELLS[CHUNK])
    if len(addresses):
        flights.check(batch, addresses, threads, source.size, writes=False)

    targets = [(places, barrier)]
    if ranks is not None:
        windows = [rank << RANK_SHIFT for rank in multicast_ranks(batch, lane, ranks)]
        kept = OFFSET_MASK | paired << RANK_SHIFT  # the barrier's address picks one block of each pair
        targets = [(places & OFFSET_MASK | window, barrier & kept | window & ~kept) for window in windows]
    # Once any block has its copy, the source has been read.
    flight = flights.start(batch, source.addresses, source.inside, source.size, writes=False)
    padding = values[0].nbytes - filled[0].nbytes
    for target, signal in targets:
        deliver(batch, chunks(batch, lane, target), values, signal, what, None, flight, paired, padding)


def chunks(batch: Batch, lane: int, addresses: Array) -> Footprint:
    return shared_addresses.footprint_of(batch, np.full(len(addresses), lane), addresses, CHUNK)


@dataclass
class _Store:
    pc: int
    group: int
    source: Footprint
    addresses: PerRow  # these four are a `Cells`
    inside: PerRow
    size: int
    convert: Callable[[Array], Array]
    reduction: Reduction | None
    access: Access | None
    flight: flights.Flight | None


def _targets(batch: Batch, lane: int, store: _Store) -> tuple[Array, Array, Array]:
    """Which cells of each row a store writes, and the address and the thread of each of those."""
    inside = np.broadcast_to(store.inside.data, (batch.rows, store.inside.data.shape[1]))
    addresses = np.broadcast_to(store.addresses.data, inside.shape)[inside]
    return inside, addresses, inside.nonzero()[0] * batch.geometry.lanes + lane


class Stores(Unit):
    """Each thread's bulk copies to global memory."""

    def __init__(self, batch: Batch) -> None:
        self.committed = np.zeros(batch.geometry.lanes, np.int64)
        self.in_flight: dict[int, list[_Store]] = defaultdict(list)
        # Those that have only been waited for with `.read`.
        self.writing: dict[int, deque[_Store]] = defaultdict(deque)

    def start(self, batch: Batch, source: Footprint, target: Cells, reduction: Reduction | None) -> None:
        lane, access = int(source.lanes[0]), None
        if batch.checks:
            needed = target.inside.max(axis=0).reshape(len(source.index), -1).min(axis=1)
            access = batch.unit(Sanitizer).read_async_proxy(batch, source, "bulk store", needed)
        flight = flights.start(batch, target.addresses, target.inside, target.size, writes=True)
        cells = PerRow(target.addresses), PerRow(target.inside), target.size, target.convert
        store = _Store(batch.pc, int(self.committed[lane]), source, *cells, reduction, access, flight)
        self.in_flight[lane].append(store)

    def land(self, batch: Batch, lane: int, oldest: int, only_read: bool = False) -> None:
        """Perform the lane's copies of groups before `oldest`."""
        waiting_pc, queue, writing = batch.pc, self.in_flight[lane], self.writing[lane]
        while queue and queue[0].group < oldest:
            store = queue.pop(0)
            batch.pc = store.pc  # its counts and faults belong to the copy, not to the wait
            self._perform(batch, lane, store, only_read)
            if only_read:
                writing.append(store)
            else:
                flights.end(batch, store.flight)
            if store.access is not None:
                batch.unit(Races).complete(store.access, batch.unit(Clocks).tick())
        while len(writing) > _MAX_WRITING or (writing and not only_read and writing[0].group < oldest):
            store = writing.popleft()
            flights.end(batch, store.flight)
            if batch.checks:
                batch.pc = store.pc
                global_memory.complete(batch, *_targets(batch, lane, store)[1:], store.size)
        batch.pc = waiting_pc

    def _perform(self, batch: Batch, lane: int, store: _Store, only_read: bool) -> None:
        cells = store.convert(store.source.gather(batch.shared).view(np.uint8)).view(CELLS[store.size])
        inside, addresses, threads = _targets(batch, lane, store)
        values, reduction = cells[inside], store.reduction
        if reduction is None:
            global_memory.write(batch, addresses, threads, values, only_read)
            return
        global_memory.update(
            batch,
            addresses,
            threads,
            store.size,
            lambda target, index, at: reduction.apply(batch, target, index, threads[at], [values[at]]),
            in_flight=only_read,
        )

    def finish(self, batch: Batch) -> None:
        # On Blackwell, CUTLASS's own GEMMs leave their last stores committed, with no wait.
        may_leave = batch.launch.kernel.arch.capability >= 100
        for lane, queue in self.in_flight.items():
            if queue and batch.checks and not (may_leave and queue[-1].group < self.committed[lane]):
                problem = (
                    f"the block of {batch.who(lane)} exits, freeing its shared memory, while this bulk store "
                    "may still be reading it: commit it and wait with cp.async.bulk.wait_group"
                )
                raise batch.fault("race", problem, pc=queue[0].pc)
            self.land(batch, lane, self.committed[lane] + 1)


def per_thread(batch: Batch, lanes: Mask, readers: list[Reader]) -> list[list[int]]:
    """For each thread: its lane, then the values of `readers`, on which the rows must agree."""
    index = batch.common_lanes(lanes)
    columns = [batch.common(read(batch), index).tolist() for read in readers]
    return [list(values) for values in zip(index.tolist(), *columns, strict=True)]


def column(batch: Batch, value: Array, lane: int) -> Array:
    """One thread's value in each row, of shape (rows or 1, 1)."""
    return batch.at(value, np.array([lane]))


def span(batch: Batch, lane: int, address: int, size: int, align: int = CHUNK) -> Array:
    """The addresses of the chunks of a shared range."""
    if size % CHUNK:
        raise batch.fault(
            "misaligned", f"{batch.who(lane)} copies {size} bytes, which is not a multiple of 16"
        )
    shared_addresses.offsets_of(batch, np.array([lane]), np.array([address], np.uint64), size, align)
    return np.arange(0, size, CHUNK) + address % 2**32
