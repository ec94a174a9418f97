"""A kernel in which every thread makes one call for each of many cases, and the check of its results.

The kernel has one parameter, an arena of bytes. Each operand and result has a slot in it, with a row for
each thread.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.checking import compare, samples
from tirx_cuda.checking.cases import Case
from tirx_cuda.checking.samples import BLOCKS, THREADS, Array
from tirx_cuda.dtypes import DType
from tirx_cuda.errors import CheckError
from tirx_cuda.registry.binding import Operand
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.types import Pointer, Scalar, u8

_ROW_BYTES = 16  # behind a pointer, unless the case says otherwise
_ALIGNMENT = 256


@dataclass
class _Slot:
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
class _Trial:
    """One case, and where its operands are. The call's own value, if it has one, is the last slot."""

    case: Case
    is_vectorised: bool  # each thread then makes the call for two neighbouring rows at once
    slots: list[_Slot] = field(default_factory=list)


def check(cases: list[Case], run: Callable[..., None]) -> None:
    trials = [_Trial(case, vectorised) for case in cases for vectorised in {False, case.is_packed}]
    with np.errstate(all="ignore"):
        size = _lay_out(trials)
    arena = _aligned_bytes(size)
    for slot in (slot for trial in trials for slot in trial.slots):
        slot.within(arena)[...] = slot.before
    run(_kernel(trials, size), arena)
    with np.errstate(all="ignore"):
        for trial in trials:
            _verify(trial, arena)


def _aligned_bytes(size: int) -> Array:
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def _lay_out(trials: list[_Trial]) -> int:
    size = 0
    for trial in trials:
        case, random = trial.case, np.random.default_rng(0)
        value = [Operand("out", case.binding.value, reads=False, writes=True)] if case.binding.value else []
        for operand in (*case.binding.operands, *value):
            scalar, length = operand.type, operand.length
            if isinstance(scalar, Pointer):
                scalar = scalar.element if isinstance(scalar.element, Scalar) else u8
                length = case.chosen.get(operand.name, _ROW_BYTES // scalar.dtype.itemsize)
            dtype = scalar.dtype
            tail = ((length,) if length else ()) + ((2,) if dtype.lanes == 2 else ())
            before = samples.draw(dtype, tail, random)
            if valid := case.reference.domain.get(operand.name):
                before[...] = _call(case, valid, [compare.widened(before)])
            trial.slots.append(_Slot(operand, dtype, before, size))
            size += math.ceil(before.nbytes / _ALIGNMENT) * _ALIGNMENT
    return max(size, 1)


# The kernel


def _kernel(trials: list[_Trial], size: int) -> tirx.PrimFunc:
    with IRBuilder() as builder, T.prim_func():
        T.func_name("check_intrinsics")
        arena = T.match_buffer(T.arg("arena", T.handle()), (size,), "uint8")
        T.device_entry()
        block, thread = T.cta_id([BLOCKS]), T.thread_id([THREADS])
        writer = _Writer(arena, block * THREADS + thread, thread)
        for trial in trials:
            writer.write(trial)
    return builder.get()


@dataclass
class _Row:
    """One thread's part of a slot, somewhere in memory."""

    buffer: Any
    start: Any
    slot: _Slot

    def copy_to(self, other: "_Row") -> None:
        with T.serial(self.slot.width) as i:
            T.buffer_store(other.buffer, self.buffer[self.start + i], [other.start + i])

    def argument(self) -> Any:
        operand = self.slot.operand
        if isinstance(operand.type, Pointer):
            return self.buffer.ptr_to([self.start])
        elements = tuple(self.buffer[self.start + i] for i in range(self.slot.width))
        return elements if operand.length or operand.writes else elements[0]


@dataclass
class _Writer:
    arena: Any
    row: Any  # this thread's, in each slot
    thread: Any
    shared: dict[Any, Any] = field(default_factory=dict)  # buffers that one trial after another uses

    def write(self, trial: _Trial) -> None:
        views = [self._view(slot) for slot in trial.slots]
        if trial.is_vectorised:
            with T.If(self.row < BLOCKS * THREADS // 2), T.Then(), T.vectorized(2) as i:
                *operands, _ = [view[self.row * 2 + i] for view in views]
                T.buffer_store(views[-1], _call_intrinsic(trial.case, operands), [self.row * 2 + i])
            return
        homes = [
            _Row(view, self.row * slot.width, slot) for slot, view in zip(trial.slots, views, strict=True)
        ]
        places = [self._place(position, home) for position, home in enumerate(homes)]
        moved = [(home, place) for home, place in zip(homes, places, strict=True) if place is not home]
        for home, place in moved:
            home.copy_to(place)
        operands = [place.argument() for place in places]
        if trial.case.binding.value:
            T.buffer_store(views[-1], _call_intrinsic(trial.case, operands[:-1]), [homes[-1].start])
        else:
            T.evaluate(_call_intrinsic(trial.case, operands))
        for home, place in moved:
            place.copy_to(home)

    def _view(self, slot: _Slot) -> Any:
        shape, start = (BLOCKS * THREADS * slot.width,), slot.offset // slot.dtype.itemsize
        return T.decl_buffer(shape, slot.dtype.tvm, self.arena.data, elem_offset=start, layout=None)

    def _place(self, position: int, home: _Row) -> _Row:
        """Where an operand is during the call: a pointer may need other than global memory."""
        slot = home.slot
        space = slot.operand.type.space if isinstance(slot.operand.type, Pointer) else None
        if space == "local":
            return _Row(T.alloc_buffer((slot.width,), slot.dtype.tvm, scope=space, align=16), 0, slot)
        if space != "shared":
            return home
        if (key := (position, slot.dtype, slot.width)) not in self.shared:
            self.shared[key] = T.alloc_buffer((THREADS * slot.width,), slot.dtype.tvm, scope=space, align=16)
        return _Row(self.shared[key], self.thread * slot.width, slot)


def _in_order(case: Case, operands: list[Any]) -> list[Any]:
    """The attributes among the operands, which may be followed by those of the results."""
    attributes, waiting = dict(case.binding.attributes), iter(operands)
    names = [parameter.name for parameter in case.codegen.signature.parameters or ()]
    return [*(attributes[name] if name in attributes else next(waiting) for name in names), *waiting]


def _call_intrinsic(case: Case, operands: list[Any]) -> Any:
    return Intrinsic(case.codegen)(*_in_order(case, operands))


# Its results


def _call(case: Case, function: Callable[..., Any], args: list[Any]) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise CheckError(f"the reference of {case} raised {type(error).__name__}: {error}") from error


def _verify(trial: _Trial, arena: Array) -> None:
    case, reference = trial.case, trial.case.reference
    count = len(case.codegen.signature.results) or int(case.binding.value is not None)
    inputs = trial.slots[: len(trial.slots) - count]

    def arguments() -> list[Array]:
        return [compare.widened(slot.before) for slot in inputs]

    after = arguments()
    returned = _call(case, reference.function, _in_order(case, after))
    results = [] if count == 0 else [returned] if count == 1 else returned
    if not isinstance(results, list | tuple) or len(results) != count or any(r is None for r in results):
        raise CheckError(f"the reference of {case} must return {count} result{'s' * (count > 1)}")
    atol = (
        _call(case, reference.atol, _in_order(case, arguments()))
        if callable(reference.atol)
        else reference.atol
    )

    for slot, expected in zip(trial.slots, [*after, *results], strict=True):
        if not (slot.operand.writes or isinstance(slot.operand.type, Pointer)):
            continue
        found, name = slot.within(arena), slot.operand.name
        try:
            expected = np.broadcast_to(expected, found.shape)
            wrong = compare.wrong(found, expected, reference, atol)
        except (ValueError, TypeError) as error:
            raise CheckError(
                f"the reference of {case} does not fit {name}, of shape {found.shape}"
            ) from error
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0])
            given = ", ".join(
                f"{s.operand.name}={_show(s.before[place[:2]])}" for s in inputs if s.operand.reads
            )
            raise CheckError(
                f"{case}{' in a vectorised loop' * trial.is_vectorised} gives {name}="
                f"{_show(found[place[:2]])} for {given or 'no operands'}, but its reference gives "
                f"{_show(expected[place[:2]])} (block {place[0]}, thread {place[1]}; "
                f"{wrong.sum()} of {wrong.size} values differ)"
            )


def _show(values: Any) -> str:
    return repr(compare.widened(np.asarray(values)).tolist())
