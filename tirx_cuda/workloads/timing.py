"""The times of a solution and its reference. Every call gets new values, so no answer can be remembered."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tirx_cuda.workloads import inputs
from tirx_cuda.workloads.functions import Function, Outputs, blaming
from tirx_cuda.workloads.inputs import Values
from tirx_cuda.workloads.workload import Dialect

_WARM_UP_CALLS, _TIMED_CALLS, _FEWEST_CALLS = 10, 50, 3
_ROUNDS = {Dialect.SOL: 1, Dialect.FLASHINFER: 3}  # on a GPU, whose medians are averaged
_SHIFT_BYTES = 256
# One call can take seconds, and so can making its inputs. After this long a function's calls stop.
_SECONDS = {"cpu": 1.0, "cuda": 30.0}

Clock = Callable[[Callable[[], Any]], tuple[float, Any]]  # from a call to its milliseconds and its result


class Untimed(Exception):
    """No time would mean anything. The message says why."""


class Measurement(NamedTuple):
    milliseconds: float
    reference_milliseconds: float
    values: Values  # of the solution's fastest call, which is the one to check
    outputs: Outputs


def measure(
    solution: Function,
    reference: Function,
    draws: Iterator[Values],
    destinations: Outputs | None,
    dialect: Dialect,
    device: torch.device,
) -> Measurement:
    is_gpu = device.type == "cuda"
    clock = _gpu_clock(device) if is_gpu else _cpu_clock
    place = _Places(_SHIFT_BYTES * (dialect == Dialect.SOL)) if is_gpu else inputs.copies
    timers = [_Timer(solution, destinations, clock, place), _Timer(reference, None, clock, place)]
    if is_gpu:  # on a CPU, the checks were enough
        values = next(draws)
        for timer, _ in itertools.product(timers, range(_WARM_UP_CALLS)):
            timer.function(inputs.copies(values), timer.destinations)
    for _ in range(_TIMED_CALLS * (_ROUNDS[dialect] if is_gpu else 1)):
        active = [x for x in timers if x.calls < _FEWEST_CALLS or x.seconds < _SECONDS[device.type]]
        if not active:
            break
        start, values = time.perf_counter(), next(draws)
        drawing = time.perf_counter() - start
        for timer in active:
            timer.seconds += drawing
            timer.add(values, keeps_fastest=timer is timers[0])
    return Measurement(timers[0].milliseconds(), timers[1].milliseconds(), *timers[0].fastest)


@dataclass
class _Timer:
    function: Function
    destinations: Outputs | None
    clock: Clock
    place: Callable[[Values], Values]
    calls: int = 0
    seconds: float = 0  # spent, on the clock or off it
    times: list[float] = field(default_factory=list)
    fastest: tuple[Values, Outputs] = field(init=False)

    def add(self, values: Values, keeps_fastest: bool) -> None:
        function, start = self.function, time.perf_counter()
        zeroed = [inputs.zeroed(output) for output in (self.destinations or {}).values()]
        arguments = [*self.place(values).values(), *zeroed]
        with blaming(function.blame, function.file):
            taken, result = self.clock(lambda: function.call(*arguments))
        if taken:
            if keeps_fastest and taken < min(self.times, default=2 * taken):
                self.fastest = values, inputs.copies(self.destinations or function.named(result))
            self.times.append(taken)
        self.calls += 1
        self.seconds += time.perf_counter() - start

    def milliseconds(self) -> float:
        if 2 * len(self.times) <= self.calls:
            raise Untimed(f"CUPTI saw no work of {self.function.file.name} on the GPU")
        rounds = (self.times[at : at + _TIMED_CALLS] for at in range(0, len(self.times), _TIMED_CALLS))
        return statistics.mean(map(statistics.median, rounds))


class _Places:
    """Copies each call's tensors into the same memory, `shift` bytes further along than the last call's."""

    def __init__(self, shift: int) -> None:
        self._shift, self._calls = shift, itertools.count()
        self._pools: dict[str, torch.Tensor] = {}

    def __call__(self, values: Values) -> Values:
        call, placed = next(self._calls) % (2 * _TIMED_CALLS), dict(values)
        for name, x in values.items():
            if isinstance(x, torch.Tensor):
                step, strides = self._shift // x.itemsize, torch.empty_like(x, device="meta").stride()
                if name not in self._pools:
                    self._pools[name] = x.new_empty(x.numel() + step * 2 * _TIMED_CALLS)
                placed[name] = self._pools[name].as_strided(x.shape, strides, step * call).copy_(x)
        return placed


def _cpu_clock(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return (time.perf_counter() - start) * 1e3, result


def _gpu_clock(device: torch.device) -> Clock:
    """As the formats' harnesses: L2 is overwritten, and then CUPTI gives the span of work on all streams."""
    size = 2 * torch.cuda.get_device_properties(device).L2_cache_size
    flush = torch.empty(size, dtype=torch.int8, device=device)

    def clock(call: Callable[[], Any]) -> tuple[float, Any]:
        flush.zero_()
        torch.cuda.synchronize(device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            result = call()
            torch.cuda.synchronize(device)
        spans = [event.time_range for event in profile.events() or () if event.device_type.name == "CUDA"]
        microseconds = max(span.end for span in spans) - min(span.start for span in spans) if spans else 0
        return microseconds / 1e3, result

    return clock
