"""A machine with no GPU: the bundle's own runtime, on the stand-in driver, which emulates each launch.

It reports no times. Real streams, graphs and events are what it cannot rehearse.
"""

import contextlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import references
import torch
from machine import Gpu

from scripts import standin
from scripts.standin import emulating
from tirx_cuda import emulator


class StandIn(Gpu):
    device = torch.device("cpu")

    def __init__(self, arch: str) -> None:
        self.driver = emulating.EmulatingDriver(capabilities=(int(arch.strip("sm_af")),))
        self._exact, self._for_ever = False, contextlib.ExitStack()
        self._for_ever.enter_context(standin.watching(self.driver))

    def describe(self) -> dict[str, Any]:
        return {"gpu": "none: a rehearsal", "python": platform.python_version(), "torch": torch.__version__}

    def load(self, path: Path) -> Callable[..., Any]:
        artifact = super().load(path)

        def launch(*args: Any) -> Any:
            with emulating.torch_on_the_cpu(), emulator.options(exact=self._exact):
                return artifact(*(standin.as_cuda(arg) if torch.is_tensor(arg) else arg for arg in args))

        return launch

    def instead_of(self, check: dict[str, Any], launch: Callable[..., Any]) -> dict[str, Any] | None:
        """At full size, the host code and the driver's rules run, and the kernel does not."""
        self._exact = check.get("exact", False)
        if not check.get("large"):
            return None
        examples = references.draw(check["inputs"], torch.device("meta"))
        self.driver.emulates = False
        launch(*(torch.empty_like(x, device="cpu") if x.is_meta else x for x in examples))
        self.driver.emulates = True
        return {"status": "launched"}

    def wait(self) -> None:
        pass

    def microseconds(self, call: Callable[[], object]) -> None:
        call()

    def late_stream(self) -> Any:
        return contextlib.nullcontext()

    def captured(self, call: Callable[[], Any]) -> Callable[[], Any]:
        return call
