"""Timing, on a model of a GPU's queue with a clock of its own."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tirx_cuda.runtime import timing


class Queue:
    """Work starts once it is queued and all before it has ended. Times are in microseconds."""

    def __init__(self, monkeypatch):
        self.host = self.device = 0.0
        queue = self

        class Event:
            def __init__(self, enable_timing):
                pass

            def record(self):
                self.time = queue.add(0)

            def query(self):
                return self.time <= queue.host

            def elapsed_time(self, end):
                return (end.time - self.time) / 1e3

        flush = SimpleNamespace(max=lambda: self.add(125))
        cuda = SimpleNamespace(Event=Event, device=contextlib.nullcontext, synchronize=self.wait)
        cuda._sleep = lambda cycles: self.add(cycles / 1980)
        monkeypatch.setattr(
            timing, "torch", SimpleNamespace(cuda=cuda, int32=0, zeros=lambda *_, **__: flush)
        )
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.host / 1e6))

    def add(self, work, python=5):
        self.host += python
        self.device = max(self.device, self.host) + work
        return self.device

    def wait(self):
        self.host = max(self.host, self.device)


@pytest.mark.parametrize("python", [2, 160, 5000])
def test_only_the_devices_time_counts_however_slow_python_is(monkeypatch, python):
    queue, pauses = Queue(monkeypatch), iter([0] * 4 + [1e6] + [0] * 50)  # one call meets the collector
    found = timing.time_on_gpu(lambda: queue.add(20, python + next(pauses)), torch.device("cuda"))
    assert (found.min_us, found.max_us, found.includes_host) == (pytest.approx(20), pytest.approx(20), False)


def test_a_call_that_waits_for_the_gpu_is_said_to_include_the_host(monkeypatch):
    queue = Queue(monkeypatch)
    assert timing.time_on_gpu(lambda: (queue.add(20), queue.wait()), torch.device("cuda")).includes_host
