"""Cases with their operands' values, laid out in one arena of bytes.

Each operand and result has a slot there, with a row for each thread.
"""

import math
from dataclasses import dataclass

import numpy as np

from tirx_cuda.checking import compare, samples
from tirx_cuda.checking.cases import Case
from tirx_cuda.checking.samples import BLOCKS, THREADS, Array
from tirx_cuda.dtypes import DType
from tirx_cuda.registry.binding import Operand
from tirx_cuda.registry.types import Pointer, Scalar, u8

_ROW_BYTES = 16  # behind a pointer, unless the case says otherwise
_ALIGNMENT = 256


@dataclass
class Slot:
    operand: Operand
    dtype: DType
    before: Array  # of shape (blocks, threads), then the row's length if it has one, then a pair's lanes
    offset: int  # in bytes

    @property
    def width(self) -> int:
        return self.before.nbytes // (BLOCKS * THREADS * self.dtype.itemsize)

    def within(self, arena: Array) -> Array:
        part = arena[self.offset : self.offset + self.before.nbytes]
        return part.view(self.before.dtype).reshape(self.before.shape)


@dataclass
class Trial:
    """One case, and where its operands are. The call's own value, if it has one, is the last slot."""

    case: Case
    is_vectorised: bool  # each thread then makes the call for two neighbouring rows at once
    slots: list[Slot]

    def __str__(self) -> str:
        return f"{self.case} in a vectorised loop" if self.is_vectorised else str(self.case)

    @property
    def result_count(self) -> int:
        return len(self.case.codegen.signature.results) or len(self.case.binding.value_operand)

    @property
    def inputs(self) -> list[Slot]:
        """The slots that the reference receives."""
        return self.slots[: len(self.slots) - self.result_count]


def lay_out(cases: list[Case]) -> tuple[list[Trial], int]:
    """The trials of these cases, and the size of their arena."""
    trials, size = [], 0
    for case in cases:
        for is_vectorised in (False, True) if case.is_packed else (False,):
            slots, random = [], np.random.default_rng(0)
            for operand in case.binding.operands + case.binding.value_operand:
                slots.append(_slot(case, operand, random, size))
                size += math.ceil(slots[-1].before.nbytes / _ALIGNMENT) * _ALIGNMENT
            trials.append(Trial(case, is_vectorised, slots))
    return trials, max(size, 1)


def filled_arena(trials: list[Trial], size: int) -> Array:
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    arena = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    for trial in trials:
        for slot in trial.slots:
            slot.within(arena)[...] = slot.before
    return arena


@np.errstate(all="ignore")
def _slot(case: Case, operand: Operand, random: np.random.Generator, offset: int) -> Slot:
    scalar, length = operand.type, operand.length
    if isinstance(scalar, Pointer):
        scalar = scalar.element if isinstance(scalar.element, Scalar) else u8
        length = case.chosen.get(operand.name, _ROW_BYTES // scalar.dtype.itemsize)
    tail = ((length,) if length else ()) + ((2,) if scalar.dtype.lanes == 2 else ())
    before = samples.draw(scalar.dtype, tail, random)
    if valid := case.reference.domain.get(operand.name):
        before[...] = case.ask(valid, [compare.widened(before)])
    return Slot(operand, scalar.dtype, before, offset)
