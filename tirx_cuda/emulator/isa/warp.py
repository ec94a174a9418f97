"""Warp collectives: shuffles, votes, matches, reductions and elections (PTX ISA 9.7.9 and 9.7.13)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa.bits import LOGIC
from tirx_cuda.emulator.isa.floating import extremum
from tirx_cuda.emulator.isa.op import SINK, Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import undefined
from tirx_cuda.emulator.machine.batch import Batch, PerRow, Unit
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import NO_LANES, Mask, Outcome, Reader, Run, Wait, Writer
from tirx_cuda.emulator.machine.races import Races
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.numerics.formats import F32
from tirx_cuda.emulator.ptx.syntax import Operand

FULL = 0xFFFFFFFF
_LANE_IN_WARP = np.arange(WARP_SIZE, dtype=np.uint32)

# (batch, the lanes taking part, each lane's group as a 32-bit mask, inputs) -> outputs
Exchange: TypeAlias = Callable[..., Sequence[Array]]


def ballot(batch: Batch, predicate: Array) -> Array:
    """For each lane, its warp's predicates as a 32-bit mask."""
    if predicate is batch.everyone:
        return np.full((1, 1), FULL, np.uint32)
    packed = np.packbits(np.ascontiguousarray(batch.across(predicate)), axis=1, bitorder="little")
    return packed.view(np.uint32).repeat(WARP_SIZE, axis=1)


def _lane_ids(batch: Batch) -> Array:
    return (batch.geometry.lane[None] % WARP_SIZE).astype(np.uint32)


def _peers(batch: Batch, value: Array) -> Array:
    """For each lane, its warp's 32 values along a new last axis."""
    warps = batch.across(value).reshape(len(value), -1, WARP_SIZE)
    return warps.repeat(WARP_SIZE, axis=1)


def note_convergence(batch: Batch, lanes: Mask) -> None:
    if batch.checks:
        batch.unit(Races).converge(batch.unit(Clocks), lanes)


def converged(run: Run, what: str, width: int = WARP_SIZE) -> Run:
    """Makes `run` wait until all `width` threads of each warp or warpgroup are at this instruction."""
    group = "warp" if width == WARP_SIZE else "warpgroup"

    def gated(batch: Batch, lanes: Mask) -> Outcome:
        if batch.geometry.block_lanes % width:
            raise batch.fault(
                "divergent-sync", f"{what} needs whole {group}s, so blocks of a multiple of {width} threads"
            )
        if lanes is batch.everyone:
            return run(batch, lanes)
        whole = batch.common_mask(lanes).reshape(-1, width).all(axis=1).repeat(width)[None]
        waiting = batch.simplify(lanes & ~whole)
        if waiting is None:
            return run(batch, lanes)
        if whole.any():
            run(batch, whole)
        return (Wait(waiting, lambda: f"at {what} for the rest of their {group}", "divergent-sync"),)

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


def _collective(
    op: Op, members: Operand, reads: list[Reader], writes: list[Writer], exchange: Exchange
) -> Run:
    """Runs `exchange` for each group of threads once all its members that have not exited are there."""
    read_members, opcode = op.source(members, "b32"), op.instruction.opcode

    def run(batch: Batch, lanes: Mask) -> Outcome:
        named, inputs = read_members(batch), [read(batch) for read in reads]
        meetings = batch.unit(_Meetings).open
        if lanes is batch.everyone and named.size == 1 and named[0, 0] == FULL and opcode not in meetings:
            group: Array = named
        else:
            if (strangers := batch.simplify(lanes & (named >> _lane_ids(batch) & 1 == 0))) is not None:
                raise batch.fault(
                    "divergent-sync", f"{batch.who_all(strangers)} are not in their own member mask"
                )
            group = named & ballot(batch, batch.alive)
            if opcode in meetings or (lanes & (group & ~ballot(batch, lanes) != 0)).any():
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

        group = meeting.inputs[0].data & ballot(batch, alive[None])
        missing = group & ~ballot(batch, meeting.waiting[None])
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
        expects = (awaited[:, None] >> _LANE_IN_WARP & 1 == 1).reshape(1, -1)
        reason = f"at {opcode} for the other threads of their member mask"
        return (Wait(staying[None], lambda: reason, "divergent-sync", expects),)

    return run


_SOURCE_LANES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "up": lambda lane, b, segment: lane - b,
    "down": lambda lane, b, segment: lane + b,
    "bfly": lambda lane, b, segment: lane ^ b,
    "idx": lambda lane, b, segment: lane & segment | b & ~segment,
}


@form("shfl sync up|down|bfly|idx b32")
def _shuffle(op: Op) -> Run:
    destination, *operands, members = op.take(5)
    result, in_range = op.pair(destination)
    mode = op.pick(_SOURCE_LANES)

    op.carries, results = op.slots(operands[0]), op.slots(result)

    def exchange(batch: Batch, lanes: Mask, group: Array, *inputs: Array) -> Sequence[Array]:
        value, b, c, spoiled = inputs
        everyone = batch.geometry.lane[None]
        lane, segment = everyone & 31, c >> 8 & 31
        source = _SOURCE_LANES[mode](lane, b & 31, segment)
        bound = lane & segment | c & 31 & ~segment
        valid = source >= bound if mode == "up" else source <= bound
        source = np.where(valid, source, lane)
        index = everyone - lane + source
        absent = NO_LANES if group.size == 1 and group[0, 0] == FULL else group >> source & 1 == 0
        return _permuted(value, index), valid, _permuted(spoiled, index), absent

    def read_undefined(batch: Batch) -> Mask:
        found = undefined.carried(batch, op.carries)
        return found[0][0] if found else NO_LANES

    def pass_on_undefined(batch: Batch, lanes: Mask, spoiled: Mask) -> None:
        if found := undefined.carried(batch, op.carries):
            undefined.mark(batch, results, [spoiled], lanes, found[1])

    def note_absent(batch: Batch, lanes: Mask, absent: Mask) -> None:
        if batch.checks and absent.size > 1 and (lanes & absent).any():
            problem = f"{batch.who_all(lanes & absent)} shuffle from a thread that is not taking part"
            undefined.mark(
                batch, results, [absent], lanes, undefined.Origin("divergent-sync", problem, batch.pc)
            )

    reads = [*(op.source(operand, "s32") for operand in operands), read_undefined]
    writes = [op.target(result, "b32"), op.target(in_range, "pred"), pass_on_undefined, note_absent]
    return _collective(op, members, reads, writes, exchange)


def _permuted(value: Array, index: Array) -> Array:
    if value.shape[1] == 1:
        return value
    return value.take(index[0], axis=1) if len(index) == 1 else np.take_along_axis(value, index, axis=1)


_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda yes, group: yes,
    "all": lambda yes, group: yes == group,
    "any": lambda yes, group: yes != 0,
    "uni": lambda yes, group: (yes == 0) | (yes == group),
}


@form("vote sync all|any|uni pred", "vote sync ballot b32")
def _vote(op: Op) -> Run:
    destination, predicate, members = op.take(3)
    tally = _VOTES[op.pick(_VOTES)]

    def exchange(batch: Batch, lanes: Mask, group: Array, votes: Array) -> Sequence[Array]:
        return (tally(ballot(batch, votes) & group, group),)

    return _collective(
        op, members, [op.source(predicate, "pred")], [op.target(destination, op.type)], exchange
    )


@form("match any|all sync b32|b64")
def _match(op: Op) -> Run:
    destination, source, members = op.take(3)
    result, agreed = op.pair(destination) if op.has("all") else (destination, SINK)

    def exchange(batch: Batch, lanes: Mask, group: Array, value: Array) -> Sequence[Array]:
        equal = _peers(batch, value) == batch.across(value)[..., None]
        same = np.packbits(equal, axis=-1, bitorder="little").view(np.uint32)[..., 0] & group
        return same * (same == group) if op.has("all") else same, same == group

    writes = [op.target(result, "b32"), op.target(agreed, "pred")]
    return _collective(op, members, [op.source(source, op.type)], writes, exchange)


@form("redux sync add|min|max u32|s32", "redux sync and|or|xor b32", since="sm_80")
@form("redux sync min|max [abs] [NaN] f32", since="sm_100")
def _reduce(op: Op) -> Run:
    destination, source, members = op.take(3)
    ufuncs = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}
    name = op.pick(ufuncs)

    def fold(values: Array) -> Array:
        if op.type != "f32":
            return np.asarray(ufuncs[name].reduce(values, axis=-1, dtype=values.dtype))
        numbers = np.abs(F32.decode(values)) if op.has("abs") else F32.decode(values)
        return F32.encode(reduce(partial(extremum, name, op.has("NaN")), np.moveaxis(numbers, -1, 0)))

    def exchange(batch: Batch, lanes: Mask, group: Array, value: Array) -> Sequence[Array]:
        value = batch.across(value)
        if (~lanes | (group == FULL)).all():
            return (fold(value.reshape(len(value), -1, WARP_SIZE)).repeat(WARP_SIZE, axis=1),)
        # In place of a non-member goes something that cannot change the result.
        neutral = np.zeros_like(value) if name in ("add", "xor") else value
        is_member = group[..., None] >> _LANE_IN_WARP & 1 == 1
        return (fold(np.where(is_member, _peers(batch, value), neutral[..., None])),)

    return _collective(op, members, [op.source(source, op.type)], [op.target(destination, op.type)], exchange)


@form("elect sync", since="sm_90")
def _elect(op: Op) -> Run:
    """The ISA promises only that the choice is repeatable; here it is the lowest lane."""
    destination, members = op.take(2)
    leader, elected = op.pair(destination)

    def exchange(batch: Batch, lanes: Mask, group: Array) -> Sequence[Array]:
        lowest = np.bitwise_count(~group & group - 1).astype(np.uint32)
        return lowest, lowest == _lane_ids(batch)

    return _collective(op, members, [], [op.target(leader, "b32"), op.target(elected, "pred")], exchange)


@form("bar warp sync")
def _synchronize_warp(op: Op) -> Run:
    def exchange(batch: Batch, lanes: Mask, group: Array) -> Sequence[Array]:
        if batch.checks:
            index = batch.common_lanes(lanes)
            keys = index // WARP_SIZE << 32 | batch.common(group, index)
            batch.unit(Clocks).synchronize_groups(index, keys)
        return ()

    return _collective(op, op.take(1)[0], [], [], exchange)


@form("activemask b32")
def _active_mask(op: Op) -> Run:
    write = op.target(op.take(1)[0], "b32")
    return lambda batch, lanes: write(batch, lanes, ballot(batch, lanes))
