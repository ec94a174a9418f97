"""A sweep: from paths to jobs, and from jobs to traces."""

import contextlib
import dataclasses
import difflib
import functools
import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from tirx_cuda.errors import FileError, LaunchError
from tirx_cuda.workloads import layouts
from tirx_cuda.workloads.cluster import Cluster
from tirx_cuda.workloads.executors import Executor, Local
from tirx_cuda.workloads.job import Job, Options
from tirx_cuda.workloads.journal import Journal
from tirx_cuda.workloads.problem import Case, Problem
from tirx_cuda.workloads.trace import Trace
from tirx_cuda.workloads.worker import WorkerLost

_Outcomes = queue.SimpleQueue[tuple[Job, Trace | BaseException]]


def gather(
    paths: Sequence[Path], axes: Mapping[str, int], most: int | None = None, only: str | None = None
) -> tuple[list[Case], list[FileError]]:
    """The cases of every problem, or of the one named `only`. A bad file costs its own problem alone."""
    cases: list[Case] = []
    errors: list[FileError] = []
    known: set[str] = set()
    for path in dict.fromkeys(file for root in paths for file in layouts.definition_files(root)):
        try:
            problem = Problem(path)
            if only in (None, problem.definition.name):
                known |= problem.definition.axes.keys()
                cases += problem.cases(axes, most)
        except FileError as error:
            errors.append(error)
    if not (cases or errors):
        raise FileError(f"the solution is for {only}, but no definition here has that name")
    if known and (unknown := axes.keys() - known):
        name = min(unknown)
        near = difflib.get_close_matches(name, sorted(known), 8, 0)
        raise LaunchError(f"--axis {name}: no such axis; the nearest are {', '.join(near)}")
    return cases, errors


class Sweep:
    """Owns an executor and the file of traces. Closing it stops every job, and loses no finished trace."""

    def __init__(self, output: Path | None = None, width: int = 1, scheduler: str | None = None) -> None:
        self.reused: set[tuple[str, str]] = set()  # the keys of the jobs whose traces were in the file
        with contextlib.ExitStack() as stack:
            self._journal = stack.enter_context(contextlib.closing(Journal(output))) if output else None
            self._executor: Executor = Cluster(scheduler) if scheduler else Local(width)
            stack.callback(self._executor.close)
            self.close = stack.pop_all().close

    def jobs(self, cases: Iterable[Case], options: Options) -> list[Job]:
        """Settles the device, which is a GPU by default if the executor has one."""
        if options.device in (None, "cuda"):
            gpus = tuple(sorted(self._executor.gpus()))
            if options.device and not gpus:
                raise LaunchError("--device cuda: torch sees no GPU; use --device emulator or --device cpu")
            options = dataclasses.replace(options, device="cuda" if gpus else "emulator", gpus=gpus)
        return list({job.keys: job for job in (Job(case, options) for case in cases)}.values())

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Trace]]:
        """Each job's trace, once: from the file if it is there, or else when it finishes."""
        done: _Outcomes = queue.SimpleQueue()
        for job in jobs:
            if found := self._journal and self._journal.find(job):
                self.reused.add(job.keys)
                done.put((job, found))
            else:
                self._executor.submit(job).add_done_callback(functools.partial(self._finish, job, done))
        lost = []
        for job, outcome in (done.get() for _ in jobs):
            if isinstance(outcome, FileError):
                raise outcome
            if isinstance(outcome, Trace):
                yield job, outcome
            else:
                lost.append(f"{type(outcome).__name__}: {outcome}")
        if lost:
            raise WorkerLost(f"{len(lost)} of {len(jobs)} jobs have no record; run it again ({lost[0]})")

    def _finish(self, job: Job, done: _Outcomes, future: Future[Trace]) -> None:
        """Runs in the executor's thread, where Ctrl-C cannot come between a trace and its line."""
        try:
            trace = future.result()
            if self._journal:
                self._journal.append(trace)
            done.put((job, trace))
        except BaseException as error:
            done.put((job, error))
