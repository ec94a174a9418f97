"""Jobs on a Dask cluster. Each Dask worker is a `Machine`, so a job's crash never takes a Dask worker down.

Dask runs a job again if its worker dies. Only the client writes records, once for each job.
"""

import contextlib
import threading
import uuid
from concurrent.futures import Future
from typing import Any

from tirx_cuda.errors import Error
from tirx_cuda.workloads import machine
from tirx_cuda.workloads.job import Job
from tirx_cuda.workloads.messages import log
from tirx_cuda.workloads.trace import Trace

_CONNECT_SECONDS = 10
_FIRST_WORKER_SECONDS = 60

_machines: dict[str, machine.Machine] = {}  # in a Dask worker, by sweep
_lock = threading.Lock()


class ClusterError(Error):
    """The Dask cluster cannot be reached, or cannot run our jobs."""


class Cluster:
    def __init__(self, address: str) -> None:
        self._sweep = f"tirx-cuda-{uuid.uuid4().hex}"
        try:
            self._client = _dask().Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ClusterError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        try:
            self._client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
            self._gpus: dict[str, tuple[machine.GPU, ...]] = self._client.run(machine.gpus)
        except Exception as error:  # whatever a worker raised
            self._client.close()
            raise ClusterError(f"{address} needs workers that have tirx-cuda installed: {error}") from None
        self._client.subscribe_topic(self._sweep, lambda event: log.warning("%s", event[1]))

    def gpus(self) -> set[str]:
        return {gpu.name for gpus in self._gpus.values() for gpu in gpus}

    def submit(self, job: Job) -> Future[Trace]:
        with_gpus = [worker for worker, gpus in self._gpus.items() if gpus]
        is_choosy = job.options.device == "cuda" and len(with_gpus) < len(self._gpus)
        # By host, so that a worker which restarts on another port still counts.
        hosts = [_dask().comm.get_address_host(worker) for worker in with_gpus] if is_choosy else None
        future: Future[Trace] = self._client.get_executor(pure=False, workers=hosts).submit(
            _run, self._sweep, job
        )
        return future

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the scheduler may be gone
            self._client.run(_stop, self._sweep, on_error="ignore")
        self._client.close()


def _run(sweep: str, job: Job) -> Trace:
    worker = _dask().get_worker()
    return _machine(sweep, worker).run(job, lambda note: worker.log_event(sweep, note))


def _stop(sweep: str, dask_worker: Any) -> None:
    """Dask cannot interrupt a task. The closed machine stays, to turn away tasks that were on their way."""
    _machine(sweep, dask_worker).close()


def _machine(sweep: str, worker: Any) -> machine.Machine:
    with _lock:
        return _machines.setdefault(sweep, machine.Machine(worker.state.nthreads))


def _dask() -> Any:
    try:
        import distributed
    except ImportError:
        raise ClusterError("--scheduler needs Dask: pip install 'tirx-cuda[cluster]'") from None
    return distributed
