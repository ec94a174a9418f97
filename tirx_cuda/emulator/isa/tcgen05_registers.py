"""Moves between tensor memory and registers (PTX ISA 9.7.16.8)."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa.convergence import converged
from tirx_cuda.emulator.isa.floating import extremum
from tirx_cuda.emulator.isa.op import Op, dtype_of
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.isa.tcgen05 import TARGETS, per_warp
from tirx_cuda.emulator.machine import undefined
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.tensor_memory import QUARTER, Doubt, TensorMemory
from tirx_cuda.emulator.machine.tensor_races import Region, TensorRaces, User, ones
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.numerics.formats import F32
from tirx_cuda.emulator.ptx.syntax import Operand

# For each shape: the registers of one repeat, and the lane and the column of register r of thread t.
_SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda t, r: (t, r)),
    "16x64b": (1, lambda t, r: (t // 4 + t % 2 * 8, t // 2 % 2 + r * 2)),
    "16x128b": (2, lambda t, r: (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4)),
    "16x256b": (4, lambda t, r: (t // 4 + r // 2 % 2 * 8, t % 4 * 2 + r % 2 + r // 4 * 8)),
    "16x32bx2": (1, lambda t, r: (t % 16, r + t // 16 * len(r))),  # with its two halves side by side
}
_REPEATS = [f"x{1 << power}" for power in range(8)]
_MAX_REGISTERS = 128


class _Fragment:
    """The cells that one warp moves."""

    def __init__(self, op: Op, place: Operand, split: list[Operand]) -> None:
        each, locate = _SHAPES[op.pick(_SHAPES)]
        self.registers = each * int(op.pick(_REPEATS)[1:])
        if self.registers > _MAX_REGISTERS:
            raise op.invalid(f"{op.instruction.opcode} would move more than {_MAX_REGISTERS} registers")
        lane, column = locate(np.arange(WARP_SIZE), np.arange(self.registers)[:, None])
        self.height = int(lane.max()) + 1
        self.order = column * self.height + lane  # of shape (registers, threads)
        self.halves = op.has("pack::16b", "unpack::16b")  # a register is the low halves of two cells
        self.starts = [0, *map(op.immediate, split)]
        self.width = self.order.size // self.height // len(self.starts) << self.halves
        self.address = op.address(place, "tmem")

    def regions(self, batch: Batch, user: User, address: int, writes: bool) -> list[Region]:
        """A warp reaches only its own quarter. The hardware also takes lanes 0 to 31 to mean that."""
        own = user.thread % batch.geometry.block_lanes // WARP_SIZE % 4
        quarter, lane = divmod(address >> 16, QUARTER)
        if quarter % 4 not in (0, own) or lane + self.height > QUARTER:
            problem = (
                f"{user.name(batch)} names {self.height} lanes of tensor memory from lane {address >> 16}, "
                f"but warp {own} of a warpgroup can reach only lanes {own * QUARTER}-{own * QUARTER + 31}"
            )
            raise batch.fault("out-of-bounds", problem)
        if lane % self.height:
            raise batch.fault(
                "misaligned", f"{user.name(batch)} starts at lane {address >> 16}, no multiple of 16"
            )
        rank, lanes = int(batch.geometry.rank[user.thread]), ones(own * QUARTER + lane, self.height)
        regions = [Region(rank, lanes, (address & 0xFFFF) + start, self.width) for start in self.starts]
        for region in regions:
            batch.unit(TensorMemory).claim(batch, user, region, writes)
        return regions

    def gather(self, parts: list[Array]) -> Array:
        """From the cells of each region to (registers, rows, threads)."""
        cells = np.concatenate(parts, axis=1)
        if self.halves:
            cells = cells[:, ::2] & 0xFFFF | cells[:, 1::2] << 16
        return np.asarray(cells.reshape(len(cells), -1).take(self.order, axis=1)).swapaxes(0, 1)

    def scatter(self, registers: Array) -> list[Array]:
        cells = np.empty((registers.shape[1], self.order.size), np.uint32)
        cells[:, self.order] = registers.swapaxes(0, 1)
        cells = cells.reshape(len(cells), -1, self.height)
        if self.halves:
            cells = np.stack([cells & 0xFFFF, cells >> 16], axis=2).reshape(len(cells), -1, self.height)
        return np.split(cells, len(self.starts), axis=1)


def _reduced(op: Op, values: Array) -> Array:
    name = op.pick(("min", "max"))
    if op.type != "f32":
        return np.asarray(getattr(values.view(dtype_of(op.type)), name)(axis=0))
    numbers = np.abs(F32.decode(values)) if op.has("abs") else F32.decode(values)
    return F32.encode(reduce(partial(extremum, name, op.has("NaN")), numbers))


_MOVE = f"sync aligned {'|'.join(_SHAPES)} {'|'.join(_REPEATS)}"
_REDUCE = f"tcgen05 ld red sync aligned 32x32b|16x32bx2 {'|'.join(_REPEATS[1:])} min|max"


@form(f"tcgen05 ld {_MOVE} [pack::16b] b32", since=TARGETS)
@form(f"{_REDUCE} [abs] [NaN] f32", f"{_REDUCE} u32|s32", since="sm_103f or sm_110f")
def _load(op: Op) -> Run:
    reduces = op.has("red")
    operands = op.take(2 + reduces + op.has("16x32bx2"))
    results, (place, *split) = operands[: 1 + reduces], operands[1 + reduces :]
    fragment, slots = _Fragment(op, place, split), op.slots(*results)
    writes = op.destinations(results[0], "b32", fragment.registers)
    writes += [op.target(result, "b32") for result in results[1:]]

    def run(batch: Batch, lanes: Mask) -> None:
        warps, memory = per_warp(batch, lanes, "ld", [fragment.address]), batch.unit(TensorMemory)
        values = np.zeros((fragment.registers, batch.rows, batch.geometry.lanes), np.uint32)
        doubted, origin = np.zeros_like(values[:, :1], bool), None
        for user, (address,) in warps:
            threads = slice(user.thread, user.thread + WARP_SIZE)
            parts = [memory.read(batch, user, each) for each in fragment.regions(batch, user, address, False)]
            values[..., threads] = fragment.gather([cells for cells, _ in parts])
            if found := next((doubt for _, doubt in parts if doubt), None):
                flags = [(doubt or found).where[None] * np.uint32(doubt is not None) for _, doubt in parts]
                doubted[..., threads], origin = fragment.gather(flags), origin or found.origin
        for write, value in zip(writes, [*values, _reduced(op, values)] if reduces else values, strict=True):
            write(batch, lanes, value)
        if origin:
            undefined.mark(batch, slots, [*doubted, doubted.max(axis=0)][: len(slots)], lanes, origin)
        if batch.checks:
            batch.unit(TensorRaces).follow(batch, [user for user, _ in warps], slots)

    return converged(run, "tcgen05.ld")


@form(f"tcgen05 st {_MOVE} [unpack::16b] b32", since=TARGETS)
def _store(op: Op) -> Run:
    place, *split, source = op.take(2 + op.has("16x32bx2"))
    fragment = _Fragment(op, place, split)
    reads, op.carries = op.sources(source, "b32", fragment.registers), op.slots(source)

    def stacked(batch: Batch, registers: list[Array]) -> Array:
        values = np.empty((len(registers), max(map(len, registers)), batch.geometry.lanes), np.uint32)
        for position, register in enumerate(registers):
            values[position] = register
        return values

    def run(batch: Batch, lanes: Mask) -> None:
        warps, memory = per_warp(batch, lanes, "st", [fragment.address]), batch.unit(TensorMemory)
        values, found = stacked(batch, [read(batch) for read in reads]), undefined.carried(batch, op.carries)
        flags = stacked(batch, found[0]).max(axis=1, keepdims=True) * 0x10001 if found else values
        for user, (address,) in warps:
            threads = slice(user.thread, user.thread + WARP_SIZE)
            regions, cells = (
                fragment.regions(batch, user, address, True),
                fragment.scatter(values[..., threads]),
            )
            for position, region in enumerate(regions):
                doubt = found and Doubt(fragment.scatter(flags[..., threads])[position][0] != 0, found[1])
                memory.write(region, cells[position], doubt)

    return converged(run, "tcgen05.st")
