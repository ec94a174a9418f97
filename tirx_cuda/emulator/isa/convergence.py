"""Makes the threads of a warp, of a warpgroup or of a member mask wait for each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.machine.batch import Batch, PerRow, Reader, Run, Unit, Writer
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask, Outcome, Wait
from tirx_cuda.emulator.machine.races import Races
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.syntax import Operand

FULL = 0xFFFFFFFF
LANE_IN_WARP = np.arange(WARP_SIZE, dtype=np.uint32)

# (batch, the lanes taking part, each lane's group as a 32-bit mask, inputs) -> outputs
Exchange: TypeAlias = Callable[..., Sequence[Array]]


def ballot(batch: Batch, predicate: Array) -> Array:
    """For each lane, its warp's predicates as a 32-bit mask."""
    if predicate is batch.everyone:
        return np.full((1, 1), FULL, np.uint32)
    packed = np.packbits(np.ascontiguousarray(batch.across(predicate)), axis=1, bitorder="little")
    return packed.view(np.uint32).repeat(WARP_SIZE, axis=1)


def lane_ids(batch: Batch) -> Array:
    return (batch.geometry.lane[None] % WARP_SIZE).astype(np.uint32)


def peers(batch: Batch, value: Array) -> Array:
    """For each lane, its warp's 32 values along a new last axis."""
    warps = batch.across(value).reshape(len(value), -1, WARP_SIZE)
    return warps.repeat(WARP_SIZE, axis=1)


def matching(batch: Batch, value: Array) -> Array:
    """For each lane, the lanes of its warp that hold the same value, as a 32-bit mask."""
    if value.shape[1] == 1:
        return np.full((1, 1), FULL, np.uint32)
    equal = peers(batch, value) == value[..., None]
    return np.packbits(equal, axis=-1, bitorder="little").view(np.uint32)[..., 0]


def note_convergence(batch: Batch, lanes: Mask) -> None:
    if batch.checks:
        batch.unit(Races).converge(batch.unit(Clocks), lanes)


def converged(run: Run, what: str, width: int = WARP_SIZE, may_exit: bool = False) -> Run:
    """Makes `run` wait until all `width` threads of each warp or warpgroup are at this instruction.

    If `may_exit`, it does not wait for threads that have exited.
    """
    group = "warp" if width == WARP_SIZE else "warpgroup"

    def gated(batch: Batch, lanes: Mask) -> Outcome:
        geometry = batch.geometry
        covered = geometry.block_lanes // width * width  # the lanes of each block that are in whole groups
        if lanes is batch.everyone and covered == geometry.block_lanes:
            return run(batch, lanes)
        here = batch.common_mask(lanes)
        if here.reshape(geometry.ranks, -1)[:, covered:].any():
            problem = f"{what} needs whole {group}s of {width} threads, but the last of the block has fewer"
            raise batch.fault("divergent-sync", problem)
        counted = here | ~batch.common_mask(batch.alive) if may_exit else here
        complete = np.zeros((geometry.ranks, geometry.block_lanes), bool)
        groups = counted.reshape(geometry.ranks, -1)[:, :covered].reshape(geometry.ranks, -1, width)
        complete[:, :covered] = groups.all(axis=2).repeat(width, axis=1)
        whole = here & complete.reshape(1, -1)
        waiting = batch.simplify(lanes & ~whole)
        if waiting is None:
            return run(batch, lanes)
        outcome = run(batch, whole) if whole.any() else None
        wait = Wait(waiting, lambda: f"at {what} for the rest of their {group}", "divergent-sync")
        return (*(outcome or ()), wait)

    return gated


@dataclass
class _Meeting:
    """Threads that reached one kind of collective at different times, perhaps at different instructions."""

    waiting: Array
    served: Array
    inputs: list[PerRow] = field(default_factory=list)
    outputs: list[PerRow] = field(default_factory=list)


class _Meetings(Unit):
    def __init__(self, batch: Batch) -> None:
        self.open: dict[str, _Meeting] = {}


def _merge(stored: list[PerRow], lanes: Array, values: Sequence[Array]) -> list[PerRow]:
    old = [held.data for held in stored] or values
    return [PerRow(np.where(lanes[None], new, before)) for new, before in zip(values, old, strict=True)]


def collective(
    op: Op, members: Operand, reads: list[Reader], writes: list[Writer], exchange: Exchange
) -> Run:
    """Runs `exchange` for each group of threads once all its members that have not exited are there.

    A thread that is there with another member mask is at another collective (PTX ISA, shfl.sync).
    """
    read_members, opcode = op.source(members, "b32"), op.instruction.opcode

    def run(batch: Batch, lanes: Mask) -> Outcome:
        named, inputs = read_members(batch), [read(batch) for read in reads]
        meetings = batch.unit(_Meetings).open
        if lanes is batch.everyone and named.size == 1 and named[0, 0] == FULL and opcode not in meetings:
            group: Array = named
        else:
            if (strangers := batch.simplify(lanes & (named >> lane_ids(batch) & 1 == 0))) is not None:
                raise batch.fault(
                    "divergent-sync", f"{batch.who_all(strangers)} are not in their own member mask"
                )
            group = named & ballot(batch, batch.alive)
            present = ballot(batch, lanes) & matching(batch, named)
            if opcode in meetings or (lanes & (group & ~present != 0)).any():
                return meet(batch, lanes, named, inputs)
        if named.size == 1 and named[0, 0] == FULL:
            note_convergence(batch, lanes)
        for write, value in zip(writes, exchange(batch, lanes, group, *inputs), strict=True):
            write(batch, lanes, value)
        return None

    def meet(batch: Batch, lanes: Mask, named: Array, inputs: list[Array]) -> Outcome:
        here, alive = batch.common_mask(lanes), batch.common_mask(batch.alive)
        batch.common(named, here.nonzero()[0])
        meetings = batch.unit(_Meetings).open
        meeting = meetings.setdefault(opcode, _Meeting(np.zeros_like(here), np.zeros_like(here)))
        arriving = here & ~meeting.waiting & ~meeting.served
        meeting.inputs = _merge(meeting.inputs, arriving, [named[:1], *inputs])
        meeting.waiting = meeting.waiting | arriving

        masks = meeting.inputs[0].data
        group = masks & ballot(batch, alive[None])
        missing = group & ~(ballot(batch, meeting.waiting[None]) & matching(batch, masks))
        complete = meeting.waiting & (missing[0] == 0)
        if complete.any():
            outputs = exchange(batch, complete[None], group, *(held.data for held in meeting.inputs[1:]))
            meeting.outputs = _merge(meeting.outputs, complete, outputs)
            meeting.waiting = meeting.waiting & ~complete
            meeting.served = meeting.served | complete
            batch.released = True
        if (leaving := here & meeting.served).any():
            for write, held in zip(writes, meeting.outputs, strict=True):
                write(batch, leaving[None], held.data)
            meeting.served = meeting.served & ~leaving
        if not (meeting.waiting | meeting.served).any():
            del meetings[opcode]
        if not (staying := here & meeting.waiting).any():
            return None
        awaited = np.bitwise_or.reduce(np.where(staying, missing, 0).reshape(-1, WARP_SIZE), axis=1)
        expects = (awaited[:, None] >> LANE_IN_WARP & 1 == 1).reshape(1, -1)
        reason = f"at {opcode} for the other threads of their member mask to come with the same mask"
        return (Wait(staying[None], lambda: reason, "divergent-sync", expects),)

    return run
