"""Runs jobs in another process, so that a crash or a hang costs one record."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tirx_cuda.errors import Error
from tirx_cuda.workloads import forker, reads
from tirx_cuda.workloads.job import WAY_OUT, Job
from tirx_cuda.workloads.trace import Status, Trace

_MOST_OUTPUT_BYTES = 4096

Note = Callable[[str], None]


class WorkerLost(Error):
    """A job has no record, through no fault of its own. Running the sweep again tries it again."""


class Worker:
    def __init__(self, has_gpu: bool, threads: int) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", forker.__name__, str(theirs.fileno()), str(has_gpu)],
                env={"OMP_NUM_THREADS": str(threads)} | os.environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a group to kill as one, which the terminal's Ctrl-C does not reach
            )

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def run(self, job: Job, gpu: int | None, note: Note) -> Trace:
        with tempfile.TemporaryDirectory(prefix="tirx-cuda-", ignore_cleanup_errors=True) as name:
            digests: dict[str, str] = {}
            try:
                self._connection.send((job, Path(name), gpu))
                trace = self._outcome(job, note, digests)
            except (EOFError, OSError):
                self.kill()
                raise WorkerLost(f"{job.label}: its worker process was stopped") from None
            printed = _tail(Path(name, forker.OUTPUT)).replace(f"{name}/", "")
        log = "\n".join(filter(None, [trace.evaluation.log, printed]))
        return reads.noted(trace.amended(log=log), digests, job.options.folder)

    def kill(self) -> None:
        """From any thread."""
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _outcome(self, job: Job, note: Note, digests: dict[str, str]) -> Trace:
        """It fills `digests` as the job reads, so that even a crash's record has them."""
        deadline = None  # until its imports are done, which are not the job's time
        trace: Trace | None = None
        while self._connection.poll(deadline and max(deadline - time.monotonic(), 0)):
            match self._connection.recv():
                case None:
                    deadline = time.monotonic() + job.options.time_limit
                case str(text):
                    note(text)
                case (str(name), None):
                    digests.pop(name, None)
                case (str(name), str(digest)):
                    digests[name] = digest
                case Trace() as sent:
                    trace = sent
                case int(code):
                    how = f"with exit code {code}" if code >= 0 else f"by a signal: {signal.strsignal(-code)}"
                    return trace or job.record(Status.RUNTIME_ERROR, f"its process ended {how}")
        self.kill()
        advice = f"raise --timeout, or {WAY_OUT}" if job.options.device == "emulator" else "raise --timeout"
        return trace or job.record(Status.TIMEOUT, f"stopped after {job.options.time_limit:g} s; {advice}")


def _tail(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MOST_OUTPUT_BYTES, 0))
        return file.read(_MOST_OUTPUT_BYTES).decode(errors="replace").strip()
    return ""
