"""Cases with their operands' values, laid out in arenas of bytes.

Each operand and result has a slot there, with a row for each thread.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tirx_cuda.checking import compare, samples, values
from tirx_cuda.checking.cases import Case
from tirx_cuda.checking.values import Array
from tirx_cuda.dtypes import DType
from tirx_cuda.errors import CheckError
from tirx_cuda.registry.binding import Operand
from tirx_cuda.registry.types import Pointer, Scalar, u8

_ROW_BYTES = 16  # behind a pointer, unless the case says otherwise
_ALIGNMENT = 256
_TRIALS_IN_AN_ARENA = 128  # shares the cost of CUDA's headers, and keeps ptxas quick
_BYTES_IN_AN_ARENA = 64 << 20


@dataclass
class Slot:
    operand: Operand
    dtype: DType
    before: Array  # of shape (blocks, threads), then the row's length if it has one, then a pair's lanes
    offset: int = 0  # in bytes

    @property
    def width(self) -> int:
        """The registers in a row."""
        return math.prod(self.before.shape[2:]) // self.dtype.lanes

    @property
    def size(self) -> int:
        return self.before.size // self.dtype.lanes * self.dtype.itemsize

    @property
    def has_nibbles(self) -> bool:
        """Whether a byte holds two values, each of which has a byte of its own in NumPy."""
        return self.size < self.before.nbytes

    def bytes_in(self, arena: Array) -> Array:
        return arena[self.offset : self.offset + self.size]

    def read(self, arena: Array) -> Array:
        part = self.bytes_in(arena)
        part = np.stack([part & 15, part >> 4], -1) if self.has_nibbles else part
        return part.view(self.before.dtype).reshape(self.before.shape)

    def fill(self, arena: Array) -> None:
        codes = self.before.reshape(-1).view(np.uint8)
        self.bytes_in(arena)[...] = codes[::2] | codes[1::2] << 4 if self.has_nibbles else codes


@dataclass
class Trial:
    """One case, and where its operands are. The call's own value, if it has one, is the last slot."""

    case: Case
    is_vectorised: bool  # each thread then makes the call for two neighbouring rows at once
    slots: list[Slot]

    def __str__(self) -> str:
        return f"{self.case} in a vectorised loop" if self.is_vectorised else str(self.case)

    @property
    def blocks(self) -> int:
        return len(self.slots[0].before) if self.slots else 1

    @property
    def result_count(self) -> int:
        return len(self.case.codegen.signature.results) or len(self.case.binding.value_operand)

    @property
    def inputs(self) -> list[Slot]:
        """The slots that the reference receives."""
        return self.slots[: len(self.slots) - self.result_count]


@dataclass
class Arena:
    """The trials of one kernel, whose slots do not overlap."""

    trials: list[Trial]
    size: int = _ALIGNMENT

    def add(self, trial: Trial) -> None:
        end = self.size if self.trials else 0
        for slot in trial.slots:
            slot.offset, end = end, end + math.ceil(slot.size / _ALIGNMENT) * _ALIGNMENT
        self.trials.append(trial)
        self.size = max(end, self.size)

    def filled(self) -> Array:
        memory = np.zeros(self.size + _ALIGNMENT, np.uint8)
        arena = memory[-memory.ctypes.data % _ALIGNMENT :][: self.size]
        for trial in self.trials:
            for slot in trial.slots:
                slot.fill(arena)
        return arena


def lay_out(cases: Iterable[Case], is_thorough: bool = True) -> Iterator[Arena]:
    """Packs the cases' trials into arenas. Only a call on its own thread's registers is tried thoroughly."""
    arena = Arena([])
    for case in cases:
        for is_vectorised in (False, True) if case.is_packed else (False,):
            if len(arena.trials) == _TRIALS_IN_AN_ARENA or arena.size > _BYTES_IN_AN_ARENA:
                yield arena
                arena = Arena([])
            arena.add(Trial(case, is_vectorised, _slots(case, is_thorough and case.is_arithmetic)))
    if arena.trials:
        yield arena


def held_by(operand: Operand, case: Case) -> tuple[DType, int | None]:
    """An operand's type and its length, or those of the memory that it points at."""
    if not isinstance(operand.type, Pointer):
        return operand.type.dtype, operand.length
    dtype = (operand.type.element if isinstance(operand.type.element, Scalar) else u8).dtype
    return dtype, case.chosen.get(operand.name, _ROW_BYTES // dtype.itemsize)


@np.errstate(all="ignore")
def _slots(case: Case, is_thorough: bool) -> list[Slot]:
    operands = case.binding.operands + case.binding.value_operand
    held = [held_by(operand, case) for operand in operands]
    layouts = tuple(
        samples.Layout(
            values.element_named(dtype.tvm.removesuffix("x2")),
            ((length,) if length else ()) + ((2,) if dtype.lanes == 2 else ()),
            operand.reads,
        )
        for operand, (dtype, length) in zip(operands, held, strict=True)
    )
    slots = []
    for operand, (dtype, _), before in zip(operands, held, samples.draw(layouts, is_thorough), strict=True):
        if valid := case.reference.domain.get(operand.name):
            chosen, before = case.ask(valid, [compare.widened(before)]), np.empty_like(before)
            try:
                before[...] = chosen
            except (ValueError, TypeError) as error:
                raise CheckError(
                    f"the domain of {operand.name} in {case} gives no samples: {error}"
                ) from error
        slots.append(Slot(operand, dtype, before))
    return slots
