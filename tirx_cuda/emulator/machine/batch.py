"""The state of a launch, and of one batch of its clusters."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.faults import FaultKind, KernelFault, Unsupported
from tirx_cuda.emulator.machine.buffers import GlobalMemory
from tirx_cuda.emulator.machine.geometry import Geometry
from tirx_cuda.emulator.machine.kernel import Kernel, Mask, Outcome, Step, Wait
from tirx_cuda.emulator.machine.places import Places
from tirx_cuda.emulator.numerics.arrays import Array, DType, unsigned
from tirx_cuda.emulator.ptx.layout import align_up
from tirx_cuda.emulator.ptx.syntax import Instruction
from tirx_cuda.emulator.settings import Settings

UNWRITTEN = 0xFF  # fills fresh shared and local memory: a NaN in every floating-point format


class Counters:
    """Each is indexed by step."""

    def __init__(self, steps: int) -> None:
        self.warps = [0] * steps
        self.bytes_read = [0] * steps
        self.bytes_written = [0] * steps
        self.sectors = [0] * steps
        self.conflicts = [0] * steps


T = TypeVar("T")


@dataclass
class Launch:
    """What all batches share."""

    kernel: Kernel
    geometry: Geometry
    settings: Settings
    memory: GlobalMemory
    dynamic_shared: int
    places: Places
    counters: Counters
    random: np.random.Generator | None
    output: list[str] = field(default_factory=list)
    changes: int = 0  # goes up whenever something happens that a polling thread might notice
    scouted: bool = False  # one cluster of a long-running batch has been sent ahead
    cache: dict[Any, Any] = field(default_factory=dict)
    units: dict[type, Any] = field(default_factory=dict)

    def unit(self, kind: type[T]) -> T:
        """Sanitizer state that lasts the whole launch, made on first use."""
        if kind not in self.units:
            self.units[kind] = kind()
        found: T = self.units[kind]
        return found

    @property
    def shared_stride(self) -> int:
        """Bytes from one block's shared window to the next, in a row."""
        return align_up(self.kernel.shared.dynamic_start + self.dynamic_shared or 1, 1024)


class Fork(Exception):
    """Rows disagree where they must not. Raised before a step has any effect; equal `keys` stay together."""

    def __init__(self, keys: Array) -> None:
        self.keys = keys


class Unit:
    """Hardware or sanitizer state that a batch creates on first use, and copies when it forks."""

    def __init__(self, batch: "Batch") -> None:
        pass

    def inspect(self, batch: "Batch", step: Step, lanes: Mask) -> None:
        """Called before every step, while the unit's class is in `Batch.watchers`."""

    def finish(self, batch: "Batch") -> None:
        """Called when every thread has exited."""


@dataclass(frozen=True)
class PerRow:
    """Data inside a `Unit` whose first axis is the batch's rows (or 1), so that a fork can divide it."""

    data: Array

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        return type(self)(_rows(self.data, memo[PerRow]))


U = TypeVar("U", bound=Unit)


class Batch:
    def __init__(self, launch: Launch, clusters: Array) -> None:
        self.launch = launch
        self.geometry = geometry = launch.geometry
        self.checks = launch.settings.checks
        self.everyone = geometry.everyone
        self.clusters = clusters  # the linear index of each row's cluster
        self.rows = len(clusters)

        self.registers: list[Array | None] = [None] * launch.kernel.linked.registers
        self.specials: dict[str, Array] = {}
        self.shared = np.full((self.rows, geometry.ranks * launch.shared_stride), UNWRITTEN, np.uint8)
        local_bytes = align_up(launch.kernel.linked.local_bytes, 32)
        self.local = np.full((self.rows, geometry.lanes, local_bytes), UNWRITTEN, np.uint8)
        self.acquired = np.zeros(self.rows, bool)  # the row may have synchronised with other clusters
        self.trips = np.zeros(self.rows, np.int64)  # round any loop, by all the row's threads
        self.units: dict[type[Unit], Unit] = {}
        self.watchers: tuple[type[Unit], ...] = ()

        # Each live thread is on one path; a path is a mask under the step that it will run next.
        self.alive = geometry.present
        self.ready: dict[int, Mask] = {0: self.alive}
        self.blocked: dict[int, Mask] = {}
        self.asleep: dict[int, Mask] = {}
        self.waits: dict[int, Wait] = {}  # why each blocked path waits
        self.skipped: dict[int, Mask] = {}  # threads that went past a step at which others wait for them

        self.pc = 0
        self.steps = 0
        self.path = self.alive  # the running path
        self.live_elsewhere = 0  # registers that the other paths still need, as a bit mask
        self.poll: tuple[int, Wait] | None = None  # the running path has just looked for another's signal
        self.polls: dict[int, tuple[int, Wait]] = {}  # the last poll of each spinning loop, by its head
        self.timed_out = False  # nothing else can run, so waits that may time out do
        self.released = False  # this step has freed blocked paths

    @property
    def step(self) -> Step:
        """The one that is running."""
        return self.launch.kernel.steps[self.pc]

    @property
    def instruction(self) -> Instruction:
        return self.step.instruction

    def unit(self, kind: type[U]) -> U:
        found = self.units.get(kind)
        if found is None:
            found = self.units[kind] = kind(self)
        return found  # type: ignore[return-value]

    def watch(self, kind: type[Unit], on: bool = True) -> None:
        self.watchers = tuple(other for other in self.watchers if other is not kind) + (kind,) * on

    def read(self, slot: int, dtype: DType) -> Array:
        value = self.registers[slot]
        if value is None:
            return np.zeros((1, 1), dtype)
        return value if value.dtype is dtype else value.view(dtype)

    def write(self, slot: int, lanes: Mask, value: Array) -> None:
        if lanes is not self.everyone and (lanes is not self.path or self.live_elsewhere >> slot & 1):
            old = self.registers[slot]
            if old is not None:
                value = np.where(lanes, value, old.view(value.dtype))
        self.registers[slot] = value

    def simplify(self, lanes: Mask) -> Mask | None:
        """The same mask in its cheapest form, or None if it is empty."""
        if lanes is self.everyone:
            return lanes
        count = np.count_nonzero(lanes)
        if count == lanes.size:
            return self.everyone
        if count == 0:
            return None
        if len(lanes) > 1 and count % len(lanes) == 0 and (lanes == lanes[0]).all():
            return lanes[:1]
        return lanes

    def common_mask(self, lanes: Mask) -> Array:
        """`lanes` as one row, forking the batch if rows differ."""
        if len(lanes) > 1 and (lanes != lanes[0]).any():
            raise Fork(lanes)
        return np.asarray(lanes[0])

    def common_lanes(self, lanes: Mask) -> Array:
        """The indices of `lanes`, forking the batch if rows differ."""
        return self.geometry.lane if lanes is self.everyone else self.common_mask(lanes).nonzero()[0]

    def common(self, value: Array, lanes: Array) -> Array:
        """`value` at the given lane indices, forking the batch if rows differ."""
        chosen = self.at(value, lanes)
        if len(chosen) > 1 and (chosen != chosen[0]).any():
            raise Fork(chosen)
        return np.asarray(chosen[0])

    def at(self, value: Array, lanes: Array) -> Array:
        """`value` at the given lane indices, with shape (rows or 1, len(lanes))."""
        if value.shape[1] == 1:
            return value.repeat(len(lanes), axis=1)
        return value if len(lanes) == value.shape[1] else value.take(lanes, axis=1)

    def across(self, value: Array) -> Array:
        """`value` with a column for every lane."""
        return self.at(value, self.geometry.lane)

    def mask_of(self, lanes: Array) -> Mask:
        mask = np.zeros((1, self.geometry.lanes), bool)
        mask[0, lanes] = True
        return mask

    def turns(self, index: Array, threads: Array) -> Array:
        """The order of one step's atomics: by cell, then by thread or as the seed shuffles the warps."""
        seed = self.launch.settings.seed
        if seed is None:
            return np.argsort(index, kind="stable")
        random = np.random.default_rng([seed, self.steps, int(self.clusters[0])])
        return np.lexsort((random.random(threads.max() // WARP_SIZE + 1)[threads // WARP_SIZE], index))

    def fork(self, keys: Array) -> list["Batch"]:
        groups: dict[bytes, list[int]] = {}
        for row, key in enumerate(unsigned(keys)):
            groups.setdefault(key.tobytes(), []).append(row)
        return [self._select(np.array(rows)) for rows in groups.values()]

    def retire(self) -> None:
        """Its waits refer back to it, so its memory would otherwise last until Python next sought cycles."""
        self.waits, self.polls, self.poll = {}, {}, None

    def _select(self, rows: Array) -> "Batch":
        part = copy.copy(self)
        part.rows = len(rows)
        part.specials = {}
        part.waits = dict(self.waits)
        part.polls = dict(self.polls)
        part.clusters, part.acquired, part.trips = self.clusters[rows], self.acquired[rows], self.trips[rows]
        part.shared, part.local = self.shared[rows], self.local[rows]
        part.registers = [None if value is None else _rows(value, rows) for value in self.registers]
        part.units = copy.deepcopy(self.units, {PerRow: rows})  # type: ignore[dict-item]
        part.alive = _rows(self.alive, rows)
        part.ready, part.blocked, part.asleep, part.skipped = (
            {
                pc: kept
                for pc, lanes in paths.items()
                if (kept := self.simplify(_rows(lanes, rows))) is not None
            }
            for paths in (self.ready, self.blocked, self.asleep, self.skipped)
        )
        return part

    def who(self, thread: int) -> str:
        """Names thread number `row * lanes + lane`. A bare lane is that lane of the first row."""
        row, lane = divmod(int(thread), self.geometry.lanes)
        return self.geometry.thread_name(int(self.clusters[row]), lane)

    def who_all(self, lanes: Mask) -> str:
        row = int(lanes.any(axis=1).argmax())
        return self.geometry.threads_name(int(self.clusters[row]), lanes[row].nonzero()[0])

    def fault(
        self,
        kind: FaultKind,
        problem: str,
        *,
        also: Sequence[tuple[str, int]] = (),
        advice: str = "",
        pc: int | None = None,
    ) -> KernelFault:
        """`also` has the other steps that take part, each after the words that introduce it."""
        return self.launch.places.fault(kind, problem, self.pc if pc is None else pc, also, advice)

    def unsupported(self, problem: str) -> Unsupported:
        return self.launch.kernel.module.unsupported(problem, self.instruction.line)


Reader: TypeAlias = Callable[[Batch], Array]
Writer: TypeAlias = Callable[[Batch, Mask, Array], None]
Run: TypeAlias = Callable[[Batch, Mask], Outcome]


def _rows(value: Array, rows: Array) -> Array:
    return value if len(value) == 1 else value[rows]
