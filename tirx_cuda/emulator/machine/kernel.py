"""A decoded kernel: a list of steps, in the order in which threads reconverge."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tirx_cuda.arch import Arch
from tirx_cuda.emulator.faults import FaultKind
from tirx_cuda.emulator.machine.semantics import Semantics
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx import flow
from tirx_cuda.emulator.ptx.layout import SharedLayout
from tirx_cuda.emulator.ptx.link import Linked
from tirx_cuda.emulator.ptx.syntax import Function, Instruction, Module, Symbol

# Booleans of shape (1, lanes) or (rows, lanes). Like registers, masks are never changed in place.
Mask: TypeAlias = Array
NO_LANES: Mask = np.zeros((1, 1), bool)


@dataclass(frozen=True)
class Jump:
    """`lanes` go to the step's target number `target`."""

    lanes: Mask
    target: int = 0


@dataclass(frozen=True)
class Exit:
    lanes: Mask


@dataclass(frozen=True)
class Wait:
    """`lanes` cannot finish the step yet; it will be run again for them."""

    lanes: Mask
    reason: Callable[[], str]
    kind: FaultKind = "deadlock"  # if they wait for ever
    expects: Mask | None = None  # threads that must not skip this step
    times_out: bool = False


# A step runs for the lanes of a mask. Those that its result does not name go on to the next step.
Outcome: TypeAlias = Sequence[Jump | Exit | Wait] | None


@dataclass(slots=True)
class Step:
    instruction: Instruction
    run: Callable[[Any, Mask], Outcome]  # this and the guard take the batch
    guard: Callable[[Any], Array] | None
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    computes: bool  # its only effect is on `writes`, so an undefined input just makes those undefined
    carries: tuple[int, ...]  # inputs whose undefined lanes `run` follows itself
    targets: tuple[int, ...]
    next: int  # -1 if no thread goes on from here
    exits: bool
    variables: frozenset[Symbol]  # the shared ones that it may access; any, if there are none
    semantics: Semantics
    narrowed: dict[int, int]  # the inputs of which only so many low bits count
    live: int = 0  # registers that are live on entry, as a bit mask
    dead: tuple[int, ...] = ()  # registers that this step touches for the last time

    @property
    def successors(self) -> tuple[int, ...]:
        return (self.next, *self.targets) if self.next >= 0 else self.targets


@dataclass
class Kernel:
    module: Module
    entry: Function
    arch: Arch
    linked: Linked
    shared: SharedLayout
    constant_bytes: int
    steps: list[Step]
    has_async_reads: bool  # some instruction reads shared memory through the async proxy
    live_peak: int
    _downstream: dict[int, Container[int]] = field(default_factory=dict)

    @cached_property
    def write_origins(self) -> set[frozenset[Symbol]]:
        """Where the address of each possible write to global memory comes from."""
        return {origins for step in self.steps if (origins := step.semantics.writes_through) is not None}

    @cached_property
    def flag_origins(self) -> set[frozenset[Symbol]]:
        """The same for each read that may see another block's signal."""
        return {origins for step in self.steps if (origins := step.semantics.observes_through) is not None}

    def downstream(self, pc: int) -> Container[int]:
        if pc not in self._downstream:
            self._downstream[pc] = flow.reachable([step.successors for step in self.steps], pc)
        return self._downstream[pc]

    def only_exits(self, pc: int) -> bool:
        """Whether a thread at `pc` exits without doing anything else."""
        step = self.steps[pc]
        if step.next < 0 and len(step.targets) == 1:
            step = self.steps[step.targets[0]]
        return step.exits and step.guard is None
