"""The time of a call. On a GPU it follows the formats: a cold L2, ten warm-ups and the median of 50."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from tirx_cuda.runtime.timing import time_on_gpu
from tirx_cuda.workloads import inputs
from tirx_cuda.workloads.functions import Function, Outputs, blaming
from tirx_cuda.workloads.inputs import Values
from tirx_cuda.workloads.workload import Dialect

_WARM_UP_CALLS, _TIMED_CALLS = 10, 50
_ROUNDS = {Dialect.SOL: 1, Dialect.FLASHINFER: 3}  # whose medians are averaged
_SHIFT_BYTES = 256
_CPU_SECONDS, _FEWEST_CPU_CALLS = 0.5, 3


def milliseconds(
    function: Function, values: Values, outputs: Outputs, dialect: Dialect, device: torch.device
) -> float:
    is_moving = device.type == "cuda" and dialect == Dialect.SOL
    placings = [(_moving if is_moving else itertools.repeat)(x) for x in inputs.copies(values).values()]
    arguments: list[object] = []

    def prepare() -> None:
        arguments[:] = [*map(next, placings), *(output.zero_() for output in outputs.values())]

    def call() -> object:
        return function.call(*arguments)

    with blaming(function.blame, function.file):
        prepare()
        if device.type != "cuda":
            return _on_cpu(call)
        for _ in range(_WARM_UP_CALLS):
            call()
        rounds = [time_on_gpu(call, device, _TIMED_CALLS, prepare) for _ in range(_ROUNDS[dialect])]
    return statistics.mean(timing.median_us for timing in rounds) / 1e3


def _moving(value: object) -> Iterator[object]:
    """Copies of a dense tensor, each further along, so that no result can be remembered by its address."""
    if not isinstance(value, torch.Tensor):
        return itertools.repeat(value)
    step = _SHIFT_BYTES // value.itemsize
    pool = value.new_empty(value.numel() + step * _TIMED_CALLS)
    return (
        pool.as_strided(value.shape, value.stride(), step * call).copy_(value) for call in itertools.count()
    )


def _on_cpu(call: Callable[[], object]) -> float:
    """The draws have warmed it up. One call can take seconds, so it may stop early."""
    times: list[float] = []
    while len(times) < _FEWEST_CPU_CALLS or (len(times) < _TIMED_CALLS and sum(times) < _CPU_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
