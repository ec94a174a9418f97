"""Puts one cluster's events in time, as if it had its SMs to itself. The last to end gives its critical path.

Each warp has a clock. So warps with different roles overlap, and a pipeline hides as much latency as its
stages really cover.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.sampling.sample import WAVEFRONT, Event, Kind, Queue, Sample, Trace
from tirx_cuda.timing import gpus
from tirx_cuda.timing.costs import LATENCIES, PIPES, SCHEDULERS, Cost, l1_wavefronts
from tirx_cuda.timing.gpus import Gpu

_OVERLAP = 3  # among the warps of a block; see `queued`
_DONE_AFTER = {
    Queue.TENSOR: np.full(2, gpus.TENSOR_LATENCY),
    Queue.LOADS: LATENCIES + gpus.COPY_LATENCY,
    Queue.STORES: np.full(2, gpus.COPY_LATENCY),  # as a rule, only the read of shared memory is waited for
}


def queued(path: Any, load: Any, count: Any, overlap: float) -> Any:
    """The time of `count` jobs that take `path` alone, and each need one resource for `load` of that.

    It lies above both bounds, `path` and `count * load`, and the nearer to them the greater `overlap` is.
    """
    return (np.maximum(path, load) ** overlap + (count**overlap - 1) * load**overlap) ** (1 / overlap)


@dataclass
class Path:
    cycles: Array
    runs: Counter[int]  # warps that ran each segment
    exposed: Counter[int] = field(default_factory=Counter)  # by pc: cycles spent waiting for global memory
    stalled: Counter[int] = field(default_factory=Counter)  # by pc: cycles spent at a wait, for anything


def replay(sample: Sample, trace: Trace, costs: dict[int, Cost], gpu: Gpu) -> Path:
    return _Replay(sample, trace, costs, gpu).run()


class _Replay:
    def __init__(self, sample: Sample, trace: Trace, costs: dict[int, Cost], gpu: Gpu) -> None:
        self.sample, self.trace, self.costs, self.gpu = sample, trace, costs, gpu
        self.repeats = Counter((event.pc, event.warps) for event in trace.events if event.kind is Kind.RUN)
        self.path = Path(np.zeros(2), Counter())
        for (start, warps), count in self.repeats.items():
            self.path.runs[start] += count * warps.count(1)
        count = len(trace.events[0].warps)
        self.now = np.zeros((count, 2))
        self.boards = np.zeros((6, count, 2))
        self.setters = [[0] * count for _ in range(6)]
        self.used_boards = {board for start in self.path.runs for board in costs[start].pending}
        self.free, self.done = np.zeros((2, len(Queue), count, 2))
        self.groups: dict[tuple[Queue | None, int], list[Array]] = defaultdict(list)
        self.phases: dict[object, Array] = {}
        self._selections: dict[bytes, tuple[Any, list[int]]] = {}
        self._durations: dict[tuple[int, bytes], Array] = {}
        self._is_serialised = False

    def run(self) -> Path:
        handlers = self._run, self._start, self._commit, self._drain, self._signal, self._wait
        for event in self.trace.events:
            if (selection := self._selections.get(event.warps)) is None:
                numbers = [warp for warp, is_here in enumerate(event.warps) if is_here]
                is_run = numbers[-1] - numbers[0] == len(numbers) - 1
                index = slice(numbers[0], numbers[-1] + 1) if is_run else np.array(numbers)
                selection = self._selections[event.warps] = index, numbers
            handlers[event.kind](event, *selection)
        for (start, _), count in self.repeats.items():
            self.path.exposed.update({pc: cycles * count for pc, cycles in self.costs[start].exposed.items()})
        self.path.cycles = np.maximum(self.now.max(axis=0), self.free.max(axis=(0, 1)))
        return self.path

    def _duration(self, start: int, warps: bytes) -> Any:
        """Warps that run a segment together take turns at their schedulers' pipes, and at shared memory."""
        cost, trace, size = self.costs[start], self.trace, len(warps) // self.sample.shape.ranks
        blocks = np.frombuffer(warps, bool).reshape(-1, size)
        per_scheduler = max(blocks[:, first::SCHEDULERS].sum(axis=1).max() for first in range(SCHEDULERS))
        pipes = sum(cost.pipes.values(), Counter[str]())
        inside = range(start, self.sample.segments[start].end)
        inside = inside[:-1] if inside[-1] in trace.multiply_adds else inside  # a product has its own queue
        wavefronts = sum(
            trace.wavefronts[pc] + l1_wavefronts(trace.requests[pc], trace.sectors[pc]) for pc in inside
        )
        shared = pipes["shared"] + wavefronts / self.path.runs[start]
        return np.maximum(
            queued(cost.cycles, max(pipes[pipe] for pipe in PIPES), per_scheduler, _OVERLAP),
            queued(cost.cycles, shared, blocks.sum(axis=1).max(), _OVERLAP),
        )

    def _run(self, event: Event, index: Any, numbers: list[int]) -> None:
        cost, key = self.costs[event.pc], (event.pc, event.warps)
        if (duration := self._durations.get(key)) is None:
            duration = self._durations[key] = self._duration(*key)
        for board in self.used_boards.intersection(cost.waits):
            if (setter := self.setters[board][numbers[0]]) > 0:
                self._hold(index, numbers[0], self.boards[board, index] - cost.waits[board], setter, True)
                self.setters[board][numbers[0]] = 0
        self.now[index] += duration
        for board, (remaining, pc) in cost.pending.items():
            self.boards[board, index] = self.now[index] + remaining
            for warp in numbers:
                self.setters[board][warp] = pc
        self._is_serialised = cost.is_serialised

    def _hold(self, index: Any, first: int, until: Array, pc: int, may_be_memory: bool) -> None:
        before, without = self.now[first].tolist()
        self.now[index] = np.maximum(self.now[index], until)
        after, after_without = self.now[first].tolist()
        self.path.stalled[pc] += after - before
        if may_be_memory and (exposed := after - before - (after_without - without)) > 0:
            self.path.exposed[pc] += exposed

    def _start(self, event: Event, index: Any, numbers: list[int]) -> None:
        assert event.queue is not None
        if not event.work:  # a copy that is wholly masked
            return
        if event.queue is Queue.TENSOR:
            cycles = max(event.work / self.gpu.tensor_rate, event.shared_bytes / WAVEFRONT)
        else:
            cycles = event.work / gpus.PORT_RATE
        end = self.free[event.queue, index] = (
            np.maximum(self.free[event.queue, index], self.now[index]) + cycles
        )
        self.done[event.queue, index] = end + _DONE_AFTER[event.queue]
        if self._is_serialised:
            self._hold(index, numbers[0], self.done[event.queue, index], event.pc, False)

    def _commit(self, event: Event, index: Any, numbers: list[int]) -> None:
        done = self.done[event.queue, index].max(axis=0)
        for warp in numbers:
            self.groups[event.queue, warp].append(done)

    def _drain(self, event: Event, index: Any, numbers: list[int]) -> None:
        for warp in reversed(numbers):
            groups = self.groups[event.queue, warp]
            if len(groups) > event.work:
                if warp == numbers[0]:
                    self._hold(warp, warp, groups[-event.work - 1], event.pc, event.queue is Queue.LOADS)
                else:
                    np.maximum(self.now[warp], groups[-event.work - 1], out=self.now[warp])
                del groups[: len(groups) - event.work]

    def _signal(self, event: Event, index: Any, numbers: list[int]) -> None:
        times = self.now[index]
        if event.queue is not None:
            times = np.maximum(times, self.done[event.queue, index])
        time = (times[0] if len(numbers) == 1 else times.max(axis=0)) + gpus.BARRIER_LATENCY
        earlier = self.phases.get(event.phase)
        self.phases[event.phase] = time if earlier is None else np.maximum(earlier, time)
        if event.queue is Queue.LOADS:
            self.phases[Queue.LOADS, event.phase] = time

    def _wait(self, event: Event, index: Any, numbers: list[int]) -> None:
        if (time := self.phases.get(event.phase)) is not None:
            self._hold(index, numbers[0], time, event.pc, (Queue.LOADS, event.phase) in self.phases)
