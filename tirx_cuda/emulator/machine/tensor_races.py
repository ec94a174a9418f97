"""Finds races in tensor memory (PTX ISA 9.7.16.6).

`tcgen05.mma`, `cp` and `shift` run in their thread's pipeline, in order. They are over for whoever has
waited on a later `tcgen05.commit`. A warp's loads and stores are over at its `tcgen05.wait`, and a load
also once one of its values has been stored or has decided something, which is all that CuTe waits for.
"""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.faults import KernelFault
from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.clocks import EXECUTED, SEEN, Clocks
from tirx_cuda.emulator.machine.kernel import Mask, Step
from tirx_cuda.emulator.numerics.arrays import Array

_PIPELINED = ("mma", "cp", "shift")
_FENCES_KEPT = 16


def ones(first: int, count: int) -> int:
    return (1 << count) - 1 << first


@dataclass(frozen=True)
class Region:
    """`width` columns of some lanes of one block's tensor memory."""

    rank: int
    lanes: int  # a bit mask
    column: int
    width: int

    @property
    def columns(self) -> int:
        return ones(self.column, self.width)

    def name(self, batch: Batch) -> str:
        block = batch.geometry.block_name(int(batch.clusters[0]), self.rank)
        place = f"{_span('lane', self.lanes)} and {_span('column', self.columns)} of tensor memory"
        return f"{place} in {block}" if batch.geometry.ranks > 1 else place


def _span(noun: str, bits: int) -> str:
    first, last = (bits & -bits).bit_length() - 1, bits.bit_length() - 1
    return f"{noun} {first}" if first == last else f"{noun}s {first}-{last}"


@dataclass(frozen=True)
class User:
    """A tcgen05 instruction, and the thread that issued it: for ld, st and dealloc, the first of a warp."""

    what: str
    thread: int

    @property
    def threads(self) -> Array:
        return self.thread + np.arange(1 if self.what in _PIPELINED else WARP_SIZE)

    def name(self, batch: Batch) -> str:
        return f"the tcgen05.{self.what} of {batch.who_all(batch.mask_of(self.threads))}"


@dataclass(eq=False)
class _Access:
    user: User
    lanes: int
    columns: int  # those that no later write has covered
    writes: bool
    pc: int
    time: int | None  # when a pipeline took it, or when a load or a store was over


def pipeline(clocks: Clocks, thread: int) -> int:
    """The agent that runs the thread's mma, cp and shift instructions."""
    return clocks.agent(("tcgen05", thread))


def _knows(clocks: Clocks, threads: Array, agents: Array | int, time: int) -> Array:
    return np.asarray(clocks.knows(threads, agents, time) | clocks.knows(threads, agents, time, EXECUTED))


class TensorRaces(Unit):
    def __init__(self, batch: Batch) -> None:
        batch.unit(Clocks).has_tensor_memory = True
        self.logs: list[dict[object, _Access]] = [{} for _ in range(batch.geometry.ranks)]
        self.unfinished: dict[User, list[_Access]] = defaultdict(list)  # loads and stores
        self.loaded: dict[int, frozenset[_Access]] = {}  # by slot: the unfinished loads that its value needs
        # For each thread that has a pipeline: when it ran fence::before_thread_sync, and up to which of
        # those times each thread's own pipeline is ordered after it.
        self.fences: dict[int, deque[int]] = {}
        self.follows: dict[int, Array] = {}

    def check(self, batch: Batch, user: User, region: Region, writes: bool) -> None:
        clocks, log, columns = batch.unit(Clocks), self.logs[region.rank], region.columns
        for key, earlier in list(log.items()):
            if earlier.columns & columns and earlier.lanes & region.lanes and (writes or earlier.writes):
                if not self._is_ordered(clocks, earlier, user):
                    raise _report(batch, earlier, user, region, writes)
                if writes and not earlier.lanes & ~region.lanes:
                    earlier.columns &= ~columns
                    if not earlier.columns:
                        del log[key]
        access = log[user, region, batch.pc, writes] = _Access(
            user, region.lanes, columns, writes, batch.pc, clocks.tick()
        )
        if user.what in ("ld", "st"):
            access.time = None
            self.unfinished[user].append(access)
        elif user.what in _PIPELINED and user.thread not in self.fences:
            self.fences[user.thread] = deque(maxlen=_FENCES_KEPT)
            self.follows[user.thread] = np.zeros(batch.geometry.lanes, np.int64)

    def _is_ordered(self, clocks: Clocks, earlier: _Access, user: User) -> bool:
        other = earlier.user
        if earlier.time is None:
            return False
        if other.what not in _PIPELINED:
            if other.thread // WARP_SIZE == user.thread // WARP_SIZE:
                return True
            return bool(_knows(clocks, user.threads[:, None], other.threads, earlier.time).any())
        if user.what in _PIPELINED and (
            user.thread == other.thread or self.follows[other.thread][user.thread] > earlier.time
        ):
            return True
        return bool(_knows(clocks, user.threads, pipeline(clocks, other.thread), earlier.time).any())

    def committed(self, batch: Batch, thread: int) -> Array:
        """What the arrival of a commit tells those who wait for it."""
        clocks = batch.unit(Clocks)
        vector = clocks.release(np.array([thread]))
        for other, follows in self.follows.items():
            agent = pipeline(clocks, other)
            time = clocks.now if other == thread else follows[thread]
            vector[SEEN, agent] = max(vector[SEEN, agent], time)
        return vector

    def fence_before(self, batch: Batch, threads: Array) -> None:
        for thread, times in self.fences.items():
            if thread in threads:
                times.append(batch.unit(Clocks).tick())

    def fence_after(self, batch: Batch, threads: Array) -> None:
        for other, times in self.fences.items():
            for time in times:
                self.follows[other][threads[_knows(batch.unit(Clocks), threads, other, time)]] = time

    def wait(self, batch: Batch, user: User) -> None:
        time = batch.unit(Clocks).tick()
        for access in self.unfinished.pop(user, ()):
            access.time = access.time or time
        self._watch(batch)

    def follow(self, batch: Batch, users: list[User], slots: list[int]) -> None:
        """The loads that `users` have just issued fill `slots`."""
        loads = frozenset(load for user in users for load in self.unfinished[user] if load.pc == batch.pc)
        for user in users:
            self.unfinished[user] = [load for load in self.unfinished[user] if load.time is None]
        earlier = self.loaded.get(slots[0], ())  # those of other warps, at the same instruction
        self.loaded.update(dict.fromkeys(slots, frozenset(x for x in (*earlier, *loads) if x.time is None)))
        batch.watch(TensorRaces)

    def inspect(self, batch: Batch, step: Step, lanes: Mask) -> None:
        if not (found := [self.loaded[slot] for slot in step.reads if slot in self.loaded]):
            return
        loads = found[0] if len(found) == 1 or len(set(found)) == 1 else frozenset().union(*found)
        if step.computes:
            self.loaded.update(dict.fromkeys(step.writes, loads))
        elif lanes.any():
            running, time = np.asarray(lanes.any(axis=0)), batch.unit(Clocks).tick()
            for load in loads:
                if load.time is None and running[load.user.thread :][:WARP_SIZE].any():
                    load.time = time
            self._watch(batch)

    def _watch(self, batch: Batch) -> None:
        loads = (load for user, issued in self.unfinished.items() if user.what == "ld" for load in issued)
        if all(load.time for load in loads):
            self.loaded.clear()
            batch.watch(TensorRaces, on=False)


def _report(batch: Batch, earlier: _Access, user: User, region: Region, writes: bool) -> KernelFault:
    other, verb = earlier.user, "writing" if earlier.writes else "reading"
    both = earlier.columns & region.columns
    first = (both & -both).bit_length() - 1
    place = Region(region.rank, earlier.lanes & region.lanes, first, both.bit_length() - first).name(batch)
    action = "frees" if user.what == "dealloc" else "writes" if writes else "reads"
    if other.what in _PIPELINED:
        advice = "Follow that with tcgen05.commit, and wait on its mbarrier first."
        if user.what in _PIPELINED:
            advice += (
                " Or synchronise the two threads, with tcgen05.fence::before_thread_sync in the first and "
                "tcgen05.fence::after_thread_sync in the second."
            )
    elif earlier.time is None:
        advice = f"No tcgen05.wait::{other.what} has followed that."
    else:
        advice = "No barrier comes between its end and this access."
    problem = f"{user.name(batch)} {action} {place}, which {other.name(batch)} may still be {verb}"
    return batch.fault("race", problem, also=[("The earlier access is", earlier.pc)], advice=advice)
