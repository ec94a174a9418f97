"""Allocating, filling and synchronising tensor memory (PTX ISA 9.7.16).

Asynchronous instructions take effect when they are issued; only the sanitizers hold them in flight.
"""

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa import bulk, transfers
from tirx_cuda.emulator.isa.convergence import converged, note_convergence
from tirx_cuda.emulator.isa.descriptors import SharedMatrix
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import spaces
from tirx_cuda.emulator.machine.batch import Batch, Reader, Run
from tirx_cuda.emulator.machine.kernel import Mask, Outcome, Wait
from tirx_cuda.emulator.machine.mbarriers import Mbarriers
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.machine.shared_addresses import OFFSET_MASK, RANK_SHIFT
from tirx_cuda.emulator.machine.tensor_memory import ALL_LANES, LANES, QUARTER, Doubt, TensorMemory
from tirx_cuda.emulator.machine.tensor_races import Region, TensorRaces, User
from tirx_cuda.emulator.numerics.arrays import Array

TARGETS = "sm_100f or sm_110f"
GROUPS = "cta_group::1|cta_group::2"
_WIDTHS = (32, 64, 128, 256, 512)
_SHIFTED_COLUMNS = 8


def blocks_of(batch: Batch, user: User, paired: bool) -> list[int]:
    """The ranks of the blocks that an instruction works on."""
    rank = int(batch.geometry.rank[user.thread])
    if paired and batch.geometry.ranks % 2:
        problem = f"{user.name(batch)} has .cta_group::2, which needs clusters of an even number of blocks"
        raise batch.fault("trap", problem)
    return [rank & ~1, rank | 1] if paired else [rank]


def region_at(address: int, rank: int, width: int, lanes: int = ALL_LANES) -> Region:
    """An address holds a lane in its upper half, and a column in its lower half."""
    return Region(rank, lanes << (address >> 16), address & 0xFFFF, width)


def per_warp(batch: Batch, lanes: Mask, what: str, readers: list[Reader]) -> list[tuple[User, list[int]]]:
    """For each warp, the values of `readers`, on which its threads must agree."""
    index = batch.common_lanes(lanes)
    values = np.array([batch.common(read(batch), index) for read in readers], np.int64)
    values = values.reshape(len(readers), len(index) // WARP_SIZE, WARP_SIZE)
    if (odd := (values != values[..., :1]).any(axis=0)).any():
        problem = f"{batch.who(index[odd.argmax()])} and its warp give tcgen05.{what} different operands"
        raise batch.fault("divergent-sync", problem)
    note_convergence(batch, lanes)
    users = (User(what, thread) for thread in index[::WARP_SIZE].tolist())
    return list(zip(users, values[..., 0].T.tolist(), strict=True))


def _check_width(batch: Batch, user: User, width: int) -> None:
    if width not in _WIDTHS:
        problem = f"{user.name(batch)} names {width} columns, which is not a power of two from 32 to 512"
        raise batch.fault("trap", problem)


@form(f"tcgen05 alloc {GROUPS} sync aligned [shared::cta] b32", since=TARGETS)
def _allocate(op: Op) -> Run:
    place, count = op.take(2)
    address, read_width = op.shared_address(place), op.source(count, "u32")
    paired = op.has("cta_group::2")
    other = "cta_group::1" if paired else "cta_group::2"
    if any(each.name == "tcgen05" and other in each.opcode for each in op.program):
        raise op.invalid("all the tcgen05 instructions of a kernel must have the same .cta_group")

    def run(batch: Batch, lanes: Mask) -> Outcome:
        waiting = []
        for user, (_, width) in per_warp(batch, lanes, "alloc", [address, read_width]):
            blocks_of(batch, user, paired)
            _check_width(batch, user, width)
            column = batch.unit(TensorMemory).allocate(batch, user.thread, width)
            if column is None:
                waiting.append(user.threads)
            else:
                value = np.full((1, 1), column, np.uint32)
                spaces.store(
                    batch, "shared", address(batch), batch.mask_of(user.threads), value, Strength.PLAIN
                )
        reason = "at tcgen05.alloc for their block to free enough tensor memory"
        return (Wait(batch.mask_of(np.concatenate(waiting)), lambda: reason),) if waiting else None

    return converged(run, "tcgen05.alloc")


@form(f"tcgen05 dealloc {GROUPS} sync aligned b32", since=TARGETS)
def _free(op: Op) -> Run:
    readers = [op.source(operand, "u32") for operand in op.take(2)]

    def run(batch: Batch, lanes: Mask) -> None:
        for user, (address, width) in per_warp(batch, lanes, "dealloc", readers):
            _check_width(batch, user, width)
            region = region_at(address, int(batch.geometry.rank[user.thread]), width)
            batch.unit(TensorMemory).free(batch, user, region)
        batch.released = True

    return converged(run, "tcgen05.dealloc")


@form(f"tcgen05 relinquish_alloc_permit {GROUPS} sync aligned", since=TARGETS)
def _relinquish(op: Op) -> Run:
    op.take(0)

    def run(batch: Batch, lanes: Mask) -> None:
        ranks = batch.geometry.rank[batch.common_lanes(lanes)].tolist()
        batch.unit(TensorMemory).relinquished.update(dict.fromkeys(ranks, batch.pc))

    return converged(run, "tcgen05.relinquish_alloc_permit")


@form("tcgen05 wait::ld|wait::st sync aligned", since=TARGETS)
def _wait(op: Op) -> Run:
    op.take(0)
    what = "ld" if op.has("wait::ld") else "st"

    def run(batch: Batch, lanes: Mask) -> None:
        for user, _ in per_warp(batch, lanes, what, []) if batch.checks else ():
            batch.unit(TensorRaces).wait(batch, user)

    return converged(run, f"tcgen05.wait::{what}")


@form("tcgen05 fence::before_thread_sync|fence::after_thread_sync", since=TARGETS)
def _fence(op: Op) -> Run:
    op.take(0)
    fence = TensorRaces.fence_before if op.has("fence::before_thread_sync") else TensorRaces.fence_after

    def run(batch: Batch, lanes: Mask) -> None:
        if batch.checks:
            fence(batch.unit(TensorRaces), batch, batch.common_lanes(lanes))

    return run


@form(
    f"tcgen05 commit {GROUPS} mbarrier::arrive::one [shared::cluster] [multicast::cluster] b64", since=TARGETS
)
def _commit(op: Op) -> Run:
    place, *rest = op.take(1 + op.has("multicast::cluster"))
    readers = [op.shared_address(place), *bulk.multicast_mask(op, rest)]

    def run(batch: Batch, lanes: Mask) -> None:
        for thread, address, *mask in transfers.per_thread(batch, lanes, readers):
            ranks = transfers.multicast_ranks(batch, thread, mask[0]) if mask else []
            places = [address & OFFSET_MASK | rank << RANK_SHIFT for rank in ranks] or [address]
            for each in places:
                where = np.array([[each]], np.uint64)
                ((barrier, _),) = batch.unit(Mbarriers).find(batch, np.array([thread]), where, remote=True)
                barrier.make_room(batch)
                if batch.checks:
                    barrier.release(batch.unit(TensorRaces).committed(batch, thread))
                barrier.arrive(batch, 1, thread)

    return run


_LANE = np.arange(LANES)
# For each shape and multicast of a copy: the row that each lane receives.
_COPIES = {
    "128x256b": _LANE,
    "128x128b": _LANE,
    "warpx2::02_13": _LANE % 64,
    "warpx2::01_23": _LANE // 64 * QUARTER + _LANE % QUARTER,
    "warpx4": _LANE % QUARTER,
    "4x256b": np.arange(4),
}
_FIRST_OF_EACH_QUARTER = sum(1 << lane for lane in range(0, LANES, QUARTER))
_SHAPES = ("128x256b|128x128b|4x256b", "64x128b warpx2::02_13|warpx2::01_23", "32x128b warpx4")


@form(
    *(
        f"tcgen05 cp {GROUPS} {shape}{formats}"
        for shape in _SHAPES
        for formats in ("", " b8x16 b6x16_p32|b4x16_p64")
    ),
    since=TARGETS,
)
def _copy(op: Op) -> Run:
    place, source = op.take(2)
    readers = [op.address(place, "tmem"), op.source(source, "b64")]
    rows, paired = _COPIES[op.pick(_COPIES)], op.has("cta_group::2")
    extent, depth = int(rows.max()) + 1, 32 if op.has("128x256b", "4x256b") else 16
    bits = 4 if op.has("b4x16_p64") else 6 if op.has("b6x16_p32") else 0
    written = _FIRST_OF_EACH_QUARTER if op.has("4x256b") else ALL_LANES
    op.reads_async_proxy = True

    def cells(octets: Array) -> Array:
        return np.ascontiguousarray(octets[..., rows, :]).view(np.uint32).swapaxes(-1, -2)

    def run(batch: Batch, lanes: Mask) -> None:
        for thread, address, descriptor in transfers.per_thread(batch, lanes, readers):
            user, memory = User("cp", thread), batch.unit(TensorMemory)
            for rank in blocks_of(batch, user, paired):
                region = region_at(address, rank, depth // 4, written)
                memory.claim(batch, user, region, writes=True)
                octets, doubt = SharedMatrix(descriptor, extent, depth, padded=bits).read(batch, user, rank)
                memory.write(region, cells(octets), doubt and Doubt(cells(doubt.where) != 0, doubt.origin))

    return run


def shift_down(batch: Batch, user: User, address: int, rank: int) -> None:
    """In each quarter, every lane but the last takes 32 bytes from the next."""
    memory, region = batch.unit(TensorMemory), region_at(address & 0xFFFF, rank, _SHIFTED_COLUMNS)
    sources = _LANE + (_LANE % QUARTER < QUARTER - 1)
    memory.claim(batch, user, region, writes=True)
    values, doubt = memory.read(batch, user, region)
    memory.write(region, values[..., sources], doubt and Doubt(doubt.where[:, sources], doubt.origin))


@form(f"tcgen05 shift {GROUPS} down", since="sm_100a or sm_103a or sm_110a")
def _shift(op: Op) -> Run:
    readers, paired = [op.address(op.take(1)[0], "tmem")], op.has("cta_group::2")

    def run(batch: Batch, lanes: Mask) -> None:
        for thread, address in transfers.per_thread(batch, lanes, readers):
            user = User("shift", thread)
            if (address >> 16) % QUARTER:
                problem = f"{user.name(batch)} starts at lane {address >> 16}, which is not a multiple of 32"
                raise batch.fault("misaligned", problem)
            for rank in blocks_of(batch, user, paired):
                shift_down(batch, user, address, rank)

    return run
