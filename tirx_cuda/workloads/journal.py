"""The file of traces: each is appended as it finishes, and a later sweep finds it there."""

import fcntl
import functools
import os
import threading
from pathlib import Path

import pydantic_core

from tirx_cuda.errors import FileError
from tirx_cuda.files import reporting
from tirx_cuda.workloads import files, reads, trace
from tirx_cuda.workloads.job import Job
from tirx_cuda.workloads.messages import log
from tirx_cuda.workloads.models import FieldError
from tirx_cuda.workloads.trace import Trace

_OPENING = b'{"definition":'  # of each line that we write


class Journal:
    """Holds the file, against other sweeps, until it is closed."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._digest = functools.cache(reads.digest)
        try:
            if path.exists() and not path.is_file():
                raise FileError(f"{path}: not a regular file; give -o a file for the traces")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise FileError(f"{path}: cannot write the traces: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with reporting(path):
                self._finished = self._recover()
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise FileError(
                    f"{path}: another sweep is writing to it; wait, or use another file"
                ) from None
            raise

    def find(self, job: Job) -> Trace | None:
        """The latest record of this job that read nothing which has changed since."""
        for record in (record for key in job.keys for record in reversed(self._finished.get(key, []))):
            if all(self._digest(name, job.options.folder) == old for name, old in reads.of(record).items()):
                return record
        return None

    def append(self, record: Trace) -> None:
        line = memoryview(record.line().encode() + b"\n")
        with reporting(self._path), self._lock:
            end = self._file.seek(0, os.SEEK_END)
            try:
                while line:
                    line = line[self._file.write(line) :]
                os.fsync(self._file.fileno())
            except OSError:
                self._file.truncate(end)
                raise

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _recover(self) -> dict[str | None, list[Trace]]:
        """Changes nothing until it knows that the file holds traces and nothing else."""
        self._file.seek(0)
        data = self._file.read()
        whole = _without_torn_line(data)
        advice = "give -o a new file, or one that an earlier sweep wrote"
        finished: dict[str | None, list[Trace]] = {}
        try:
            text = files.text_of(self._path, whole, "utf-8-sig")
            if text.lstrip().startswith("["):
                raise FileError(f"{self._path}: traces can be appended only to JSON Lines, not to an array")
            for entry in files.entries(self._path, text):
                record = entry.parse(Trace, warn=False)
                libs = record.evaluation.environment.libs
                if libs.get(trace.FORMAT_KEY, trace.FORMAT) != trace.FORMAT:
                    raise entry.locate(FieldError("a later version of tirx-cuda wrote this record"))
                finished.setdefault(libs.get(trace.JOB_KEY), []).append(record)
        except FileError as error:
            raise FileError(f"{error}; {advice}") from None
        if whole != data:
            log.warning("warning: %s: its last record was cut short, and is dropped", self._path)
            self._file.truncate(len(whole))
        elif data and not data.endswith(b"\n"):
            self._file.write(b"\n")
        return finished


def _without_torn_line(data: bytes) -> bytes:
    """A full disk or a power cut can leave the first part of a record at the end. Nothing else is dropped."""
    start = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    if _OPENING.startswith(data[start : start + len(_OPENING)]):
        try:
            pydantic_core.from_json(data[start:])
        except ValueError as error:
            if str(error).startswith("EOF"):  # which the json module does not tell from other faults
                return data[:start]
    return data
