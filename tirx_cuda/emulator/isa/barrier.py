"""The barriers of a block (PTX ISA, bar and barrier)."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Batch, PerRow, Run, Unit
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask, Outcome, Wait
from tirx_cuda.emulator.machine.races import Races
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.syntax import Number

BARRIERS = 16
_IDLE = -1


def _warps(lanes: Array) -> Array:
    return lanes.reshape(-1, WARP_SIZE)


@dataclass
class _Gathering:
    """The warps that have arrived at one barrier of one block."""

    count: int  # threads expected; 0 for the whole block
    reduces: bool
    arrived: int = 0
    waiting: list[int] = field(default_factory=list)  # warps
    released: Array | None = None  # by the warps that arrived without waiting


class _Barriers(Unit):
    def __init__(self, batch: Batch) -> None:
        lanes = batch.geometry.lanes
        self.at = np.full((3, lanes), _IDLE)  # for each waiting thread: barrier, thread count and step
        self.counted = np.zeros(lanes, bool)  # its whole warp is there
        self.free = np.zeros(lanes, bool)  # it may go on
        self.gatherings: dict[tuple[int, int], _Gathering] = {}  # by rank and barrier
        # For bar.red: each thread's predicate, then the numbers of true ones and of threads at its barrier.
        self.votes = PerRow(np.zeros((1, lanes), bool))
        self.tally = PerRow(np.zeros((1, lanes, 2), np.uint32))

    def is_idle(self) -> bool:
        return not self.gatherings and self.at[0].max() == _IDLE

    def arrive(self, batch: Batch, alive: Array) -> None:
        """Count the warps that are now complete, and open the barriers that are."""
        warps_per_block = batch.geometry.block_lanes // WARP_SIZE
        uncounted = (self.at[0] != _IDLE) & ~self.counted
        for warp in np.flatnonzero(_warps(uncounted).any(axis=1) & _warps(uncounted | ~alive).all(axis=1)):
            lanes = warp * WARP_SIZE + _warps(uncounted)[warp].nonzero()[0]
            barrier, count, pc = (int(value) for value in self.at[:, lanes[0]])
            opcode = batch.launch.kernel.steps[pc].instruction.opcode
            self._check_warp(batch, lanes, aligned=opcode.startswith("bar.") or "aligned" in opcode)
            key = (int(warp) // warps_per_block, barrier)
            gathering = self.gatherings.setdefault(key, _Gathering(count, ".red" in opcode))
            if (count or batch.geometry.block_lanes) != (gathering.count or batch.geometry.block_lanes):
                problem = f"{batch.who(lanes[0])} changes the thread count of barrier {barrier}"
                raise batch.fault("divergent-sync", problem, pc=pc)
            if gathering.reduces != (".red" in opcode):
                problem = (
                    f"{batch.who(lanes[0])} mixes bar.red with bar.sync or bar.arrive at barrier {barrier}"
                )
                raise batch.fault("divergent-sync", problem, pc=pc)
            self.counted[lanes] = True
            gathering.arrived += WARP_SIZE
            if "arrive" in opcode:
                self.free[lanes] = batch.released = True
                vector = batch.unit(Clocks).release(lanes)
                gathering.released = (
                    vector if gathering.released is None else np.maximum(gathering.released, vector)
                )
            else:
                gathering.waiting.append(int(warp))
            if gathering.arrived == gathering.count:
                self._open(batch, key, alive)

        living = _warps(alive).any(axis=1).reshape(-1, warps_per_block).sum(axis=1) * WARP_SIZE
        for key, gathering in list(self.gatherings.items()):
            if gathering.count == 0 and gathering.arrived >= living[key[0]]:
                self._open(batch, key, alive)

    def _check_warp(self, batch: Batch, lanes: Array, aligned: bool) -> None:
        same = self.at[: 3 if aligned and batch.checks else 2, lanes]
        if (strays := (same != same[:, :1]).any(axis=0)).any():
            first, other = lanes[0], lanes[strays.argmax()]
            problem = f"{batch.who(first)} and {batch.who(other)} are in one warp but at different barriers"
            also = [("The second is", self.at[2, other])]
            raise batch.fault("divergent-sync", problem, also=also, pc=self.at[2, first])

    def _open(self, batch: Batch, key: tuple[int, int], alive: Array) -> None:
        gathering = self.gatherings.pop(key)
        if not gathering.waiting:
            return
        members = np.zeros_like(alive)
        _warps(members)[gathering.waiting] = True
        lanes = (members & alive).nonzero()[0]
        self.free[lanes] = batch.released = True
        yes = self.votes.data[:, lanes].sum(axis=1, dtype=np.uint32)
        tally = np.stack([yes, np.full_like(yes, len(lanes))], axis=-1)[:, None]
        self.tally = PerRow(np.where(members[None, :, None], tally, self.tally.data))
        # A thread that has exited counts as having arrived.
        exited = ~alive & (members if gathering.count else batch.geometry.rank == key[0])
        _order(batch, (members | exited).nonzero()[0], gathering.released)


def _order(batch: Batch, lanes: Array, extra: Array | None = None) -> None:
    if batch.checks:
        vector = batch.unit(Clocks).synchronize(lanes, extra)
        if len(lanes) == batch.geometry.lanes:
            batch.unit(Races).forget(vector)


_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "popc": lambda yes, threads: yes,
    "and": lambda yes, threads: yes == threads,
    "or": lambda yes, threads: yes != 0,
}


@form(
    "bar|barrier [cta] sync|arrive [aligned]",
    "bar|barrier [cta] red popc [aligned] u32",
    "bar|barrier [cta] red and|or [aligned] pred",
)
def _barrier(op: Op) -> Run:
    reduces, least = op.has("red"), WARP_SIZE * op.has("arrive")
    operands = op.take(3, 4)[1:-1] if reduces else op.take(2) if op.has("arrive") else op.take(1, 2)
    reads = [op.source(operand, "u32") for operand in operands]
    vote = op.source(op.operands[-1], "pred") if reduces else None
    write = op.target(op.operands[0], op.type) if reduces else None
    is_plain = not reduces and operands in [(Number(number),) for number in range(BARRIERS)]

    def run(batch: Batch, lanes: Mask) -> Outcome:
        barriers, geometry = batch.unit(_Barriers), batch.geometry
        if is_plain and lanes is batch.everyone and barriers.is_idle():
            for block in geometry.lane.reshape(geometry.ranks, -1):
                _order(batch, block)
            batch.released = batch.launch.random is not None
            return None

        here, alive = batch.common_mask(lanes), batch.common_mask(batch.alive)
        arriving = (here & (barriers.at[0] == _IDLE)).nonzero()[0]
        number, *given = (batch.common(read(batch), arriving) for read in reads)
        count = given[0] if given else np.zeros_like(number)
        if (bad := (number >= BARRIERS) | (count % WARP_SIZE != 0) | (count < least)).any():
            problem = "names a barrier above 15, or a thread count that is not a positive multiple of 32"
            raise batch.fault("out-of-bounds", f"{batch.who(arriving[bad.argmax()])} {problem}")
        barriers.at[:, arriving] = number, count, np.full(len(arriving), batch.pc)
        if vote:
            barriers.votes = PerRow(np.where(batch.mask_of(arriving), vote(batch), barriers.votes.data))
        barriers.arrive(batch, alive)

        leaving = here & barriers.free
        if write and leaving.any():
            yes, threads = barriers.tally.data.transpose(2, 0, 1)
            write(batch, leaving[None], _REDUCTIONS[op.pick(_REDUCTIONS)](yes, threads))
        barriers.at[:, leaving] = _IDLE
        barriers.counted[leaving] = False
        barriers.free[leaving] = False
        return _wait(batch, barriers, here & ~leaving, alive)

    return run


def _wait(batch: Batch, barriers: _Barriers, staying: Array, alive: Array) -> Outcome:
    if not staying.any():
        return None
    first, geometry = int(staying.argmax()), batch.geometry
    number, count, _ = barriers.at[:, first]
    # With a thread count, other warps are free to stay away.
    bound = (
        _warps(staying).any(axis=1).repeat(WARP_SIZE)
        if count
        else np.isin(geometry.rank, geometry.rank[staying])
    )
    absent = (bound & alive & (barriers.at[0] == _IDLE))[None]
    if not barriers.counted[first]:
        why = f"at barrier {number} for the rest of their warp"
        return (Wait(staying[None], lambda: why, "divergent-sync", absent),)

    def reason() -> str:
        return ", and ".join(
            f"at barrier {name}, which {met.arrived} of {met.count or geometry.block_lanes} have reached"
            for (rank, name), met in barriers.gatherings.items()
            if rank == geometry.rank[first] and name in barriers.at[0, staying]
        )

    return (Wait(staying[None], reason, "deadlock", absent),)
