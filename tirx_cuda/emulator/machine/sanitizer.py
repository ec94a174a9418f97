"""Checks shared accesses: unwritten bytes, missing proxy fences, blocks that have exited, and races."""

from collections.abc import Callable

import numpy as np

from tirx_cuda.emulator.faults import KernelFault
from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.clocks import ASYNC_SHARED, SEEN, Clocks
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.races import IN_FLIGHT, Access, Race, Races, Strength
from tirx_cuda.emulator.machine.shared_addresses import describe
from tirx_cuda.emulator.machine.undefined import Origin
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, differs, split

_UNWRITTEN, _SPOILED = 1, 2


def _exited_blocks(batch: Batch) -> Array:
    return np.asarray(~batch.alive.any(axis=0).reshape(batch.geometry.ranks, -1).any(axis=1))


def check_exit(batch: Batch) -> None:
    """A block's shared memory goes when it exits, so other blocks must be known to be done with it."""
    clocks, races, geometry = batch.unit(Clocks), batch.unit(Races), batch.geometry
    for rank in np.flatnonzero(_exited_blocks(batch)).tolist():
        known = clocks.knowledge(geometry.lanes_of(rank))[SEEN]
        for access in (*races.reads, *races.writes):
            if access.what or access.strength is not Strength.PLAIN:
                continue
            lanes, offsets = access.footprint.lanes, access.footprint.offsets
            remote = (offsets // batch.launch.shared_stride == rank) & (geometry.rank[lanes] != rank)
            if (late := remote & (known[lanes] < access.time)).any():
                raise _too_late(batch, lanes[late.argmax()], offsets[late.argmax()], access.pc)


def _check_remote(batch: Batch, footprint: Footprint) -> None:
    owners = footprint.offsets // batch.launch.shared_stride
    remote = owners != batch.geometry.rank[footprint.lanes]
    if not remote.any():
        return
    opcode = batch.instruction.opcode
    if "shared" in opcode and "::cluster" not in opcode:
        lane, offset = footprint.lanes[remote.argmax()], footprint.offsets[remote.argmax()]
        problem = f"{batch.who(lane)} accesses {describe(batch, offset, lane)}, which takes .shared::cluster"
        raise batch.fault("out-of-bounds", problem)
    if (gone := _exited_blocks(batch)[owners]).any():
        raise _too_late(batch, footprint.lanes[gone.argmax()], footprint.offsets[gone.argmax()], batch.pc)


def _too_late(batch: Batch, lane: int, offset: int, pc: int) -> KernelFault:
    problem = (
        f"{batch.who(lane)} accesses {describe(batch, offset, lane)}, a block that may have exited by then"
    )
    return batch.fault("race", problem, advice="End the kernel with a cluster barrier.", pc=pc)


class Sanitizer(Unit):
    """Checks and records accesses. An asynchronous one has a `what`, and stays in flight until completed."""

    def __init__(self, batch: Batch) -> None:
        size = batch.shared.shape[1]
        self.state = np.full(size, _UNWRITTEN, np.uint8)  # of each byte; 0 once it is defined
        self.spoiled_by: Origin | None = None
        # For each word that a thread wrote last: the agent, time, step and thread. Time 0: no fence is due.
        self.unfenced = np.zeros((4, size // 4), np.int32) if batch.launch.kernel.has_async_reads else None

    def read(
        self,
        batch: Batch,
        footprint: Footprint,
        strength: Strength,
        what: str = "",
        needed: Array | bool = True,
    ) -> Access:
        """`needed` selects the accesses that must find their bytes written."""
        access = self._check(batch, footprint, False, strength, what, None)
        if needed is not False and (found := self.unwritten(batch, footprint, what, needed)):
            raise batch.fault(found[1].kind, found[1].problem, pc=found[1].pc)
        return access

    def unwritten(
        self, batch: Batch, footprint: Footprint, what: str = "", among: Array | bool = True
    ) -> tuple[Array, Origin] | None:
        state = self.state.view(CELLS[footprint.size]).take(footprint.index).view(np.uint8)
        if not state.any():
            return None
        state = state.reshape(-1, footprint.size) * np.reshape(among, (-1, 1))
        if not (state == _UNWRITTEN).any():
            return (state != 0, self.spoiled_by) if self.spoiled_by and state.any() else None
        first, byte = np.argwhere(state == _UNWRITTEN)[0]
        lane = footprint.lanes[first]
        place = describe(batch, footprint.offsets[first] + byte, lane)
        problem = f"{_subject(batch, lane, what)} reads {place}, which nothing has written"
        return state != 0, Origin("uninitialized", problem, batch.pc)

    def read_async_proxy(
        self, batch: Batch, footprint: Footprint, what: str, needed: Array | bool = True
    ) -> Access:
        """A read by wgmma or a bulk copy, which sees ordinary writes only after a proxy fence."""
        access = self.read(batch, footprint, Strength.PLAIN, what, needed)
        assert self.unfenced is not None
        words = footprint.word_index
        times = self.unfenced[1].take(words)
        if times.any():
            clocks = batch.unit(Clocks)
            writers = self.unfenced[0].take(words)
            lanes = footprint.lanes[:, None]
            fenced = clocks.knows(lanes, writers, times, ASYNC_SHARED)
            if not fenced.all():
                fenced |= (writers == lanes) & (clocks.fenced[ASYNC_SHARED, lanes] >= times)
            if not fenced.all():
                first, word = np.argwhere(~fenced)[0]
                lane = footprint.lanes[first]
                _, _, pc, writer = self.unfenced[:, words[first, word]]
                problem = (
                    f"{_subject(batch, lane, what)} reads {describe(batch, words[first, word] * 4, lane)} "
                    "through the async proxy, with no fence.proxy.async since it was written"
                )
                also = [(f"{batch.who(writer)} wrote it", pc)]
                raise batch.fault("race", problem, also=also)
        return access

    def write(
        self,
        batch: Batch,
        footprint: Footprint,
        values: Array | None,
        strength: Strength = Strength.PLAIN,
        what: str = "",
    ) -> Access:
        """`values` is None if they are not known, in which case they are taken to be new."""

        def changed() -> Array:
            assert values is not None
            return np.asarray(
                (split(footprint.gather(batch.shared), np.uint8) != split(values, np.uint8)).any(axis=0)
            )

        first, second = footprint.repeats
        if len(first) and values is not None and strength is not Strength.ATOMIC:
            clash = differs(values[:, first], values[:, second]).any(axis=0)
            if clash.any():
                one, other = first[clash.argmax()], second[clash.argmax()]
                lanes = footprint.lanes
                problem = f"{batch.who(lanes[one])} and {batch.who(lanes[other])} write different values to"
                raise batch.fault("race", f"{problem} {describe(batch, footprint.offsets[one], lanes[one])}")
        access = self._check(
            batch, footprint, True, strength, what, None if values is None or what else changed
        )
        if not what:
            self.landed(access.footprint, access.pc, access.time)
        return access

    def landed(self, footprint: Footprint, pc: int, time: int, agent: int | None = None) -> None:
        """A write has reached memory, at a time on the clock of its thread or of `agent`.

        `time` is 0 if it came through the async proxy.
        """
        self.state.view(CELLS[footprint.size])[footprint.index] = np.zeros((), CELLS[footprint.size])
        if self.unfenced is not None:
            words = footprint.word_index
            self.unfenced[1, words] = time
            if time:
                self.unfenced[0, words] = footprint.lanes[:, None] if agent is None else agent
                self.unfenced[3, words] = footprint.lanes[:, None]
                self.unfenced[2, words] = pc

    def spoil(self, footprint: Footprint, where: Array, origin: Origin) -> None:
        """Undefined values have just been stored; `where` has a column for each equal part of an access."""
        offsets = footprint.offsets[:, None] + np.arange(footprint.size)
        self.state[offsets[where.repeat(footprint.size // where.shape[1], axis=1)]] = _SPOILED
        self.spoiled_by = origin

    def _check(
        self,
        batch: Batch,
        footprint: Footprint,
        writes: bool,
        strength: Strength,
        what: str,
        changed: Callable[[], Array] | None,
    ) -> Access:
        if batch.geometry.ranks > 1:
            _check_remote(batch, footprint)
        clocks, races = batch.unit(Clocks), batch.unit(Races)
        access = Access(
            footprint, batch.pc, IN_FLIGHT if what else clocks.tick(), writes, strength, what=what
        )
        if race := races.find(clocks, access, changed):
            raise _report(batch, access, race)
        races.record(access)
        return access


def _subject(batch: Batch, lane: int, what: str) -> str:
    return f"the {what} of {batch.who(lane)}" if what else batch.who(lane)


def _report(batch: Batch, access: Access, race: Race) -> KernelFault:
    earlier, place = race.earlier, describe(batch, race.offset, race.lane)
    other = _subject(batch, race.earlier_lane, earlier.what)
    if earlier.time == IN_FLIGHT:
        verb = "writing" if earlier.writes else "reading"
        why = f"while {other} may still be {verb} it: nothing has waited for that"
    else:
        why = f"which {other} {'wrote' if earlier.writes else 'read'}, with no barrier between the two"
    problem = (
        f"{_subject(batch, race.lane, access.what)} {'writes' if access.writes else 'reads'} {place}, {why}"
    )
    return batch.fault("race", problem, also=[("The earlier access is", earlier.pc)])
