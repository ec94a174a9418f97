"""A kernel in which every thread makes one call for each of many trials. Its parameter is their arena."""

from dataclasses import dataclass, field
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.arch import Arch
from tirx_cuda.checking.cases import Case
from tirx_cuda.checking.samples import THREADS
from tirx_cuda.checking.trials import Arena, Slot, Trial
from tirx_cuda.compiler.lower import as_module, bind_target, lower
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.types import Pointer

FIRST_BRANCH = 1_000_003  # a number that stands out in the source


def kernel_of(arena: Arena) -> tirx.PrimFunc:
    """A trial that has fewer rows than another leaves the last blocks idle."""
    counts = sorted({trial.blocks for trial in arena.trials})
    with IRBuilder() as builder, T.prim_func():
        block, writer = _enter(arena.size, counts[-1])
        for count in counts:
            with T.If(block < count), T.Then():
                writer.write_all([trial for trial in arena.trials if trial.blocks == count])
    return builder.get()


def branching_kernel_of(trials: list[Trial], size: int) -> tirx.PrimFunc:
    """A kernel whose SASS is read, and which never runs.

    Each call is in a branch of its own, so that no two share instructions.
    """
    with IRBuilder() as builder, T.prim_func():
        chosen = T.arg("chosen", T.int32())
        _, writer = _enter(size, min(trial.blocks for trial in trials))
        for branch, trial in enumerate(trials):
            with T.If(chosen == FIRST_BRANCH + branch), T.Then():
                writer.write_all([trial])
    return builder.get()


def lowered_source(function: Any, arch: Arch) -> str:
    return lower(bind_target(as_module(function), arch), arch).source


def _enter(size: int, blocks: int) -> tuple[Any, "_Writer"]:
    T.func_name("check_intrinsics")
    arena = T.match_buffer(T.arg("arena", T.handle()), (size,), "uint8")
    T.device_entry()
    block, thread = T.cta_id([blocks]), T.thread_id([THREADS])
    return block, _Writer(arena, block * THREADS + thread, thread)


@dataclass
class _Row:
    """One thread's part of a slot, somewhere in memory."""

    buffer: Any
    start: Any
    slot: Slot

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

    def write_all(self, trials: list[Trial]) -> None:
        self.shared.clear()  # those of an earlier branch are out of scope
        for trial in trials:
            self._write(trial)

    def _write(self, trial: Trial) -> None:
        views = [self._view(slot) for slot in trial.slots]
        if trial.is_vectorised:
            with T.If(self.row < trial.blocks * THREADS // 2), T.Then(), T.vectorized(2) as i:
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

    def _view(self, slot: Slot) -> Any:
        shape, start = (slot.size // slot.dtype.itemsize,), slot.offset // slot.dtype.itemsize
        return T.decl_buffer(shape, slot.dtype.tvm, self.arena.data, elem_offset=start, layout=None)

    def _place(self, position: int, home: _Row) -> _Row:
        """Where an operand is during the call: in registers, or in the memory that its pointer needs."""
        slot = home.slot
        space = slot.operand.type.space if isinstance(slot.operand.type, Pointer) else None
        if space == "local" or slot.operand.length or (slot.operand.writes and slot.operand.name != "out"):
            return _Row(T.alloc_buffer((slot.width,), slot.dtype.tvm, scope="local", align=16), 0, slot)
        if space != "shared":
            return home
        if (key := (position, slot.dtype, slot.width)) not in self.shared:
            self.shared[key] = T.alloc_buffer((THREADS * slot.width,), slot.dtype.tvm, scope=space, align=16)
        return _Row(self.shared[key], self.thread * slot.width, slot)


def _call_intrinsic(case: Case, operands: list[Any]) -> Any:
    return Intrinsic(case.codegen)(*case.in_order(operands))
