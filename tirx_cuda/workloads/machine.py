"""One machine's share of a sweep: its worker processes and its GPUs."""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from tirx_cuda.errors import DeviceError
from tirx_cuda.workloads.job import Job
from tirx_cuda.workloads.trace import Trace
from tirx_cuda.workloads.worker import Note, Worker, WorkerLost

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class GPU:
    index: int
    name: str
    uuid: str

    def lock(self) -> filelock.BaseFileLock:
        """Shared by all of this user's sweeps and Dask workers, however each numbers the GPUs."""
        return filelock.FileLock(Path(tempfile.gettempdir(), f"tirx-cuda-{os.getuid()}-{self.uuid}.lock"))


@functools.cache
def gpus() -> tuple[GPU, ...]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = map(torch.cuda.get_device_properties, range(count))
    return tuple(GPU(index, gpu.name, str(gpu.uuid)) for index, gpu in enumerate(found))


class Machine:
    """Runs a job for each thread that calls `run`, of which there should be at most `width`."""

    def __init__(self, width: int) -> None:
        self._threads = max(len(os.sched_getaffinity(0)) // width, 1)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._idle: list[Worker] = []
        self._all: set[Worker] = set()

    def run(self, job: Job, note: Note) -> Trace:
        with self._gpu(job) as gpu, self._worker() as worker:
            return worker.run(job, gpu, note)

    def close(self) -> None:
        """Stops every job. Those calls of `run`, and any later ones, raise WorkerLost."""
        with self._lock:
            self._closed.set()
            for worker in self._all:
                worker.kill()

    @contextlib.contextmanager
    def _worker(self) -> Iterator[Worker]:
        has_gpu = bool(gpus())
        with self._lock:
            if self._closed.is_set():
                raise WorkerLost("the sweep was stopped")
            worker = self._idle.pop() if self._idle else Worker(has_gpu, self._threads)
            self._all.add(worker)
        yield worker
        with self._lock:
            if worker.is_alive:
                self._idle.append(worker)
            else:  # or each timeout would keep a file descriptor, until none was left
                self._all.remove(worker)

    @contextlib.contextmanager
    def _gpu(self, job: Job) -> Iterator[int | None]:
        """A job has its GPU to itself throughout, since even its checks would disturb another's timing."""
        if job.options.device != "cuda":
            yield None
            return
        if not gpus():
            raise DeviceError("torch sees no GPU on this worker's machine")
        while not self._closed.is_set():
            for gpu in gpus():
                try:
                    claim = gpu.lock().acquire(blocking=False)
                except filelock.Timeout:
                    continue
                with claim:
                    yield gpu.index
                return
            self._closed.wait(_POLL_SECONDS)
        raise WorkerLost("the sweep was stopped")
