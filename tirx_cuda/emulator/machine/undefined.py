"""Follows undefined values: unwritten shared memory, and what a shuffle took from an absent thread.

Correct kernels make such values and then discard them (CUB's merge sort reads one element past its
keys; CUTLASS multiplies the rows past a matrix's edge). So the fault is raised only when one is
stored to global memory, or decides an address or a branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tirx_cuda.emulator.faults import FaultKind
from tirx_cuda.emulator.machine.batch import Batch, PerRow, Unit
from tirx_cuda.emulator.machine.kernel import NO_LANES, Mask, Step


@dataclass(frozen=True)
class Origin:
    kind: FaultKind
    problem: str
    pc: int


class Undefined(Unit):
    def __init__(self, batch: Batch) -> None:
        self.registers: dict[int, tuple[PerRow, Origin]] = {}  # by slot: the lanes affected, and why
        self.inputs: dict[int, tuple[PerRow, Origin]] = {}  # the same for the running step's inputs
        self.dying: tuple[int, ...] = ()

    def mark(self, batch: Batch, slot: int, lanes: Mask, origin: Origin) -> None:
        if lanes.any():
            earlier = self.registers.get(slot)
            self.registers[slot] = (PerRow(lanes if earlier is None else lanes | earlier[0].data), origin)
            batch.watch(Undefined)

    def inspect(self, batch: Batch, step: Step, lanes: Mask) -> None:
        for slot in self.dying:
            if batch.registers[slot] is None:
                self.registers.pop(slot, None)
        self.dying = step.dead
        self.inputs = {slot: self.registers[slot] for slot in step.reads if slot in self.registers}
        if not self.registers:
            batch.watch(Undefined, on=False)

        for slot in step.writes:
            if slot in self.registers:
                affected, origin = self.registers.pop(slot)
                self.mark(batch, slot, affected.data & ~lanes, origin)
        for slot, (affected, origin) in self.inputs.items():
            # A guard is read last, and decides for the whole path.
            is_guard = step.guard is not None and slot == step.reads[-1]
            used = affected.data & (batch.path if is_guard else lanes)
            if (slot in step.carries and not is_guard) or not used.any():
                continue
            if not step.computes:
                also = [(f"The value is then used by {batch.who_all(used)}", batch.pc)]
                raise batch.fault(origin.kind, origin.problem, also=also, pc=origin.pc)
            for target in step.writes:
                self.mark(batch, target, used, origin)


def carried(batch: Batch, slots: Sequence[int]) -> tuple[list[Mask], Origin] | None:
    """For an instruction that follows `slots` itself: the undefined lanes of each, if there are any."""
    if Undefined not in batch.watchers:
        return None
    found = [batch.unit(Undefined).inputs.get(slot) for slot in slots]
    origin = next((entry[1] for entry in found if entry), None)
    return ([entry[0].data if entry else NO_LANES for entry in found], origin) if origin else None


def mark(batch: Batch, slots: Sequence[int], masks: Sequence[Mask], lanes: Mask, origin: Origin) -> None:
    """After writing `slots` for `lanes`: the values are undefined where `masks` say."""
    for slot, mask in zip(slots, masks, strict=True):
        if slot >= 0:
            batch.unit(Undefined).mark(batch, slot, mask & lanes, origin)
