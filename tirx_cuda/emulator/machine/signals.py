"""Happens-before between clusters, which only flags in global memory can give.

A strong write to a place that something may observe sends a signal. The signal holds what its threads knew
of their own cluster, and leads back to the signal that it continues (the release sequence) and to those that
its threads had received. A thread follows an access of another cluster if, from some signal that it has
received or knows of, that graph reaches a later signal of that cluster. Signals are numbered in the order
in which they were sent, from 1, so a search need not go below the first that came after the access.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.clocks import ACQUIRED, ASYNC_GLOBAL, RELEASED, SEEN, Clocks
from tirx_cuda.emulator.numerics.arrays import Array, Table

_MAX_SEARCHES = 256


class Proof(IntEnum):
    """What a signal must say of an access of its own cluster. Each is a row of times, by lane."""

    RELEASED = 0  # a fence or a release of grid scope came after it
    RELEASED_IN_WARP = auto()  # or after the same instruction in another lane of its warp
    RELEASED_IN_CLUSTER = auto()
    OVER_IN_WARP = auto()  # its warp had gone past it, with or without a fence
    OVER_IN_CLUSTER = auto()
    ASYNC_FENCED = auto()


class Receipt(IntEnum):
    RELAXED_LOAD = auto()
    RELAXED_ATOMIC = auto()
    ACQUIRE = auto()


@dataclass(frozen=True, eq=False)
class _Received:
    """The signals that the threads of one cluster took in at one instruction."""

    time: int
    receipt: Receipt
    lanes: Array
    signals: Array
    sent: int  # how many signals there were by then

    @cached_property
    def distinct(self) -> list[int]:
        return sorted(set(self.signals.tolist()), reverse=True)


class Earlier(NamedTuple):
    """Accesses that threads of the running batch may or may not follow. Each field has one entry for each."""

    cluster: Array
    lane: Array
    time: Array
    proof: Array
    place: Array  # a signal through this host address needs no fence, as the access is its own; or 0
    receipt: Array  # the weakest that will do without an acquire fence
    needs_proxy_fence: Array


class _Reach(NamedTuple):
    floor: int
    signals: Array  # rows of `Signals._sent`, sorted by cluster


class Signals:
    def __init__(self) -> None:
        self._sent = Table(4, np.int64)  # cluster, snapshot, the signal that it continues, host address
        self._sent.extend(np.zeros((1, 4), np.int64))
        self._snapshots: Table | None = None
        self._snapshot_numbers: dict[bytes, int] = {}
        self._history: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by cluster: time, first signal
        self._received: dict[int, list[_Received]] = defaultdict(list)
        self._searches: dict[int, _Reach] = {}

    def send(
        self, batch: Batch, lanes: Array, threads: Array, places: Array, continued: Array, releasing: bool
    ) -> Array:
        """One signal for each of `threads`, with what any of `lanes` knows.

        `continued` is -1 for one that continues the one before it. Returns their numbers.
        """
        first, clocks = len(self._sent), batch.unit(Clocks)
        numbers, clusters = first + np.arange(len(threads)), batch.clusters[threads // clocks.lanes]
        snapshot = self._snapshot(clocks, lanes, releasing)
        previous = np.where(continued < 0, numbers - 1, continued)
        self._sent.extend(np.stack([clusters, np.full(len(threads), snapshot), previous, places], axis=1))
        moment = (clocks.now, first)
        for cluster in set(clusters.tolist()):
            self._history[cluster].append(moment)
        return numbers

    def _snapshot(self, clocks: Clocks, lanes: Array, releasing: bool) -> int:
        vector = clocks.release(lanes)[:, : clocks.lanes]
        rows = np.empty((len(Proof), clocks.lanes), np.int32)
        rows[Proof.RELEASED] = released = vector[SEEN if releasing else RELEASED]
        for times, in_warp in ((released, Proof.RELEASED_IN_WARP), (vector[SEEN], Proof.OVER_IN_WARP)):
            rows[in_warp] = times.reshape(-1, WARP_SIZE).max(axis=1).repeat(WARP_SIZE)
            rows[in_warp + 1] = times.max()
        rows[Proof.ASYNC_FENCED] = vector[ASYNC_GLOBAL]
        if self._snapshots is None:
            self._snapshots = Table(rows.size, np.int32)
        number = self._snapshot_numbers.setdefault(rows.tobytes(), len(self._snapshots))
        if number == len(self._snapshots):
            self._snapshots.extend(rows.reshape(1, -1))
        return number

    def receive(self, batch: Batch, threads: Array, signals: Array, receipt: Receipt) -> None:
        """`threads` are in order, and each has read the write that sent its signal, or else has a 0."""
        rows, lanes = np.divmod(threads[signals != 0], batch.geometry.lanes)
        lanes, signals = lanes.astype(np.int16), signals[signals != 0].astype(np.uint32)
        bounds = np.searchsorted(rows, np.arange(batch.rows + 1)).tolist()
        time = batch.unit(Clocks).now + 1
        for cluster, start, end in zip(batch.clusters.tolist(), bounds, bounds[1:], strict=False):
            if start < end:
                log, taken = self._received[cluster], (lanes[start:end], signals[start:end])
                if not (log and _repeats(log[-1], receipt, *taken)):
                    log.append(_Received(time, receipt, *taken, len(self._sent)))

    def follows(self, batch: Batch, threads: Array, earlier: Earlier, proxy_row: int) -> Array:
        """For each of `threads`, whether signals order it after the matching access."""
        ordered = np.zeros(len(threads), bool)
        rows, lanes = np.divmod(threads, batch.geometry.lanes)
        floors = self._floors(earlier)
        for row in np.unique(rows).tolist():
            pending = np.flatnonzero(rows == row)
            for received in reversed(self._received.get(int(batch.clusters[row]), ())):
                if not len(pending) or received.sent <= floors[pending].min():
                    break
                for signal in received.distinct:
                    if not len(asked := pending[floors[pending] <= signal]):
                        break
                    holders = received.lanes[received.signals == signal]
                    known = _knows(batch.unit(Clocks), lanes[asked], holders, received.time, proxy_row)
                    asked, known = asked[known[0]], known[:, known[0]]
                    if len(asked):
                        reach = self._search(signal, int(floors[asked].min()))
                        some = Earlier(*(field[asked] for field in earlier))
                        ordered[asked] = self._proves(reach, some, received.receipt, known, proxy_row)
                        pending = pending[~ordered[pending]]
        return ordered

    def _floors(self, earlier: Earlier) -> Array:
        """The first signal that each access's cluster sent after it."""
        moments, inverse = np.unique(earlier.cluster << 32 | earlier.time, return_inverse=True)
        floors = []
        for moment in moments.tolist():
            history = self._history.get(moment >> 32, [])
            position = bisect_left(history, (moment & 0xFFFFFFFF, 0))
            floors.append(history[position][1] if position < len(history) else len(self._sent))
        return np.asarray(np.array(floors)[inverse])

    def _proves(
        self, reach: _Reach, earlier: Earlier, receipt: Receipt, known: Array, proxy_row: int
    ) -> Array:
        """`known` is what `_knows` says of the receipt."""
        assert self._snapshots is not None
        clusters = reach.signals[:, 0]
        first = np.searchsorted(clusters, earlier.cluster)
        counts = np.searchsorted(clusters, earlier.cluster, "right") - first
        which = np.arange(len(counts)).repeat(counts)
        signals = reach.signals[np.arange(len(which)) + (first - (counts.cumsum() - counts))[which]]
        snapshots = self._snapshots.rows.reshape(len(self._snapshots), len(Proof), -1)

        def shown(proof: Array | int, among: Array | bool = True) -> Array:
            later = snapshots[signals[:, 1], proof, earlier.lane[which]] >= earlier.time[which]
            return np.bincount(which[later & among], minlength=len(counts)) > 0

        proved = shown(earlier.proof[which]) & (known[1] | (earlier.receipt <= receipt))
        if earlier.place.any():
            proved |= shown(Proof.OVER_IN_WARP, signals[:, 3] == earlier.place[which])
        if earlier.needs_proxy_fence.any():
            by_writer = shown(Proof.ASYNC_FENCED) & (proxy_row == ASYNC_GLOBAL)
            proved &= ~earlier.needs_proxy_fence | known[2] | by_writer
        return np.asarray(proved)

    def _search(self, start: int, floor: int) -> _Reach:
        """The signals from `floor` up, or more, that `start` leads back to."""
        if (found := self._searches.get(start)) is not None:
            if found.floor <= floor:
                return found
            floor = max(2 * floor - start, 1)  # so that it is seldom repeated
        assert self._snapshots is not None
        sent, snapshots = self._sent.rows, self._snapshots.rows.reshape(len(self._snapshots), len(Proof), -1)
        seen, pending = {start}, [start]
        while pending:
            cluster, snapshot, previous, _ = sent[pending.pop()].tolist()
            fresh = {previous}
            for received in reversed(self._received.get(cluster, ())):
                if received.sent <= floor:
                    break
                if not seen.issuperset(received.distinct):
                    heard = snapshots[snapshot, Proof.OVER_IN_WARP].take(received.lanes) >= received.time
                    fresh.update(received.signals[heard].tolist())
            pending += [signal for signal in fresh - seen if signal >= floor]
            seen |= fresh
        signals = sent[[signal for signal in seen if signal >= floor]]
        if len(self._searches) > _MAX_SEARCHES:
            self._searches.clear()
        found = self._searches[start] = _Reach(floor, signals[np.argsort(signals[:, 0])])
        return found


def _repeats(last: _Received, receipt: Receipt, lanes: Array, signals: Array) -> bool:
    return (last.receipt, last.lanes.tobytes(), last.signals.tobytes()) == (
        receipt,
        lanes.tobytes(),
        signals.tobytes(),
    )


def _knows(clocks: Clocks, lanes: Array, holders: Array, time: int, proxy_row: int) -> Array:
    """Whether each of `lanes` follows a receipt by one of `holders`: at all, by a fence, by a proxy fence."""
    rows = np.array([SEEN, ACQUIRED, proxy_row])[:, None]
    views, inverse = np.unique(clocks.view[lanes], return_inverse=True)
    told = (clocks.vectors[views[:, None, None], rows, holders] >= time).any(axis=2).T[:, inverse]
    is_holder = np.zeros(clocks.lanes, bool)
    is_holder[holders] = True
    return np.asarray(told | is_holder[lanes] & (clocks.fenced[rows, lanes] >= time))
