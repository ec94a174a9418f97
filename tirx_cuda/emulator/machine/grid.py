"""Runs every cluster of a launch, a batch at a time, so that memory does not grow with the grid."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from tirx_cuda.emulator.machine import scheduler, undefined
from tirx_cuda.emulator.machine.backlog import Backlog
from tirx_cuda.emulator.machine.batch import Batch, Fork, Launch
from tirx_cuda.emulator.machine.scheduler import Status
from tirx_cuda.emulator.numerics.arrays import Array

BATCH_LANES = 16384  # enough to hide NumPy's cost per call, few enough for registers to stay in cache
BATCH_BYTES = 32 << 20
MULTIPROCESSORS = 132  # an H100's; bounds how many blocks may wait on each other


def run(launch: Launch) -> None:
    upcoming = launch.unit(Backlog).schedule(launch.kernel, _batches(launch))
    capacity = _resident_clusters(launch)
    resident: deque[Batch] = deque()
    stuck = 0  # batches in a row that could do nothing
    while True:
        if (
            sum(batch.rows for batch in resident) < capacity
            and (clusters := next(upcoming, None)) is not None
        ):
            resident.appendleft(Batch(launch, clusters))
            undefined.start(resident[0])
            stuck = 0
        if not resident:
            return
        if stuck >= len(resident):
            raise scheduler.deadlock(resident[0])
        changes = launch.changes
        idle = _take_turn(resident)
        stuck = stuck + 1 if idle and launch.changes == changes else 0


def _take_turn(resident: deque[Batch]) -> bool:
    """Run the first batch, and all that fork from it. True if it was stuck."""
    runnable, statuses = [resident.popleft()], []
    while runnable:
        batch = runnable.pop()
        try:
            statuses.append(scheduler.run(batch))
        except Fork as fork:
            runnable += reversed(batch.fork(fork.keys))
        else:
            if statuses[-1] is not Status.FINISHED:
                resident.append(batch)
                continue
        batch.retire()
    return statuses == [Status.STUCK]


def _batches(launch: Launch) -> Iterator[Array]:
    geometry, kernel, random = launch.geometry, launch.kernel, launch.random
    row_bytes = geometry.ranks * launch.shared_stride
    row_bytes += geometry.lanes * (kernel.linked.local_bytes + 4 * kernel.live_peak)
    rows = max(min(BATCH_LANES // geometry.lanes, BATCH_BYTES // row_bytes), 1)
    count = -(-geometry.clusters // rows)

    # A stride that is coprime to the count visits every batch once, with no table.
    first, stride = 0, 1
    if random is not None:
        first, stride = (int(value) for value in random.integers(count, size=2))
        while math.gcd(stride, count) != 1:
            stride += 1
    for turn in range(count):
        start = (first + turn * stride) % count * rows
        clusters = np.arange(start, min(start + rows, geometry.clusters))
        yield clusters if random is None else random.permutation(clusters)


def _resident_clusters(launch: Launch) -> int:
    geometry, arch = launch.geometry, launch.kernel.arch
    shared = launch.kernel.shared.static_bytes + launch.dynamic_shared
    threads = arch.occupancy(geometry.threads, 0, shared) * arch.threads_per_sm
    return MULTIPROCESSORS * max(round(threads / geometry.block_lanes), 1) // geometry.ranks
