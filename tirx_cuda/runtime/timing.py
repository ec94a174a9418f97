"""Timing on a GPU: CUDA events around each call, with a cold L2 cache."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tirx_cuda.errors import LaunchError

_WARM_UP_CALLS = 3
# Flushing this much also keeps the GPU busy for longer than Python takes to queue the next call, so the
# events measure the kernel and not its launch.
_FLUSH_BYTES = 512 << 20


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call, over `repeats` calls."""

    median_us: float
    min_us: float
    max_us: float
    repeats: int


def time_on_gpu(
    call: Callable[[], object],
    device: torch.device,
    repeats: int = 50,
    prepare: Callable[[], object] = lambda: None,
) -> Timing:
    """`prepare` runs before each timed call, off the clock."""
    if not (isinstance(repeats, int) and repeats > 0):
        raise LaunchError(f"repeats must be a positive int, not {repeats!r}")
    with torch.cuda.device(device):
        flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
        event: Any = torch.cuda.Event
        events = [[event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for _ in range(_WARM_UP_CALLS):
            call()
        for start, end in events:
            prepare()
            flush.max()  # a read: a write would leave dirty lines for the kernel to evict
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
    times = [start.elapsed_time(end) * 1e3 for start, end in events]
    return Timing(statistics.median(times), min(times), max(times), repeats)
