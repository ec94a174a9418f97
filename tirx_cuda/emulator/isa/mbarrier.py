"""The mbarrier instructions (PTX ISA 9.7.13.15). A state token holds the phase and the pending count."""

from functools import partial

import numpy as np

from tirx_cuda.emulator.isa.memory import SHARED
from tirx_cuda.emulator.isa.op import SINK, Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import mbarriers, shared_memory, spaces
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask, Outcome, Wait
from tirx_cuda.emulator.machine.mbarriers import MAX_COUNT, STAMP, Mbarrier, Mbarriers
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.syntax import Number

_OWN = "[shared|shared::cta] b64"
_PENDING_SHIFT = 32


def _counts(batch: Batch, value: Array, index: Array, least: int) -> Array:
    counts = batch.common(value, index).astype(np.int64)
    if (bad := (counts < least) | (counts > MAX_COUNT)).any():
        problem = (
            f"gives an mbarrier the count {counts[bad.argmax()]}, which is not in {least} to {MAX_COUNT}"
        )
        raise batch.fault("out-of-bounds", f"{batch.who(index[bad.argmax()])} {problem}")
    return counts


@form(f"mbarrier init|inval {_OWN}", since="sm_80")
def _initialize(op: Op) -> Run:
    place, *count = op.take(2 if op.has("init") else 1)
    address = op.shared_address(place)
    read = op.source(count[0] if count else Number(1), "u32")

    def run(batch: Batch, lanes: Mask) -> None:
        footprint = mbarriers.locate(batch, batch.common_lanes(lanes), address(batch))
        barriers = batch.unit(Mbarriers).at
        counts = _counts(batch, read(batch), footprint.lanes, 1)
        nothing = batch.unit(Clocks).empty()
        stamps = np.full((1, len(counts)), STAMP, np.uint64)
        shared_memory.store(batch, footprint, stamps, Strength.MBARRIER_INIT if count else Strength.PLAIN)
        for offset, expected in zip(footprint.offsets.tolist(), counts.tolist(), strict=True):
            barriers.pop(offset, None)
            if count:
                barriers[offset] = Mbarrier(offset, expected, expected, nothing, nothing)

    return run


@form(f"mbarrier expect_tx|complete_tx [relaxed] [cta|cluster] [{SHARED}] b64", since="sm_90")
def _transaction(op: Op) -> Run:
    place, count = op.take(2)
    address = op.shared_address(place)
    read = op.source(count, "u32")
    sign = 1 if op.has("expect_tx") else -1

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        counts = _counts(batch, read(batch), index, 0)
        for barrier, positions in batch.unit(Mbarriers).find(batch, index, address(batch), remote=True):
            barrier.expect(batch, sign * int(counts[positions].sum()))

    return run


@form(
    f"mbarrier arrive|arrive_drop [release|relaxed] [cta|cluster] [{SHARED}] b64",
    f"mbarrier arrive|arrive_drop noComplete [release|relaxed] [cta] {_OWN}",
    since="sm_80",
)
@form(f"mbarrier arrive|arrive_drop expect_tx [release|relaxed] [cta|cluster] [{SHARED}] b64", since="sm_90")
def _arrive(op: Op) -> Run:
    expects, drops, relaxed = op.has("expect_tx"), op.has("arrive_drop"), op.has("relaxed")
    state, place, *count = op.take(3) if expects else op.take(2, 3)
    write, address = op.target(state, "b64"), op.shared_address(place)
    remote, may_complete = state == SINK, not op.has("noComplete")
    read = op.source(count[0] if count else Number(1), "u32")

    def run(batch: Batch, lanes: Mask) -> None:
        index, clocks = batch.common_lanes(lanes), batch.unit(Clocks)
        given = _counts(batch, read(batch), index, 0 if expects else 1)
        counts = np.ones_like(given) if expects else given
        tokens = np.zeros(len(index), np.int64)
        for barrier, queue in batch.unit(Mbarriers).find(batch, index, address(batch), remote):
            while len(queue):  # one phase's worth of threads at a time
                barrier.make_room(batch)
                fitting = max(int(np.searchsorted(counts[queue].cumsum(), barrier.pending, "right")), 1)
                now, queue = queue[:fitting], queue[fitting:]
                tokens[now] = (
                    barrier.phase | barrier.pending - counts[now].cumsum() + counts[now] << _PENDING_SHIFT
                )
                if batch.checks:
                    barrier.release(
                        clocks.release_fenced(index[now]) if relaxed else clocks.release(index[now])
                    )
                barrier.bytes += int(given[now].sum()) * expects
                barrier.expected -= int(counts[now].sum()) * drops
                phase = barrier.phase
                barrier.arrive(batch, int(counts[now].sum()), index[now[0]])
                if barrier.phase != phase and not may_complete:
                    problem = f"{batch.who(index[now[-1]])} completes a phase with a .noComplete arrival"
                    raise batch.fault("race", problem)
        write(batch, lanes, spaces.spread(batch, tokens[None], index))

    return run


@form(f"mbarrier test_wait [parity] [acquire|relaxed] [cta|cluster] {_OWN}", since="sm_80")
@form(f"mbarrier try_wait [parity] [acquire|relaxed] [cta|cluster] {_OWN}", since="sm_90")
def _wait(op: Op) -> Run:
    """try_wait suspends the thread, and times out only when nothing else can run."""
    suspends, by_parity = op.has("try_wait"), op.has("parity")
    acquire = Clocks.acquire_relaxed if op.has("relaxed") else Clocks.acquire
    result, place, token, *_ = op.take(3, 4) if suspends else op.take(3)
    write, address = op.target(result, "pred"), op.shared_address(place)
    read = op.source(token, "u32" if by_parity else "u64")

    def run(batch: Batch, lanes: Mask) -> Outcome:
        index = batch.common_lanes(lanes)
        phases, done = batch.common(read(batch), index) & 1, np.zeros(len(index), bool)
        reason = None
        for barrier, positions in batch.unit(Mbarriers).find(batch, index, address(batch)):
            if (phases[positions] == barrier.phase & 1).any():
                barrier.settle(batch)
            over = done[positions] = phases[positions] != barrier.phase & 1
            if batch.checks and over.any():
                acquire(batch.unit(Clocks), index[positions[over]], barrier.released)
            if not over.all():
                reason = reason or partial(_waiting_on, batch, barrier, index[positions[0]])
        if reason is None:
            write(batch, lanes, np.ones((1, 1), bool))
            return None
        passed, waiting = batch.mask_of(index[done]), batch.mask_of(index[~done])
        if suspends and not batch.timed_out:
            write(batch, passed, passed)
            return (Wait(waiting, reason, times_out=True),)
        write(batch, lanes, passed)
        batch.poll = (batch.pc, Wait(waiting, reason))
        return None

    return run


def _waiting_on(batch: Batch, barrier: Mbarrier, lane: int) -> str:
    return f"on {barrier.describe(batch, lane)}"


@form("mbarrier pending_count b64", since="sm_80")
def _pending_count(op: Op) -> Run:
    return op.compute(lambda token: (token >> _PENDING_SHIFT).astype(np.uint32), "u32", "b64")
