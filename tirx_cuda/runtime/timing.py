"""Timing on a GPU: CUDA events around each call, with a cold L2 cache."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tirx_cuda.errors import LaunchError

_WARM_UP_CALLS = 3
_FLUSH_BYTES = 512 << 20
# The GPU is held up before each call, until Python has queued all of it. Or the events would time Python.
_HEAD_START, _SPARE_SECONDS, _LONGEST_SECONDS = 3, 100e-6, 20e-3  # the first is in units of Python's time
_CYCLES_A_SECOND = 3e9  # no GPU's clock is faster


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call, over `repeats` calls."""

    median_us: float
    min_us: float
    max_us: float
    repeats: int
    includes_host: bool = False  # the GPU had to wait for Python in every call, as when the call waits for it


def time_on_gpu(call: Callable[[], object], device: torch.device, repeats: int = 50) -> Timing:
    if not (isinstance(repeats, int) and repeats > 0):
        raise LaunchError(f"repeats must be a positive int, not {repeats!r}")
    with torch.cuda.device(device):
        flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
        event: Any = torch.cuda.Event
        events = [[event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        queueing = min(_host_seconds(call) for _ in range(_WARM_UP_CALLS))
        delay, queued_in_time = min(_HEAD_START * queueing + _SPARE_SECONDS, _LONGEST_SECONDS), []
        for start, end in events:
            torch.cuda._sleep(int(delay * _CYCLES_A_SECOND))  # type: ignore[no-untyped-call]
            flush.max()  # a read: a write would leave dirty lines for the kernel to evict
            start.record()
            call()
            end.record()
            if not start.query():
                queued_in_time.append([start, end])
        torch.cuda.synchronize()
    times = [start.elapsed_time(end) * 1e3 for start, end in queued_in_time or events]
    return Timing(statistics.median(times), min(times), max(times), repeats, includes_host=not queued_in_time)


def _host_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
