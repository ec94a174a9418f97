"""Runs the clusters of a launch, a batch at a time, so that memory does not grow with the grid."""

from collections import deque
from contextlib import closing

from tirx_cuda.emulator.machine import scheduler, undefined
from tirx_cuda.emulator.machine.backlog import Backlog
from tirx_cuda.emulator.machine.batch import Batch, Fork, Launch
from tirx_cuda.emulator.machine.batching import Batching
from tirx_cuda.emulator.machine.progress import Progress
from tirx_cuda.emulator.machine.scheduler import Status
from tirx_cuda.errors import LaunchError

MULTIPROCESSORS = 132  # an H100's; bounds how many blocks may wait on each other


def run(launch: Launch) -> int:
    """Returns the number of blocks that ran."""
    batching, geometry = Batching(launch), launch.geometry
    blocks = batching.count * geometry.ranks
    with closing(Progress(launch.kernel.entry.name, blocks)) as progress:
        _run(launch, batching, progress)
    return blocks


def _run(launch: Launch, batching: Batching, progress: Progress) -> None:
    upcoming = launch.unit(Backlog).schedule(launch.kernel, iter(batching))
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
            if batching.count < launch.geometry.clusters:
                raise LaunchError(
                    f"the blocks of {launch.kernel.entry.name} wait for others, which the option "
                    f"blocks={launch.settings.blocks} may have left out; run the whole grid"
                )
            raise scheduler.deadlock(resident[0])
        changes = launch.changes
        idle = _take_turn(resident, batching, progress)
        stuck = stuck + 1 if idle and launch.changes == changes else 0


def _take_turn(resident: deque[Batch], batching: Batching, progress: Progress) -> bool:
    """Run the first batch, and all that fork from it. True if it was stuck."""
    runnable, statuses = [resident.popleft()], []
    while runnable:
        batch = runnable.pop()
        try:
            statuses.append(scheduler.run(batch, progress.advance))
        except Fork as fork:
            runnable += reversed(batch.fork(fork.keys))
        else:
            if statuses[-1] is not Status.FINISHED:
                resident.append(batch)
                continue
            batching.note(batch)
            progress.advance(batch.rows * batch.geometry.ranks)
        batch.retire()
    return statuses == [Status.STUCK]


def _resident_clusters(launch: Launch) -> int:
    geometry, arch = launch.geometry, launch.kernel.arch
    shared = launch.kernel.shared.static_bytes + launch.dynamic_shared
    threads = arch.occupancy(geometry.threads, 0, shared) * arch.threads_per_sm
    return MULTIPROCESSORS * max(round(threads / geometry.block_lanes), 1) // geometry.ranks
