"""The accumulators of wgmma, which stay matrices until some other instruction touches their registers.

Moving one between registers and a matrix costs far more than a product, and a chain of wgmmas needs it once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from tirx_cuda.emulator.isa import matrix
from tirx_cuda.emulator.machine.batch import Batch, PerRow, Unit
from tirx_cuda.emulator.machine.kernel import Mask, Step
from tirx_cuda.emulator.numerics.arrays import Array

_MAX_DEPTH = 128  # of the factors that are multiplied in one call


@dataclass(eq=False)
class _Sum:
    lanes: Array
    slots: tuple[int, ...]
    total: PerRow | None  # (rows, warpgroups, 64, N); None for zeros
    factors: list[tuple[PerRow, PerRow]] = field(default_factory=list)  # yet to be added

    def settle(self) -> Array:
        if self.factors:
            a, b = (
                np.concatenate([factor.data for factor in side], axis=-1)
                for side in zip(*self.factors, strict=True)
            )
            product = a @ b.swapaxes(-1, -2)
            if self.total is not None:
                product += self.total.data
            self.total, self.factors = PerRow(product), []
        assert self.total is not None
        return self.total.data


class Accumulators(Unit):
    """Only for sums in plain float32, whose order is free."""

    def __init__(self, batch: Batch) -> None:
        self.sums: list[_Sum] = []
        self.slots: set[int] = set()

    def inspect(self, batch: Batch, step: Step, lanes: Mask) -> None:
        if self.slots.isdisjoint(step.reads) and self.slots.isdisjoint(step.writes):
            return
        # A wgmma decides for itself about its own accumulator.
        own = step.writes if step.instruction.name == "wgmma" else ()
        touched = {*step.reads, *step.writes}
        self.store(batch, lambda held: held.slots != own and not touched.isdisjoint(held.slots))

    def add(
        self, batch: Batch, lanes: Array, a: Array, b: Array, keeps: bool, gather: Callable[[], Array | None]
    ) -> None:
        """Adds a @ b.T to the running step's result; `gather` takes that from its registers, if need be."""
        slots = batch.step.writes
        near = [
            held
            for held in self.sums
            if held.slots == slots and held.lanes[0] <= lanes[-1] and lanes[0] <= held.lanes[-1]
        ]
        if keeps and near and np.array_equal(near[0].lanes, lanes):
            held = near[0]
        else:
            self.store(batch, lambda held: held in near)
            before = gather()
            held = _Sum(lanes, slots, None if before is None else PerRow(before))
            self.sums.append(held)
            self.slots.update(slots)
            batch.watch(Accumulators)
        depth = sum(factor.data.shape[-1] for factor, _ in held.factors)
        if held.factors and (depth >= _MAX_DEPTH or _shapes(*held.factors[0]) != (a.shape[:2], b.shape[:2])):
            held.settle()
        held.factors.append((PerRow(a), PerRow(b)))

    def store(self, batch: Batch, is_due: Callable[[_Sum], bool]) -> None:
        """Writes sums to their registers; those of warpgroups that took turns, together."""
        due = sorted(filter(is_due, self.sums), key=lambda held: (held.slots, held.lanes[0]))
        if not due:
            return
        self.sums = [held for held in self.sums if held not in due]
        self.slots = {slot for held in self.sums for slot in held.slots}
        batch.watch(Accumulators, on=bool(self.sums))
        for slots, group in groupby(due, lambda held: held.slots):
            totals, parts = zip(*((held.settle(), held.lanes) for held in group), strict=True)
            total, lanes = np.concatenate(totals, axis=1) if totals[1:] else totals[0], np.concatenate(parts)
            mask = batch.path if (batch.path == batch.mask_of(lanes)).all() else batch.mask_of(lanes)
            values = matrix.scatter_accumulator(batch, matrix.by_warp(total), lanes, "f32")
            for slot, value in zip(slots, values, strict=True):
                batch.write(slot, mask, value)


def _shapes(a: PerRow, b: PerRow) -> tuple[tuple[int, ...], ...]:
    return a.data.shape[:2], b.data.shape[:2]
