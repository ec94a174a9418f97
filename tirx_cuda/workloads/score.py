"""The SOL score: 0.5 for matching a baseline, and 1 for reaching the hardware's bound."""

import math
from pathlib import Path

from tirx_cuda.errors import FileError
from tirx_cuda.workloads import files
from tirx_cuda.workloads.trace import Trace


def sol_score(time: float, baseline: float, bound: float) -> float:
    if baseline <= bound:
        return float(time <= bound)
    gap = baseline - bound
    return gap / (gap + time - bound) if gap + time - bound else math.inf


class Baseline:
    """The best GPU time in a file of traces, for each workload and GPU."""

    def __init__(self, path: Path) -> None:
        self._best: dict[tuple[str, ...], float] = {}
        for entry in files.read(path):
            if isinstance(entry.value, dict) and entry.value.get("evaluation") is None:
                continue  # the formats allow a trace that is only a workload
            trace = entry.parse(Trace, warn=False)
            if time := trace.gpu_time_us:
                self._best[_subject(trace)] = min(time, self._best.get(_subject(trace), time))
        if not self._best:
            raise FileError(f"{path}: no record has a GPU time, so it cannot be a baseline")

    def score(self, trace: Trace) -> float | None:
        time, baseline = trace.gpu_time_us, self._best.get(_subject(trace))
        if not (time and baseline) or min(time, baseline) < trace.facts["bound_us"]:
            return None  # a time under the bound shows that it is none, as for a cache that is read in part
        return sol_score(time, baseline, trace.facts["bound_us"])


def _subject(trace: Trace) -> tuple[str, ...]:
    hardware = trace.evaluation.environment.hardware.replace("_", " ")  # harnesses write it both ways
    return trace.definition, trace.workload.uuid, " ".join(hardware.split())
