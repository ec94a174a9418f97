"""The time of a call. On a GPU it follows the formats: a cold L2, ten warm-ups and the median of 50."""

import statistics
import time
from collections.abc import Callable

import torch

from tirx_cuda.runtime.timing import time_on_gpu
from tirx_cuda.workloads import inputs
from tirx_cuda.workloads.functions import Function, Outputs, blaming
from tirx_cuda.workloads.inputs import Values
from tirx_cuda.workloads.workload import Dialect

_WARM_UP_CALLS, _TIMED_CALLS = 10, 50
_ROUNDS = {Dialect.SOL: 1, Dialect.FLASHINFER: 3}  # whose medians are averaged
_CPU_SECONDS, _FEWEST_CPU_CALLS = 0.5, 3


def milliseconds(
    function: Function, values: Values, outputs: Outputs, dialect: Dialect, device: torch.device
) -> float:
    arguments = [*inputs.copies(values).values(), *outputs.values()]

    def call() -> object:
        return function.call(*arguments)

    with blaming(function.blame, function.file):
        if device.type != "cuda":
            return _on_cpu(call)
        for _ in range(_WARM_UP_CALLS):
            call()
        medians = [time_on_gpu(call, device, _TIMED_CALLS).median_us for _ in range(_ROUNDS[dialect])]
    return statistics.mean(medians) / 1e3


def _on_cpu(call: Callable[[], object]) -> float:
    """The draws have warmed it up. One call can take seconds, so it may stop early."""
    times: list[float] = []
    while len(times) < _FEWEST_CPU_CALLS or (len(times) < _TIMED_CALLS and sum(times) < _CPU_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
