"""Warp collectives: shuffles, votes, matches, reductions and elections (PTX ISA 9.7.9 and 9.7.13)."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa.atomic import UFUNCS
from tirx_cuda.emulator.isa.convergence import (
    FULL,
    LANE_IN_WARP,
    ballot,
    collective,
    lane_ids,
    matching,
    peers,
)
from tirx_cuda.emulator.isa.floating import extremum
from tirx_cuda.emulator.isa.op import SINK, Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import undefined
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import NO_LANES, Mask
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.numerics.formats import F32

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
    return collective(op, members, reads, writes, exchange)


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

    return collective(
        op, members, [op.source(predicate, "pred")], [op.target(destination, op.type)], exchange
    )


@form("match any|all sync b32|b64")
def _match(op: Op) -> Run:
    destination, source, members = op.take(3)
    result, agreed = op.pair(destination) if op.has("all") else (destination, SINK)

    def exchange(batch: Batch, lanes: Mask, group: Array, value: Array) -> Sequence[Array]:
        same = matching(batch, value) & group
        return same * (same == group) if op.has("all") else same, same == group

    writes = [op.target(result, "b32"), op.target(agreed, "pred")]
    return collective(op, members, [op.source(source, op.type)], writes, exchange)


@form("redux sync add|min|max u32|s32", "redux sync and|or|xor b32", since="sm_80")
@form("redux sync min|max [abs] [NaN] f32", since="sm_100")
def _reduce(op: Op) -> Run:
    destination, source, members = op.take(3)
    name = op.pick(UFUNCS)

    def fold(values: Array) -> Array:
        if op.type != "f32":
            return np.asarray(UFUNCS[name].reduce(values, axis=-1, dtype=values.dtype))
        numbers = np.abs(F32.decode(values)) if op.has("abs") else F32.decode(values)
        return F32.encode(reduce(partial(extremum, name, op.has("NaN")), np.moveaxis(numbers, -1, 0)))

    def exchange(batch: Batch, lanes: Mask, group: Array, value: Array) -> Sequence[Array]:
        value = batch.across(value)
        if (~lanes | (group == FULL)).all():
            return (fold(value.reshape(len(value), -1, WARP_SIZE)).repeat(WARP_SIZE, axis=1),)
        # In place of a non-member goes something that cannot change the result.
        neutral = np.zeros_like(value) if name in ("add", "xor") else value
        is_member = group[..., None] >> LANE_IN_WARP & 1 == 1
        return (fold(np.where(is_member, peers(batch, value), neutral[..., None])),)

    return collective(op, members, [op.source(source, op.type)], [op.target(destination, op.type)], exchange)


@form("elect sync", since="sm_90")
def _elect(op: Op) -> Run:
    """The ISA promises only that the choice is repeatable; here it is the lowest lane."""
    destination, members = op.take(2)
    leader, elected = op.pair(destination)

    def exchange(batch: Batch, lanes: Mask, group: Array) -> Sequence[Array]:
        lowest = np.bitwise_count(~group & group - 1).astype(np.uint32)
        return lowest, lowest == lane_ids(batch)

    return collective(op, members, [], [op.target(leader, "b32"), op.target(elected, "pred")], exchange)


@form("bar warp sync")
def _synchronize_warp(op: Op) -> Run:
    def exchange(batch: Batch, lanes: Mask, group: Array) -> Sequence[Array]:
        if batch.checks:
            index = batch.common_lanes(lanes)
            keys = index // WARP_SIZE << 32 | batch.common(group, index)
            batch.unit(Clocks).synchronize_groups(index, keys)
        return ()

    return collective(op, op.take(1)[0], [], [], exchange)


@form("activemask b32")
def _active_mask(op: Op) -> Run:
    write = op.target(op.take(1)[0], "b32")
    return lambda batch, lanes: write(batch, lanes, ballot(batch, lanes))
