"""Follows values that a shuffle took from a thread that was not taking part.

Correct kernels often make such values and then discard them, so only acting on one is a fault.
"""

from tirx_cuda.emulator.machine.batch import Batch, PerRow, Unit
from tirx_cuda.emulator.machine.kernel import Mask, Step


class Undefined(Unit):
    def __init__(self, batch: Batch) -> None:
        self.registers: dict[int, tuple[PerRow, int]] = {}  # slot: the lanes affected, and the shuffle's step

    def mark(self, batch: Batch, slot: int, lanes: Mask, origin: int) -> None:
        if slot in self.registers:
            lanes = lanes | self.registers[slot][0].data
        self.registers[slot] = (PerRow(lanes), origin)
        batch.watch(Undefined)

    def inspect(self, batch: Batch, step: Step, lanes: Mask) -> None:
        inputs = [self.registers[slot] for slot in step.reads if slot in self.registers]
        for slot in step.writes:
            if slot in self.registers:
                affected, origin = self.registers.pop(slot)
                if (rest := affected.data & ~lanes).any():
                    self.registers[slot] = (PerRow(rest), origin)
        for affected, origin in inputs if step.dataflow != "selects" else ():
            # A guard decides for every lane of the path, not only for those that it lets through.
            used = affected.data & (batch.path if step.targets and step.guard else lanes)
            if not used.any():
                continue
            if step.dataflow == "acts":
                problem = f"{batch.who_all(used)} use a value shuffled from a thread that was not taking part"
                raise batch.fault(
                    "divergent-sync", problem, also=f"The shuffle is{batch.launch.where(origin)}"
                )
            for slot in step.writes:
                self.mark(batch, slot, used, origin)
        for slot in step.dead:
            if not batch.live_elsewhere >> slot & 1:
                self.registers.pop(slot, None)
        if not self.registers:
            batch.watch(Undefined, on=False)
