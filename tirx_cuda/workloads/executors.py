"""Where jobs run. `cluster.py` has the other executor."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from tirx_cuda.workloads import machine
from tirx_cuda.workloads.job import Job
from tirx_cuda.workloads.messages import log
from tirx_cuda.workloads.trace import Trace


class Executor(Protocol):
    def gpus(self) -> set[str]:
        """The kinds of GPU that it has."""

    def submit(self, job: Job) -> Future[Trace]: ...

    def close(self) -> None:
        """Stops all jobs, and leaves no process behind."""


class Local:
    """This machine, running `width` jobs at once."""

    def __init__(self, width: int = 1) -> None:
        self._machine, self._threads = machine.Machine(width), ThreadPoolExecutor(width)

    def gpus(self) -> set[str]:
        return {gpu.name for gpu in machine.gpus()}

    def submit(self, job: Job) -> Future[Trace]:
        return self._threads.submit(self._machine.run, job, log.warning)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._machine.close()
        self._threads.shutdown()
