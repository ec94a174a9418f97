"""Finds races in global memory: conflicting accesses that are neither ordered nor both strong (PTX ISA 8.7).

Each access leaves a stamp in the ledger: its step, its time and its thread. A later access is held against
the stamps that it finds, by the clocks within a cluster and by signals between clusters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.faults import KernelFault
from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.buffers import Buffer
from tirx_cuda.emulator.machine.clocks import ASYNC_GLOBAL, SEEN, TENSOR_MAP, Clocks
from tirx_cuda.emulator.machine.ledger import Ledger, Plane
from tirx_cuda.emulator.machine.races import IN_FLIGHT
from tirx_cuda.emulator.machine.semantics import Scope, Semantics
from tirx_cuda.emulator.machine.signals import Earlier, Proof, Receipt, Signals
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, Table, differs, split

# A weak write's stamp also says how far apart the threads were that wrote the same value there unordered,
# and whether the place had been read before, so that some L1 may hold its old value.
_WARP, _CLUSTER, _GRID = 1, 2, 3
_ALIKE, _WAS_READ, _FLAG_BITS = 3, 4, 3

_READS, _STRONG_WRITES = (Plane.READ, Plane.FAR_READ), (Plane.STRONG_WRITE, Plane.FAR_STRONG_WRITE)
_PROXY_ROWS = {"generic": SEEN, "async": ASYNC_GLOBAL, "tensormap": TENSOR_MAP}
_PROXY_FENCES = {"async": "fence.proxy.async", "tensormap": "acquiring fence.proxy.tensormap"}
_FLAG_ADVICE = (
    "Only a flag orders blocks. Set it after a __threadfence() or with a release of .gpu scope, "
    "and read it with an acquire or before a __threadfence()."
)


class _Events:
    """Numbers each (step, time) at which global memory was accessed, from 1."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[int, int, str], int] = {}
        self.table = Table(4, np.int64)  # step, time, scope, and whether it is asynchronous
        self.table.extend(np.zeros((1, 4), np.int64))
        self.has_narrow_scopes = False

    def number(self, pc: int, time: int, semantics: Semantics) -> int:
        key = (pc, time, semantics.proxy)
        if key not in self.numbers:
            self.numbers[key] = len(self.table)
            self.table.extend(np.array([[pc, time, semantics.scope, semantics.proxy == "async"]]))
            self.has_narrow_scopes |= Scope.WEAK < semantics.scope < Scope.GRID
        return self.numbers[key]


@dataclass
class Access:
    """One instruction's accesses to one buffer. `offsets` and `threads` are 1-D."""

    batch: Batch
    buffer: Buffer
    offsets: Array
    threads: Array
    size: int
    semantics: Semantics
    in_flight: bool = False  # a bulk store that has only been waited for with `.read`

    def __post_init__(self) -> None:
        batch, geometry = self.batch, self.batch.geometry
        self.ledger: Ledger = self.buffer.ledger or batch.launch.memory.shadow(self.buffer)
        self._events, self._clocks = batch.launch.unit(_Events), batch.unit(Clocks)
        self._shift = (geometry.clusters * geometry.lanes - 1).bit_length() + _FLAG_BITS
        self._thread_mask = (1 << self._shift) - (1 << _FLAG_BITS)
        time = IN_FLIGHT if self.in_flight else self._clocks.now + 1
        self._event = self._events.number(batch.pc, time, self.semantics)
        self._dtype = np.dtype(np.uint32 if len(self._events.table) << self._shift <= 2**32 else np.uint64)
        self.ledger.widen(self._dtype)
        self._entries = self.ledger.entries(self.offsets + (self.buffer.host - self.ledger.origin), self.size)
        self._grains = self.size // self.ledger.grain

    def read(self) -> None:
        semantics = self.semantics
        self._check((Plane.WRITE, *_STRONG_WRITES), "reads")
        if semantics.proxy != "tensormap":
            self._record(*_READS)
            self._clocks.has_global_reads = True
        if semantics.scope and Plane.SIGNAL in self.ledger.planes:
            self._receive(self._signals_there(), Receipt.RELAXED_LOAD)

    def write(self, values: Array) -> None:
        """Checks and records a write, and stores `values`."""
        cells, index = self.buffer.cells(self.size), self.offsets >> self.size.bit_length() - 1
        planes, entries = self.ledger.planes, self._entries
        found = [name for name in planes if planes[name].take(entries).any()]
        old = cells[index] if found else values
        cells[index] = values
        alike = self._check(found, "writes", old, values)
        if self.semantics.scope:
            self._check_each_other()
            self._record(*_STRONG_WRITES)
            if self.ledger.is_observed:
                self._send(np.arange(len(values)), np.zeros(len(values), np.int64))
            return

        stamps, writes = self._stamps, self.ledger.plane(Plane.WRITE)
        if found:
            before = writes.take(entries)
            stamps = stamps | before & _WAS_READ
            if Plane.READ in found:
                stamps |= (planes[Plane.READ].take(entries) != 0) * np.uint32(_WAS_READ)
            if len(alike):
                stamps[alike] = self._joined(before[alike], stamps[alike])
            for name in found:
                planes[name][entries] = 0
        writes[entries] = stamps
        if self._has_repeats:
            winners = writes.take(entries)
            if len(losers := np.flatnonzero(winners != stamps)):
                if (bad := self._changes(cells[index], values)[losers]).any():
                    raise self._report(losers[bad][0], winners[losers[bad][0]], "writes", Plane.WRITE)
                joined = self._joined(winners[losers], stamps[losers])
                np.maximum.at(writes, entries[losers], joined)

    def update(self, old: Array, turns: Callable[[], Array], wrote: Array | None) -> None:
        """Checks and records atomics that found `old`, in the order of `turns()`.

        `wrote` leaves out failed swaps.
        """
        now = self.buffer.cells(self.size)[self.offsets >> self.size.bit_length() - 1]
        self._check((Plane.WRITE, *_STRONG_WRITES), "updates")
        self._check(_READS, "updates", old, now)
        self._check_each_other()
        self._record(*_STRONG_WRITES)
        if not self.ledger.is_observed:
            return
        # Each thread receives the signal of the last that wrote before it at its address.
        order = turns()
        received, offsets = self._signals_there().astype(np.int64), self.offsets[order]
        writes = np.ones(len(order), bool) if wrote is None else wrote[order]
        if writes.any():
            sent = np.zeros(len(order), np.int64)
            sent[writes] = self._send(order[writes], received[order[writes]])
            last = np.maximum.accumulate(np.where(writes, np.arange(len(order)), -1))[:-1]
            follows = (last >= 0) & (offsets[last] == offsets[1:])
            received[order[1:][follows]] = sent[last[follows]]
        if self.semantics.observes_through is not None:
            self._receive(received, Receipt.RELAXED_ATOMIC)

    def complete(self) -> None:
        """A bulk store that was left in flight by this step has now been waited for."""
        pending = self._events.number(self.batch.pc, IN_FLIGHT, self.semantics)
        for name in _STRONG_WRITES if self.semantics.scope else (Plane.WRITE,):
            plane = self.ledger.plane(name)
            found = plane.take(self._entries)
            mine = (found >> self._shift == pending) & ((found ^ self._stamps) & self._thread_mask == 0)
            plane[self._entries[mine]] = self._stamps[mine] | found[mine] & (1 << _FLAG_BITS) - 1

    # Stamps

    @cached_property
    def _stamps(self) -> Array:
        """This access's stamp for each of its entries in the ledger."""
        batch, lanes = self.batch, self.batch.geometry.lanes
        starts = (batch.clusters - np.arange(batch.rows)) * lanes + (self._event << self._shift - _FLAG_BITS)
        is_even = (starts == starts[0]).all()
        threads = self.threads + (starts[0] if is_even else starts[self.threads // lanes])
        stamps = threads.astype(self._dtype) << _FLAG_BITS
        return np.asarray(stamps if self._grains == 1 else stamps.repeat(self._grains))

    @cached_property
    def _has_repeats(self) -> bool:
        """False if no two threads can have the same address."""
        return bool((self.offsets[1:] <= self.offsets[:-1]).any())

    def _thread(self, stamps: Array) -> Array:
        return np.asarray((stamps & self._thread_mask) >> _FLAG_BITS).astype(np.int64)

    def _distance(self, stamps: Array, others: Array) -> Array:
        a, b, lanes = self._thread(stamps), self._thread(others), self.batch.geometry.lanes
        return np.asarray(_WARP + (a // WARP_SIZE != b // WARP_SIZE) + (a // lanes != b // lanes))

    def _joined(self, kept: Array, others: Array) -> Array:
        """The stamps `kept`, marked as standing also for `others`, which wrote the same."""
        level = np.maximum(
            self._distance(kept, others).astype(kept.dtype), np.maximum(kept & _ALIKE, others & _ALIKE)
        )
        return np.asarray(kept >> 2 << 2 | level)

    def _changes(self, old: Array, new: Array) -> Array:
        grain = CELLS[self.ledger.grain]
        return differs(split(old, grain), split(new, grain)).reshape(-1)

    def _record(self, last: Plane, far: Plane) -> None:
        """Records readers or atomics. It keeps the last, and a distant one, which is likelier to race."""
        plane, entries, stamps = self.ledger.plane(last), self._entries, self._stamps
        before = plane.take(entries)
        plane[entries] = stamps
        latest = plane.take(entries) if self._has_repeats else stamps
        for displaced in [before] * bool(before.any()) + [stamps] * self._has_repeats:
            gap = ((displaced ^ latest) & self._thread_mask) * (displaced != 0)
            if gap.any():
                held = self.ledger.plane(far).take(entries)
                further = np.flatnonzero(
                    gap >= ((held ^ latest) & self._thread_mask) * (held != 0) + (gap == 0)
                )
                self.ledger.plane(far)[entries[further[::-1]]] = displaced[further[::-1]]

    # Signals

    def _signals_there(self) -> Array:
        return np.asarray(
            self.ledger.plane(Plane.SIGNAL).take(self._entries).reshape(-1, self._grains).max(axis=1)
        )

    def _send(self, senders: Array, continued: Array) -> Array:
        """Neighbours among `senders` that share a cluster and an address share a signal."""
        threads, offsets = self.threads[senders], self.offsets[senders]
        moved = np.diff(offsets, prepend=-1) != 0
        starts = moved | (np.diff(threads // self.batch.geometry.lanes, prepend=-1) != 0)
        signals = self.batch.launch.unit(Signals).send(
            self.batch,
            np.bincount(threads % self.batch.geometry.lanes).nonzero()[0],
            threads[starts],
            offsets[starts] + self.buffer.host,
            np.where(moved, continued, -1)[starts],
            self.semantics.releases and self.semantics.scope is Scope.GRID,
        )[starts.cumsum() - 1]
        self.ledger.plane(Plane.SIGNAL)[self._entries.reshape(-1, self._grains)[senders]] = signals[:, None]
        return np.asarray(signals)

    def _receive(self, signals: Array, relaxed: Receipt) -> None:
        acquires = self.semantics.acquires and self.semantics.scope is Scope.GRID
        if signals.any():
            receipt = Receipt.ACQUIRE if acquires else relaxed
            self.batch.launch.unit(Signals).receive(self.batch, self.threads, signals, receipt)

    # Checks

    def _check(
        self, names: Sequence[Plane], verb: str, old: Array | None = None, new: Array | None = None
    ) -> Array:
        """Writing `new` over an equal `old` is no race. Returns the entries where two weak writes do that."""
        semantics, alike = self.semantics, self._entries[:0]
        is_safe = semantics.scope is Scope.GRID and not (
            self._events.has_narrow_scopes or semantics.reads_data
        )
        for name in names:
            if name not in self.ledger.planes or name is Plane.SIGNAL or (is_safe and name in _STRONG_WRITES):
                continue
            found = self.ledger.planes[name].take(self._entries)
            if not found.any():
                continue
            suspect = found != 0
            if semantics.proxy == "generic" and not semantics.non_coherent:
                suspect &= (found ^ self._stamps) & self._thread_mask != 0
            if not len(at := np.flatnonzero(suspect)):
                continue
            if not semantics.non_coherent:
                at = at[~self._is_allowed(at, found[at], name, verb == "reads")]
            if len(at) and old is not None and new is not None:
                changes = self._changes(old, new)[at]
                alike, at = at[~changes] if name is Plane.WRITE else alike, at[changes]
            if len(at):
                raise self._report(at[0], found[at[0]], verb, name)
        return alike

    def _check_each_other(self) -> None:
        """The strong writes of one instruction conflict if their scope is too narrow."""
        if self.semantics.scope < Scope.GRID and self._has_repeats:
            order = np.argsort(self._entries, kind="stable")
            first, second = (pair[np.diff(self._entries[order]) == 0] for pair in (order[:-1], order[1:]))
            needed = self._scope_between(
                self._thread(self._stamps[first]), self._thread(self._stamps[second])
            )
            if (bad := needed > self.semantics.scope).any():
                raise self._report(second[bad][0], self._stamps[first[bad][0]], "updates", Plane.STRONG_WRITE)

    def _scope_between(self, threads: Array, others: Array) -> Array:
        block, cluster = self.batch.geometry.block_lanes, self.batch.geometry.lanes
        return np.asarray(
            1 + (threads // block != others // block) + (threads // cluster != others // cluster)
        )

    def _is_allowed(self, at: Array, stamps: Array, plane: Plane, is_read: bool) -> Array:
        """For the entries `at`: whether the accesses that left `stamps` are no race with these."""
        semantics, clocks, lanes = self.semantics, self._clocks, self.batch.geometry.lanes
        _, time, scope, is_async = self._events.table.rows[stamps >> self._shift].T
        mine, theirs = self._thread(self._stamps[at]), self._thread(stamps)
        lane, other = mine % lanes, theirs % lanes
        between = self._scope_between(mine, theirs)
        is_strong, is_near = np.minimum(scope, semantics.scope) >= between, between < Scope.GRID

        proxy_row = _PROXY_ROWS[semantics.proxy]
        crosses = (is_async == 0) & (proxy_row != SEEN and plane not in _READS)
        row = crosses * proxy_row
        known = clocks.knows(lane, other, time, row) | (lane == other) & (clocks.fenced[row, lane] >= time)
        allowed = is_strong | is_near & known
        if semantics.reads_data and plane in _STRONG_WRITES:
            allowed &= is_near
        if allowed.all():
            return np.asarray(allowed)

        # Any one of the threads that wrote alike will do, and any thread of a warp that has converged.
        alike = (stamps & _ALIKE) * (plane is Plane.WRITE and is_read)
        if plane in _READS:
            allowed |= is_near & (is_async != 0)  # `flights` follows these until their mbarrier completes
            by_warp = clocks.converged[other] >= time
        else:
            allowed |= self._distance(stamps, self._stamps[at]) <= alike
            by_warp = alike != 0
        if len(loose := np.flatnonzero(~allowed & is_near & by_warp)):
            warps = other[loose, None] // WARP_SIZE * WARP_SIZE + np.arange(WARP_SIZE)
            heard = clocks.knows(lane[loose, None], warps, time[loose, None], row[loose, None])
            allowed[loose] = (heard | (warps == lane[loose, None])).any(axis=1)
        if allowed.all() or Signals not in self.batch.launch.units:
            return np.asarray(allowed | is_strong)

        rest = np.flatnonzero(~allowed)
        proof = np.minimum(alike, Proof.RELEASED_IN_CLUSTER)
        if plane in _READS:
            proof = Proof.OVER_IN_WARP + is_async
        # With no acquire, L1 may serve an old value. CUDA's own last-block reduction has none after its
        # atomic, which is safe for data that nothing read before it was written.
        receipt = np.where(stamps & _WAS_READ, Receipt.ACQUIRE, Receipt.RELAXED_ATOMIC)
        position, grain = np.divmod(at, self._grains)
        place = self.offsets[position] + grain * self.ledger.grain + self.buffer.host
        fields = (
            *(theirs // lanes, other, time, proof),
            place * (plane in _STRONG_WRITES),
            receipt * (is_read and semantics.cached),
            crosses,
        )
        earlier, threads = Earlier(*(field[rest] for field in fields)), self.threads[position[rest]]
        signals = self.batch.launch.unit(Signals)
        allowed[rest] = signals.follows(self.batch, threads, earlier, proxy_row)
        if len(strong := np.flatnonzero((is_strong & ~allowed)[rest])):
            # Strong accesses cannot race. But data that a flag announces with no fence may still be stale.
            unfenced = Earlier(*(field[strong] for field in earlier))
            unfenced = unfenced._replace(proof=np.full(len(strong), Proof.OVER_IN_WARP))
            allowed[rest[strong]] = ~signals.follows(self.batch, threads[strong], unfenced, proxy_row)
        return np.asarray(allowed)

    def _report(self, entry: int, stamp: Array, verb: str, plane: Plane) -> KernelFault:
        batch, semantics, stamps = self.batch, self.semantics, np.array([stamp])
        pc, time, scope, _ = self._events.table.rows[int(stamp) >> self._shift].tolist()
        position, grain = divmod(int(entry), self._grains)
        address = self.buffer.base + int(self.offsets[position]) + grain * self.ledger.grain
        who, place = batch.who(self.threads[position]), batch.launch.memory.describe(address)
        other = batch.geometry.thread_name(*divmod(int(self._thread(stamps)[0]), batch.geometry.lanes))
        between = self._scope_between(self._thread(self._stamps[[entry]]), self._thread(stamps))[0]
        problem = f"{who} {verb} {place}, which {other} {'read' if plane in _READS else 'wrote'}"
        why, advice = "with nothing to order them", _FLAG_ADVICE
        if between < Scope.GRID:
            advice = f"Put a {'barrier' if between == Scope.BLOCK else 'cluster barrier'} between the two."

        if semantics.non_coherent:
            why = "through the read-only cache (ld.global.nc), which need not see the kernel's own writes"
            advice = "Read it without __ldg, through a pointer that is not both const and __restrict__."
        elif time == IN_FLIGHT:
            why, advice = "by a bulk store that may not be over", "Wait for it without .read first."
        elif 0 < min(scope, semantics.scope) < between:
            why, advice = "in a scope too narrow to hold both threads", "Give both accesses .gpu scope."
        elif scope and semantics.scope:
            why = "and then announced through a flag with no fence between"
        elif semantics.proxy != "generic" and self._as_generic()._is_allowed(
            np.array([entry]), stamps, plane, verb == "reads"
        ):
            why, advice = f"with no {_PROXY_FENCES[semantics.proxy]} for global memory since", ""
        elif verb == "writes" and plane is Plane.WRITE:
            problem = f"{who} and {other} write different values to {place}"
        return batch.fault("race", f"{problem}, {why}", also=[("The earlier access is", pc)], advice=advice)

    def _as_generic(self) -> "Access":
        return replace(self, semantics=replace(self.semantics, proxy="generic"))
