"""Blackwell's tensor memory: 128 lanes by 512 columns of 32-bit cells in each block (PTX ISA 9.7.16.1).

A lane here is a row of that memory, not a thread.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch, PerRow, Unit
from tirx_cuda.emulator.machine.tensor_races import Region, TensorRaces, User, ones
from tirx_cuda.emulator.machine.undefined import Origin
from tirx_cuda.emulator.numerics.arrays import Array

LANES, COLUMNS = 128, 512
QUARTER = 32  # the lanes that one warp of a warpgroup can reach
ALL_LANES = ones(0, LANES)
_UNWRITTEN, _SPOILED = 1, 2


@dataclass(frozen=True)
class Doubt:
    """Which of some values are undefined, and why."""

    where: Array
    origin: Origin


@lru_cache(maxsize=256)
def lane_numbers(lanes: int) -> Array:
    return np.flatnonzero([lanes >> lane & 1 for lane in range(LANES)])


def _index(region: Region) -> tuple[slice, slice | Array]:
    lanes = lane_numbers(region.lanes)
    is_run = lanes[-1] - lanes[0] == len(lanes) - 1
    return slice(region.column, region.column + region.width), slice(
        lanes[0], lanes[-1] + 1
    ) if is_run else lanes


class TensorMemory(Unit):
    """Values have the shape (rows, columns, lanes), and doubts (columns, lanes)."""

    def __init__(self, batch: Batch) -> None:
        ranks = batch.geometry.ranks
        self.cells = PerRow(np.full((batch.rows, ranks, COLUMNS, LANES), 0xFFFFFFFF, np.uint32))
        self.state = np.full(
            (ranks, COLUMNS, LANES), _UNWRITTEN, np.int32
        )  # 0, or _SPOILED + a key of origins
        self.origins: dict[int, Origin] = {}  # by step
        self.allocated = [0] * ranks  # columns, as a bit mask
        self.last_allocation: dict[int, tuple[int, int]] = {}  # by rank: its columns and its step
        self.relinquished: dict[int, int] = {}  # by rank: the step

    def allocate(self, batch: Batch, thread: int, width: int) -> int | None:
        """The first column, or None while there is no room."""
        rank = int(batch.geometry.rank[thread])
        if rank in self.relinquished:
            problem = f"{batch.who(thread)} allocates tensor memory after its block has given up the right to"
            raise batch.fault("trap", problem, also=[("That was", self.relinquished[rank])])
        if width > (before := self.last_allocation.get(rank, (COLUMNS, 0))[0]):
            problem = f"{batch.who(thread)} allocates {width} columns of tensor memory after only {before}"
            raise batch.fault("trap", problem, advice="Make the largest allocation first.")
        for column in range(0, COLUMNS, width):
            if not self.allocated[rank] & ones(column, width):
                self.allocated[rank] |= ones(column, width)
                self.last_allocation[rank] = (width, batch.pc)
                return column
        return None

    def free(self, batch: Batch, user: User, region: Region) -> None:
        self.claim(batch, user, region, writes=True)
        self.allocated[region.rank] &= ~region.columns
        self.state[region.rank, region.column : region.column + region.width] = _UNWRITTEN

    def claim(self, batch: Batch, user: User, region: Region, writes: bool) -> None:
        """Checks an access. An instruction does so for each of its regions before it uses them."""
        allocated = self.allocated[region.rank]
        if region.lanes > ALL_LANES or region.columns & ~allocated:
            held = np.flatnonzero([allocated >> column & 1 for column in range(COLUMNS)])
            has = f"{len(held)} columns from column {held[0]} on" if len(held) else "none"
            limit = (
                f"there are {LANES} lanes" if region.lanes > ALL_LANES else f"that block has allocated {has}"
            )
            problem = f"{user.name(batch)} uses {region.name(batch)}, but {limit}"
            raise batch.fault("out-of-bounds", problem)
        if batch.checks:
            batch.unit(TensorRaces).check(batch, user, region, writes)

    def read(self, batch: Batch, user: User, region: Region) -> tuple[Array, Doubt | None]:
        """The values may be a view of the memory."""
        columns, lanes = _index(region)
        values, state = (
            self.cells.data[:, region.rank][:, columns, lanes],
            self.state[region.rank][columns, lanes],
        )
        if not batch.checks or not state.any():
            return values, None
        if (worst := int(state.max())) >= _SPOILED:
            return values, Doubt(state != 0, self.origins[worst - _SPOILED])
        column, lane = np.argwhere(state)[0]
        cell = Region(region.rank, 1 << int(lane_numbers(region.lanes)[lane]), region.column + int(column), 1)
        problem = f"{user.name(batch)} reads {cell.name(batch)}, which nothing has written"
        return values, Doubt(state != 0, Origin("uninitialized", problem, batch.pc))

    def write(self, region: Region, values: Array, doubt: Doubt | None) -> None:
        columns, lanes = _index(region)
        self.cells.data[:, region.rank][:, columns, lanes] = values
        self.state[region.rank][columns, lanes] = doubt.where * (_SPOILED + doubt.origin.pc) if doubt else 0
        if doubt:
            self.origins[doubt.origin.pc] = doubt.origin

    def finish(self, batch: Batch) -> None:
        for rank, allocated in enumerate(self.allocated):
            if allocated:
                block = batch.geometry.block_name(int(batch.clusters[0]), rank)
                problem = (
                    f"{block} exits with {allocated.bit_count()} columns of tensor memory still allocated"
                )
                advice = "Free them with tcgen05.dealloc."
                raise batch.fault("trap", problem, advice=advice, pc=self.last_allocation[rank][1])
