"""What `tirx-cuda run` shows: progress while it runs, then a table."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from tirx_cuda.cli import tables
from tirx_cuda.errors import Error
from tirx_cuda.workloads.job import Job, label
from tirx_cuda.workloads.messages import log, printable
from tirx_cuda.workloads.score import Baseline
from tirx_cuda.workloads.trace import CPU, EMULATOR, Correctness, Trace
from tirx_cuda.workloads.worker import WorkerLost

_MOST_LOG_LINES = 12


class Report(logging.Handler):
    """Inside `with`, it shows a progress bar and the sweep's warnings, and takes Ctrl-C as the end."""

    def __init__(self, json_lines: TextIO | None) -> None:
        super().__init__()
        self.is_interrupted = False
        self._json_lines = json_lines
        self._traces: dict[tuple[str, str], Trace | None] = {}  # by job, in the order of the files
        self._reused: set[int] = set()  # the ids of the traces that an earlier sweep made
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal or bool(json_lines and json_lines.isatty()),
        )

    def __enter__(self) -> Self:
        log.addHandler(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._bar.live.stop()
        log.removeHandler(self)
        self.is_interrupted = isinstance(error, KeyboardInterrupt)
        if isinstance(error, WorkerLost):
            self.error(error)
        return isinstance(error, KeyboardInterrupt | WorkerLost)

    @property
    def traces(self) -> list[Trace]:
        return [trace for trace in self._traces.values() if trace]

    @property
    def all_passed(self) -> bool:
        return all(trace and trace.passed for trace in self._traces.values())

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(printable(record.getMessage()))

    def error(self, error: Error) -> None:
        self._console.print(printable(f"error: {error}"))

    def expect(self, jobs: Sequence[Job]) -> None:
        self._traces = dict.fromkeys(job.keys for job in jobs)
        self._task = self._bar.add_task("", total=len(jobs))
        self._bar.start()

    def add(self, job: Job, trace: Trace, is_reused: bool = False) -> None:
        self._traces[job.keys] = trace
        if is_reused:
            self._reused.add(id(trace))
        self._bar.advance(self._task)
        if self._json_lines:
            print(trace.line(), file=self._json_lines, flush=True)
        if not self._console.is_terminal or (is_reused and self._json_lines):
            count = f"{self._bar.tasks[0].completed:.0f}/{len(self._traces)}"
            self._console.print(printable(f"[{count}] {job.label}: {self._status(trace)}"))

    def _status(self, trace: Trace) -> str:
        return trace.evaluation.status + " (reused)" * (id(trace) in self._reused)

    def table(self, baseline: Baseline | None) -> None:
        if not (traces := self.traces):
            return
        columns: dict[str, Callable[[Trace], Any]] = {
            "problem": lambda t: printable(t.definition),
            "axes": lambda t: printable(label("", t.workload.axes).strip()) or None,
            "status": self._status,
            "solved by": lambda t: printable(t.facts.get("solver") or t.solution or ""),
            ">largest\nerror": lambda t: _error(t.evaluation.correctness),
            ">launches": lambda t: t.facts.get("launches"),
            ">bytes": lambda t: t.facts.get("bytes"),
            ">roofline\nbound, us": lambda t: tables.figure(t.facts.get("bound_us"), ",.2f"),
        }
        if any(trace.times.latency_ms for trace in traces):
            columns[">time, us"] = lambda t: tables.figure(t.times.latency_ms * 1e3 or None, ",.1f")
            columns[">speed-up\non torch"] = lambda t: tables.figure(t.times.speedup_factor or None, ".2f")
        if estimates := [trace.facts["estimate"] for trace in traces if "estimate" in trace.facts]:
            columns[f">estimate for\n{estimates[0]['gpu']}, us"] = lambda t: tables.estimate(
                t.facts.get("estimate")
            )
            columns[">share of\nroofline"] = lambda t: tables.figure(t.facts.get("roofline_share"), ".2f")
        if baseline:
            columns[">SOL\nscore"] = lambda t: tables.figure(baseline.score(t), ".2f")
        tables.print_table(list(columns), ([cell(trace) for cell in columns.values()] for trace in traces))
        print(*_failures(traces), "", _summary(traces), sep="\n")
        if estimates:
            print(printable(tables.about_estimates(estimates)))
        if count := sum(
            t.passed and t.facts.get("verdicts", {}).get("strict", "PASSED") != "PASSED" for t in traces
        ):
            print(f"{count} met only the format's rule, and would fail without --rule official.")
        if baseline and (count := sum(t.passed and baseline.score(t) is None for t in traces)):
            print(
                f"{count} without a score: it needs a GPU time and the baseline's for that uuid and GPU, "
                "both over the bound."
            )


def _error(found: Correctness | None) -> str | None:
    if found is None:
        return None
    error = math.nan if found.has_nan else math.inf if found.has_inf else found.max_absolute_error
    return f"{error:.2g}"


def _failures(traces: Sequence[Trace]) -> list[str]:
    """Workloads of a problem that fail in the same words are explained once."""
    logs = dict.fromkeys(
        (t.definition, t.evaluation.log)
        for t in traces
        if not t.passed or t.evaluation.log.startswith(("not timed", "not estimated", "drawn"))
    )
    lines = [line for name, text in logs for line in f"{name}: {text}".split("\n")[:_MOST_LOG_LINES]]
    return [""] * bool(lines) + [printable(line) for line in lines]


def _summary(traces: Sequence[Trace]) -> str:
    places = dict.fromkeys(trace.evaluation.environment.hardware for trace in traces)
    words = {EMULATOR: "in the emulator, which gives no times", CPU: "on the CPU"}
    where = " and ".join(words.get(place, f"on {place}") for place in places)
    text = f"{sum(trace.passed for trace in traces)} of {len(traces)} passed {where}."
    if gpus := dict.fromkeys(trace.facts["bound_gpu"] for trace in traces if trace.facts):
        text += f" The bound is the least time on an ideal {' or '.join(gpus)}."
    return text
