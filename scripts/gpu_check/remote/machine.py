"""All that the checks ask of a GPU, so that a rehearsal can put something else in its place."""

import contextlib
import ctypes
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tirx_cuda_runtime
import torch
from timing import time_on_gpu
from tirx_cuda_runtime.arch import parse_arch

_DELAY_CYCLES = 200_000_000  # about a tenth of a second


class Gpu:
    device = torch.device("cuda", 0)

    def __init__(self, arch: str) -> None:
        major, minor = torch.cuda.get_device_capability(self.device)
        if not parse_arch(arch).runs_on(10 * major + minor):
            raise RuntimeError(
                f"this bundle is for {arch}, but the GPU is sm_{major}{minor}; build it with --arch"
            )
        self._side = torch.cuda.Stream(self.device)

    def describe(self) -> dict[str, Any]:
        properties, driver = torch.cuda.get_device_properties(self.device), ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
        return {
            "gpu": properties.name,
            "capability": f"{properties.major}.{properties.minor}",
            "processors": properties.multi_processor_count,
            "driver": driver.value,
            "python": platform.python_version(),
            "torch": torch.__version__,
        }

    def load(self, path: Path) -> Callable[..., Any]:
        return tirx_cuda_runtime.load(path)

    def instead_of(self, check: dict[str, Any], launch: Callable[..., Any]) -> dict[str, Any] | None:
        """The result of a check that this machine cannot run in full."""
        return None

    def wait(self) -> None:
        torch.cuda.synchronize()

    def microseconds(self, call: Callable[[], object]) -> float | None:
        return time_on_gpu(call, self.device, 30).median_us

    @contextlib.contextmanager
    def late_stream(self) -> Iterator[None]:
        """A current stream that is busy for a while, so that work sent to any other would overtake it."""
        self.wait()
        with torch.cuda.stream(self._side):
            torch.cuda._sleep(_DELAY_CYCLES)
            yield
            self.wait()

    def captured(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """A function that replays `call` from a CUDA graph."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
        return lambda: (graph.replay(), result)[1]
