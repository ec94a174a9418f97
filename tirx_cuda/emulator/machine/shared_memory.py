"""Shared memory: bounds, reads of unwritten bytes, missing proxy fences, and the reports of races.

As on hardware, a shared address holds its block's rank in the cluster above bit 24, so the address
of a block's own variable is also valid in the cluster's window. An offset is a place in a row of
`Batch.shared`, which holds the windows of all the cluster's blocks.
"""

from collections.abc import Callable

import numpy as np

from tirx_cuda.emulator.faults import FaultKind, KernelFault
from tirx_cuda.emulator.machine.batch import Batch, Unit
from tirx_cuda.emulator.machine.clocks import FENCED, SEEN, Clocks
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.races import IN_FLIGHT, Access, Race, Races, Strength
from tirx_cuda.emulator.machine.undefined import Origin
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, differs, split
from tirx_cuda.emulator.ptx.layout import readable

RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
_MAX_CACHED_FOOTPRINTS = 2048
_UNWRITTEN, _SPOILED = 1, 2


def locate(batch: Batch, address: Array, lanes: Mask, size: int) -> Footprint:
    """The footprint of one access by each of `lanes`. Forks the batch if its rows disagree."""
    index = batch.common_lanes(lanes)
    return footprint_of(batch, index, batch.common(address, index), size)


def footprint_of(batch: Batch, lanes: Array, addresses: Array, size: int) -> Footprint:
    cache = batch.launch.cache
    key = (size, lanes.tobytes(), addresses.tobytes())
    found: Footprint | None = cache.get(key)
    if found is None:
        if len(cache) > _MAX_CACHED_FOOTPRINTS:
            cache.clear()
        found = cache[key] = Footprint(lanes, offsets_of(batch, lanes, addresses, size), size)
    return found


def offsets_of(batch: Batch, lanes: Array, addresses: Array, size: int, align: int = 0) -> Array:
    """Checks that each access is aligned and lies within one variable."""
    # Compilers do shared address arithmetic in 32 bits, even in 64-bit registers.
    addresses = addresses.astype(np.uint32).astype(np.int64)
    ranks, within = addresses >> RANK_SHIFT, addresses & OFFSET_MASK
    starts, ends, _ = _variables(batch)
    variable = np.searchsorted(starts, within, "right") - 1
    outside = (variable < 0) | (within + size > ends[variable]) | (ranks >= batch.geometry.ranks)
    align = align or size
    checks: list[tuple[FaultKind, Array, str]] = [
        ("out-of-bounds", outside, ""),
        ("misaligned", within % align != 0, f", whose address is not a multiple of {align}"),
    ]
    for kind, bad, remark in checks:
        if bad.any():
            first = int(bad.argmax())
            place = _describe_address(batch, int(addresses[first]), int(lanes[first]))
            raise batch.fault(kind, f"{batch.who(lanes[first])} accesses {size} bytes at {place}{remark}")
    return np.asarray(ranks * batch.launch.shared_stride + within)


def _variables(batch: Batch) -> tuple[Array, Array, list[str]]:
    layout = batch.launch.kernel.shared
    spans = [(symbol.address, symbol.size, symbol.name) for symbol in layout.variables]
    spans.append((layout.dynamic_start, batch.launch.dynamic_shared, layout.dynamic_name))
    starts, sizes, names = zip(*spans, strict=True)
    return np.array(starts), np.add(starts, sizes), list(names)


def _describe_address(batch: Batch, address: int, lane: int) -> str:
    rank, within = divmod(address, 1 << RANK_SHIFT)
    if rank >= batch.geometry.ranks:
        rank = int(batch.geometry.rank[lane])
        within = int(np.uint32(address).view(np.int32))
    starts, ends, names = _variables(batch)
    distance = np.maximum(starts - within, within - ends + 1) + (starts == ends) * (1 << 40)
    nearest = int(distance.argmin())
    size = ends[nearest] - starts[nearest]
    hint = "; is shared_bytes missing?" if size == 0 else ""
    place = f"offset {within - starts[nearest]} of shared {readable(names[nearest])} ({size} bytes{hint})"
    if rank != batch.geometry.rank[lane]:
        place += f" in {batch.geometry.block_name(int(batch.clusters[0]), rank)}"
    return place


def describe(batch: Batch, offset: int, lane: int) -> str:
    rank, within = divmod(int(offset), batch.launch.shared_stride)
    return _describe_address(batch, rank << RANK_SHIFT | within, int(lane))


def swizzled(addresses: Array, span: int, phase: int = 0) -> Array:
    """The swizzle of TMA and wgmma: address bits 7 and up permute the 16-byte chunks of each span."""
    return np.asarray(addresses ^ ((addresses >> 7) - phase & span // 16 - 1) << 4)


def gather(batch: Batch, footprint: Footprint) -> Array:
    """The cells under a footprint, of shape (rows, accesses), with no checks."""
    return batch.shared.view(CELLS[footprint.size]).take(footprint.index, axis=1)


def scatter(batch: Batch, footprint: Footprint, values: Array) -> None:
    batch.shared.view(CELLS[footprint.size])[:, footprint.index] = values
    batch.launch.changes += 1


def load(
    batch: Batch, footprint: Footprint, strength: Strength = Strength.PLAIN, strict: bool = True
) -> Array:
    """Unless `strict`, it is the caller who must follow up `unwritten`."""
    batch.launch.counters.conflicts[batch.pc] += footprint.bank_conflicts * batch.rows
    if batch.checks:
        batch.unit(Sanitizer).read(batch, footprint, strength, needed=strict)
    return gather(batch, footprint)


def unwritten(batch: Batch, footprint: Footprint) -> tuple[Array, Origin] | None:
    """If any are, which bytes of each access are undefined, and why."""
    return batch.unit(Sanitizer).unwritten(batch, footprint) if batch.checks else None


def spoil(batch: Batch, footprint: Footprint, where: Array, origin: Origin) -> None:
    """Undefined values have just been stored; `where` has a column for each equal part of an access."""
    sanitizer = batch.unit(Sanitizer)
    offsets = footprint.offsets[:, None] + np.arange(footprint.size)
    sanitizer.state[offsets[where.repeat(footprint.size // where.shape[1], axis=1)]] = _SPOILED
    sanitizer.spoiled_by = origin


def store(batch: Batch, footprint: Footprint, values: Array, strength: Strength = Strength.PLAIN) -> None:
    batch.launch.counters.conflicts[batch.pc] += footprint.bank_conflicts * batch.rows
    if batch.checks:
        batch.unit(Sanitizer).write(batch, footprint, values, strength)
    scatter(batch, footprint, values)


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
    opcode = batch.launch.kernel.steps[batch.pc].instruction.opcode
    if "shared" in opcode and "shared::cluster" not in opcode:
        lane, offset = footprint.lanes[remote.argmax()], footprint.offsets[remote.argmax()]
        problem = f"{batch.who(lane)} accesses {describe(batch, offset, lane)}, which takes .shared::cluster"
        raise batch.fault("out-of-bounds", problem)
    if (gone := _exited_blocks(batch)[owners]).any():
        raise _too_late(batch, footprint.lanes[gone.argmax()], footprint.offsets[gone.argmax()], batch.pc)


def _too_late(batch: Batch, lane: int, offset: int, pc: int) -> KernelFault:
    problem = (
        f"{batch.who(lane)} accesses {describe(batch, offset, lane)}, a block that may have exited by then"
    )
    return batch.fault("race", problem, also="End the kernel with a cluster barrier.", pc=pc)


class Sanitizer(Unit):
    """Checks and records accesses. An asynchronous one has a `what`, and stays in flight until completed."""

    def __init__(self, batch: Batch) -> None:
        size = batch.shared.shape[1]
        self.state = np.full(size, _UNWRITTEN, np.uint8)  # of each byte; 0 once it is defined
        self.spoiled_by: Origin | None = None
        # For each word that a thread wrote last: who, when and at which step. Time 0: no fence is due.
        self.unfenced = np.zeros((3, size // 4), np.int32) if batch.launch.kernel.has_async_reads else None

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
            fenced = clocks.knows(lanes, writers, times, FENCED)
            if not fenced.all():
                fenced |= (writers == lanes) & (clocks.proxy_fenced[lanes] >= times)
            if not fenced.all():
                first, word = np.argwhere(~fenced)[0]
                lane = footprint.lanes[first]
                writer, _, pc = self.unfenced[:, words[first, word]]
                problem = (
                    f"{_subject(batch, lane, what)} reads {describe(batch, words[first, word] * 4, lane)} "
                    "through the async proxy, with no fence.proxy.async since it was written"
                )
                also = f"{batch.who(writer)} wrote it{batch.launch.where(pc)}"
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
                (split(gather(batch, footprint), np.uint8) != split(values, np.uint8)).any(axis=0)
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

    def landed(self, footprint: Footprint, pc: int, time: int) -> None:
        """A write has reached memory. `time` is 0 if it came through the async proxy."""
        self.state.view(CELLS[footprint.size])[footprint.index] = np.zeros((), CELLS[footprint.size])
        if self.unfenced is not None:
            words = footprint.word_index
            self.unfenced[1, words] = time
            if time:
                self.unfenced[0, words] = footprint.lanes[:, None]
                self.unfenced[2, words] = pc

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
    return batch.fault("race", problem, also=f"The earlier access is{batch.launch.where(earlier.pc)}")
