"""Takes over launches, follows some clusters of each, and leaves the caller's memory as it was."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tirx_cuda.emulator import api
from tirx_cuda.emulator.faults import KernelFault
from tirx_cuda.emulator.machine import grid, scheduler
from tirx_cuda.emulator.machine.backlog import Backlog
from tirx_cuda.emulator.machine.batch import Batch, Counters, Launch
from tirx_cuda.emulator.machine.buffers import Buffer
from tirx_cuda.emulator.machine.places import Places
from tirx_cuda.emulator.machine.scheduler import Status
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.syntax import Name
from tirx_cuda.emulator.sampling.recorder import Recorder
from tirx_cuda.emulator.sampling.sample import Extent, Line, Sample, Shape, Trace
from tirx_cuda.emulator.sampling.skeleton import Skeleton, skeleton_of
from tirx_cuda.emulator.sampling.traffic import extent_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.source_map import traceback

_SPREAD = 6  # clusters besides the first and the last
_STEPS = 40_000  # past which those are left out, if the first and the last did alike
_TAKEN_OVER = 3  # the most clusters whose work a followed one does besides its own
_MOST_EVENTS_TO_RERUN = 200_000  # in a whole grid
_MOST_WAITS = 2000
_MOST_STEPS = 50_000_000


class Sampler:
    def __init__(self, concurrent: Callable[[Shape], int], blank: Callable[[Extent], str | None]) -> None:
        """`concurrent` counts the clusters that run at once; `blank` names integers that have no values."""
        self.samples: list[Sample] = []
        self._concurrent, self._blank = concurrent, blank
        self._unfinished: list[tuple[Launch, Sample]] = []  # earlier launches, whose results are missing
        self._saved: list[dict[Extent, tuple[Array, Array]]] = [{}]  # for the whole run, then for one cluster
        self._checked: set[Buffer] = set()

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        token = api.interceptor.set(self._sample)
        try:
            yield
        finally:
            api.interceptor.reset(token)
            while self._saved:
                self._restore()

    def before_writing(self, buffer: Buffer, level: int = -1) -> None:
        if (extent := extent_of(buffer)) not in self._saved[level] and buffer.data.flags.writeable:
            self._saved[level][extent] = buffer.data, buffer.data.copy()

    def before_steering(self, batch: Batch, buffer: Buffer) -> None:
        """If an earlier launch that is not large writes what steers this one, all of it is run now."""
        if buffer in self._checked or not buffer.counted:
            return
        self._checked.add(buffer)
        extent = extent_of(buffer)
        writers = [n for n, (_, sample) in enumerate(self._unfinished) if _writes(sample, extent)]
        if writers and all(_is_small(sample) for _, sample in self._unfinished[: writers[-1] + 1]):
            for launch, _ in self._unfinished[: writers[-1] + 1]:
                for each in launch.memory.reached(launch.kernel.write_origins):
                    self.before_writing(each, level=0)
                grid.run(launch)
            del self._unfinished[: writers[-1] + 1]
        elif (name := self._blank(extent)) and not any(_writes(each, extent) for each in self.samples):
            where = traceback(batch.launch.places.lines(batch.pc).python)
            raise LaunchError(
                f"{name} is a meta tensor, but its values steer {batch.launch.kernel.entry.name}; "
                f"pass a real one{where}"
            )

    def _restore(self) -> None:
        for data, contents in reversed(self._saved.pop().values()):
            data[...] = contents

    def _sample(self, launch: Launch, cubin: bytes | None) -> None:
        kernel, geometry = launch.kernel, launch.geometry
        if not cubin:
            raise LaunchError(f"an estimate reads the SASS of {kernel.entry.name}, but it has only PTX")
        sizes = geometry.clusters, geometry.ranks, geometry.threads
        shared_bytes = kernel.shared.static_bytes + launch.dynamic_shared
        shape = Shape(kernel.entry.name, kernel.arch.name, cubin, *sizes, shared_bytes)
        launch.settings = dataclasses.replace(
            launch.settings, checks=False, seed=None, blocks=None, max_steps=_MOST_STEPS
        )
        self._checked.clear()
        try:
            skeleton = skeleton_of(kernel, is_thorough=False)
            traces = self._follow_some(launch, skeleton, shape, is_thorough=False)
        except KernelFault:  # which may come of what was left out
            skeleton = skeleton_of(kernel, is_thorough=True)
            traces = self._follow_some(launch, skeleton, shape, is_thorough=True)
        instructions = [step.instruction for step in kernel.steps]
        readers = (
            pc
            for pc, instruction in enumerate(instructions)
            if any(isinstance(each, Name) and "ctaid" in each.text for each in instruction.operands)
        )
        lines = [
            Line(0 if each.implicit else each.line, each.opcode, launch.places.authored(pc))
            for pc, each in enumerate(instructions)
        ]
        self.samples.append(
            Sample(shape, lines, skeleton.segments, traces, next(readers, 0), _cancels(launch))
        )
        self._unfinished.append((launch, self.samples[-1]))

    def _follow_some(
        self, launch: Launch, skeleton: Skeleton, shape: Shape, is_thorough: bool
    ) -> list[Trace]:
        concurrent, steps = max(self._concurrent(shape), 1), 0
        count = min(shape.clusters, concurrent) if _cancels(launch) else shape.clusters

        def follow(cluster: int) -> Trace:
            nonlocal steps
            batch = _batch(launch, skeleton, cluster)
            recorder = batch.unit(Recorder)
            recorder.guardian = self
            recorder.peers = count - 1 if count <= concurrent and not is_thorough else 0
            share = np.arange(cluster + count, shape.clusters, count)
            given = share[np.linspace(0, len(share) - 1, min(len(share), _TAKEN_OVER)).round().astype(int)]
            batch.launch.unit(Backlog).held = given
            self._saved.append({})
            try:
                _run(batch)
            finally:
                self._restore()
            steps += batch.steps
            recorder.traffic.finish()
            recorder.trace.repeats = (1 + len(share)) / (1 + len(given))
            return recorder.trace

        first = follow(0)
        if count == 1 or (count <= concurrent and steps > _STEPS):
            return [first]
        last = follow(count - 1)
        is_even = abs(len(first.events) - len(last.events)) <= len(first.events) / 20
        affordable = int(2 * _STEPS * (1 if is_even else 4) / steps)
        return [first, *map(follow, _spread(launch, count, min(affordable, _SPREAD, count - 2))), last]


def _cancels(launch: Launch) -> bool:
    return any("try_cancel" in step.instruction.opcode for step in launch.kernel.steps)


def _writes(sample: Sample, extent: Extent) -> bool:
    written = (each for trace in sample.traces for each in trace.written)
    return any(start < extent[0] + extent[1] and extent[0] < start + size for start, size in written)


def _is_small(sample: Sample) -> bool:
    trace = sample.traces[0]
    return not trace.multiply_adds and len(trace.events) * sample.shape.clusters <= _MOST_EVENTS_TO_RERUN


def _spread(launch: Launch, clusters: int, count: int) -> list[int]:
    """A Latin hypercube: along each axis of the grid, one cluster from each of `count` equal parts."""
    sizes = launch.geometry.cluster_grid if clusters == launch.geometry.clusters else (clusters,)
    random, chosen = np.random.default_rng(0), np.zeros(count, int)
    for axis, size in enumerate(sizes):
        parts = (random.permutation(count) + random.uniform(0.3, 0.7, count)) / max(count, 1)
        chosen += (parts * size).astype(int) * math.prod(sizes[:axis])
    return sorted(chosen.tolist())


def _batch(launch: Launch, skeleton: Skeleton, cluster: int) -> Batch:
    kernel = skeleton.kernel
    fresh = Launch(
        kernel,
        launch.geometry,
        launch.settings,
        launch.memory,
        launch.dynamic_shared,
        Places(kernel, launch.places.source),
        Counters(len(kernel.steps)),
        None,
    )
    return Batch(fresh, np.array([cluster]))


def _run(batch: Batch) -> None:
    """A loop that waits for another block ends as if that block had come."""
    steps, changes = batch.launch.kernel.steps, -1
    for _ in range(_MOST_WAITS):
        status = scheduler.run(batch, lambda: None)
        if status is Status.FINISHED:
            return
        if status is Status.STUCK or batch.launch.changes == changes:
            polls = (batch.polls[head][0] for head in batch.asleep if head in batch.polls)
            for pc in (pc for pc in polls if steps[pc].instruction.name != "mbarrier"):
                branches = (at for at in range(pc, len(steps)) if steps[at].guard and steps[at].targets)
                batch.unit(Recorder).forced.add(next(branches, -1))
            if not batch.unit(Recorder).forced - {-1}:
                break
        changes = batch.launch.changes
    raise scheduler.deadlock(batch)
