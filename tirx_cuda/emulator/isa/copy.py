"""cp.async: each thread's own copies from global to shared memory (PTX ISA 9.7.9.25.3)."""

from dataclasses import dataclass

import numpy as np

from tirx_cuda.emulator.isa.memory import PREFETCH_SIZES
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import flights, global_memory, shared_addresses, shared_memory, spaces
from tirx_cuda.emulator.machine.batch import Batch, PerRow, Run, Unit
from tirx_cuda.emulator.machine.clocks import SEEN, Clocks
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.mbarriers import Mbarriers
from tirx_cuda.emulator.machine.races import Access, Races, Strength
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, split
from tirx_cuda.emulator.ptx.syntax import Not, Number, Register


@dataclass
class _Copy:
    serial: int
    footprint: Footprint
    values: PerRow
    groups: Array  # for each thread, the group that the copy is in
    access: Access | None
    source: flights.Flight | None


class _Copies(Unit):
    """The data reaches shared memory only when something waits for it."""

    def __init__(self, batch: Batch) -> None:
        self.committed = np.zeros(batch.geometry.lanes, np.int64)
        self.in_flight: list[_Copy] = []
        self.issued = 0
        self.landed_on_barriers: Array | None = None  # a vector; a later wait_group covers these too

    def land(self, batch: Batch, due: list[Array], time: int, agent: int | None) -> None:
        """`due` selects, for each copy in flight, the threads whose part of it is over."""
        remaining = []
        # CUTLASS hands such copies to Blackwell's tensor cores through an mbarrier, with no proxy fence.
        needs_fence = agent is None or not batch.launch.kernel.arch.has("sm_100f")
        for copy, part in zip(self.in_flight, due, strict=True):
            if part.any():
                done = copy.footprint.subset(part)
                shared_memory.scatter(
                    batch, done, copy.values.data if part.all() else copy.values.data[:, part]
                )
                if copy.access is not None:
                    batch.unit(Sanitizer).landed(done, copy.access.pc, time * needs_fence, agent)
                    copy.access = batch.unit(Races).complete(copy.access, time, agent, part)
                if part.all():
                    flights.end(batch, copy.source)
                    continue
                if copy.source is not None:
                    copy.source.addresses = PerRow(copy.source.addresses.data[:, ~part])
                copy.footprint = copy.footprint.subset(~part)
                copy.groups = copy.groups[~part]
                copy.values = PerRow(copy.values.data[:, ~part])
            remaining.append(copy)
        self.in_flight = remaining


def _read_prefixes(batch: Batch, address: Array, lanes: Mask, size: int, lengths: Array) -> Array:
    """The first `lengths` bytes at each address, padded with zeros. Nothing past them is touched."""
    if (too_long := batch.simplify(lanes & (lengths > size))) is not None:
        raise batch.fault(
            "out-of-bounds", f"{batch.who_all(too_long)} give a source size above the copy's {size}"
        )
    values = np.zeros((1, 1), CELLS[size])
    if (whole := batch.simplify(lanes & (lengths == size))) is not None:
        values = spaces.load(batch, "global", address, whole, size, Strength.PLAIN)
    if (partial := batch.simplify(lanes & (lengths > 0) & (lengths < size))) is not None:
        threads = spaces.threads_of(batch, partial, batch.rows)
        starts, counts = (spaces.flatten(batch, value, threads, batch.rows) for value in (address, lengths))
        global_memory.check_alignment(batch, starts, threads, size, "reads")
        which, byte = np.nonzero(np.arange(size) < counts[:, None])
        octets = global_memory.read(batch, starts[which] + byte.astype(np.uint64), threads[which], 1)
        values = np.broadcast_to(values, (batch.rows, batch.geometry.lanes)).copy()
        split(values.reshape(-1), np.uint8)[threads[which], byte] = octets
    return values


@form(f"cp async ca|cg shared|shared::cta global [L2::cache_hint] [{PREFETCH_SIZES}]", since="sm_80")
def _copy(op: Op) -> Run:
    hinted = op.has("L2::cache_hint")
    target, source, length, *optional = op.take(3 + hinted, 4 + hinted)
    size = op.immediate(length, (16,) if op.has("cg") else (4, 8, 16))
    destination, origin = op.address(target, "shared"), op.address(source, "global")
    limit = optional[0] if len(optional) > hinted else Number(size)
    ignores = isinstance(limit, Not) or (isinstance(limit, Register) and limit.bits == 1)
    read_limit = op.source(limit, "pred" if ignores else "u32")

    def run(batch: Batch, lanes: Mask) -> None:
        footprint = shared_addresses.locate(batch, destination(batch), lanes, size)
        copies = batch.unit(_Copies)
        lengths = ~read_limit(batch) * size if ignores else read_limit(batch)
        values = batch.at(_read_prefixes(batch, origin(batch), lanes, size, lengths), footprint.lanes)
        batch.launch.counters.conflicts[batch.pc] += footprint.bank_conflicts * batch.rows
        sanitizer = batch.unit(Sanitizer) if batch.checks else None
        access = sanitizer.write(batch, footprint, values, what="cp.async") if sanitizer else None
        copies.issued += 1
        sources, whole = (batch.at(value, footprint.lanes) for value in (origin(batch), lengths == size))
        flight = flights.start(batch, sources, whole, size, writes=False)
        groups = copies.committed[footprint.lanes]
        copies.in_flight.append(_Copy(copies.issued, footprint, PerRow(values), groups, access, flight))

    return run


@form("cp async commit_group|wait_group|wait_all", since="sm_80")
def _commit_or_wait(op: Op) -> Run:
    commits, waits = not op.has("wait_group"), not op.has("commit_group")
    allowed = sum(op.immediate(count) for count in op.take(0 if commits else 1))

    def run(batch: Batch, lanes: Mask) -> None:
        here = batch.common_mask(lanes)
        copies = batch.unit(_Copies)
        clocks = batch.unit(Clocks)
        copies.committed += here & commits
        if waits:
            oldest = np.where(here, copies.committed - allowed, 0)
            due = [copy.groups < oldest[copy.footprint.lanes] for copy in copies.in_flight]
            copies.land(batch, due, clocks.tick(), None)
            if copies.landed_on_barriers is not None:
                clocks.acquire(here.nonzero()[0], copies.landed_on_barriers)

    return run


@dataclass
class _Arrival:
    """Threads that arrive at a barrier once their copies so far have landed."""

    lanes: Array
    last_serial: int
    arrivals: int
    bytes: int = 0

    def land(self, batch: Batch, time: int, agent: int) -> None:
        copies = batch.unit(_Copies)
        due = [
            np.isin(copy.footprint.lanes, self.lanes) & (copy.serial <= self.last_serial)
            for copy in copies.in_flight
        ]
        copies.land(batch, due, time, agent)
        if copies.landed_on_barriers is None:
            copies.landed_on_barriers = batch.unit(Clocks).empty()
        copies.landed_on_barriers[SEEN, agent] = time


@form("cp async mbarrier arrive [noinc] [shared|shared::cta] b64", since="sm_80")
def _arrive_when_done(op: Op) -> Run:
    address, adds_itself = op.shared_address(op.take(1)[0]), not op.has("noinc")

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        for barrier, positions in batch.unit(Mbarriers).find(batch, index, address(batch)):
            barrier.make_room(batch)
            barrier.pending += len(positions) * adds_itself
            barrier.release(batch.unit(Clocks).release(index[positions]))
            barrier.in_flight.append(_Arrival(index[positions], batch.unit(_Copies).issued, len(positions)))
            batch.launch.changes += 1

    return run
