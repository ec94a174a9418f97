"""Follows undefined values, bit by bit: unwritten registers and memory, quotients by zero, and what a
shuffle took from an absent thread.

Correct kernels make such values and then discard them (CUB's merge sort reads one element past its
keys; CUTLASS multiplies the rows past a matrix's edge; compilers widen loads). So the fault is raised only
when one is stored to global memory, or decides an address or a branch.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

import numpy as np

from tirx_cuda.emulator.faults import FaultKind, KernelFault
from tirx_cuda.emulator.machine.batch import Batch, PerRow, Unit
from tirx_cuda.emulator.machine.kernel import NO_LANES, Mask, Step
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, DType, pack, split
from tirx_cuda.emulator.ptx.dataflow import registers_in

_ALL_BITS = np.uint64(2**64 - 1)
_EXTREMES = (2**64 - 1, 0x7B7B7B7B7B7B7B7B, 0xFBFBFBFBFBFBFBFB)  # as floats: NaN, and huge with either sign
_MOVERS = ("mov", "selp", "and", "or", "lop3", "prmt", "bfe", "bfi", "shl", "shr", "shf")


@dataclass(frozen=True)
class Origin:
    kind: FaultKind
    problem: str
    pc: int


# Cells shaped like a register, whose set bits are the undefined ones of a load or a store; and why.
Doubt: TypeAlias = tuple[Array, Origin]
_NEVER_WRITTEN = Origin("uninitialized", "", 0)  # described where the register is first read


class Undefined(Unit):
    def __init__(self, batch: Batch) -> None:
        self.registers: dict[int, tuple[PerRow, Origin]] = {}  # by slot: each lane's undefined bits, and why
        self.inputs: dict[int, tuple[PerRow, Origin]] = {}  # the same for the running step's inputs
        self.dying: Sequence[int] = ()

    def mark(self, batch: Batch, slot: int, bits: Array, origin: Origin) -> None:
        """`bits` may also be a mask, for all the bits of its lanes."""
        if bits.any():
            bits = bits * _ALL_BITS if bits.dtype == bool else bits.astype(np.uint64, copy=False)
            earlier = self.registers.get(slot)
            self.registers[slot] = (PerRow(bits if earlier is None else bits | earlier[0].data), origin)
            batch.watch(Undefined)

    def inspect(self, batch: Batch, step: Step, lanes: Mask) -> None:
        registers, elsewhere = self.registers, batch.live_elsewhere
        for slot in self.dying:
            if not (step.live | elsewhere) >> slot & 1:
                registers.pop(slot, None)
        self.dying, self.inputs = (), {}
        if registers.keys().isdisjoint(step.reads) and registers.keys().isdisjoint(step.writes):
            if not registers:
                batch.watch(Undefined, on=False)
            return

        self.dying = step.dead
        guard = step.reads[-1] if step.guard is not None else -1  # it is read last
        for slot in registers.keys() & step.reads:
            bits, origin = registers[slot]
            used = bits.data * (batch.path if slot == guard else lanes)
            if slot in step.narrowed:
                used &= np.uint64((1 << step.narrowed[slot]) - 1)
            if used.any():
                self.inputs[slot] = PerRow(used), _described(batch, slot, used, origin)
        for slot in registers.keys() & step.writes:
            bits, origin = registers.pop(slot)
            if lanes is not batch.path or elsewhere >> slot & 1:
                self.mark(batch, slot, bits.data * ~lanes, origin)

        spoiling = {
            slot: found for slot, found in self.inputs.items() if slot not in step.carries or slot == guard
        }
        for bits, origin in spoiling.values():
            if not step.computes:
                raise _fault(batch, bits.data != 0, origin)
            if guard not in spoiling and (fills := _telling_fills(step)):
                for target, moved in self._moved(batch, step, fills).items():
                    self.mark(batch, target, moved * lanes, origin)
                return
            for target in step.writes:
                self.mark(batch, target, bits.data != 0, origin)

    def _moved(self, batch: Batch, step: Step, fills: Sequence[int]) -> dict[int, Array]:
        """The bits of each result that change when undefined inputs get `fills`, together or singly."""
        sizes = {each.slot: each.bits // 8 for each in registers_in(step.instruction.operands)}
        saved = {slot: batch.registers[slot] for slot in sizes}

        def results(filled: Container[int], fill: int) -> list[Array]:
            for slot, (bits, _) in self.inputs.items():
                dtype = CELLS[sizes[slot]] if sizes[slot] else np.dtype(bool)
                ones = (bits.data & np.uint64(fill * (slot in filled))).astype(dtype)
                batch.registers[slot] = batch.read(slot, dtype) & ~bits.data.astype(dtype) | ones
            step.run(batch, batch.everyone)
            found = [batch.read(slot, CELLS[sizes[slot] or 1]) for slot in step.writes]
            for slot, held in saved.items():
                batch.registers[slot] = held
            return found

        cleared = results((), 0)
        moved = [np.zeros_like(value) for value in cleared]
        for filled, fill in product({tuple(self.inputs), *((slot,) for slot in self.inputs)}, fills):
            moved = [bits | a ^ b for bits, a, b in zip(moved, cleared, results(filled, fill), strict=True)]
        return dict(zip(step.writes, moved, strict=True))


def _telling_fills(step: Step) -> Sequence[int]:
    """Empty unless each bit of the result, or each half of a pair, depends on only some input bits."""
    name, *words = step.instruction.opcode.split(".")
    if name not in ("set", "setp") and any(word.endswith("x2") for word in words):
        return _EXTREMES
    is_integer_cast = name == "cvt" and all(word[0] in "us" and word[1:].isdigit() for word in words)
    return _EXTREMES[:1] if (name in _MOVERS or is_integer_cast) and "b128" not in words else ()


def _described(batch: Batch, slot: int, bits: Array, origin: Origin) -> Origin:
    if origin is not _NEVER_WRITTEN:
        return origin
    instruction = batch.instruction
    named = registers_in([*instruction.operands, *filter(None, [instruction.guard])])
    name = next((f"register {each.name}" for each in named if each.slot == slot), "the carry flag")
    first = np.broadcast_to(bits, (len(bits), batch.geometry.lanes)).astype(bool).argmax()
    return Origin(
        "uninitialized", f"{batch.who(int(first))} reads {name}, which it has not written", batch.pc
    )


def start(batch: Batch) -> None:
    """Marks the registers that some path reads before writing."""
    live = batch.launch.kernel.steps[0].live
    if batch.checks and live:
        unwritten = PerRow(batch.alive * _ALL_BITS), _NEVER_WRITTEN
        slots = (slot for slot in range(live.bit_length()) if live >> slot & 1)
        batch.unit(Undefined).registers = dict.fromkeys(slots, unwritten)
        batch.watch(Undefined)


def refuse(batch: Batch, lanes: Mask, doubt: Doubt | None) -> None:
    """Raises if any of `lanes` has an undefined bit."""
    if doubt and (users := split(doubt[0], np.uint8).any(axis=2) & lanes).any():
        raise _fault(batch, users, doubt[1])


def _fault(batch: Batch, users: Mask, origin: Origin) -> KernelFault:
    also = [(f"The value is then used by {batch.who_all(batch.across(users))}", batch.pc)]
    return batch.fault(origin.kind, origin.problem, also=also[: origin.pc != batch.pc], pc=origin.pc)


def _carried_bits(batch: Batch, slots: Sequence[int]) -> tuple[list[Array], Origin] | None:
    if Undefined not in batch.watchers or not (inputs := batch.unit(Undefined).inputs):
        return None
    found = [inputs.get(slot) for slot in slots]
    origin = next((entry[1] for entry in found if entry), None)
    return ([entry[0].data if entry else NO_LANES for entry in found], origin) if origin else None


def carried(batch: Batch, slots: Sequence[int]) -> tuple[list[Mask], Origin] | None:
    """The undefined lanes of each of `slots`, if any, for an instruction that follows them itself."""
    found = _carried_bits(batch, slots)
    return found and ([bits != 0 for bits in found[0]], found[1])


def stored(batch: Batch, slots: Sequence[int], dtype: DType) -> Doubt | None:
    """The same for a store of `slots`, each as a `dtype`."""
    if (found := _carried_bits(batch, slots)) is None:
        return None
    if dtype.itemsize > 8:
        return pack([(bits != 0) * _ALL_BITS for bits in found[0] for _ in range(2)]), found[1]
    return pack([bits.astype(CELLS[dtype.itemsize]) for bits in found[0]]), found[1]


def loaded(batch: Batch, slots: Sequence[int], lanes: Mask, doubt: Doubt) -> None:
    """Marks what a load left undefined, after it has written `slots` for `lanes`."""
    size = doubt[0].itemsize // len(slots)
    parts = split(doubt[0], CELLS[min(size, 8)])
    parts = parts if size <= 8 else np.asarray(parts.reshape(*parts.shape[:2], -1, 2).any(axis=3))
    mark(batch, slots, list(np.moveaxis(parts, 2, 0)), lanes, doubt[1])


def mark(batch: Batch, slots: Sequence[int], masks: Sequence[Array], lanes: Mask, origin: Origin) -> None:
    """Marks the `slots` just written for `lanes` as undefined in the lanes, or the bits, of `masks`."""
    for slot, mask in zip(slots, masks, strict=True):
        if slot >= 0:
            batch.unit(Undefined).mark(batch, slot, mask * lanes, origin)
